import re
import unicodedata

import openpyxl
import pytest
from training_support import TINY_FLAGS

import hcapsnet
from hcapsnet.cli import main
from hcapsnet.data import DataOptions, load_dataset, load_test_split
from hcapsnet.errors import UsageError

CLASSES = [("animal", "bird"), ("animal", "cat"), ("plant", "oak")]
IMAGES = [(10 * kind + n, *names) for kind, names in enumerate(CLASSES) for n in range(4)]


@pytest.fixture
def manifest(pictures, write):
    """A header, and a row for each image from the fields n, group and species."""
    pictures(*(f"p/{species}/{n}.png" for n, _, species in IMAGES))

    def manifest(header, row):
        lines = [row(n, group, species) for n, group, species in IMAGES]
        return write("\n".join([header, *lines]), "photos.csv")

    return manifest


def with_path(rest):
    return lambda n, group, species: f"p/{species}/{n}.png,{rest(n, group, species)}"


@pytest.fixture
def plain(manifest):
    return load_dataset(manifest("path,group,species", with_path(lambda n, g, s: f"{g},{s}")))


def assert_same(dataset, expected):
    assert dataset.hierarchy.name_rows() == expected.hierarchy.name_rows() == CLASSES
    for split, other in ((dataset.train, expected.train), (dataset.test, expected.test)):
        assert (split.digests.tolist(), split.labels.tolist()) == (
            other.digests.tolist(),
            other.labels.tolist(),
        )


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("width", lambda n: n % 2),
        ("label_id", lambda n: n // 10),
        ("target", lambda n: n // 10),
        ("mask", lambda n: f"masks/{n}.npy"),
    ],
)
def test_a_column_that_is_plainly_no_level_is_left_out_with_a_note(manifest, plain, column, cell):
    dataset = load_dataset(
        manifest(f"path,group,species,{column}", with_path(lambda n, g, s: f"{g},{s},{cell(n)}"))
    )
    assert_same(dataset, plain)
    assert f"--levels names them: {column}." in dataset.note and "--levels" not in plain.note


@pytest.mark.parametrize(
    ("header", "rest"),
    [
        ("group,species,site", lambda n, g, s: f"{g},{s},{'NS'[n % 2]}"),
        ("group,species,batch", lambda n, g, s: f"{g},{s},{n % 10}"),
        ("group,species,camera", lambda n, g, s: f"{g},{s},Nikon"),
        ("site,group,species", lambda n, g, s: f"{'NS'[n % 2]},{g},{s}"),
    ],
)
def test_columns_that_do_not_nest_are_refused_with_the_levels_that_do(manifest, plain, header, rest):
    file = manifest(f"path,{header}", with_path(rest))
    with pytest.raises(UsageError, match=r"--levels group,species$"):
        load_dataset(file)
    assert_same(load_dataset(file, DataOptions(levels="group,species")), plain)


@pytest.mark.parametrize(
    ("column", "words"),
    [("is_valid", ["True", "False"]), ("is_training_image", "01"), ("partition", ["test", "train"])],
)
def test_other_columns_that_give_the_split(manifest, column, words):
    dataset = load_dataset(
        manifest(f"fname,labels,{column}", with_path(lambda n, g, s: f"{s},{words[n % 10 > 0]}"))
    )
    assert dataset.hierarchy.level_names == ("labels",)
    assert dataset.test.names == ["p/bird/0.png", "p/cat/10.png", "p/oak/20.png"]


@pytest.mark.parametrize(
    ("column", "path"),
    [("image", "p/{}/{}"), ("id", "p/{}/{}"), ("path", "p/{}/{}.png"), ("path", "P/{}/{}.PNG")],
)
def test_files_are_found_without_their_extension_or_in_another_case(manifest, plain, column, path):
    dataset = load_dataset(
        manifest(f"{column},group,species", lambda n, g, s: f"{path.format(s, n)},{g},{s}")
    )
    assert sorted(dataset.record.seen().tolist() + dataset.test.digests.tolist()) == sorted(
        plain.record.seen().tolist() + plain.test.digests.tolist()
    )
    assert path.endswith("PNG") or dataset.test.names == plain.test.names


def test_a_name_that_fits_two_files_is_not_guessed(manifest, pictures):
    pictures("p/cat/10.jpg")
    with pytest.raises(UsageError, match=re.escape("p/cat/10: could be p/cat/10.jpg or p/cat/10.png")):
        load_dataset(manifest("image,species", lambda n, g, s: f"p/{s}/{n},{s}"))


@pytest.mark.parametrize(("on_disk", "written"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_accents_may_be_stored_either_way(pictures, write, on_disk, written):
    root = pictures("1.png", "2.png")
    (root / unicodedata.normalize(on_disk, "Vögel")).mkdir()
    for n in (1, 2):
        (root / f"{n}.png").rename(root / unicodedata.normalize(on_disk, f"Vögel/é{n}.png"))
    dataset = load_dataset(
        write(unicodedata.normalize(written, "path,kind\nVögel/é1.png,a\nVögel/é2.png,a\n"))
    )
    assert {int(split.images([0])[0, 0, 0, 0]) for split in (dataset.train, dataset.test)} == {1, 2}


def test_a_workbook_is_a_manifest(plain, tmp_path):
    book = openpyxl.Workbook()
    for row in [
        ("path", "group", "species"),
        *((f"p/{s}/{n}.png", g, s) for n, g, s in IMAGES),
        ("Total", 12),
    ]:
        book.active.append(row)
    book.save(tmp_path / "photos.xlsx")
    assert_same(load_dataset(tmp_path / "photos.xlsx"), plain)


@pytest.mark.parametrize(
    ("header", "rest", "options"),
    [
        ("label", lambda n, g, s: f"{g} > {s}", {}),
        ("label", lambda n, g, s: f"{g}/{s}", {"lineage_separator": "/"}),
        (
            "group,species",
            lambda n, g, s: f"{g * (n in (0, 20))},{s * (n % 10 == 0)}",
            {"empty_cells": "above"},
        ),
    ],
)
def test_lineages_and_merged_cells_are_read_alike_for_training_and_testing(
    manifest, plain, header, rest, options
):
    file = manifest(f"path,{header}", with_path(rest))
    if options:
        with pytest.raises(UsageError, match="--" + next(iter(options)).replace("_", "-")):
            load_dataset(file)
    dataset = load_dataset(file, DataOptions(**options))
    assert_same(dataset, plain)
    split, _ = load_test_split(file, DataOptions(**options), dataset.hierarchy, (3, 8, 8), trained_on=True)
    assert split.labels.tolist() == plain.test.labels.tolist()


def test_table_options_reach_the_run_and_its_later_commands(corners, write, tmp_path):
    rows = [
        f"{file},{file.parts[-3]}/углы {'-'.join(file.parts[-3:-1])}/NA" for file in corners.rglob("*.png")
    ]
    file = write("\n".join(["Фото,Метка", *rows]).encode("cp1251"))
    flags = ["--encoding", "cp1251", "--lineage-separator", "/", "--missing", "NA", "--header-line", "1"]
    assert main(["train", str(file), "--out", str(tmp_path / "run"), *flags, *TINY_FLAGS]) == 0
    classifier = hcapsnet.load(tmp_path / "run")
    assert classifier.hierarchy.name_rows()[0] == ("bottom", "углы bottom-left")
    assert classifier.evaluate()["images"] == 8
    assert main(["train", "--resume", "--out", str(tmp_path / "run"), "--epochs", "3"]) == 0


def test_a_wrong_data_dir_gives_a_count_examples_and_the_advice(write, tmp_path):
    file = write("path,kind\n" + "".join(f"{n}.jpg,k{n % 9}\n" for n in range(5000)))
    for skip_bad in (False, True):
        with pytest.raises(
            UsageError, match=r"5,000 of 5,000 images .* 4\.jpg and 4,995 more\. Pass --data-dir"
        ):
            load_dataset(file, DataOptions(data_dir=tmp_path / "wrong", skip_bad=skip_bad))


def test_many_bad_images_give_a_count_and_a_few_lines(write, tmp_path):
    for n in range(60):
        write("broken", f"photos/{n % 2}/{n}.jpg")
    with pytest.raises(
        UsageError, match=r"(?s)^60 images cannot be used.*--skip-bad.*and 55 more"
    ) as refusal:
        load_dataset(tmp_path / "photos")
    assert str(refusal.value).count("\n") < 10


def test_splits_above_the_hierarchys_top_are_not_mixed(pictures, write):
    root = pictures(*(f"all/archive/{'train' if n % 10 else 'test'}/{s}/{n}.png" for n, _, s in IMAGES))
    taxonomy = write("group,species\n" + "\n".join(map(",".join, CLASSES)))
    with pytest.raises(UsageError, match=r"archive holds splits \(test, train\)"):
        load_dataset(root / "all", DataOptions(hierarchy=taxonomy))


def test_columns_that_do_not_nest_are_levels_on_request(manifest):
    file = manifest("path,species,age", with_path(lambda n, g, s: f"{s},{n % 2}"))
    with pytest.raises(UsageError, match=r"does not nest.*--repeated-names distinct"):
        load_dataset(file)
    assert load_dataset(file, DataOptions(repeated_names="distinct")).hierarchy.sizes == (3, 6)


def test_folders_may_start_above_the_hierarchys_top(pictures, write, plain):
    root = pictures(*(f"nested/{'AB'[g == 'plant']}/{g}/{s}/{n}.png" for n, g, s in IMAGES)) / "nested"
    taxonomy = write("group,species\n" + "\n".join(map(",".join, CLASSES)))
    dataset = load_dataset(root, DataOptions(hierarchy=taxonomy))
    assert_same(dataset, plain)
    assert "top level, and ignored: A, B." in dataset.note

    pictures("nested/B/kiwi/98.png", "nested/B/kiwi/99.png")
    dataset = load_dataset(root, DataOptions(hierarchy=write(taxonomy.read_text() + "\nkiwi,kiwi")))
    assert ["kiwi", "kiwi"] in map(dataset.hierarchy.names_of, dataset.train.labels.tolist())
