import gzip
import pickle
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.error import URLError

import numpy as np
import pytest
import torchvision

from hcapsnet.data import DataOptions, builtin, load_dataset, load_test_split
from hcapsnet.errors import UsageError

PIXELS = np.arange(10 * 4 * 6, dtype=np.uint8).reshape(10, 4, 6)
IMAGES = {"train": 255 - PIXELS, "t10k": PIXELS}


def write_idx(folder, zipped=False):
    folder.mkdir(parents=True, exist_ok=True)
    for prefix, count in (("train", 10), ("t10k", 3)):
        files = {
            "images-idx3": struct.pack(">4I", 2051, count, 4, 6) + IMAGES[prefix][:count].tobytes(),
            "labels-idx1": struct.pack(">2I", 2049, count) + bytes(range(9, 9 - count, -1)),
        }
        for name, content in files.items():
            path = folder / f"{prefix}-{name}-ubyte{'.gz' if zipped else ''}"
            path.write_bytes(gzip.compress(content) if zipped else content)


@pytest.fixture
def no_installed_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(builtin, "DEBIAN_FASHION_MNIST", tmp_path / "debian")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("inside", ["", "FashionMNIST/raw", "raw"])
def test_idx_files_in_every_layout(tmp_path, labelled, inside, zipped):
    write_idx(tmp_path / inside, zipped)
    dataset = load_dataset("fashion-mnist", DataOptions(data_dir=tmp_path))
    assert (dataset.image_shape, len(dataset.train), dataset.val) == ((1, 4, 6), 10, None)
    assert np.array_equal(dataset.test.images([0, 1, 2])[:, 0], PIXELS[:3])
    assert list(labelled(dataset.hierarchy, dataset.test).values()) == [
        "goods/shoes/Ankle boot",
        "goods/accessories/Bag",
        "goods/shoes/Sneaker",
    ]


def test_mnist_has_one_level_and_can_be_regrouped_and_rescaled(tmp_path, write, labelled):
    write_idx(tmp_path / "MNIST" / "raw")
    assert load_dataset("mnist", DataOptions(data_dir=tmp_path)).test.labels.tolist() == [[9], [8], [7]]
    parity = write("parity,digit\n" + "".join(f"{'odd' if n % 2 else 'even'},{n}\n" for n in range(10)))
    dataset = load_dataset("mnist", DataOptions(data_dir=tmp_path, hierarchy=parity, image_size=12))
    assert list(labelled(dataset.hierarchy, dataset.test).values()) == ["odd/9", "even/8", "odd/7"]
    assert dataset.test.images([0]).shape == (1, 1, 12, 12)
    split, _ = load_test_split(
        "mnist", DataOptions(data_dir=tmp_path), dataset.hierarchy, (3, 4, 6), trained_on=False
    )
    assert np.array_equal(split.images([1])[0], PIXELS[[1, 1, 1]])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("train-images-idx3-ubyte", struct.pack(">4I", 2051, 10, 4, 6) + bytes(7), "holds 7 of 240 bytes"),
        ("train-images-idx3-ubyte", b"<html>Access denied</html>", "is not an IDX file of images"),
        ("train-images-idx3-ubyte", gzip.compress(bytes(999))[:20], "cannot read"),
        ("t10k-labels-idx1-ubyte", struct.pack(">2I", 2049, 2) + bytes(2), "3 images but .* 2 labels"),
        ("t10k-labels-idx1-ubyte", struct.pack(">2I", 2049, 3) + bytes([1, 2, 26]), "are not mnist"),
    ],
    ids=["cut short", "web page", "cut gzip", "too few labels", "other labels"],
)
def test_damaged_idx_files_are_named(tmp_path, write, name, content, cause):
    write_idx(tmp_path)
    write(content, name)
    with pytest.raises(UsageError, match=cause):
        load_dataset("mnist", DataOptions(data_dir=tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "other"), [("mnist", "fashion-mnist"), ("fashion-mnist", "mnist")])
def test_one_look_alike_is_not_taken_for_the_other(tmp_path, write, name, other):
    first = {"mnist": [5, 0, 4, 1, 9, 2, 1, 3, 1, 4], "fashion-mnist": [9, 0, 0, 3, 0, 2, 7, 2, 5, 5]}[name]
    for prefix, count in (("train", 60_000), ("t10k", 10)):
        pixels = bytes([prefix == "train"]) * count
        write(struct.pack(">4I", 2051, count, 1, 1) + pixels, f"{prefix}-images-idx3-ubyte")
        write(struct.pack(">2I", 2049, count) + bytes(first) * (count // 10), f"{prefix}-labels-idx1-ubyte")
    with pytest.raises(UsageError, match=f"are not {other}"):
        load_dataset(other, DataOptions(data_dir=tmp_path))
    assert len(load_dataset(name, DataOptions(data_dir=tmp_path)).train) == 60_000


def test_a_wrong_data_dir_is_not_passed_over(tmp_path):
    with pytest.raises(UsageError, match=r"holds no fashion-mnist\. Expected train-images-idx3-ubyte"):
        load_dataset("fashion-mnist", DataOptions(data_dir=tmp_path))


@pytest.mark.usefixtures("no_installed_copy")
def test_a_download_is_made_once_and_an_installed_copy_preferred(tmp_path, monkeypatch):
    downloads = []

    def download(root, download):
        downloads.append(root)
        time.sleep(0.1)  # while the others arrive
        write_idx(root / "FashionMNIST" / "raw")

    monkeypatch.setattr(torchvision.datasets, "FashionMNIST", download)
    with ThreadPoolExecutor(3) as ranks:
        assert [len(found.train) for found in ranks.map(load_dataset, ["fashion-mnist"] * 4)] == [10] * 4
    assert downloads == [tmp_path / "cache" / "hcapsnet"]
    write_idx(tmp_path / "debian", zipped=True)
    assert load_dataset("fashion-mnist").note.startswith(f"Read from {tmp_path / 'debian'}.")


@pytest.mark.usefixtures("no_installed_copy")
@pytest.mark.parametrize(
    ("name", "kind", "error", "advice"),
    [
        (
            "fashion-mnist",
            "FashionMNIST",
            RuntimeError("Error downloading:\nno route"),
            "dataset-fashion-mnist",
        ),
        ("cifar100", "CIFAR100", URLError("no route"), "cifar-100-python/"),
    ],
)
def test_a_failed_download_says_how_to_supply_the_files(monkeypatch, name, kind, error, advice):
    def download(root, download):
        raise error

    monkeypatch.setattr(torchvision.datasets, kind, download)
    with pytest.raises(UsageError, match=f"could not download {name} .*no route.*--data-dir.*{advice}"):
        load_dataset(name)


@pytest.mark.slow
@pytest.mark.skipif(not builtin.DEBIAN_FASHION_MNIST.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_real_fashion_mnist():
    dataset = load_dataset("fashion-mnist")
    assert (len(dataset.train), dataset.image_shape) == (60000, (1, 28, 28))
    assert dataset.test.labels[:, 2].bincount().tolist() == [1000] * 10
    assert dataset.train.labels[:4, 2].tolist() == [9, 0, 0, 3]


@pytest.mark.parametrize(
    ("name", "kind", "key", "expected"),
    [
        ("cifar10", "CIFAR10", "labels", ["animal/pet/cat", "transport/road/truck"]),
        ("cifar10-dag", "CIFAR10", "labels", ["animal/pet/cat", "transport/road/truck"]),
        ("cifar100", "CIFAR100", "fine_labels", ["large_carnivores/bear", "food_containers/bottle"]),
    ],
)
def test_torchvisions_cifar_files(tmp_path, write, monkeypatch, labelled, name, kind, key, expected):
    reader = getattr(torchvision.datasets, kind)
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3, 32, 32), dtype=np.uint8)
    for files, images in ((reader.train_list, 255 - pixels), (reader.test_list, pixels)):
        for file, _ in files:
            write(pickle.dumps({"data": images.reshape(2, -1), key: [3, 9]}), f"{reader.base_folder}/{file}")
    write(pickle.dumps({reader.meta["key"]: []}), f"{reader.base_folder}/{reader.meta['filename']}")
    with pytest.raises(UsageError, match="incomplete or damaged"):
        load_dataset(name, DataOptions(data_dir=tmp_path))

    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda path, md5: True)
    for folder in (tmp_path, tmp_path / reader.base_folder):
        dataset = load_dataset(name, DataOptions(data_dir=folder))
        assert np.array_equal(dataset.test.images([0, 1]), pixels)
        assert all(map(str.endswith, labelled(dataset.hierarchy, dataset.test).values(), expected))


def test_jpeg_copies_are_said_to_be_copies(pictures, tree):
    root = pictures("train/cat/1.jpg", "test/cat/90.jpg")
    dataset = load_dataset("cifar10", DataOptions(data_dir=root))
    assert (dataset.hierarchy, dataset.test.labels[:, 2].tolist()) == (tree, [3])
    assert "JPEG copies" in dataset.note


@pytest.mark.parametrize(("depth", "suffix"), [(1, "comb"), (3, "comb"), (5, "comp")])
def test_marine_tree_at_any_depth(pictures, write, labelled, depth, suffix):
    root = pictures(*(f"marine_images/{n}0.jpg" for n in range(22)), size=(100, 100))
    paths = [
        ["Biota", "Cnidaria", "Anemones, Zoanthids", "NA", "soft"],
        ["Physical", "Substrate", "Sand", "", ""],
    ]
    header = ",fname,code," + ",".join(f"class_level_{n},label_level_{n}" for n in range(5))
    for split, numbers in (("train", range(20)), ("test", range(20, 22))):
        rows = [
            f"{n},{n}0.jpg,803," + ",".join(f'{n % 2},"{name}"' for name in paths[n % 2]) for n in numbers
        ]
        write("\n".join([header, *rows]), f"{split}_labels_{suffix}.csv")
    dataset = load_dataset("marine-tree", DataOptions(data_dir=root, marine_depth=depth))
    assert (len(dataset.train), len(dataset.val), dataset.image_shape) == (18, 2, (3, 64, 64))
    assert labelled(dataset.hierarchy, dataset.test) == {
        f"{20 + n}0.jpg": "/".join(filter(None, path[:depth])) for n, path in enumerate(paths)
    }


def test_marine_tree_says_what_to_download(tmp_path):
    (tmp_path / "marine_images").mkdir()
    for data_dir in (None, tmp_path, tmp_path / "absent"):
        with pytest.raises(UsageError, match=r"github\.com/tboone91/Marine-tree"):
            load_dataset("marine-tree", DataOptions(data_dir=data_dir))


@pytest.mark.parametrize("zipped", [False, True])
def test_idx_files_are_read_whether_or_not_their_names_say_that_they_are_packed(tmp_path, zipped):
    write_idx(tmp_path, zipped=zipped)
    expected = load_dataset("mnist", DataOptions(data_dir=tmp_path)).train
    for file in list(tmp_path.iterdir()):
        file.rename(file.with_suffix("" if zipped else ".gz"))
    found = load_dataset("mnist", DataOptions(data_dir=tmp_path)).train
    assert (found.digests.tolist(), found.labels.tolist()) == (
        expected.digests.tolist(),
        expected.labels.tolist(),
    )
