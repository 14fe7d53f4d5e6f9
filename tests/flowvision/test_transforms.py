import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from flowvision.transforms import Compose, Normalize, ToTensor

GREY = np.array([[0, 51], [102, 255]], np.uint8)


def test_values_and_layout():
    expected = np.array([[[0, 0.2], [0.4, 1]]], np.float32)
    for image in (GREY, Image.fromarray(GREY), GREY[..., None], GREY / 255, (GREY / 255)[..., None]):
        np.testing.assert_array_equal(ToTensor()(image), expected, strict=True)
    assert ToTensor()(Image.new("1", (3, 2), 1)).tolist() == [[[1] * 3] * 2]
    assert Normalize((1, 2), (2, 4))(np.full((2, 1, 1), 3, np.float32)).tolist() == [[[1]], [[0.25]]]


@given(arrays(np.uint8, st.tuples(st.integers(1, 3), st.integers(1, 6), st.integers(1, 6), st.just(3))))
def test_a_batch_is_its_images_stacked(batch):
    transform, before = Compose([ToTensor(), Normalize((0.1, 0.2, 0.3), 0.7)]), batch.copy()
    one_by_one = np.stack([transform(Image.fromarray(image)) for image in batch])
    np.testing.assert_array_equal(transform(batch), one_by_one, strict=True)
    assert (batch == before).all()


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: Normalize(0.5, 0.5)(Image.fromarray(GREY)), TypeError, r"Put ToTensor\(\) before"),
        (lambda: Normalize((0.5,) * 3, (0.5,) * 3)(ToTensor()(GREY)), ValueError, "got 3 and 3"),
        (lambda: Normalize(0, (1, 0)), ValueError, "zero"),
        (lambda: ToTensor()(np.zeros((3, 8, 8), np.uint8)), ValueError, "channels first"),
        (lambda: ToTensor()(np.zeros((8, 8), np.int64)), TypeError, "int64"),
        (lambda: ToTensor()("photo.jpg"), TypeError, "str"),
        (lambda: Compose([ToTensor]), TypeError, "brackets"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
