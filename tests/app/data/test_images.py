import struct
import threading

import numpy as np
import pytest
from PIL import ExifTags, Image, TiffImagePlugin

from hcapsnet.data import DataOptions, find_images, load_images, opening
from hcapsnet.data.images import choose_shape
from hcapsnet.errors import UsageError

PLAIN, STRETCHED = DataOptions(), DataOptions(stretch=True)


def palette(**info):
    image = Image.new("P", (5, 7), 1)
    image.putpalette([0, 0, 0, 200, 100, 50])
    image.info.update(info)
    return image


MODES = {
    "rgb.webp": (Image.new("RGB", (300, 20), (200, 100, 50)), (200, 100, 50)),
    "large.JPEG": (Image.new("RGB", (900, 700), (200, 100, 50)), (200, 100, 50)),
    "grey.bmp": (Image.new("L", (1, 1), 77), (77, 77, 77)),
    "bilevel.png": (Image.new("1", (9, 9), 1), (255, 255, 255)),
    "palette.gif": (palette(), (200, 100, 50)),
    "transparent-palette.png": (palette(transparency=1), (255, 255, 255)),
    "alpha.png": (Image.new("RGBA", (9, 9), (200, 0, 0, 128)), (227, 127, 127)),
    "grey-alpha.png": (Image.new("LA", (9, 9), (30, 0)), (255, 255, 255)),
    "cmyk.jpg": (Image.new("CMYK", (9, 9), (0, 255, 255, 0)), (255, 0, 0)),
    "16-bit.png": (Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)), (100, 100, 100)),
    "16-bit.TIF": (Image.fromarray(np.full((9, 9), 100 * 257, ">u2")), (100, 100, 100)),
    "float.tiff": (Image.new("F", (9, 9), 0.2), (51, 51, 51)),
}


@pytest.mark.parametrize("name", MODES)
def test_every_mode_keeps_its_colour(tmp_path, name):
    image, colour = MODES[name]
    image.save(tmp_path / name)
    images, failures = load_images(find_images([tmp_path]), (3, 4, 6), STRETCHED)
    assert (failures, images.shape) == ({}, (1, 3, 4, 6))
    lossy = name.lower().endswith((".jpg", ".jpeg", ".webp"))
    assert np.abs(images[0].permute(1, 2, 0).numpy() - np.array(colour)).max() <= (3 if lossy else 0)


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png", "photo.tif"])
def test_exif_rotation_is_applied(tmp_path, name):
    image = Image.new("L", (64, 32))
    image.paste(255, (0, 0, 32, 32))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # a quarter turn clockwise brings the left half to the top
    image.save(tmp_path / name, exif=exif)
    pixels = load_images([tmp_path / name], (1, 8, 8), STRETCHED)[0][0, 0]
    assert pixels[:3].min() > 250 and pixels[5:].max() < 5


def test_unreadable_files_are_reported_and_the_rest_kept_in_order(tmp_path, pictures, write):
    pictures("1.png", "2.png")
    Image.effect_noise((64, 64), 50).save(tmp_path / "cut.jpg")
    write((tmp_path / "cut.jpg").read_bytes()[:900], "cut.jpg")
    write("not a picture", "text.jpg")
    paths = [tmp_path / name for name in ("2.png", "cut.jpg", "text.jpg", "absent.jpg", "1.png")]
    images, failures = load_images(paths, (3, 8, 8), PLAIN)
    assert images[:, 0, 0, 0].tolist() == [2, 1]
    assert list(failures) == paths[1:4]
    for why, expected in zip(failures.values(), ["truncated", "not an image", "No such file"], strict=True):
        assert expected in why


def test_finding_images_passes_over_strays_and_loops(tmp_path, pictures, write):
    pictures("a/2.PNG", "a/b/1.jpg", "a/.cache/3.png", "a/__MACOSX/4.png", "elsewhere/5.png")
    for stray in ("a/Thumbs.db", "a/._2.PNG", "a/notes.txt", "empty/notes.txt"):
        write("stray", stray)
    (tmp_path / "a/b/loop").symlink_to(tmp_path / "a")
    (tmp_path / "a/link").symlink_to(tmp_path / "elsewhere")
    assert [path.name for path in find_images([tmp_path / "a"])] == ["2.PNG", "1.jpg", "5.png"]
    with pytest.raises(UsageError, match="empty holds no images"):
        find_images([tmp_path / "empty"])
    with pytest.raises(UsageError, match="absent does not exist"):
        find_images([tmp_path / "absent"])


@pytest.mark.parametrize(
    ("images", "side", "shape"),
    [
        ([("L", 20, 10), ("I;16", 20, 10)], None, (1, 10, 20)),
        ([("L", 20, 10), ("RGB", 20, 10)], None, (3, 10, 20)),
        ([("L", 20, 10), ("L", 10, 20)], None, (1, 64, 64)),
        ([("RGB", 500, 500)], None, (3, 64, 64)),
        ([("RGB", 20, 10)], 224, (3, 224, 224)),
    ],
)
def test_the_shape_follows_the_images(tmp_path, images, side, shape):
    for number, (mode, *size) in enumerate(images):
        Image.new(mode, size).save(tmp_path / f"{number}.png")
    assert choose_shape(find_images([tmp_path]), side) == shape


def jpeg_of_size(path, width, height):
    """A flat grey JPEG. With optimal codes each block is two zero bits, so any size is quickly written."""
    Image.new("L", (8, 8), 128).save(path, optimize=True)
    content = path.read_bytes()
    size_at, scan_at = content.index(b"\xff\xc0") + 5, content.index(b"\xff\xda") + 10
    size = height.to_bytes(2, "big") + width.to_bytes(2, "big")
    blocks = bytes(width * height // 256 + 1)
    path.write_bytes(content[:size_at] + size + content[size_at + 4 : scan_at] + blocks + b"\xff\xd9")
    return path


@pytest.mark.filterwarnings("error")
def test_a_phones_200_megapixels_are_read_and_the_limits_are_named(tmp_path):
    phone = jpeg_of_size(tmp_path / "phone.jpg", 16320, 12240)
    larger = jpeg_of_size(tmp_path / "larger.jpg", 24000, 24000)
    (other := tmp_path / "large.pbm").write_bytes(b"P4 16320 12240 ")
    images, failures = load_images([phone, larger, other], choose_shape([phone], None), STRETCHED)
    assert (images.shape, images.unique().tolist()) == ((1, 1, 64, 64), [128])
    assert "500 megapixels for a JPEG" in failures[larger] and "178 megapixels" in failures[other]


def read(path, shape=(1, 8, 8), **options):
    images, failures = load_images([path], shape, DataOptions(**options))
    return failures[path] if failures else images[0, 0].numpy()


@pytest.mark.parametrize(("size", "rows", "columns"), [((40, 10), 2, 8), ((10, 40), 8, 2), ((900, 1), 1, 8)])
def test_an_image_keeps_its_proportions(tmp_path, size, rows, columns):
    Image.new("L", size, 200).save(file := tmp_path / "1.png")
    filled = read(file) == 200
    assert (filled.any(axis=1).sum(), filled.any(axis=0).sum()) == (rows, columns)
    assert (read(file, stretch=True) == 200).all()


@pytest.mark.parametrize(("ink", "ground"), [(255, 0), (0, 255)])
def test_a_shape_on_a_transparent_ground_stays_visible(tmp_path, ink, ground):
    image = Image.new("RGBA", (8, 8))
    image.paste((ink, ink, ink, 255), (0, 0, 4, 8))
    image.save(file := tmp_path / "1.png")
    assert read(file)[0].tolist() == [ink] * 4 + [ground] * 4
    assert read(file, literal=True)[0, -1] == 255


@pytest.mark.parametrize("name", ["stack.tif", "film.gif", "film.png", "film.webp"])
def test_several_frames_are_refused(tmp_path, name):
    first, *rest = (Image.new("L", (8, 8), level) for level in (0, 100, 200))
    first.save(file := tmp_path / name, save_all=True, append_images=rest)
    assert "3 pages or frames" in read(file)
    assert read(file, literal=True).max() < 5


def test_a_tiffs_thumbnail_is_no_page_but_a_fourth_band_is_refused(tmp_path):
    with TiffImagePlugin.AppendingTiffWriter(file := tmp_path / "1.tif", new=True) as pages:
        for side, kind in ((8, 0), (2, 1)):
            Image.new("L", (side, side), 10 * side).save(pages, "TIFF", tiffinfo={254: kind})
            pages.newFrame()
    assert (read(file) == 80).all()
    Image.new("RGBX", (8, 8)).save(file)
    assert "4 channels" in read(file)


def test_a_mistyped_exif_tag_does_not_stop_a_rotation(tmp_path):
    image = Image.new("L", (16, 16))
    image.paste(255, (0, 0, 8, 16))
    tags = struct.pack("<2HIHH", 274, 3, 1, 6, 0) + struct.pack("<2HI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    image.save(file := tmp_path / "1.jpg", exif=exif)
    assert read(file)[:3].min() > 250 and read(file)[5:].max() < 5


@pytest.mark.parametrize("kind", ["EPS", "ICO"])
def test_only_the_listed_formats_are_opened(tmp_path, kind):
    Image.new("RGB", (16, 16)).save(file := tmp_path / "1.jpg", kind)
    assert read(file) == "not an image in a format that can be read"


def test_images_are_found_by_their_content_and_other_files_are_counted(tmp_path, write, caplog):
    for name in ("1", "2.jpg_large", "3.JPG"):
        Image.new("L", (8, 8)).save(tmp_path / name, "JPEG")
    write("scan", "4.dcm")
    assert [path.name for path in find_images([tmp_path])] == ["1", "2.jpg_large", "3.JPG"]
    assert "1 file in no known image format: 4.dcm" in caplog.text


@pytest.mark.parametrize("progressive", [False, True])
def test_a_large_image_that_is_decoded_whole_keeps_other_large_ones_waiting(
    tmp_path, monkeypatch, progressive
):
    monkeypatch.setattr(opening, "_LARGE_PIXELS", 100)
    monkeypatch.setattr(opening, "_LARGE_IMAGES", turn := threading.Lock())
    Image.new("L", (16, 16)).save(tmp_path / "1.jpg", progressive=progressive)
    with open(tmp_path / "1.jpg", "rb") as file, opening.opened(file):
        assert turn.locked() == progressive
