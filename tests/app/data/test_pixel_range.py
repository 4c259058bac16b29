import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from hcapsnet.data import DataOptions, load_dataset, load_images
from hcapsnet.errors import UsageError
from hcapsnet.runs.inputs import pixel_batches

RAMP = np.arange(256).reshape(16, 16)


def save(root, images, suffix=".tif"):
    for name, values in images.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).save(root / f"{name}{suffix}")
    return root


@pytest.mark.parametrize("memory_gb", [1, 0])
@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        ("uint16", 0, 65535),
        ("uint16", 0, 4095),
        ("uint16", 0, 1023),
        ("uint16", 29000, 31000),
        ("int32", -1000, 3000),
        ("int32", 0, 255),
        ("float32", 0, 1),
        ("float32", 0, 1.02),
        ("float32", -3, 3),
    ],
)
def test_the_training_images_give_one_range_for_all(tmp_path, dtype, black, white, memory_gb):
    def values(levels):
        return (black + levels / 255 * (white - black)).astype(dtype)

    images = {"train/a/1": values(RAMP), "train/a/2": values(RAMP // 2), "test/a/3": values(RAMP // 4)}
    dataset = load_dataset(save(tmp_path, images), DataOptions(memory_gb=memory_gb))
    assert dataset.train.pixel_range == pytest.approx((black, white))
    found = [*dataset.train.images([0, 1]), *dataset.test.images([0])]
    for image, expected in zip(found, (RAMP, RAMP // 2, RAMP // 4), strict=True):
        assert np.abs(image[0].numpy() - expected).max() <= (dtype == "int32" and white == 255)


def test_test_images_and_missing_values_have_no_say_in_the_range(tmp_path):
    holes = np.where(RAMP == 7, np.nan, np.where(RAMP == 8, np.finfo("float32").min, RAMP)).astype("float32")
    dataset = load_dataset(save(tmp_path, {"train/a/1": holes, "test/a/2": (RAMP * 100).astype("float32")}))
    assert dataset.train.pixel_range == (0, 255)
    assert dataset.train.images([0])[0, 0, 0, 6:10].tolist() == [6, 0, 0, 9]
    assert dataset.test.images([0])[0, 0, 0, :4].tolist() == [0, 100, 200, 255]


def test_a_hot_pixel_is_refused_and_the_option_settles_it(tmp_path):
    values = np.tile(RAMP * 4, (4, 4)).astype("uint16")
    values[0, 0] = 65535
    save(tmp_path, {"train/a/1": values, "test/a/2": values[::-1]}, ".png")
    with pytest.raises(UsageError, match="--pixel-range=0,1020 suits"):
        load_dataset(tmp_path)
    assert len(load_dataset(tmp_path, DataOptions(pixel_range="0,1020")).train.images([0]).unique()) == 256
    with pytest.raises(UsageError, match="--pixel-range must be"):
        DataOptions(pixel_range="5,1")


COLOURS = np.stack([RAMP, RAMP.T, 255 - RAMP], axis=2)
TWELVE_BITS = DataOptions(pixel_range=(0, 4095))


def read(file, options, channels=1):
    images, failures = load_images([file], (channels, 16, 16), options)
    return failures[file] if failures else images[0].permute(1, 2, 0).squeeze().tolist()


def test_colour_of_twelve_bits_in_sixteen(tmp_path, write):
    for name, levels in {"train/a/1.png": COLOURS, "test/a/2.png": 255 - COLOURS}.items():
        write(imagecodecs.png_encode((levels * 4095 / 255).round().astype("uint16")), name)
    train = load_dataset(tmp_path).train
    assert train.pixel_range == (0, 4095)
    assert train.images([0])[0].permute(1, 2, 0).tolist() == COLOURS.tolist()


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_pil_image_that_may_have_lost_its_low_bits_is_refused(write, is_loaded):
    image = Image.open(write(imagecodecs.png_encode((COLOURS * 16).astype("uint16")), "1.png"))
    if is_loaded:
        image.load()
    with pytest.raises(UsageError, match="Pass its file"):
        next(pixel_batches([image], (3, 16, 16), TWELVE_BITS))
    (pixels,) = next(pixel_batches([COLOURS.astype("uint8")], (3, 16, 16), TWELVE_BITS))
    assert pixels.permute(1, 2, 0).tolist() == COLOURS.tolist()


def test_without_a_range_an_image_keeps_that_of_its_type_unless_that_makes_it_black(tmp_path):
    save(tmp_path, {"full": (RAMP * 257).astype("uint16"), "dark": (RAMP * 16).astype("uint16")})
    assert read(tmp_path / "full.tif", DataOptions()) == RAMP.tolist()
    assert "almost black" in read(tmp_path / "dark.tif", DataOptions())
    assert read(tmp_path / "dark.tif", DataOptions(literal=True)) == (RAMP * 16 / 257).round().tolist()


@pytest.mark.parametrize("dtype", ["int16", "uint16", "int32", "float32"])
@pytest.mark.parametrize("byteorder", "<>")
def test_a_compressed_tiff_of_either_byte_order(tmp_path, dtype, byteorder):
    tifffile.imwrite(
        file := tmp_path / "1.tif", (RAMP * 4).astype(dtype), byteorder=byteorder, compression="zlib"
    )
    assert read(file, DataOptions(pixel_range=(0, 1020))) == RAMP.tolist()


def test_a_tiff_in_which_white_is_zero(tmp_path):
    tifffile.imwrite(file := tmp_path / "1.tif", (RAMP * 257).astype("uint16"), photometric="miniswhite")
    assert read(file, DataOptions()) == (255 - RAMP).tolist()
    with pytest.raises(UsageError, match="Pass its file"):
        next(pixel_batches([Image.open(file)], (1, 16, 16), DataOptions()))


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_tiff_with_a_deep_plane_for_each_colour(tmp_path, compression):
    planes = (COLOURS * 4095 / 255).round().astype("uint16").transpose(2, 0, 1)
    tifffile.imwrite(
        file := tmp_path / "1.tif", planes, photometric="rgb", planarconfig=2, compression=compression
    )
    assert read(file, TWELVE_BITS, channels=3) == COLOURS.tolist()


def test_an_imagej_file_of_three_channels_is_refused(tmp_path):
    planes = COLOURS.astype("uint16").transpose(2, 0, 1)
    tifffile.imwrite(file := tmp_path / "1.tif", planes, imagej=True, metadata={"axes": "CYX"})
    assert "3 pages" in read(file, TWELVE_BITS, channels=3)


def test_a_deep_tiff_is_turned_upright(tmp_path):
    Image.fromarray((RAMP * 257).astype("uint16")).save(tmp_path / "1.tif", tiffinfo={274: 6})
    assert read(tmp_path / "1.tif", DataOptions()) == np.rot90(RAMP, -1).tolist()
