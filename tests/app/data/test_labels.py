"""The classes are the ones that the user meant, or the run is refused with a way on."""

import pytest

from hcapsnet.data import DataOptions, load_dataset, load_test_split
from hcapsnet.errors import UsageError


@pytest.fixture
def manifest(pictures, write):
    """A row for each of these labels, each of them twice."""

    def manifest(header, labels, between=","):
        pictures(*(f"i/{n}.png" for n in range(2 * len(labels))))
        rows = [f"i/{n}.png{between}{label}" for n, label in enumerate(2 * labels)]
        return write("\n".join([header, *rows] if header else rows))

    return manifest


@pytest.mark.parametrize(
    ("header", "labels", "cause"),
    [
        ("path,label", ["cat", "dog", '"cat,dog"'], "several classes: 'cat,dog'"),
        ("path,label", ["cat", "dog", "dog cat"], "several classes: 'dog cat'"),
        ("path,label", ["cat", "dog", "cat & dog"], "several classes: 'cat & dog'"),
        ("path,label", ["['cat']", "\"['cat', 'dog']\""], "several classes"),
        ("path,group,label", ["pet,cat", "pet,dog", "pet,cat;dog"], "several classes: 'cat;dog'"),
        ("path,label", ["1", "1.0", "2"], "two ways: '1' and '1.0'"),
        ("path,label", ["Red_fox", "red fox"], "two ways: 'Red_fox' and 'red fox'"),
        ("path,ash,oak,yew", ["1.0,0.0,0.0", "0.0,1.0,0.0", "0.0,0.0,1.0"], "0 and 1 for each class"),
        (
            "path,genus,species",
            ["Felis,NA", "Felis,catus", "Canis,NA", "Canis,lupus"],
            "line 2 .*--missing=NA",
        ),
        ("path,label", ["cat", "nan"], "line 3 .*--missing=nan"),
    ],
)
def test_labels_that_look_like_mistakes_are_refused_unless_trusted(manifest, header, labels, cause):
    file = manifest(header, labels)
    with pytest.raises(UsageError, match=f"{cause}.*--trust-labels"):
        load_dataset(file)
    assert len(load_dataset(file, DataOptions(trust_labels=True)).hierarchy.paths) == len(labels)


@pytest.mark.parametrize(
    "labels",
    [["a", "A"], ["NA", "EU"], ["1-2", "12", "1.2", "-12"], ["Pica", '"Pica, young"', "hot dog", "dog"]],
)
def test_unusual_names_are_classes(manifest, labels):
    (classes,) = load_dataset(manifest("path,label", labels)).hierarchy.classes
    assert set(classes) == {label.strip('"') for label in labels}


def test_a_hierarchy_file_may_not_spell_a_class_in_two_ways(manifest, write):
    options = DataOptions(hierarchy=write("group,kind\nbird,jay\nBird.,tit\n", "taxonomy.csv"))
    with pytest.raises(UsageError, match=r"taxonomy.csv: .* 'Bird.' and 'bird'"):
        load_dataset(manifest("path,label", ["jay", "tit"]), options)


@pytest.mark.parametrize("inside", [["a/maps"], ["a/small", "b/small"], ["a/images", "a/masks"], ["masks/a"]])
def test_folders_of_masks_are_refused(pictures, inside):
    root = pictures(*(f"{folder}/{n}.png" for n, folder in enumerate(2 * ["a", "b", *inside])))
    with pytest.raises(UsageError, match="seems to hold masks"):
        load_dataset(root)


def test_a_misfiled_row_is_left_out_by_its_line_and_renames_no_class(manifest):
    file = manifest("path,Group,articleType", ["Topwear,Tshirts"] * 10 + ["Belts,Belts", "Belts,Tshirts"])
    for options in (DataOptions(), DataOptions(levels="Group,articleType")):
        dataset = load_dataset(file, options)
        assert dataset.hierarchy.level_names == ("Group", "articleType")
        assert dataset.hierarchy.classes[1] == ("Belts", "Tshirts")
        assert dataset.skipped[0].endswith("line 13 (Belts/Tshirts), line 25 (Belts/Tshirts)")
    split, skipped = load_test_split(file, options, dataset.hierarchy, dataset.image_shape, trained_on=True)
    assert (split.names, skipped) == (dataset.test.names, dataset.skipped)
    assert load_dataset(file, DataOptions(repeated_names="distinct")).hierarchy.sizes == (2, 3)


def test_a_cell_may_equal_its_columns_name_and_the_advice_is_sound(manifest):
    file = manifest("path,label,title", ["a,title", "b,Item 1", "a,Item 2", "b,title"])
    assert load_dataset(file, DataOptions(levels="label")).hierarchy.classes == (("a", "b"),)
    rows = [f"{'MW'[n % 2]},g{n % 6 // 3},k{n % 6},Item {n}" for n in range(24)] + ["M,g0,k5,stray"]
    with pytest.raises(UsageError, match=r"--levels masterCategory,articleType$"):
        load_dataset(manifest("path,gender,masterCategory,articleType,title", rows))


def test_levels_may_run_from_fine_to_coarse(manifest):
    hierarchy = load_dataset(manifest("path,kind,group", ["jay,bird", "tit,bird", "eel,fish"])).hierarchy
    assert (hierarchy.level_names, hierarchy.sizes) == (("group", "kind"), (2, 3))


@pytest.mark.parametrize(("header", "between"), [("", ","), ("", " "), ("", "\t"), ("path label", " ")])
def test_a_list_needs_no_header(manifest, header, between):
    dataset = load_dataset(manifest(header, ["2024", "red fox"], between))
    assert (dataset.hierarchy.classes, len(dataset.train) + len(dataset.test)) == ((("2024", "red fox"),), 4)


def test_bare_names_are_found_in_the_folders_under_the_data_dir(pictures, write):
    root = pictures("photos/x/1.png", "photos/y/z/2.png") / "photos"
    dataset = load_dataset(write("path,kind\n1.png,a\n2.png,a\n"), DataOptions(data_dir=root))
    assert {int(split.images([0])[0, 0, 0, 0]) for split in (dataset.train, dataset.test)} == {1, 2}
