"""Every page of the manual: its Python runs, its commands parse, and its links lead somewhere."""

import re
import shlex
import shutil

import numpy as np
import pytest
from manual import DOCS, python_blocks, run, text_of
from PIL import Image
from training_support import tiny_request

import hcapsnet
from hcapsnet import cli
from hcapsnet.data import DataOptions
from hcapsnet.runs.export import export_onnx
from hcapsnet.runs.inputs import list_images, pixel_batches
from hcapsnet.training import train

ROOT = DOCS.parent
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md"), ROOT / "benchmarks/README.md"])
MIGRATION = DOCS / "migration.md"


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def commands(page):
    """The arguments of each `hcapsnet` command in a page's shell blocks."""
    script = "".join(re.findall(r"```sh\n(.*?)```", text_of(page), re.DOTALL)).replace("\\\n", "")
    return [shlex.split(line) for line in re.findall(r"(?:^|\./run |-m )hcapsnet ([^#>\n]*)", script, re.M)]


@pytest.fixture(scope="module")
def readers_folder(corners, tmp_path_factory):
    """The files that the examples speak of."""
    folder = tmp_path_factory.mktemp("reader")
    for corner, name in {"top/left": "bird", "top/right": "cat", "bottom/left": "oak"}.items():
        shutil.copytree(corners / corner, folder / "photos" / name)
    shutil.copytree(corners / "bottom/right", folder / "new")
    Image.open(folder / "new/0.png").save(folder / "photo.jpg")
    taxonomy = folder / "taxonomy.csv"
    taxonomy.write_text(re.findall(r"```csv\n(.*?)```", text_of("data.md", "Hierarchies"), re.DOTALL)[0])

    options, settings = (
        DataOptions(hierarchy=taxonomy, val_fraction=0.2),
        {"epochs": 15, "learning_rate": 0.02},
    )
    trained = train(tiny_request(folder / "photos", folder / "runs/photos", settings, data_options=options))
    export_onnx(hcapsnet.load(trained, "cpu"), folder / "model.onnx")
    return folder


@pytest.mark.slow
@for_each([page for page in PAGES if python_blocks(page) and page != MIGRATION])
def test_the_python_runs(page, readers_folder, monkeypatch):
    monkeypatch.chdir(readers_folder)
    run(python_blocks(page))


def test_each_migration_recipe_has_a_test_that_supplies_the_old_layer():
    sources = [path.read_text(encoding="utf-8") for path in (ROOT / "tests/library").rglob("test_*.py")]
    tests = "".join(source for source in sources if "run_guide(" in source)
    headings = re.findall(r"^##+ (.*)", prose(MIGRATION), re.MULTILINE)
    imports = python_blocks(MIGRATION)[:1]
    recipes = [heading for heading in headings if python_blocks(MIGRATION, heading) not in ([], imports)]
    assert recipes and [recipe for recipe in recipes if f'"{recipe.split("/")[0]}' not in tests] == []


@pytest.mark.slow
def test_the_onnx_example_gives_predicts_answers(readers_folder, monkeypatch):
    monkeypatch.chdir(readers_folder)
    classifier = hcapsnet.load("runs/photos", "cpu")
    rng, shape, answers = np.random.default_rng(0), classifier.config.image_shape, set()
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        photo = Image.fromarray(rng.integers(0, 256, (3, 4, 3), np.uint8)).resize((200, 150))
        photo.save("photo.jpg", exif=exif)
        found = run(python_blocks("predicting.md", "ONNX"))
        (pixels,) = pixel_batches(list_images("photo.jpg", shape), shape, classifier.config.data.options)
        np.testing.assert_array_equal(found["pixels"], pixels)
        assert found["answer"] == list(classifier.predict("photo.jpg")[0].classes.values())
        answers.add(found["answer"][-1])
    assert len(answers) > 1


@for_each([page for page in PAGES if commands(page)])
def test_the_commands_parse(page, monkeypatch):
    for command in cli.COMMANDS.values():
        monkeypatch.setattr(command, "run", lambda arguments: 0)
    assert [arguments for arguments in commands(page) if cli.main(arguments)] == []


@for_each(PAGES)
def test_the_links_lead_somewhere(page):
    def is_there(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in re.findall(r"\]\((?!https://)(.*?)\)", prose(page)) if not is_there(link)] == []


def test_the_readme_lists_every_page_and_some_page_shows_every_image():
    readme, manual = text_of(ROOT / "README.md"), "".join(map(text_of, PAGES))
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []
    assert [
        image.name for image in (DOCS / "images").iterdir() if f"images/{image.name})" not in manual
    ] == []
