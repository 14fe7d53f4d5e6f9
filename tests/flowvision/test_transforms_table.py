"""What must hold for every transform."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import flowcore as flow
from flowvision import transforms as T
from flowvision import utils
from flowvision.transforms.base import Transform
from tests.conftest import need
from tests.flowvision import strict_cupy
from tests.flowvision.transform_table import TABLE, floats, noise, on_batch, on_each, picture, streams

every_row = pytest.mark.parametrize("row", TABLE.values(), ids=TABLE)
MOVING = {name: row for name, row in TABLE.items() if row.moves}
moving_rows = pytest.mark.parametrize("row", MOVING.values(), ids=MOVING)


def same(got, wanted):
    np.testing.assert_array_equal(got, wanted, strict=True)


def pixels_of(result):
    return np.atleast_3d(result) if isinstance(result, Image.Image) else result


def test_the_table_has_every_transform():
    public = {name for name, value in vars(T).items() if isinstance(value, type) and issubclass(value, Transform)}
    assert public - {name.split()[0] for name in TABLE} == {"ToPILImage", "MixUp", "CutMix"}


@every_row
@settings(max_examples=5)
@given(st.integers(8, 30), st.integers(8, 30), st.sampled_from([1, 3]), st.integers(0, 1000))
def test_a_batch_is_its_images_stacked(row, height, width, channels, seed):
    transform, batch = row.make(T), noise(12, height + 4, width + 8, channels, seed=seed)
    batch.flags.writeable = False
    assert T.takes_batches(transform)
    whole = on_batch(transform, batch, seed)
    assert whole.flags.c_contiguous
    same(np.stack(on_each(transform, batch, seed)), whole)
    same(np.stack([pixels_of(result) for result in on_each(transform, list(map(picture, batch)), seed)]), whole)
    with streams(len(batch), seed).active():
        same(T.apply_to_each(transform, batch.__getitem__, len(batch)), whole)
    if row.floats:
        batch = floats(batch)
        batch.flags.writeable = False
        same(np.stack(on_each(transform, batch, seed)), on_batch(transform, batch, seed))


@every_row
def test_large_images_are_the_same_as_arrays_and_as_pil_images(row):
    transform, batch = row.make(T), noise(3, 131, 150, 3)
    same(
        np.stack([pixels_of(result) for result in on_each(transform, list(map(picture, batch)))]),
        on_batch(transform, batch),
    )


@every_row
def test_memory_order_does_not_matter(row):
    batch = noise(6, 20, 24, 3)
    planar = np.ascontiguousarray(batch.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
    backwards = batch[::-1, ::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1, ::-1]
    for view in (planar, backwards):
        same(on_batch(row.make(T), view), on_batch(row.make(T), batch))


@every_row
def test_each_image_has_its_own_draw(row):
    transform = row.make(T)
    results = on_batch(transform, noise(1, 20, 24, 3).repeat(16, 0))
    assert (results != results[0]).any() == (transform.columns > 0)


@every_row
def test_a_result_has_the_form_of_its_input(row):
    transform, batch = pickle.loads(pickle.dumps(row.make(T))), noise(4, 20, 24, 3)
    expected = on_batch(transform, batch)
    tensor = on_batch(transform, flow.as_tensor(batch))
    assert isinstance(tensor, flow.Tensor)
    same(tensor.numpy(), expected)
    assert isinstance(transform(picture(batch[0])), Image.Image) == (expected.dtype == np.uint8)
    if row.floats:
        for dtype in (np.float16, np.float32, np.float64):
            result = on_batch(transform, floats(batch).astype(dtype))
            assert (result.dtype, result.shape) == (dtype, floats(expected).shape)


@moving_rows
@pytest.mark.parametrize("dtype", [np.uint8, np.int64, bool])
def test_a_mask_moves_with_its_image(row, dtype):
    batch = noise(8, 20, 24, 1) // (128 if dtype is bool else 1)
    images, masks = on_batch(row.make(T), batch, mask=batch[..., 0].astype(dtype))
    same(masks, images[..., 0].astype(dtype))


@every_row
def test_a_mask_keeps_its_labels(row):
    image, mask = picture(noise(20, 24, 3)), picture(noise(20, 24, 1) // 128 * 7).convert("P")
    for seed in range(4):
        with streams(1, seed).active():
            moved, moved_mask = row.make(T)(image, mask=mask)
        same(pixels_of(moved), pixels_of(on_each(row.make(T), [image], seed)[0]))
        assert set(np.unique(moved_mask)) <= {0, 7}
        assert np.shape(moved_mask) == (moved.size[::-1] if isinstance(moved, Image.Image) else moved.shape[1:])


@moving_rows
@pytest.mark.parametrize("mode", ["RGBA", "LA", "CMYK", "P", "1", "I", "F"])
def test_moving_pixels_works_in_every_mode(row, mode):
    grey = picture(noise(20, 24, 1) // (128 if mode == "1" else 1) * (255 if mode == "1" else 1))
    image, moved_grey = grey.convert(mode), on_each(row.make(T), [grey], 3)[0]
    if mode == "P":
        image.putpalette(noise(768).tobytes())
    (moved,) = on_each(row.make(T), [image], 3)
    assert (moved.mode, moved.getpalette()) == (mode, image.getpalette())
    shown = np.asarray(moved_grey) > 0  # The fill is zero in every band.
    same(np.asarray(moved)[shown], np.asarray(moved_grey.convert(mode))[shown])


@every_row
@pytest.mark.parametrize("mode", ["RGBA", "LA", "CMYK", "P", "1", "I;16", "I", "F"])
def test_a_mode_is_handled_or_refused_by_name(row, mode):
    image = Image.new("L", (24, 20), 255).convert(mode)
    try:
        results = on_each(row.make(T), [image] * 4)
    except ValueError as error:
        assert mode in str(error)
        assert "first" in str(error)
    else:
        assert all(np.asarray(result).size for result in results)


def test_a_pool_builds_one_batch_from_images_of_any_size():
    images = [noise(90 + row % 6 * 9, 100, 3, seed=row) for row in range(24)]
    steps = [T.RandomResizedCrop(16), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize((0.1, 0.2, 0.3), 0.7)]
    with ThreadPoolExecutor(3) as pool:
        for transform in (T.Compose(steps), T.Compose(steps[:2]), T.Compose([*steps, T.RandomErasing()])):
            with streams(24).active():
                same(T.apply_to_each(transform, images.__getitem__, 24, pool.map), np.stack(on_each(transform, images)))
        assert T.apply_to_each(T.ToTensor(), images.__getitem__, 24, pool.map) is NotImplemented


@pytest.fixture
def cupy(monkeypatch):
    try:
        import cupy
    except ImportError:
        need(False, "CuPy")
    monkeypatch.setattr(strict_cupy.DeviceArray, "real", cupy.ndarray)
    monkeypatch.setitem(sys.modules, "cupy", strict_cupy.Module(cupy))
    return sys.modules["cupy"]


@every_row
def test_a_device_gives_the_hosts_results(row, cupy):
    batch, masks = noise(40, 20, 24, 3), noise(40, 20, 24).astype(np.int64)
    for images, step in [(batch, 2), (floats(batch), 1e-5)][: 1 + row.floats]:
        got, got_masks = on_batch(row.make(T), cupy.asarray(images), mask=cupy.asarray(masks))
        wanted, wanted_masks = on_batch(row.make(T), images, mask=masks)
        np.testing.assert_allclose(got.get(), wanted, rtol=0, atol=0 if row.moves else step, strict=True)
        same(got_masks.get(), wanted_masks)


@pytest.mark.parametrize("mode", list(T.InterpolationMode))
def test_a_device_resizes_as_pillow_does(mode, cupy):
    image = noise(30, 41, 3)
    for size in ((13, 17), (47, 50)):
        wanted = picture(image).resize(size[::-1], Image.Resampling[mode.name.removesuffix("_EXACT")])
        np.testing.assert_allclose(T.Resize(size, mode)(cupy.asarray(image)).get(), wanted, rtol=0, atol=2)


def test_a_device_mixes_and_makes_grids(cupy):
    images, labels = floats(noise(5, 8, 8, 3)), np.arange(5)
    for mix in (T.MixUp(num_classes=5), T.CutMix(num_classes=5)):
        with streams(5).active():
            got = mix(cupy.asarray(images), cupy.asarray(labels))
        with streams(5).active():
            for ours, wanted in zip(got, mix(images, labels), strict=True):
                same(ours.get(), wanted)
    same(utils.make_grid(cupy.asarray(images), normalize=True).get(), utils.make_grid(images, normalize=True))


def test_a_tensor_on_a_gpu_goes_through_cupy_and_stays_there(gpu, cupy, monkeypatch):
    # The two stand-ins share no memory, so a copy takes the place of DLPack.
    monkeypatch.setattr(cupy, "from_dlpack", lambda tensor: cupy.asarray(tensor.cpu().numpy()))
    monkeypatch.setattr(flow, "from_dlpack", lambda array: flow.as_tensor(array.get()).to("cuda"))
    images = floats(noise(2, 5, 6, 3))
    result = T.RandomHorizontalFlip(1)(flow.as_tensor(images).to("cuda"))
    assert result.device.type == "cuda"
    same(result.cpu().numpy(), images[..., ::-1])
