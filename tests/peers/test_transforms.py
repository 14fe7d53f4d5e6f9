"""Our transforms against torchvision's: the same results from fixed parameters, and the same distributions."""

import enum
import inspect
import io
import random

import numpy as np
import pytest
import torch
import torchvision.transforms as V
import torchvision.transforms.functional as VF
import torchvision.utils
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import v2
from torchvision.transforms.autoaugment import _apply_op

import flowcore as flow
from flowdata import default_collate
from flowvision import transforms as T
from flowvision import utils
from flowvision.transforms import functional as F
from flowvision.transforms.policies import OPERATIONS
from tests.flowvision.transform_table import TABLE, floats, noise, on_batch, picture

Mode = V.InterpolationMode
PUBLIC = [name for name, value in vars(T).items() if isinstance(value, type) and name != "InterpolationMode"]

# The function, its arguments, and by how many of 255 bytes may differ from torchvision's on a PIL image.
CALLS = [
    ("hflip", (), 0),
    ("vflip", (), 0),
    ("crop", (2, 3, 5, 4), 0),
    ("crop", (-2, 3, 50, 40), 0),
    ("center_crop", ([5, 6],), 0),
    ("center_crop", ([40, 7],), 0),
    ("pad", ([1, 2, 3, 4], 1), 0),
    ("pad", ([2, -1],), 0),
    *[("pad", ([3, 2, 0, 5], 0, mode), 0) for mode in ("edge", "reflect", "symmetric")],
    ("resize", (7,), 2),
    ("resize", (20, Mode.BILINEAR, 23), 2),
    *[("resize", (size, Mode.NEAREST), 0) for size in ([12, 18], [45, 7])],
    *[("resize", (size, Mode.BICUBIC), 2) for size in ([12, 18], [45, 7])],
    ("resized_crop", (1, 2, 6, 5, [16, 9]), 2),
    *[("rotate", (angle, Mode.NEAREST, expand), 0) for angle in (0, 90, -90, 180, 33.3) for expand in (False, True)],
    ("rotate", (-71, Mode.BILINEAR, False, [3, 4], [1]), 0),
    ("affine", (0, [2, -3], 1, [0, 0]), 0),
    ("affine", (0, [0, 0], 1.5, 0), 0),
    ("affine", (17, [1, 2], 0.8, [10, -20]), 0),
    ("affine", (17, [1, 2], 1.3, 12, Mode.BILINEAR, None, [2, 1]), 0),
    *[
        (f"adjust_{name}", (factor,), 0)
        for name in ("brightness", "contrast", "saturation", "sharpness")
        for factor in (0, 0.6, 1.7)
    ],
    *[("adjust_hue", (turn,), 1) for turn in (-0.5, -0.13, 0, 0.3)],
    ("posterize", (3,), 0),
    ("solarize", (0.5,), 0),
    ("invert", (), 0),
    ("autocontrast", (), 0),
    ("equalize", (), 0),
    ("rgb_to_grayscale", (1,), 0),
    ("gaussian_blur", ([3, 5],), 1),
    ("gaussian_blur", ([7, 1], [2.0, 0.4]), 1),
]
every_call = pytest.mark.parametrize(("name", "arguments", "tolerance"), CALLS, ids=[f"{a}{b}" for a, b, _ in CALLS])
sides = st.integers(8, 36)


def close(got, wanted, tolerance=0):
    np.testing.assert_allclose(np.asarray(got), np.asarray(wanted), rtol=0, atol=tolerance, strict=True)


def defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.default.value if isinstance(p.default, enum.Enum) else p.default) for p in parameters]


@pytest.mark.parametrize("name", PUBLIC)
def test_arguments_and_defaults(name):
    ours, theirs = getattr(T, name), getattr(V, name, None) or getattr(v2, name)
    assert defaults(ours) == defaults(theirs)
    if hasattr(V, name) and hasattr(theirs, "get_params"):
        assert defaults(ours.get_params) == defaults(theirs.get_params)


def test_arguments_and_defaults_of_the_functions():
    for name in F.__all__[1:]:
        assert defaults(getattr(F, name)) == defaults(getattr(VF, name)), name
    assert defaults(utils.make_grid) == defaults(torchvision.utils.make_grid)


@every_call
@settings(max_examples=8)
@given(sides, sides, st.sampled_from([1, 3]), st.sampled_from([1, 3]))
def test_bytes_match_torchvision_on_pil_images(name, arguments, tolerance, height, width, channels, dimming):
    pixels = noise(height, width, channels, seed=width) // dimming + 5 * (dimming - 1)
    wanted = getattr(VF, name)(picture(pixels), *arguments)
    got = getattr(F, name)(picture(pixels), *arguments)
    assert got.mode == wanted.mode
    close(got, wanted, tolerance)
    close(getattr(F, name)(np.stack([pixels] * 2), *arguments)[1], np.atleast_3d(got))


@every_call
@pytest.mark.parametrize("size", [(21, 30), (16, 16)])
def test_floats_match_torchvision_on_tensors(name, arguments, tolerance, size):
    tensor = torch.from_numpy(floats(noise(*size, 3)))
    wanted = getattr(v2.functional if name in ("posterize", "equalize") else VF, name)(tensor, *arguments)
    got = getattr(F, name)(tensor, *arguments)
    assert isinstance(got, torch.Tensor)
    if name == "rotate" and arguments[0] in (90, -90) and sum(size) % 2:
        assert abs(got.shape[1] - wanted.shape[1]) <= 1  # Every pixel lies half way between two.
    elif name == "affine" and arguments[2] == 1.5:
        assert (got == wanted).float().mean() > 0.4  # A third of the rows and of the columns do.
    else:
        close(got, wanted, 2e-5)


@pytest.mark.parametrize("mode", [Mode.BILINEAR, Mode.BICUBIC, Mode.NEAREST_EXACT])
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_floats_resize_as_tensors_do(mode, antialias, dtype):
    tensor = torch.from_numpy(floats(noise(2, 23, 31, 3))).to(dtype)
    for size in ([9, 11], [41, 51]):
        close(
            F.resize(tensor, size, mode, antialias=antialias), VF.resize(tensor, size, mode, antialias=antialias), 2e-5
        )


@pytest.mark.parametrize("mode", ["RGBA", "P", "1", "I;16", "F"])
def test_other_modes_move_as_in_torchvision(mode):
    image = picture(noise(20, 24, 4 if mode == "RGBA" else 1)).convert(mode)
    for name, arguments, _ in CALLS:
        smooth_warp = name in ("rotate", "affine") and Mode.BILINEAR in arguments
        if name in ("hflip", "crop", "center_crop", "pad", "resize", "rotate", "affine") and not smooth_warp:
            got, wanted = getattr(F, name)(image, *arguments), getattr(VF, name)(image, *arguments)
            assert (got.mode, got.size, got.tobytes()) == (mode, wanted.size, wanted.tobytes()), (name, arguments)


def test_hue_over_the_colour_cube():
    colours = picture(np.mgrid[:256:3, :256:3, :256:3].astype(np.uint8).reshape(3, 86, -1).transpose(1, 2, 0))
    got, wanted = np.asarray(F.adjust_hue(colours, 0.21)), np.asarray(VF.adjust_hue(colours, 0.21))
    close(got, wanted, 1)
    assert (got == wanted).mean() > 0.9999


@pytest.mark.parametrize("name", ["RandAugment", "TrivialAugmentWide"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_operation_of_a_policy_at_each_strength(name, operation):
    image = picture(noise(37, 45, 3) // 2 + 40)
    space = V.RandAugment()._augmentation_space(31, (37, 45))
    space = space if name == "RandAugment" else V.TrivialAugmentWide()._augmentation_space(31)
    assert tuple(space) == OPERATIONS
    magnitudes, signed = space[operation]
    for level in range(31):
        ours = T.RandAugment(1, level) if name == "RandAugment" else T.TrivialAugmentWide()
        uniform = np.array([[(OPERATIONS.index(operation) + 0.5) / 14, level % 2 * 0.9, (level + 0.5) / 31]])
        magnitude = float(magnitudes[level]) * (-1 if signed and level % 2 == 0 else 1) if magnitudes.ndim else 0
        magnitude = round(magnitude, 5)  # Their shift of 16 is a hair under, and is cut to 15.
        wanted = np.asarray(_apply_op(image, operation, magnitude, Mode.NEAREST, None), int)
        # Their strengths are float32, which can tip a tie the other way.
        assert (abs(np.asarray(ours.apply(image, uniform)) - wanted) <= 1).mean() > 0.97, level


def assert_same_distribution(ours, theirs):
    """Kolmogorov and Smirnov's test on each column, which chance fails about once in 100,000."""
    ours, theirs = np.array(ours, float), np.array(theirs, float)
    for number, (a, b) in enumerate(zip(np.sort(ours, 0).T, np.sort(theirs, 0).T, strict=True)):
        points = np.concatenate([a, b])
        gap = abs(a.searchsorted(points, "right") / len(a) - b.searchsorted(points, "right") / len(b)).max()
        assert gap < 2.5 * (1 / len(a) + 1 / len(b)) ** 0.5, f"column {number}"


@pytest.mark.parametrize("row", TABLE.values(), ids=TABLE)
def test_results_have_torchvisions_distribution(row):
    y, x = np.mgrid[:20, :24]
    pixels = np.dstack([y * 12, x * 10, (x + y) % 2 * 90 + 60]).astype(np.uint8)
    random.seed(0)
    theirs = np.stack([np.atleast_3d(transform(picture(pixels))) for transform in [row.make(V)] * 600])
    ours = on_batch(row.make(T), np.stack([pixels] * 3000))
    if not row.make(T).columns:
        rounding = 5e-7 / 0.3 if row is TABLE["Normalize"] else 0  # Merged with ToTensor.
        return close(ours[0], theirs[0], 2 if ours.dtype == np.uint8 else rounding)

    def summaries(batch):
        values = batch.reshape(len(batch), -1).astype(float)
        spots = values[:, np.linspace(0, values.shape[1] - 1, 11, dtype=int)]
        return np.column_stack([values.mean(1), values.std(1), spots])

    return assert_same_distribution(summaries(ours), summaries(theirs))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandomCrop", (torch.zeros(3, 20, 30), (15, 8))),
        ("RandomResizedCrop", (torch.zeros(3, 50, 90), (0.08, 1), (0.75, 1.33))),
        ("RandomResizedCrop", (torch.zeros(3, 90, 20), (0.3, 1), (0.75, 1.33))),
        ("RandomRotation", ([-10, 50],)),
        ("RandomAffine", ([0, 9], [0.1, 0.3], [0.5, 2], [1, 2, 3, 4], [40, 20])),
        ("ColorJitter", ([0.5, 1], [1, 2], [0, 3], [-0.1, 0.2])),
        ("GaussianBlur", (0.1, 2)),
        ("RandomErasing", (torch.zeros(3, 30, 50), (0.02, 0.33), (0.3, 1.5), [1.0])),
    ],
)
def test_get_params_has_torchvisions_distribution(name, arguments):
    def draw(library):
        drawn = getattr(library, name).get_params(*arguments)
        return np.concatenate([np.ravel(part) for part in (drawn if isinstance(drawn, tuple) else [drawn])])

    assert_same_distribution([draw(T) for _ in range(1500)], [draw(V) for _ in range(1500)])


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_mixing_has_torchvisions_distribution(name):
    images, labels = torch.rand(2, 1, 9, 12), torch.arange(2)
    theirs = [getattr(v2, name)(alpha=0.6, num_classes=2)(images, labels)[1][0] for _ in range(1000)]
    mixed, ours = getattr(T, name)(alpha=0.6, num_classes=2)(images.repeat(2000, 1, 1, 1), labels.repeat(2000))
    assert isinstance(mixed, torch.Tensor)
    assert_same_distribution(ours[::2].numpy(), np.stack(theirs))


@pytest.mark.parametrize("theirs", [V, v2])
def test_torchvisions_transforms_work_inside_our_compose(theirs):
    def steps(ours):
        return [
            theirs.RandomInvert(1),
            ours.CenterCrop(12),
            theirs.RandomSolarize(100, 1),
            ours.ToTensor(),
            theirs.Normalize([0.5], [0.2], inplace=True),
            ours.RandomApply([theirs.Pad(2)], 1),
            ours.RandomHorizontalFlip(1),
            ours.Lambda(torch.tanh),
        ]

    batch = noise(3, 16, 16, 3)
    wanted = torch.stack([V.Compose(steps(V))(picture(image)) for image in batch])
    ours = T.Compose(steps(T))
    assert not T.takes_batches(ours)
    for got in (ours(batch), [ours(image) for image in batch], [ours(picture(image)) for image in batch]):
        close(np.stack(list(got)), wanted, 1e-6)


def test_their_conversions_and_ours_mix():
    pixels = noise(9, 10, 3)
    for first in (V, T):
        for second in (V, T):
            steps = [
                first.ToPILImage(),
                T.RandomVerticalFlip(1),
                second.ToTensor(),
                T.Normalize(0, 2),
                first.ToPILImage(),
            ]
            close(T.Compose(steps)(pixels), pixels[::-1] // 2)
    close(
        T.Compose([V.PILToTensor(), T.CenterCrop(6)])(picture(pixels)),
        V.CenterCrop(6)(VF.pil_to_tensor(picture(pixels))),
    )


def test_their_transforms_draw_for_each_image_of_a_batch_and_mix_whole_batches():
    batch = floats(noise(1, 8, 8, 3)).repeat(20, 0)
    flipped = T.Compose([V.RandomHorizontalFlip()])(flow.as_tensor(batch))
    assert (flipped != flipped[0]).any()
    _, labels = T.Compose([T.Normalize(0, 1), v2.MixUp(num_classes=20)])([batch, np.arange(20)])
    assert labels.shape == (20, 20)


@pytest.mark.parametrize("wrap", [flow.as_tensor, torch.from_numpy])
def test_a_tensor_of_pixels_reaches_their_transforms_as_images(wrap):
    batch = noise(2, 8, 9, 3)
    flipped = T.Compose([V.RandomHorizontalFlip(1)])(wrap(batch))
    assert type(flipped) is type(wrap(batch))
    close(flipped, batch[:, :, ::-1])


def test_erasing_by_drawn_parameters():
    tensor = torch.rand(3, 20, 20)
    for value in (None, [0.5], [1, 2, 3]):
        drawn = T.RandomErasing.get_params(tensor, (0.1, 0.2), (0.5, 2), value)
        close(F.erase(tensor, *drawn), VF.erase(tensor, *drawn))


def test_a_users_function_of_tensors_gets_one():
    steps = [T.ToTensor(), T.Lambda(lambda x: x.repeat(3, 1, 1)), lambda x: x + torch.ones_like(x), T.Normalize(1, 1)]
    close(T.Compose(steps)(picture(noise(6, 7, 1))), floats(noise(6, 7, 1)).repeat(3, 0), 1e-6)


def test_torch_tensors_keep_their_layout():
    batch = noise(2, 12, 14, 3)
    close(T.CenterCrop(8)(torch.from_numpy(batch)), batch[:, 2:10, 3:11])
    close(T.CenterCrop(8)(torch.from_numpy(batch).permute(0, 3, 1, 2)), batch[:, 2:10, 3:11].transpose(0, 3, 1, 2))
    with pytest.raises(TypeError, match="detach"):
        T.CenterCrop(2)(torch.zeros(3, 8, 8, requires_grad=True))
    with pytest.raises(TypeError, match="wrap it in Lambda"):
        T.Compose([V.RandomHorizontalFlip()])(batch[0], mask=batch[0, ..., 0])


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "CMYK", "P", "1", "F"])
def test_to_tensor_in_each_mode(mode):
    image = picture(noise(5, 7, 3)).convert(mode)
    close(T.ToTensor()(image), V.ToTensor()(image))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_to_pil_image(channels):
    tensor = torch.rand(channels, 5, 3)
    got, wanted = F.to_pil_image(tensor), VF.to_pil_image(tensor)
    assert (got.mode, got.size, got.tobytes()) == (wanted.mode, wanted.size, wanted.tobytes())


@pytest.mark.parametrize("shape", [(7, 3, 6, 5), (5, 1, 6, 5), (1, 3, 6, 5), (1, 6, 5), (6, 5)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nrow": 3, "padding": 1, "pad_value": 0.5, "normalize": True},
        {"normalize": True, "scale_each": True, "padding": 0},
        {"normalize": True, "value_range": (-1, 1)},
    ],
)
def test_grids(shape, options):
    tensor, ours, theirs = torch.randn(shape), io.BytesIO(), io.BytesIO()
    close(utils.make_grid(tensor, **options), torchvision.utils.make_grid(tensor, **options), 1e-6)
    utils.save_image(tensor, ours, "png", **options)
    torchvision.utils.save_image(tensor, theirs, "png", **options)
    close(Image.open(ours), Image.open(theirs))


@pytest.mark.parametrize("tensor_first", [False, True])
def test_samples_that_a_random_step_made_tensors_are_collated_with_the_others(tensor_first):
    samples = [np.ones((1, 2, 2), np.float32), torch.zeros(1, 2, 2)][:: -1 if tensor_first else 1]
    images, labels = default_collate([(sample, 1) for sample in samples])
    assert (type(images), type(labels), images[int(tensor_first)].sum()) == (torch.Tensor, torch.Tensor, 4)


@given(*[st.lists(st.floats(least, 1), min_size=3, max_size=3) for least in (0, 0.01)], st.booleans())
def test_merged_normalisation_differs_only_by_rounding(mean, std, as_floats):
    every_level = np.arange(256, dtype=np.uint8).repeat(3).reshape(16, 16, 3)
    image = every_level / np.float32(255) if as_floats else every_level
    ours, theirs = (each.Compose([each.ToTensor(), each.Normalize(mean, std)])(image) for each in (T, V))
    assert (abs(ours - theirs.numpy()).max((1, 2)) < 5e-7 / np.array(std)).all()
