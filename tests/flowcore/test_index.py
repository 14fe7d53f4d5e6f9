import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from flowcore.symbolic.index import Axis, Index, combine, row_major, unravel

AXES = [Axis("a", 4), Axis("b", 9), Axis("c", 2)]


def expressions():
    """Functions of the three axes that work on integers and on indices alike."""

    def by_number(operation, numbers):
        return lambda inner: st.builds(lambda f, n: lambda *v: operation(f(*v), n), inner, numbers)

    def grow(inner):
        return st.one_of(
            st.builds(lambda f, g: lambda *v: f(*v) + g(*v), inner, inner),
            by_number(operator.sub, st.integers(-9, 9))(inner),
            by_number(operator.mul, st.sampled_from([-4, -1, 2, 3, 4, 8, 9]))(inner),
            by_number(operator.floordiv, st.sampled_from([1, 2, 3, 4, 8, 16]))(inner),
            by_number(operator.mod, st.sampled_from([1, 2, 3, 4, 8, 16]))(inner),
        )

    return st.recursive(st.sampled_from(range(3)).map(lambda n: lambda *v: v[n]), grow, max_leaves=8)


@settings(max_examples=300)
@given(expressions())
def test_simplifying_keeps_the_value_and_bounds_it(expression):
    index = combine([(expression(*map(Index.of, AXES)), 1)])
    assert all(division.of.low >= 0 for division in index.divisions)
    for values in itertools.product(*[range(axis.size) for axis in AXES]):
        assert index.substitute(dict(zip(AXES, map(Index.of, values), strict=True))) == Index.of(expression(*values))
        assert index.low <= expression(*values) <= index.high


@given(st.lists(st.integers(2, 7), min_size=1, max_size=5))
def test_an_unravelled_index_grows_together_again(shape):
    flat = Index.of(Axis("flat", row_major((0, *shape))[0]))
    assert combine(zip(unravel(flat, shape), row_major(shape), strict=True)) == flat


def test_lanes_stay_contiguous_in_wider_blocks():
    block, lane = Axis("block", 10), Axis("lane", 8)
    index = Index.of(block) * 8 + Index.of(lane)
    assert (index // 16).stride(lane) == 0
    assert (index % 16).stride(lane) == 1
    assert (index // 3).stride(lane) is None
