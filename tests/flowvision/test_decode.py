import io
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from flowvision.datasets import default_loader
from flowvision.datasets.decode import decode
from tests.flowvision.pictures import by_pillow, pixels, save

SHARED = Path(__file__).parents[3] / "shared/data/images"
shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared/data/images")

# How each EXIF orientation stores an upright image, from the standard's table of where row 0 and column 0 lie.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def test_default_loader_gives_an_rgb_image_that_can_be_drawn_on(tmp_path):
    image = default_loader(save(tmp_path / "a.png", pixels(0)))
    assert (image.mode, image.size) == ("RGB", (20, 12))
    assert_array_equal(image, pixels(0))
    image.putpixel((0, 0), (1, 2, 3))
    assert image.getpixel((0, 0)) == (1, 2, 3)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize(
    ("ending", "options"),
    [
        ("jpg", {"quality": 100, "subsampling": 0}),
        ("png", {}),
        ("webp", {"lossless": True}),
        ("tiff", {}),
        ("tiff", {"compression": "tiff_lzw"}),
    ],
)
def test_every_orientation_loads_upright_and_only_once(tmp_path, orientation, ending, options):
    path = save(tmp_path / f"a.{ending}", STORED[orientation](pixels(0)), exif=exif(orientation), **options)
    upright = ImageOps.exif_transpose(default_loader(path))  # Scripts for torchvision do this themselves.
    np.testing.assert_allclose(np.asarray(upright, int), pixels(0), atol=5 if ending == "jpg" else 0)
    assert decode(path).flags.c_contiguous


def test_grey_deep_and_cmyk_images_are_turned_too(tmp_path):
    deep = pixels(0)[..., 0].astype(np.uint16) * 257
    assert_array_equal(decode(save(tmp_path / "a.png", np.rot90(deep), exif=exif(6)))[..., 1], deep // 257)
    for mode in ("L", "CMYK"):
        Image.fromarray(pixels(0)).convert(mode).save(path := tmp_path / "a.jpg", exif=exif(8))
        assert_array_equal(decode(path), np.rot90(by_pillow(path)))


@pytest.mark.parametrize("tags", [b"", exif(1), exif(3)])
@pytest.mark.parametrize("xmp", [b"<x:xmpmeta/>", b'<rdf:Description tiff:Orientation="6"/>'])
def test_a_jpeg_is_turned_by_its_exif_and_else_by_its_xmp(tmp_path, tags, xmp):
    with Image.open(path := save(tmp_path / "a.jpg", pixels(0), exif=tags, xmp=xmp)) as image:
        assert_array_equal(decode(path), ImageOps.exif_transpose(image))
    assert decode(path).shape[0] == (20 if b"6" in xmp and not tags else 12)


@pytest.mark.parametrize("tags", [exif(0), exif(9), b"Exif\0\0nonsense, and no TIFF header"])
@pytest.mark.parametrize("ending", ["jpg", "png"])
def test_meaningless_exif_is_ignored(tmp_path, tags, ending):
    plain = decode(save(tmp_path / f"plain.{ending}", pixels(0)))
    assert_array_equal(decode(save(tmp_path / f"a.{ending}", pixels(0), exif=tags)), plain)


@settings(max_examples=60)
@given(
    height=st.integers(1, 70),
    width=st.integers(1, 70),
    mode=st.sampled_from(["RGB", "L", "CMYK"]),
    options=st.fixed_dictionaries(
        {
            "quality": st.integers(5, 100),
            "subsampling": st.integers(0, 2),
            "progressive": st.booleans(),
            "comment": st.binary(max_size=9),
        }
    ),
)
def test_a_jpeg_has_pillows_pixels(tmp_path_factory, height, width, mode, options):
    path = tmp_path_factory.getbasetemp() / "any.jpg"
    Image.fromarray(pixels(height, height, width)).convert(mode).save(path, **options)
    assert_array_equal(decode(path), by_pillow(path))


def test_an_ordinary_jpeg_is_not_left_to_pillow(tmp_path, monkeypatch):
    expected = by_pillow(path := save(tmp_path / "a.jpg", pixels(0)))
    monkeypatch.delattr(Image, "open")
    assert_array_equal(decode(path), expected)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data + b"a video that the phone appended",
        lambda data: data.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
        lambda data: data.replace(b"\xff\xe1", b"\xff\xff\xe1", 1),
        lambda data: data[:-2] + b"\0" * 40 + data[-2:],
    ],
)
def test_harmless_flaws_in_a_jpeg_change_nothing(tmp_path, spoil):
    expected = decode(path := save(tmp_path / "a.jpg", pixels(0), exif=exif(6)))
    path.write_bytes(spoil(path.read_bytes()))
    assert_array_equal(decode(path), expected)


@pytest.mark.parametrize("ending", ["png", "tiff"])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA"])
def test_any_mode_becomes_rgb(tmp_path, mode, ending):
    image = Image.fromarray(np.dstack([pixels(0), pixels(1)[..., 0]]))
    image = image.convert(mode) if "A" in mode else image.convert("RGB").convert(mode)
    image.save(path := tmp_path / f"a.{ending}")
    assert_array_equal(decode(path), image.convert("RGB"))


def test_a_palette_with_transparency_loads_without_a_warning(tmp_path):
    image = Image.fromarray(pixels(0)).convert("P")
    image.save(tmp_path / "a.png", transparency=bytes(range(200)))
    assert_array_equal(decode(tmp_path / "a.png"), image.convert("RGB"))


@pytest.mark.parametrize(("ending", "order"), [("png", "<"), ("pgm", "<"), ("tiff", "<"), ("tiff", ">")])
def test_sixteen_bits_are_scaled(tmp_path, ending, order):
    ramp = np.arange(256).reshape(16, 16)
    deep = (ramp * 257).astype(np.int32 if ending == "pgm" else f"{order}u2")
    assert_array_equal(decode(save(tmp_path / f"a.{ending}", deep)), np.dstack([ramp] * 3))


def test_floats_are_scaled_and_values_with_no_known_white_are_refused(tmp_path):
    assert decode(save(tmp_path / "a.tiff", np.float32([[0, 0.2, 1]])))[0, :, 0].tolist() == [0, 51, 255]
    assert decode(save(tmp_path / "a.tiff", np.int32([[0, 200]])))[0, :, 0].tolist() == [0, 200]
    for values in np.float32([[0, 300]]), np.float32([[0, np.nan]]), np.int32([[-1000, 5]]), np.int32([[256]]):
        with pytest.raises(OSError, match=r"a\.tiff: expected values from 0 to"):
            decode(save(tmp_path / "a.tiff", values))


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_an_animated_file_gives_its_first_frame_whatever_its_name(tmp_path, kind):
    first, second = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    first.save(tmp_path / "a.jpg", kind, save_all=True, append_images=[second], lossless=True)
    np.testing.assert_allclose(decode(tmp_path / "a.jpg").astype(int), first, atol=2)


def test_a_jpeg_named_png_loads(tmp_path):
    path = save(tmp_path / "a.png", pixels(0), format="JPEG")
    assert_array_equal(decode(path), by_pillow(path))


@pytest.mark.parametrize(("content", "cause"), [(b"", "an empty file"), (b"<html>404</html>", "no known image format")])
def test_what_is_no_image_is_named(tmp_path, content, cause):
    (path := tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(UnidentifiedImageError, match=f"{re.escape(str(path))}: .*{cause}"):
        decode(path)


@pytest.mark.parametrize("kept", [0.01, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("ending", ["jpg", "png", "webp", "bmp", "ppm"])
def test_a_cut_file_is_named(tmp_path, ending, kept):
    data = (path := save(tmp_path / f"a.{ending}", pixels(0, 64, 64))).read_bytes()
    path.write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(OSError, match=re.escape(str(path))):
        decode(path)


def test_pillows_switch_for_cut_files_works(tmp_path, monkeypatch):
    whole = decode(path := save(tmp_path / "a.jpg", pixels(0, 64, 64)))
    path.write_bytes(path.read_bytes()[:-500])
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert_array_equal(decode(path)[:8], whole[:8])


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@settings(max_examples=150)
@given(kind=st.sampled_from(["JPEG", "PNG"]), at=st.floats(0, 1, exclude_max=True), byte=st.integers(0, 255))
def test_a_damaged_file_gives_an_image_or_its_name(tmp_path_factory, kind, at, byte):
    Image.fromarray(pixels(0)).save(buffer := io.BytesIO(), kind, exif=exif(6))
    data = bytearray(buffer.getvalue())
    data[int(at * len(data))] = byte
    (path := tmp_path_factory.getbasetemp() / "damaged").write_bytes(data)
    try:
        assert decode(path).shape[2] == 3
    except OSError as error:
        assert str(path) in str(error)


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    jpeg, png = (bytearray(save(tmp_path / name, pixels(0)).read_bytes()) for name in ("a.jpg", "a.png"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60_000, 60_000)
    struct.pack_into(">II", png, 16, 60_000, 60_000)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    for data in jpeg, png:
        (tmp_path / "huge").write_bytes(data)
        with pytest.raises(OSError, match="huge: it has more than the limit of 178,956,970 pixels"):
            decode(tmp_path / "huge")


def test_the_limit_follows_pillows_setting(tmp_path, monkeypatch):
    path = save(tmp_path / "a.jpg", pixels(0))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 119)
    with pytest.raises(OSError, match="limit of 238 pixels"):
        decode(path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    assert decode(path).shape == (12, 20, 3)


@shared
@pytest.mark.filterwarnings("ignore:Palette images")
def test_real_files_have_pillows_pixels():
    paths = [path for path in SHARED.iterdir() if path.name not in ("Landscape_6.jpg", "basn0g16.png")]
    assert len(paths) > 10
    for path in paths:
        assert_array_equal(decode(path), by_pillow(path), path.name)


@shared
def test_real_turned_and_deep_files():
    turned, upright = decode(SHARED / "Landscape_6.jpg"), decode(SHARED / "Landscape_1.jpg")
    assert np.abs(turned.astype(int) - upright).mean() < 5
    with Image.open(SHARED / "basn0g16.png") as deep:
        np.testing.assert_allclose(decode(SHARED / "basn0g16.png")[..., 0], np.asarray(deep) / 257, atol=1)


def outcome(path, rows, *rows_read):
    try:
        return decode(path, *rows_read)[rows].tobytes()
    except OSError:
        return None


@settings(max_examples=400, deadline=None, derandomize=True)
@given(
    st.integers(1, 120),
    st.tuples(st.integers(0, 119), st.integers(0, 119)),
    st.sampled_from(["RGB", "L"]),
    st.sampled_from([{}, {"progressive": True}, {"exif": exif(1)}, {"exif": exif(3)}])
    | st.dictionaries(st.sampled_from(["restart_marker_rows", "restart_marker_blocks"]), st.integers(1, 7), max_size=1),
    st.integers(0, 2),
    st.sampled_from(["sound", "sound", "cut", "changed"]),
    st.floats(0.3, 0.99),
)
def test_some_rows_of_a_jpeg_are_those_of_the_whole(
    tmp_path_factory, height, ends, mode, options, sampling, harm, where
):
    path = tmp_path_factory.getbasetemp() / "part.jpg"
    top, bottom = sorted(end % height for end in ends)
    rows = range(top, bottom + 1)
    Image.fromarray(pixels(height, height, 37)).convert(mode).save(path, subsampling=sampling, quality=95, **options)
    data = bytearray(path.read_bytes())
    at = int(where * len(data))
    data[at:] = {"sound": data[at:], "cut": b"", "changed": bytes([data[at] ^ 0x5A]) + data[at + 1 :]}[harm]
    path.write_bytes(data)
    assert outcome(path, rows, lambda size: rows) == outcome(path, rows)


@pytest.mark.parametrize(("options", "first"), [({}, 0), ({"restart_marker_rows": 1}, 32)])
def test_decoding_leaves_out_rows_that_are_not_read(tmp_path, monkeypatch, options, first):
    path = save(tmp_path / "a.jpg", pixels(0, 200, 30), **options)
    monkeypatch.setattr(np, "empty", np.zeros)
    part = decode(path, lambda size: range(40, size[0] // 4))
    assert_array_equal(part[40:50], by_pillow(path)[40:50])
    assert part.shape == (200, 30, 3)
    assert part.any((1, 2)).nonzero()[0].tolist() == list(range(first, 52))
