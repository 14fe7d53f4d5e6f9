import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

import flowcore as flow
from flowdata import DataLoader, draws
from flowvision import datasets, utils
from flowvision import transforms as T
from flowvision.datasets import FashionMNISTSample
from flowvision.transforms import Compose, Normalize, ToTensor
from flowvision.transforms import functional as F
from tests.flowvision.transform_table import floats, noise, on_batch, picture

GREY = np.array([[0, 51], [102, 255]], np.uint8)


def test_values_and_layout():
    expected = np.array([[[0, 0.2], [0.4, 1]]], np.float32)
    for image in (GREY, Image.fromarray(GREY), GREY[..., None], GREY / 255, (GREY / 255)[..., None]):
        np.testing.assert_array_equal(ToTensor()(image), expected, strict=True)
    assert ToTensor()(Image.new("1", (3, 2), 1)).tolist() == [[[1] * 3] * 2]
    assert Normalize((1, 2), (2, 4))(np.full((2, 1, 1), 3, np.float32)).tolist() == [[[1]], [[0.25]]]
    for dtype in np.uint8, np.uint16:
        black_and_white = Image.fromarray(np.array([[0, np.iinfo(dtype).max]], dtype))
        assert Compose([ToTensor(), Normalize(0.5, 0.5)])(black_and_white).tolist() == [[[-1, 1]]]


@given(arrays(np.uint8, st.tuples(st.integers(1, 3), st.integers(1, 6), st.integers(1, 6), st.just(3))))
def test_a_batch_is_its_images_stacked(batch):
    transform, before = Compose([ToTensor(), Normalize((0.1, 0.2, 0.3), 0.7)]), batch.copy()
    one_by_one = np.stack([transform(Image.fromarray(image)) for image in batch])
    np.testing.assert_array_equal(transform(batch), one_by_one, strict=True)
    assert (batch == before).all()


@given(*[st.integers(1, 70)] * 4, st.sampled_from(["BILINEAR", "BICUBIC", "LANCZOS", "BOX", "HAMMING", "NEAREST"]))
def test_resizing_stays_near_pillow(height, width, new_height, new_width, name):
    pixels, transform = noise(height, width, 3) // 128 * 255, T.Resize((new_height, new_width), name.lower())
    wanted = picture(pixels).resize((new_width, new_height), Image.Resampling[name])
    np.testing.assert_allclose(transform(pixels), wanted, rtol=0, atol=0 if name == "NEAREST" else 2)
    np.testing.assert_array_equal(transform(picture(pixels)), transform(pixels))


def test_sixteen_bits_are_scaled_and_interpolated_whole():
    ramp = np.tile(np.arange(16, dtype=np.uint16) * 4369, (16, 1))
    image = Image.fromarray(ramp)
    np.testing.assert_allclose(ToTensor()(image)[0], ramp / 65535, rtol=1e-6)
    shifted = F.affine(image, 0, (0.5, 0), 1, 0, T.InterpolationMode.BILINEAR)
    np.testing.assert_allclose(np.asarray(shifted)[:, 1:], ramp[:, 1:] - 4369 / 2, atol=1)
    np.testing.assert_allclose(np.asarray(F.gaussian_blur(image, 3))[:, 1:-1], ramp[:, 1:-1], atol=1)


def test_colour_changes_keep_transparency():
    pixels = noise(9, 9, 4)
    for transform in (T.ColorJitter((0.5, 0.5)), T.ColorJitter(hue=(0.2, 0.2)), T.RandomGrayscale(1), F.equalize):
        result = np.asarray(transform(picture(pixels)))
        np.testing.assert_array_equal(result, np.dstack([transform(pixels[..., :3]), pixels[..., 3]]))


def test_an_image_fresh_from_a_file_is_resized(tmp_path):
    picture(noise(20, 30, 3)).save(tmp_path / "image.png")
    with Image.open(tmp_path / "image.png") as image:
        np.testing.assert_array_equal(T.Resize(10)(image), T.Resize(10)(noise(20, 30, 3)))


def test_image_and_mask_have_their_own_fills():
    pad = T.Pad(1, fill={"image": (1, 2, 3), "mask": 255})
    image, mask = Compose([pad, T.Lambda(lambda image: image), ToTensor()])(noise(2, 2, 3), mask=picture(GREY))
    assert (image[:, 0, 0] * 255).round().tolist() == [1, 2, 3]
    np.testing.assert_array_equal(mask, np.pad(GREY, 1, constant_values=255), strict=True)
    assert T.Pad(1, fill=9)(GREY, mask=GREY)[1][0, 0] == 0


def test_only_our_own_code_of_one_shape_takes_batches():
    class Mine(T.RandomCrop):
        def forward(self, img):
            return F.vflip(super().forward(img))

    others = [Mine(2), T.Lambda(abs), abs, T.ToPILImage(), T.MixUp(), T.RandomRotation(9, expand=True), Compose([])]
    for other in [*others, T.RandomApply([T.Pad(1)]), T.RandomChoice([T.Grayscale(), T.ColorJitter(1)])]:
        assert not T.takes_batches(other)
        assert not T.takes_batches(Compose([Compose([other]), ToTensor()]))
    assert Compose([Mine(2), T.RandomHorizontalFlip(1)])(GREY).tolist() == GREY[::-1, ::-1].tolist()
    with pytest.raises(TypeError, match="Override forward"):
        type("Silent", (T.RandomCrop,), {"get_params": None})


def test_a_choice_of_functions_is_made_for_each_image():
    results = on_batch(T.RandomChoice([lambda x: x + 1, lambda x: x + 2], [3, 1]), np.zeros((400, 2, 2, 1), np.uint8))
    assert results.mean() == pytest.approx(1.25, abs=0.07)


def test_a_loader_gives_the_same_batches_by_either_path():
    def batches(*extra):
        steps = [T.RandomCrop(28, 3), T.TrivialAugmentWide(), ToTensor(), T.RandomErasing(), *extra]
        dataset = datasets.FashionMNISTSample(False, Compose(steps))
        return next(iter(DataLoader(dataset, 50, shuffle=True, seed=1)))[0]

    np.testing.assert_array_equal(batches(), batches(T.Lambda(lambda image: image)), strict=True)


@pytest.mark.parametrize("mix", [T.MixUp(num_classes=8), T.CutMix(num_classes=8)])
def test_labels_are_mixed_as_the_pixels_are(mix):
    labels = np.arange(8)
    images = np.eye(8, dtype=np.float32)[:, :, None, None] * np.ones((10, 12), np.float32)
    for result in (mix(images, labels), mix([images, labels]), mix({"x": images, "Label": labels}).values()):
        mixed, targets = result
        np.testing.assert_allclose(mixed.mean((2, 3)), targets, atol=1e-5, strict=True)
        np.testing.assert_allclose(targets[labels, labels] + targets[labels, labels - 1], 1, atol=1e-6)
        assert len(set(targets.diagonal())) > 2


def test_a_batch_transform_gets_images_and_labels():
    mix = Compose([T.RandomHorizontalFlip(), T.RandomChoice([T.MixUp(num_classes=10), T.CutMix(num_classes=10)])])
    loader = DataLoader(datasets.FashionMNISTSample(False, ToTensor()), 6, to=flow.as_tensor, batch_transform=mix)
    images, labels = next(iter(loader))
    assert (type(images), images.shape, type(labels), labels.shape) == (
        flow.Tensor,
        (6, 1, 28, 28),
        flow.Tensor,
        (6, 10),
    )


def test_bytes_floats_and_pil_images_make_one_grid(tmp_path):
    batch = noise(3, 5, 6, 3)
    wanted = np.zeros((13, 15, 3), np.uint8)
    wanted[1:6, 1:7], wanted[1:6, 8:14], wanted[7:12, 1:7] = batch
    for images in (batch, floats(batch), list(floats(batch)), list(map(picture, batch)), flow.as_tensor(floats(batch))):
        utils.save_image(images, tmp_path / "grid.png", nrow=2, padding=1)
        with Image.open(tmp_path / "grid.png") as saved:
            np.testing.assert_array_equal(saved, wanted)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: Normalize(0.5, 0.5)(Image.fromarray(GREY)), TypeError, r"Put ToTensor\(\) before"),
        (lambda: Normalize((0.5,) * 3, (0.5,) * 3)(ToTensor()(GREY)), ValueError, "got 3 and 3"),
        (lambda: Compose(ToTensor(), ToTensor()), TypeError, "Compose.* 2 positional"),
        (lambda: FashionMNISTSample(transform=ToTensor), TypeError, "with its brackets"),
        (lambda: FashionMNISTSample(transform=[ToTensor()]), TypeError, r"Compose\(\["),
        (lambda: Normalize(0, (1, 0)), ValueError, "zero"),
        (lambda: ToTensor()(np.zeros((3, 8, 8), np.uint8)), ValueError, "channels first"),
        (lambda: ToTensor()(np.zeros((8, 8), np.int64)), TypeError, "int64"),
        (lambda: ToTensor()("photo.jpg"), TypeError, "str"),
        (lambda: Compose([ToTensor]), TypeError, "brackets"),
        (lambda: Compose(ToTensor()), TypeError, "square brackets"),
        (lambda: T.Resize(4)(np.zeros((8, 8, 3), np.float32)), ValueError, "channels last"),
        (lambda: T.Resize(224, 224), ValueError, "InterpolationMode"),
        (lambda: T.Resize(0), ValueError, "positive"),
        (lambda: T.Resize((4, 4), max_size=9), ValueError, "max_size"),
        (lambda: T.Resize(10**6)(GREY), ValueError, "at most"),
        (lambda: T.Resize(4)(Image.new("L", (0, 3))), ValueError, "with pixels"),
        (lambda: T.RandomCrop(3)(GREY), ValueError, "pad_if_needed"),
        (lambda: T.Pad((1, 2, 3)), ValueError, "1 or 2 or 4"),
        (lambda: T.Pad(1, padding_mode="wrap"), ValueError, "padding_mode"),
        (lambda: T.Pad(1, fill=300)(GREY), ValueError, "0 to 255"),
        (lambda: T.Pad(1, fill=(1, 2))(GREY), ValueError, "each of 1 channels"),
        (lambda: T.Pad(-1)(GREY), ValueError, "leaves nothing"),
        (lambda: T.RandomHorizontalFlip(50), ValueError, "probability"),
        (lambda: T.RandomHorizontalFlip()(GREY, GREY), TypeError, "mask="),
        (lambda: T.RandomHorizontalFlip()(GREY, mask=np.zeros((3, 2))), ValueError, "image's size"),
        (lambda: Compose([abs])(GREY, mask=GREY), TypeError, "Lambda"),
        (lambda: T.RandomRotation(float("nan")), ValueError, "finite"),
        (lambda: T.RandomRotation(9, expand=True)(noise(2, 8, 8, 3)), ValueError, "differ in size"),
        (lambda: T.RandomApply([T.Pad(1)])(noise(40, 8, 8, 3)), ValueError, "one batch"),
        (lambda: T.RandomAffine(0, translate=(4, 4)), ValueError, "share"),
        (lambda: T.ColorJitter(hue=0.6), ValueError, "hue"),
        (lambda: T.ColorJitter(0.5)(noise(8, 8, 4)), ValueError, "4 channels"),
        (lambda: T.GaussianBlur(4), ValueError, "odd"),
        (lambda: T.GaussianBlur(5)(GREY), ValueError, "less than the image"),
        (lambda: T.RandAugment(magnitude=31), ValueError, "0 to 30"),
        (lambda: T.ToPILImage()(noise(2, 8, 8, 3)), ValueError, "one image"),
        (lambda: T.MixUp()(noise(2, 8, 8, 3), np.arange(2)), ValueError, "num_classes"),
        (lambda: T.MixUp(num_classes=2)(noise(2, 8, 8, 3), np.array([0, 2])), ValueError, "0 to 1"),
        (lambda: T.CutMix(num_classes=2)(picture(GREY)), TypeError, "batch_transform"),
        (lambda: utils.make_grid([GREY, noise(3, 3)]), ValueError, "one type and size"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


class Brightens:
    """Draws from three sources and works in place, before it turns out to need a tensor."""

    def __init__(self):
        self.rng, self.calls = np.random.default_rng(0), 0

    def __call__(self, image):
        self.calls += 1
        image += float(self.rng.random() + np.random.rand() + draws.current(1).uniform(1)[0, 0])
        return image.view(-1)


def test_trying_a_function_of_tensors_on_an_array_leaves_no_trace():
    def batches(*steps):
        dataset = datasets.FashionMNISTSample(train=False, transform=Compose([ToTensor(), *steps]))
        return next(iter(DataLoader(dataset, 5, seed=0)))[0].numpy()

    tried, told = Brightens(), Brightens()
    np.testing.assert_array_equal(batches(np.asarray, tried), batches(flow.as_tensor, told))
    assert (tried.calls, told.calls) == (6, 5)


def test_a_function_that_fails_both_ways_raises_its_first_error():
    with pytest.raises(AttributeError, match=r"'numpy.ndarray' object has no attribute 'shpae'") as caught:
        Compose([ToTensor(), lambda image: image.astype(float).shpae])(GREY)
    assert "flowcore tensor in place of" in caught.value.__notes__[-1]


@pytest.mark.parametrize("size", [(5, 7), (32, 32), (40, 90)])
def test_cutmix_gives_the_same_whatever_the_order_in_memory(size):
    def mixed(images):
        flow.manual_seed(1)
        return T.CutMix(num_classes=9)(images, np.arange(9))[0]

    images = noise(9, *size, 3).astype(np.float32).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(mixed(images), mixed(images.copy()))


@pytest.mark.parametrize("padding", [3, (1, 4), (0, 1, 2, 5), (-1, 2)])
def test_a_picture_is_padded_and_cropped_as_an_array_is(padding):
    def crops(image):
        flow.manual_seed(1)
        return [np.asarray(T.RandomCrop(6, padding)(image)) for _ in range(20)]

    image = noise(8, 9, 3)
    np.testing.assert_array_equal(crops(picture(image)), crops(image))
