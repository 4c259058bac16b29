"""What is scored was neither trained on nor left untrained."""

import re
import shutil
from collections import Counter

import pytest
from PIL import Image

from hcapsnet.data import DataOptions, load_dataset
from hcapsnet.errors import UsageError

# Ten patients with four images each.
VISITS = [(4 * patient + n, ["ill", "well"][patient % 2], patient) for patient in range(10) for n in range(4)]


@pytest.fixture
def visits(pictures, write):
    pictures(*(f"{n}.png" for n, _, _ in VISITS))

    def visits(column, cell="P{}".format, name="visits.csv", rows=VISITS):
        return write(f"path,kind,{column}\n" + "".join(f"{n}.png,{k},{cell(p)}\n" for n, k, p in rows), name)

    return visits


def patients(split):
    return {int(split.images([n])[0, 0, 0, 0]) // 4 for n in range(len(split))}


def assert_whole_patients(dataset):
    assert dataset.hierarchy.classes == (("ill", "well"),)
    splits = (dataset.train, dataset.val, dataset.test)
    assert [(len(split), len(patients(split))) for split in splits] == [(24, 6), (8, 2), (8, 2)]


@pytest.mark.parametrize(
    ("column", "cell"),
    [("patient", "P{}".format), ("patient_id", str), ("Halter", lambda p: "ABCDEFGHIJ"[p])],
)
def test_a_column_of_patients_is_no_level_unasked_and_keeps_each_on_one_side(visits, column, cell):
    file = visits(column, cell)
    with pytest.raises(UsageError, match=f"--levels kind,{column}.*--group-by {column}"):
        load_dataset(file)
    assert_whole_patients(load_dataset(file, DataOptions(group_by=column, val_fraction=0.25)))
    assert load_dataset(file, DataOptions(levels=["kind", column])).hierarchy.sizes == (2, 10)


def test_a_column_of_patients_is_not_passed_over(visits, write):
    for options in ({"levels": "kind"}, {"hierarchy": write("kind\nill\nwell\n")}):
        with pytest.raises(UsageError, match="--group-by patient"):
            load_dataset(visits("patient"), DataOptions(**options))


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("{k}/scan_{p}_{n}.png", r"scan_(\d+)"),
        ("{k}/patient {p}/{n}.png", "([^/]+)/[^/]+$"),
        ("patient {p}/{k}/{n}.png", "([^/]+)/[^/]+/[^/]+$"),
        ("fold{p}/{k}/{n}.png", "([^/]+)/[^/]+/[^/]+$"),
    ],
)
def test_a_pattern_finds_the_group_in_a_name_or_a_folder(tmp_path, name, pattern):
    for n, k, p in VISITS:
        (file := tmp_path / name.format(n=n, k=k, p=p)).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), n).save(file)
    assert_whole_patients(load_dataset(tmp_path, DataOptions(group_by=pattern, val_fraction=0.25)))
    if "/" in pattern:
        with pytest.raises(UsageError, match=re.escape(f"--group-by '{pattern}'")):
            load_dataset(tmp_path)


def test_patients_above_a_hierarchys_classes_are_not_passed_over(pictures, write):
    root, file = (
        pictures(*(f"scans/patient{p}/{k}/{n}.png" for n, k, p in VISITS)),
        write("class\nill\nwell\n"),
    )
    with pytest.raises(UsageError, match="--group-by"):
        load_dataset(root / "scans", DataOptions(hierarchy=file))
    options = DataOptions(hierarchy=file, group_by=r"(patient\d+)/", val_fraction=0.25)
    assert_whole_patients(load_dataset(root / "scans", options))


def test_a_split_in_other_words_is_not_passed_over(visits):
    file = visits("mode", lambda patient: "train" if patient < 8 else "eval")
    with pytest.raises(UsageError, match=r"'mode' seems to give the split \(eval, train\)"):
        load_dataset(file, DataOptions(levels="kind"))


def test_a_class_whose_name_holds_a_groups_name_stays_a_class(pictures):
    root = pictures(*(f"scans/grade {p % 2}/{n}.png" for n, _, p in VISITS))
    dataset = load_dataset(root, DataOptions(group_by=r"/(\d)\d*\.png"))
    assert all((split.labels >= 0).all() for split in (dataset.train, dataset.test))


def test_folds_are_not_mixed_by_a_drawn_split(visits):
    with pytest.raises(UsageError, match="--group-by fold"):
        load_dataset(visits("fold", str))
    assert_whole_patients(load_dataset(visits("fold", str), DataOptions(group_by="fold", val_fraction=0.25)))
    options = DataOptions(test_data=visits("fold", str, name="test.csv", rows=VISITS[32:]))
    assert len(load_dataset(visits("fold", str, rows=VISITS[:32]), options).test) == 8


@pytest.mark.parametrize(
    ("group_by", "cause"),
    [
        ("pateint", "finds nothing in 0.png"),
        ("(", "nor a pattern"),
        ("patient", "line 2: 'patient' is empty"),
    ],
)
def test_a_group_that_cannot_be_found_is_refused(visits, group_by, cause):
    with pytest.raises(UsageError, match=cause):
        load_dataset(visits("patient", lambda p: p or ""), DataOptions(levels="kind", group_by=group_by))


def test_a_group_is_one_however_it_is_spelt(visits):
    rows = [(n, kind, [patient, float(patient)][n % 2]) for n, kind, patient in VISITS]
    options = DataOptions(group_by="patient", val_fraction=0.25)
    assert_whole_patients(load_dataset(visits("patient", str, rows=rows), options))


def test_groups_that_hold_every_class_are_split_too(visits):
    rows = [(n, "ab"[n % 2], patient) for n, _, patient in VISITS]
    dataset = load_dataset(visits("site", rows=rows), DataOptions(group_by="site"))
    assert len(patients(dataset.test)) == 2 and Counter(dataset.test.labels[:, 0].tolist()) == {0: 4, 1: 4}


def test_a_group_on_both_sides_of_a_given_split_is_left_out_of_the_score(visits):
    options = DataOptions(group_by="patient", test_data=visits("patient", name="test.csv", rows=VISITS[30:]))
    dataset = load_dataset(visits("patient", rows=VISITS[:30]), options)
    assert patients(dataset.test) == {8, 9}
    assert dataset.skipped == ("2 test images whose group is also trained or validated on: P7",)


def test_a_drawn_split_keeps_copies_together(pictures):
    root = pictures(*(f"{kind}/{n}.png" for n, kind, _ in VISITS))
    for file in list(root.rglob("*.png")):
        shutil.copy(file, file.with_stem(f"{file.stem} (1)"))
    dataset = load_dataset(root, DataOptions(val_fraction=0.25))
    for split, size in ((dataset.train, 48), (dataset.val, 16), (dataset.test, 16)):
        assert (len(split), len(set(split.digests[:, 0]))) == (size, size // 2)
    assert dataset.skipped == ()


def test_copies_in_a_given_split_are_left_out_and_counted(pictures):
    root = pictures("train/a/1.png", "val/a/2.png", "test/a/1.bmp", "test/a/2.png", "test/a/3.png")
    dataset = load_dataset(root)
    assert dataset.test.names == ["test/a/3.png"]
    assert dataset.skipped == ("2 test images with a copy in train or val: test/a/1.bmp, test/a/2.png",)
    assert len(load_dataset(root, DataOptions(allow_copies=True)).test) == 3
    (root / "test/a/3.png").unlink()
    with pytest.raises(UsageError, match=r"nothing to score.*--allow-copies"):
        load_dataset(root)


@pytest.mark.parametrize("with_hierarchy", [False, True])
@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train", "eval"),
        ("train2017", "val2017"),
        ("TrainSet", "holdout"),
    ],
)
def test_splits_under_other_usual_names(pictures, write, train, test, with_hierarchy):
    root = pictures(f"all/{train}/ash/1.png", f"all/{train}/oak/2.png", f"all/{test}/oak/3.png") / "all"
    dataset = load_dataset(root, DataOptions(hierarchy=write("kind\nash\noak\n") if with_hierarchy else None))
    assert (dataset.hierarchy.classes, dataset.test.names) == ((("ash", "oak"),), [f"{test}/oak/3.png"])


def test_classes_may_sound_like_splits(pictures):
    root = pictures("bullet_train/1.png", "bullet_train/2.png", "test_tube/3.png", "test_tube/4.png")
    assert load_dataset(root).hierarchy.classes == (("bullet_train", "test_tube"),)


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (["train/ash", "unseen/ash"], "seem to be splits"),
        (["train_images/ash", "train_masks/ash", "test/ash"], "train_images or train_masks"),
        (["ash", "oak", "test/ash"], "seem to be splits"),
        (["ash/training_set", "ash/eval", "oak/training_set", "oak/eval"], "holds splits"),
        (["x/training_set/ash", "x/test_set/ash"], "holds splits"),
        (["train/ash", "val/ash", "test/unknown"], "test split can be scored.*unknown"),
        (["train/ash", "val/images", "test/ash"], "val split can be scored.*images"),
        (["train/ash/images", "val/images"], "no training image: images"),
        (["train/ash", "test/Ash"], "'Ash' and 'ash'"),
    ],
)
def test_splits_that_would_give_a_wrong_figure_are_refused(pictures, folders, cause):
    with pytest.raises(UsageError, match=cause):
        load_dataset(pictures(*(f"{folder}/{n}.png" for n, folder in enumerate(folders))))


def test_a_class_that_was_not_trained_on_is_left_out_by_name(pictures):
    dataset = load_dataset(pictures("train/ash/1.png", "test/ash/2.png", "test/yew/3.png"))
    assert dataset.test.names == ["test/ash/2.png"]
    assert dataset.skipped == ("1 test image whose class has no training image: yew",)


def test_val_and_test_may_be_given_apart(pictures, write):
    root = pictures("a/ash/1.png", "a/oak/2.png", "b/oak/3.png", "4.png")
    options = DataOptions(val_data=root / "b", test_data=write("file;class\n4.png;ash\n"))
    dataset = load_dataset(root / "a", options)
    assert (len(dataset.train), dataset.val.labels.tolist(), dataset.test.labels.tolist()) == (
        2,
        [[1]],
        [[0]],
    )
    write("file;class\n4.png;Ash\n")
    with pytest.raises(UsageError, match="unknown label 'Ash'"):
        load_dataset(root / "a", options)
    with pytest.raises(UsageError, match="test split of its own"):
        load_dataset(
            write("file,class,split\na/ash/1.png,Ash,test\n", "own.csv"), DataOptions(test_data=root)
        )
