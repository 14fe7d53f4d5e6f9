import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flowcore as flow
from tests.flowcore.support import Function, interpret

VALUES = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
BOUNDS = st.none() | st.integers(-7, 7)
SLICES = st.builds(slice, BOUNDS, BOUNDS, st.none() | st.integers(1, 3))
ARRAYS = st.sampled_from([[0, -1], [[3], [1], [3]], [2]]).map(np.array)
# NumPy and PyTorch differ on where the dimensions go when integers stand apart from arrays.
KEYS = st.lists(SLICES | st.none() | st.integers(-4, 3), max_size=3) | st.lists(SLICES | st.none() | ARRAYS, max_size=3)


@given(KEYS.map(tuple), st.booleans())
def test_reads_and_writes_match_numpy(key, from_the_end):
    key = (..., *key) if from_the_end else key
    new = -1 - VALUES[key]
    expected = VALUES.copy()
    expected[key] = new

    def read_and_write(x, new):
        y = x.clone()
        y[key] = new
        return [x[key], y]

    for read, written in (read_and_write(flow.tensor(VALUES), new), interpret(read_and_write, [VALUES, new])):
        np.testing.assert_array_equal(read, VALUES[key], strict=True)
        np.testing.assert_array_equal(written, expected)


def test_masks_select_in_eager_mode(device):
    x, rows = flow.tensor(VALUES, device=device, requires_grad=True), np.array([True, False, False, True])
    assert x[x > 117].tolist() == [118, 119]
    assert x[rows, 1:, 0].tolist() == VALUES[rows, 1:, 0].tolist()
    x[x < 3].sum().backward()
    assert x.grad.nonzero().tolist() == [[0, 0, 0], [0, 0, 1], [0, 0, 2]]
    y = x.detach()[0, 0]
    y[y > 3] = flow.tensor([-1.0, -2.0])
    assert y.tolist() == [0, 1, 2, 3, -1, -2]


@pytest.mark.parametrize("bad", [4, -5, 2**50])
def test_a_bad_index_in_a_graph_is_named_and_changes_nothing(bad, device):
    table = flow.zeros(4, 9, device=device)

    def count(index):
        table[index] = table[index] + 1
        return table.sum()

    graph = Function(count)
    with pytest.raises(IndexError, match=f"index {bad} is out of range for dimension 0, which has size 4"):
        graph(flow.tensor([1, bad], device=device)).item()
    assert graph(flow.tensor([1, -1], device=device)).item() == 18
