import base64
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from hcapsnet.cli import main
from hcapsnet.data import DataOptions
from hcapsnet.errors import UsageError
from hcapsnet.models.base import Output
from hcapsnet.models.hcapsnet import HCapsNet
from hcapsnet.report import capsules, write_report
from hcapsnet.runs.folder import RunFolder
from hcapsnet.training import TrainConfig, train

pytestmark = pytest.mark.slow

LEVELS = ["$x$ <i>", "_種"]
PATHS = [("<b>", "$\\oops$"), ("<b>", '"><script>'), ("猫", "{{ 7*7 }}"), ("short & ragged", "")]
PICTURE_SECTIONS = ["confusions", "mistakes", "reconstructions", "sweeps", "couplings"]


class Page(HTMLParser):
    """Each section's pieces of text and image addresses, and all tags and links."""

    def __init__(self, path):
        super().__init__()
        self.section, self.texts, self.images, self.tags, self.links = None, {}, {}, set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.links += [attributes[name] for name in ("src", "href") if name in attributes]
        if tag == "section":
            self.section = attributes["id"]
        if tag == "img":
            self.images.setdefault(self.section, []).append(attributes["src"])

    def handle_data(self, text):
        if text.strip():
            self.texts.setdefault(self.section, []).append(text.strip())

    def says(self, section, phrase):
        return any(phrase in text for text in self.texts[section])


def make_run(folder, name, **settings):
    manifest = folder / "data" / "photos.csv"
    if not manifest.exists():
        manifest.parent.mkdir()
        rows = ["\t".join(["path", *LEVELS])]
        for number, noise in enumerate(np.random.default_rng(0).integers(0, 256, (40, 16, 16, 3), np.uint8)):
            Image.fromarray(noise).save(manifest.parent / f"&lt;{number}.png")
            quoted = ('"' + cell.replace('"', '""') + '"' for cell in PATHS[number % 4])
            rows.append("\t".join([f"&lt;{number}.png", *quoted]))
        manifest.write_text("\n".join(rows), encoding="utf-8")
    settings = {"epochs": 2, "width": 0.25, "batch_size": 16, "steps_per_epoch": 1} | settings
    return train(
        TrainConfig(
            data=str(manifest),
            data_options=DataOptions(levels=LEVELS),
            out=str(folder / name),
            recipe="quick",
            settings=settings,
            device="cpu",
            quiet=True,
        )
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("report"), "run")


def show_all_pictures(monkeypatch):
    for name in ("_LEAST_VARIANCE_EXPLAINED", "_LEAST_SWEEP_CHANGE", "_LEAST_COUPLING_RANGE"):
        monkeypatch.setattr(capsules, name, -1e6)


@pytest.fixture(scope="module")
def page(run):
    with pytest.MonkeyPatch.context() as monkeypatch:
        show_all_pictures(monkeypatch)
        assert main(["report", str(run)]) == 0
    return Page(run / "report.html")


def test_every_section_is_there_and_needs_no_other_file(page):
    counts = {section: len(images) for section, images in page.images.items()}
    assert (counts["epochs"], counts["reconstructions"], counts["sweeps"]) == (2, 2 * 8, 2 * 16)
    assert counts["mistakes"] > 0 and counts["couplings"] >= 2 * 8
    assert [section for section in page.texts if page.says(section, "Left out")] == ["thresholds"]
    assert all(link.startswith(("data:", "#")) for link in page.links)


def test_a_decoder_that_has_not_learnt_is_left_out(run, tmp_path):
    page = Page(write_report([run], tmp_path))
    assert not {"reconstructions", "sweeps"} & set(page.texts)
    assert page.says("left-out", "no better than the mean image")
    assert {link[1:] for link in page.links if link.startswith("#")} <= set(page.texts)


def test_the_metrics_are_the_runs_own(run, page):
    leaves = RunFolder(run).read_metrics()["leaves"]
    assert page.texts["runs"][1:3] == ["Leaf accuracy", f"{100 * leaves['accuracy']:.2f}%"]
    assert page.texts["runs"][page.texts["runs"].index("Severity") + 1] == f"{leaves['severity']:.2f}"
    names = [leaf["name"] for leaf in leaves["classes"]]
    assert [text for text in page.texts["recalls"] if text in names] == names
    decodings = RunFolder(run).read_metrics()["decodings"]
    texts = page.texts["metrics"]
    for label, key in (("exact match", "exact_match"), ("consistency", "consistency")):
        expected = [f"{100 * decodings[name]['hierarchical'][key]:.2f}" for name in ("argmax", "path")]
        assert texts[texts.index(label) + 1 :][:2] == expected


def test_names_stay_text(page):
    assert not page.tags & {"b", "script"}
    assert {*LEVELS, *(name for path in PATHS for name in path if name)} <= set(page.texts["confusions"])
    assert any(text.startswith("&lt;") for text in page.texts["mistakes"])
    for address in page.images["epochs"]:
        plot = ElementTree.fromstring(base64.b64decode(address.partition(",")[2]))
        assert set(LEVELS) <= set(plot.itertext())


def test_runs_side_by_side_one_of_them_unfinished_and_with_no_decoder(run, tmp_path, monkeypatch):
    other = make_run(tmp_path, "run", reconstruction_weight=0)
    (other / "metrics.json").unlink()
    (other.parent / "data" / "&lt;0.png").write_text("broken since")
    monkeypatch.chdir(tmp_path)
    show_all_pictures(monkeypatch)
    write_report([run, other, run])
    page = Page(tmp_path / "report.html")
    labels = [f"{path.parent.name}/run" for path in (run, other)]
    for section in ["runs", "metrics", *PICTURE_SECTIONS]:
        assert set(labels) <= set(page.texts[section])
    assert page.says(None, "2 runs compared") and page.says(None, "has not finished")
    assert "-" not in page.texts["metrics"]
    assert page.says("reconstructions", "no decoder") and page.says("sweeps", "no reconstruction")
    assert not page.says("couplings", "Left out")


def test_runs_with_different_test_images_are_said_not_to_compare(run, unbroken_run, learnt_run, tmp_path):
    assert Page(write_report([run, learnt_run], tmp_path)).says(None, "tested on different images")
    assert not Page(write_report([unbroken_run, learnt_run], tmp_path)).says(None, "different images")


def test_a_model_with_no_capsules(run, tmp_path, monkeypatch):
    forward = HCapsNet.forward
    monkeypatch.setattr(HCapsNet, "forward", lambda model, images: Output(forward(model, images).scores))
    page = Page(write_report([run], tmp_path))
    assert [section for section in PICTURE_SECTIONS if section in page.texts] == PICTURE_SECTIONS[:2]


def test_data_that_has_changed_or_moved(tmp_path):
    run = make_run(tmp_path, "run", reconstruction_weight=0)
    manifest = tmp_path / "data" / "photos.csv"
    manifest.write_bytes(b"\n".join(manifest.read_bytes().split(b"\n")[:13]))
    assert Page(write_report([run])).says(None, "The data has changed")

    shutil.move(tmp_path / "data", tmp_path / "elsewhere")
    page = Page(write_report([run]))
    assert page.says(None, f"no longer at {manifest}")
    assert all(page.says(section, "the test images cannot be read") for section in PICTURE_SECTIONS[:2])
    assert len(page.images["epochs"]) == 2 and "100.00" in page.texts["metrics"]


def test_usage_mistakes_lose_nothing(run, tmp_path):
    with pytest.raises(UsageError, match="is not a run folder"):
        write_report([run, tmp_path], tmp_path / "new" / "page.html")
    assert not list(tmp_path.iterdir())
    with pytest.raises(UsageError, match=r"end in \.html"):
        write_report([run], run / "checkpoint.pt")
    with pytest.raises(UsageError, match="cannot create"):
        write_report([run], run / "checkpoint.pt" / "page.html")
