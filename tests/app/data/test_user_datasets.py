import json
import re
import subprocess
import sys
from collections import Counter
from dataclasses import asdict

import pytest
import torch

from hcapsnet.data import DataOptions, load_dataset, load_test_split
from hcapsnet.errors import UsageError

PATHS = ["plant/tree/oak", "animal/pet/dog", "animal/pet/cat"]
TAXONOMY = "coarse,medium,fine\n" + "".join(path.replace("/", ",") + "\n" for path in PATHS)
FILES = {f"{10 * group + number}.png": path for group, path in enumerate(PATHS) for number in range(10)}


@pytest.fixture
def nested(pictures):
    return pictures(*(f"nested/{path}/{name}" for name, path in FILES.items())) / "nested"


@pytest.fixture
def all_labels(labelled):
    return lambda dataset: (
        labelled(dataset.hierarchy, dataset.train) | labelled(dataset.hierarchy, dataset.test)
    )


def test_every_layout_gives_the_same_dataset(nested, pictures, write, all_labels):
    flat = pictures(*(f"flat/{path.split('/')[-1]}/{name}" for name, path in FILES.items())) / "flat"
    with_file = DataOptions(hierarchy=write(TAXONOMY))
    rows = [f"{path.replace('/', ';')};nested\\{path}\\{name}\r\n" for name, path in FILES.items()]
    manifest = write("coarse;medium;fine;Photo\r\n" + "".join(rows), "full.csv")
    rows = [f"nested/{path}/{name},{path.split('/')[-1]},Ann\n" for name, path in FILES.items()]
    leaves_only = write("path,label,taken by\n" + "".join(rows), "leaves.csv")

    expected = load_dataset(nested)
    assert expected.hierarchy.level_names == ("coarse", "medium", "fine")
    assert all_labels(expected) == FILES
    assert expected.test.images(range(6))[:, 0, 0, 0].tolist() == [
        int(name.split("/")[-1].removesuffix(".png")) for name in expected.test.names
    ]
    layouts = [(flat, with_file), (nested, with_file), (manifest, None), (manifest, with_file)]
    for data, options in [*layouts, (leaves_only, with_file)]:
        dataset = load_dataset(data, options)
        assert dataset.hierarchy == expected.hierarchy
        for split, other in ((dataset.train, expected.train), (dataset.test, expected.test)):
            assert torch.equal(split.labels, other.labels)
            assert torch.equal(split.images(range(len(split))), other.images(range(len(other))))


def test_the_split_is_stratified_seeded_and_disjoint(nested, labelled):
    dataset = load_dataset(nested, DataOptions(val_fraction=0.25))
    splits = (dataset.train, dataset.val, dataset.test)
    for split, each in zip(splits, (6, 2, 2), strict=True):
        assert Counter(labelled(dataset.hierarchy, split).values()) == dict.fromkeys(PATHS, each)
    assert len({name for split in splits for name in split.names}) == len(FILES)
    assert load_dataset(nested).test.names == dataset.test.names
    assert load_dataset(nested, DataOptions(split_seed=1)).test.names != dataset.test.names


def test_limits_are_exact_and_even(nested, labelled):
    dataset = load_dataset(nested, DataOptions(train_limit=7, test_limit=3))
    assert sorted(Counter(labelled(dataset.hierarchy, dataset.train).values()).values()) == [2, 2, 3]
    assert sorted(labelled(dataset.hierarchy, dataset.test).values()) == sorted(PATHS)
    assert "Limited to 7 of 24 train images" in dataset.note


def test_given_splits_are_kept(pictures, write):
    root = pictures("Train/a/1.png", "Train/b/2.png", "valid/a/3.png", "test/b/4.png", "0.png", "new/c/5.png")
    manifest = write(
        "file,kind,split\nTrain/a/1.png,a,train\nTrain/b/2.png,b,Train\nvalid/a/3.png,a,val\ntest/b/4.png,b,TEST\n"
    )
    for dataset in (load_dataset(root), load_dataset(manifest)):
        assert dataset.train.names == ["Train/a/1.png", "Train/b/2.png"]
        assert (dataset.val.names, dataset.test.names) == (["valid/a/3.png"], ["test/b/4.png"])
    assert "2 images outside the class folders: 0.png, new/c/5.png" in load_dataset(root).skipped


def test_val_stands_in_for_a_missing_test_split(pictures):
    dataset = load_dataset(pictures("train/a/1.png", "train/b/2.png", "val/a/3.png"))
    assert (dataset.val, dataset.test.names) == (None, ["val/a/3.png"])
    assert "val split serves as the test split" in dataset.note


def test_a_class_may_be_called_train(pictures):
    dataset = load_dataset(pictures("bus/1.png", "bus/2.png", "train/3.png", "train/4.png"))
    assert dataset.hierarchy.classes == (("bus", "train"),)


def test_repeated_names_ragged_branches_and_partial_labels(pictures, write):
    names = ["a/other/1.png", "a/other/2.png", "b/other/3.png", "b/4.png", "c/5.png"]
    root = pictures(*names)
    manifest = write("path,coarse,fine\n" + "".join(f"{n},{','.join(n.split('/')[:-1])}\n" for n in names))
    for dataset in (load_dataset(root), load_dataset(manifest)):
        assert dataset.hierarchy.classes == (("a", "b", "c"), ("a/other", "b/other"))
        assert dataset.hierarchy.paths == ((0, 0), (1, 1), (2, -1))
        assert dataset.train.labels.tolist() == [[0, 0], [1, -1], [1, 1], [2, -1]]


def test_flat_folders_name_any_level(pictures, write, all_labels):
    root = pictures("Ko\u0308cher/1.png", "Ko\u0308cher/2.png", "bird/3.png", "ape/4.png", "T/top/5.png")
    taxonomy = write("genus,species\nbird,Köcher\nape,ape\nwear,T/top\nwear,unseen\n")
    dataset = load_dataset(root, DataOptions(hierarchy=taxonomy))
    assert list(map(all_labels(dataset).get, ["1.png", "3.png", "4.png", "5.png"])) == [
        "bird/Köcher",
        "bird",
        "ape/ape",
        "wear/T/top",
    ]
    assert "no training image: unseen." in dataset.note


def test_a_dag_file_beside_flat_folders(pictures, built_in_file):
    root = pictures("horse/1.png", "horse/2.png")
    dataset = load_dataset(root, DataOptions(hierarchy=built_in_file("cifar10-dag"), repeated_names="shared"))
    assert [level.sum().item() for level in dataset.hierarchy.targets(dataset.train.labels)] == [2, 2, 1]
    with pytest.raises(UsageError, match="could be 'animal/hoofed/horse' or 'transport/road/horse'"):
        load_dataset(root, DataOptions(hierarchy=built_in_file("cifar10-dag"), repeated_names="distinct"))


def test_a_manifest_row_may_skip_a_level_that_others_give(pictures, write, all_labels):
    pictures("1.png", "2.png")
    dataset = load_dataset(write("path,top,middle,leaf\n1.png,a,b,c\n2.png,,,c\n"))
    assert all_labels(dataset) == {"1.png": "a/b/c", "2.png": "a/b/c"}


@pytest.mark.parametrize("memory_gb", [1, 0])
def test_all_bad_images_are_listed_at_once_or_skipped(nested, pictures, write, all_labels, memory_gb):
    write("broken", "nested/animal/pet/cat/broken.jpg")
    write("", "nested/plant/tree/oak/phone.HEIC")
    pictures("nested/animal/pet/Cat/77.png")
    options = {"hierarchy": write(TAXONOMY), "memory_gb": memory_gb}
    with pytest.raises(UsageError, match="--skip-bad") as refusal:
        load_dataset(nested, DataOptions(**options))
    for expected in (
        "cat/broken.jpg: not an image",
        "phone.HEIC",
        "77.png: unknown label",
        "did you mean 'cat'",
    ):
        assert expected in str(refusal.value)
    dataset = load_dataset(nested, DataOptions(**options, skip_bad=True))
    assert (len(dataset.skipped), all_labels(dataset)) == (3, FILES)
    reds = dataset.train.images(range(len(dataset.train)))[:, 0, 0, 0].tolist()
    assert [f"{red}.png" for red in reds] == [name.split("/")[-1] for name in dataset.train.names]


def test_a_manifests_missing_unlabelled_and_disputed_images(pictures, write, all_labels):
    pictures("1.png", "2.png", "3.png", "4.png")
    manifest = write("path,kind\n1.png,a\n1.png,a\n2.png,a\n3.png,a\n3.png,b\n4.png,\n5.png,b\n")
    dataset = load_dataset(manifest, DataOptions(skip_bad=True))
    assert all_labels(dataset) == {"1.png": "a", "2.png": "a"}
    assert sorted(dataset.skipped) == [
        "3.png: listed more than once, with different labels",
        "4.png: no label",
        "5.png: No such file or directory",
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TAXONOMY, "If this is a hierarchy file"),
        ("path\n1.png\n", "no column of labels"),
        ("path,kind\n1.png,a\n,b\n2.png,a\n", "line 3: 'path' is empty"),
        ("path,kind,split\n1.png,a,holdout\n", "line 2: 'split' must be train, val or test, not 'holdout'"),
        ("path,kind,tag\n" + "".join(f"{n}.png,a,t{n}\n" for n in range(20)), "no two images share a 'tag'"),
        ("path,kind,split\n1.png,a,test\n", "no training images"),
        ("path,kind\n1.png,a\n", "too small for a test split"),
    ],
)
def test_a_doubtful_manifest_is_refused_with_its_cause(pictures, write, content, cause):
    pictures("1.png")
    with pytest.raises(UsageError, match=re.escape(cause)):
        load_dataset(write(content))


def test_levels_and_data_dir_of_a_manifest(pictures, write, all_labels):
    root = pictures("photos/1.png", "photos/2.png")
    manifest = write("path,genus,site,family\n1.png,g,north,f\n2.png,g,south,f\n")
    dataset = load_dataset(manifest, DataOptions(levels="family, genus", data_dir=root / "photos"))
    assert all_labels(dataset) == {"1.png": "f/g", "2.png": "f/g"}


def test_unusable_data_is_refused_with_its_cause(tmp_path, pictures):
    pictures("loose/1.png", "unpacked/photos/Train/a/2.png", "unpacked/photos/test/a/3.png")
    causes = {"loose": "not in class folders", "absent": "is not a folder", "unpacked": "photos holds splits"}
    for name, cause in causes.items():
        with pytest.raises(UsageError, match=cause):
            load_dataset(tmp_path / name)
    with pytest.raises(UsageError, match="did you mean 'fashion-mnist'"):
        load_dataset("FashionMNIST")


def test_streaming_gives_the_same_batches(nested):
    resident, streamed = (load_dataset(nested, DataOptions(memory_gb=gb)).train.to("cpu") for gb in (1, 0))
    assert resident.resident and not streamed.resident
    order = torch.randperm(len(resident), generator=torch.Generator().manual_seed(0)).split(3)
    for indices, *batches in zip(order, resident.batches(order), streamed.batches(order), strict=True):
        for images, labels in batches:
            assert torch.equal(images, resident.images(indices)) and images.dtype == torch.uint8
            assert torch.equal(labels, resident.labels[indices])
    (nested / streamed.names[0]).unlink()
    with pytest.raises(UsageError, match="can no longer be read"):
        list(streamed.batches(order))


def test_streaming_reads_a_bounded_way_ahead(nested):
    order = iter([[index] for index in range(20)])
    next(load_dataset(nested, DataOptions(memory_gb=0)).train.batches(order))
    assert 1 < next(order)[0] < 10


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("memory_gb", "free", "resident"), [(1, 2**30, True), (1, 0, False), (0, 2**30, False)]
)
def test_batches_arrive_on_the_gpu(nested, monkeypatch, memory_gb, free, resident):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 2**30))
    on_cpu = load_dataset(nested, DataOptions(memory_gb=memory_gb)).train
    on_gpu = on_cpu.to("cuda")
    assert on_gpu.resident == resident
    assert on_gpu.moments() == on_cpu.moments()
    for images, labels in on_gpu.batches([[3, 1], torch.tensor([3, 1], device="cuda")]):
        assert images.is_cuda and torch.equal(images.cpu(), on_cpu.images([3, 1]))
        assert labels.is_cuda and torch.equal(labels.cpu(), on_cpu.labels[[3, 1]])


def test_evaluating_matches_labels_by_name(nested, pictures, labelled):
    trained = load_dataset(nested)
    hierarchy, shape = trained.hierarchy, trained.image_shape
    own, _ = load_test_split(nested, DataOptions(), hierarchy, shape, trained_on=True)
    assert own.names == trained.test.names

    other = pictures("new/oak/1.png", "new/pet/dog/2.png", "new/plant/dog/3.png", size=(30, 20)) / "new"
    with pytest.raises(UsageError, match="unknown label 'plant/dog'"):
        load_test_split(other, DataOptions(), hierarchy, shape, trained_on=False)
    split, skipped = load_test_split(other, DataOptions(skip_bad=True), hierarchy, shape, trained_on=False)
    assert labelled(hierarchy, split) == {"1.png": "plant/tree/oak", "2.png": "animal/pet/dog"}
    assert (split.images([0]).shape[1:], len(skipped)) == (shape, 1)


def test_evaluating_reads_the_runs_own_folders_as_training_did(pictures):
    names = ["other/1", "ape/2", "ape/ape/3", "ape/other/4"]
    root = pictures(
        *(f"{split}/{name}{n}.png" for n, split in enumerate(("train", "test")) for name in names)
    )
    trained = load_dataset(root)
    split, _ = load_test_split(root, DataOptions(), trained.hierarchy, trained.image_shape, trained_on=True)
    assert split.labels.tolist() == trained.test.labels.tolist() == [[0, -1], [0, 0], [0, 1], [1, -1]]


@pytest.mark.parametrize("header", ["coarse,species", "coarse,label", "kingdom,species", "coarse,fine"])
def test_a_manifests_columns_need_not_be_named_like_the_levels(pictures, write, all_labels, header):
    pictures("1.png", "2.png", "3.png")
    manifest = write(f"path,{header}\n1.png,animal,cat\n2.png,animal,cat\n3.png,plant,\n", "photos.csv")
    dataset = load_dataset(manifest, DataOptions(hierarchy=write(TAXONOMY)))
    assert all_labels(dataset) == {"1.png": "animal/pet/cat", "2.png": "animal/pet/cat", "3.png": "plant"}


def test_nested_folders_take_level_names_and_shared_classes(pictures):
    root = pictures("a/x/1.png", "a/x/2.png", "b/x/3.png")
    hierarchy = load_dataset(root, DataOptions(levels="Genus,species", repeated_names="shared")).hierarchy
    assert (hierarchy.level_names, hierarchy.paths) == (("Genus", "species"), ((0, 0), (1, 0)))
    with pytest.raises(UsageError, match="--levels needs 2 different names"):
        load_dataset(root, DataOptions(levels="genus"))


def test_options_survive_json_and_are_checked(tmp_path):
    options = DataOptions(data_dir=tmp_path, hierarchy="taxonomy.csv", levels=["a", "b"])
    assert DataOptions(**json.loads(json.dumps(asdict(options)))) == options
    for field, value in [
        ("image_size", 0),
        ("test_fraction", 1),
        ("val_fraction", -0.1),
        ("marine_depth", 6),
    ]:
        with pytest.raises(UsageError, match=f"--{field.replace('_', '-')} must be"):
            DataOptions(**{field: value})


def test_the_readers_import_without_torch():
    check = "import sys, hcapsnet.data; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
