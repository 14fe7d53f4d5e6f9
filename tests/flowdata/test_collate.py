import collections
import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flowcore
from flowdata import DataLoader, Subset, TensorDataset, default_collate
from tests.flowdata.fixtures import frozen

Pair = collections.namedtuple("Pair", "image label")


@dataclasses.dataclass(frozen=True)
class Record:
    image: np.ndarray
    name: str


ONES = np.ones(3, np.float32)
BOTH = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("sample", "batch"),
    [
        (7, np.array([7, 7], np.int64)),
        (0.5, np.array([0.5, 0.5], np.float64)),
        (True, np.array([True, True])),
        (np.uint8(7), np.array([7, 7], np.uint8)),
        (ONES, BOTH),
        ("cat", ["cat", "cat"]),
        (b"cat", [b"cat", b"cat"]),
        ((ONES, "cat"), [BOTH, ("cat", "cat")]),
        ([ONES, [1]], [BOTH, [np.array([1, 1])]]),
        (Pair(ONES, 1), Pair(BOTH, np.array([1, 1]))),
        ({"a": {"b": ONES}, "c": "cat"}, {"a": {"b": BOTH}, "c": ["cat", "cat"]}),
        (collections.OrderedDict(a=ONES), collections.OrderedDict(a=BOTH)),
        (Record(ONES, "cat"), Record(BOTH, ["cat", "cat"])),
    ],
)
def test_each_kind_of_sample(sample, batch):
    collated = default_collate([sample, sample])
    assert type(collated) is type(batch)
    assert frozen([collated]) == frozen([batch])


@pytest.mark.parametrize("num_workers", [0, 1])
def test_mixed_dtypes_are_promoted_not_truncated(num_workers):
    samples = [(1, np.ones(20_000, np.uint8)), (0.5, np.full(20_000, 0.5, np.float32))]
    [(numbers, arrays)] = DataLoader(samples, 2, num_workers=num_workers)
    assert numbers.tolist() == arrays[:, 0].tolist() == [1, 0.5]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (
            [{"x": (0, ONES)}, {"x": (0, BOTH)}],
            r"sample\['x'\]\[1\] has shape \(3,\) .* shape \(2, 3\) in row 1",
        ),
        ([Record(ONES, "a"), Record(BOTH, "b")], r"sample\.image has shape \(3,\) .* shape \(2, 3\)"),
        ([(1, 2), (1,)], "length 2 .* length 1"),
        ([{"a": 1}, {"a": 1, "b": 2}], r"keys \['a'\] .* keys \['a', 'b'\]"),
        ([1, 2, None], "type int .* type NoneType in row 2"),
        ([1, "2"], "type int .* type str"),
        ([(1, 2), None], "length 2 .* type NoneType"),
    ],
)
def test_a_mismatch_names_the_field_and_both_sides(samples, message):
    with pytest.raises(RuntimeError, match=message):
        default_collate(samples)


def test_a_worker_does_not_broadcast_a_wrong_shape_into_its_slot():
    samples = [np.ones((4, 10_000)), np.ones((1, 10_000))]
    with pytest.raises(RuntimeError, match=r"(?s)\(4, 10000\).*\(1, 10000\).*indices \[0, 1\]"):
        list(DataLoader(samples, 2, num_workers=1))


def test_an_unknown_type_names_the_field():
    with pytest.raises(TypeError, match=r"sample\[1\] has type object.*collate_fn"):
        default_collate([(1, object())])


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("width", [3, 20_000])
def test_labels_follow_flowcore_tensors(num_workers, width):
    rows = np.arange(4 * width, dtype=np.float32).reshape(4, width)
    table = TensorDataset(np.arange(4), flowcore.as_tensor(rows))
    expected = frozen([[flowcore.as_tensor(np.arange(4)), flowcore.as_tensor(rows)]])
    for dataset in (table, Subset(table + table, [0, 5, 2, 7]), [table[i] for i in range(4)]):
        assert frozen(DataLoader(dataset, 4, num_workers=num_workers)) == expected


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.lists(st.tuples(*[st.sampled_from(["u1", "f4", "f8"])] * 2), min_size=1, max_size=4))
def test_placing_large_samples_early_changes_nothing(dtypes):
    # At this length the u1 arrays are small and the others large.
    samples = [Pair(np.full(9000, i, a), {"x": np.full(9000, 9 - i, b)}) for i, (a, b) in enumerate(dtypes)]
    assert frozen(DataLoader(samples, 4)) == frozen([default_collate(samples)])
