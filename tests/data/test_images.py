import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from flatgrad.data.image_files import find_images, is_image
from flatgrad.data.image_folder import ImageFolder
from flatgrad.data.images import read_image, typical_levels, typical_shape
from flatgrad.errors import DataError, FormatError


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_photo_is_turned_upright(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn it clockwise to view it
    Image.fromarray(np.array([[1, 2, 3], [4, 5, 6]], np.uint8)).save(tmp_path / name, exif=exif)
    assert read_image(tmp_path / name, (1, 3, 2)).tolist() == [[[4, 1], [5, 2], [6, 3]]]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
@pytest.mark.parametrize(("orientation", "shape"), [(3, (1, 4, 6)), (6, (1, 6, 4))])
def test_the_usual_size_is_that_of_upright_photos(tmp_path, name, orientation, shape):
    exif = Image.Exif()
    exif[0x0112] = orientation  # 3 is half a turn, and 6 a quarter
    Image.new("L", (6, 4)).save(tmp_path / name, exif=exif)
    assert typical_shape([tmp_path / name]) == shape


def test_a_drawing_on_a_transparent_ground_stays_visible(tmp_path):
    Image.fromarray(np.array([[[0, 0, 0, 255], [0, 0, 0, 0]]], np.uint8)).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png", (1, 1, 2)).tolist() == [[[0, 255]]]


def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path):
    Image.fromarray(np.array([[0, 32768, 65535]], np.uint16)).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png", (1, 1, 3)).tolist() == [[[0, 128, 255]]]


def test_large_colour_images_shrink_in_proportion(tmp_path):
    Image.new("RGB", (400, 200), (10, 20, 30)).save(tmp_path / "a.bmp")
    images = find_images(tmp_path)
    assert typical_shape(images) == (3, 32, 64)
    assert read_image(images[0], (3, 32, 64))[:, 5, 5].tolist() == [10, 20, 30]


def test_linked_folders_are_classes_and_loose_images_are_refused(tmp_path):
    for folder in ("store/deep", "data"):
        (tmp_path / folder).mkdir(parents=True)
    Image.new("L", (2, 2)).save(tmp_path / "store/deep/a.png")
    root = tmp_path / "data"
    (root / "cat").symlink_to(tmp_path / "store")
    (tmp_path / "store/back").symlink_to(root)
    assert ImageFolder(root).class_names == ["cat"]
    Image.new("L", (2, 2)).save(root / "loose.png")
    with pytest.raises(DataError, match=r"'loose\.png' is in none"):
        list(ImageFolder(root))


@pytest.mark.parametrize("kind", ["EPS", "ICO", "PCX", "TGA", "SGI"])
def test_other_formats_are_not_decoded_whatever_the_file_is_called(tmp_path, kind):
    Image.new("RGB", (16, 16), "red").save(path := tmp_path / "a.png", format=kind)
    for read in (lambda: read_image(path, (3, 2, 2)), lambda: typical_shape([path])):
        with pytest.raises(FormatError, match=r"a\.png.*format is unknown.*PNG, JPEG"):
            read()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "MPO", "BMP", "GIF", "TIFF", "WEBP", "PPM"])
def test_a_listed_format_is_decoded_under_another_ones_name(tmp_path, kind):
    white = Image.new("RGB", (8, 8), "white")
    white.save(
        path := tmp_path / "a.jpg", kind, **{"save_all": True, "append_images": [white]} if kind == "MPO" else {}
    )
    assert read_image(path, (1, 1, 2)).tolist() == [[[255, 255]]]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_every_orientation_is_pillows(tmp_path, orientation, dtype):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.arange(6, dtype=dtype).reshape(2, 3)).save(path := tmp_path / "a.png", exif=exif)
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    assert read_image(path, (1, *expected.shape), levels={"integer": (0, 255)})[0].tolist() == expected.tolist()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_faulty_exif_data_does_not_stop_sound_pixels(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112], exif[0x011A] = 6, 72.0
    whole, rng = exif.tobytes(), np.random.default_rng(0)
    faulty = [whole[:end] for end in range(7, len(whole), 3)]
    faulty += [whole[:at] + rng.bytes(1) + whole[at + 1 :] for at in range(6, len(whole))]
    for data in faulty:
        Image.new("L", (4, 4), 255).save(path := tmp_path / f"a.{suffix}", exif=data)
        assert read_image(path, typical_shape([path])).min() == 255


def colour_png(values):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def colour_tiff(values, deflated=False):
    data = values.astype("<u2").tobytes()
    data = zlib.compress(data) if deflated else data
    tags = {256: values.shape[1], 257: len(values), 258: 16, 259: 8 if deflated else 1, 262: 2, 273: 8, 277: 3}
    entries = [struct.pack("<HHII", tag, 4, 1, value) for tag, value in (tags | {279: len(data)}).items()]
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", 8) + b"".join(entries) + bytes(4)


@pytest.mark.parametrize("encoded", [colour_png, colour_tiff, lambda values: colour_tiff(values, deflated=True)])
def test_sixteen_bit_colour_keeps_its_low_bits(tmp_path, encoded):
    values = np.linspace(3, 1000, 18).astype(int).reshape(2, 3, 3)
    (path := tmp_path / "a.img").write_bytes(encoded(values))
    levels = typical_levels([path])
    assert levels == {"integer": [0, 1023]}
    expected = values * 255 / 1023
    np.testing.assert_allclose(read_image(path, (3, 2, 3), levels=levels), np.moveaxis(expected, -1, 0), rtol=1e-6)
    np.testing.assert_allclose(read_image(path, (1, 2, 3), levels=levels)[0], expected @ [0.299, 0.587, 0.114], 1e-5)


def test_floats_go_by_convention_where_no_levels_are_known(tmp_path):
    for top in (1, 255):
        Image.fromarray(np.array([[np.nan, 0.2, 1]], np.float32) * top).save(tmp_path / "a.tif")
        assert read_image(tmp_path / "a.tif", (1, 1, 3)).tolist() == [[[0, 51, 255]]]


def test_a_large_jpeg_shrinks_as_if_it_were_decoded_whole(tmp_path):
    smooth = Image.fromarray(np.random.default_rng(0).integers(256, size=(5, 7), dtype=np.uint8))
    smooth.resize((701, 499), Image.Resampling.BICUBIC).save(path := tmp_path / "a.jpg")
    with Image.open(path) as image:
        expected = np.asarray(image.resize((16, 12), Image.Resampling.BILINEAR))
    np.testing.assert_allclose(read_image(path, (1, 12, 16))[0].astype(int), expected, atol=2)


def test_an_image_is_known_by_its_content(tmp_path):
    kinds = ["BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP"]
    for kind in kinds:
        Image.new("RGB", (2, 2)).save(tmp_path / f"{kind}.front", kind)
    assert [path.stem for path in find_images(tmp_path)] == kinds
    for text in ("BMI,age\n20,30\n", "P1 P2 P3\n1 2 3\n"):
        (tmp_path / "table").write_text(text)
        assert not is_image(tmp_path / "table")


def test_a_folder_is_read_once_however_many_links_lead_to_it(tmp_path):
    for level in range(13):
        (tmp_path / str(level)).mkdir()
    for level in range(12):
        for name in "abcdef":
            (tmp_path / str(level) / name).symlink_to(tmp_path / str(level + 1))
    Image.new("L", (2, 2)).save(tmp_path / "12/a.png")
    assert len(find_images(tmp_path / "0")) == 6  # once for each class
