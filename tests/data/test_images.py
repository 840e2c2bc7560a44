import numpy as np
import pytest
from PIL import Image

from flatgrad.data.image_files import find_images
from flatgrad.data.image_folder import ImageFolder
from flatgrad.data.images import read_image, typical_shape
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
