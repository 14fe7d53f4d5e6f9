"""Networks that cut across the CPU's blocks of channels, or go from one layout to another."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import flowcore as flow
from flowcore import backends
from flowcore.backends.cpu import launch
from flowcore.backends.cpu.lanes import blocked
from flowcore.runtime import array
from tests.flowcore.case import Case
from tests.flowcore.cases import values_and_gradients
from tests.flowcore.layer_cases import conv
from tests.flowcore.support import Function, assert_close, interpret, plans_of
from tests.flowcore.test_ops import TARGETS
from tests.guarded import guarded_copy, guarded_memory


@pytest.fixture
def checked(monkeypatch):
    """Runs both passes of a case between guard pages, compares them with NumPy, and returns the plan's codes."""
    monkeypatch.setattr(launch, "host_memory", guarded_memory)
    monkeypatch.setattr(array, "host_memory", guarded_memory)

    def check(case, target="64 bytes"):
        def both_passes(*inputs):
            return values_and_gradients(flow, case, inputs)

        monkeypatch.setattr(backends.cpu_backend(), "target", TARGETS[target])
        monkeypatch.setattr(launch._shared, "arena", guarded_memory(0))
        graph, exact = Function(both_passes), [np.float32(x) for x in interpret(both_passes, case.arrays(np.float64))]
        for at_start in (False, True):
            assert_close(graph(*[guarded_copy(x, at_start) for x in case.arrays()]), exact, 5e-6)
        return plans_of(graph)[0].codes

    return check


def rejoined(channels, cut, step):
    """Cuts the channels of a convolution's result, joins them in another order, and convolves that."""

    def function(m, F, x, first, second):
        y = F.conv2d(x, first)
        return F.conv2d(m.cat([y[:, cut::step].tanh(), y[:, :cut]], 1), second)

    return Case(function, [(2, 2, 3, 4), (channels, 2, 1, 1), (48, cut + len(range(cut, channels, step)), 1, 1)])


@settings(max_examples=12, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(40, 70), st.integers(1, 39), st.integers(1, 3), st.sampled_from([*TARGETS]))
def test_channels_may_be_cut_and_joined_anywhere(checked, channels, cut, step, target):
    checked(rejoined(channels, cut, step), target)


def test_a_cut_inside_a_block_is_read_in_masked_runs(checked):
    assert any("masked.load" in code.source for code in checked(rejoined(64, 21, 1)))


@pytest.mark.parametrize("target", TARGETS)
def test_small_strides_and_ragged_ends_touch_nothing_else(checked, target):
    checked(Case(lambda m, F, x: x[:, 1::2] * x[:, :-1:2] + x[:, :29].flip(1), [(3, 59)]), target)


@pytest.mark.parametrize("target", TARGETS)
def test_channels_are_set_apart_when_samples_fill_the_lanes(checked, target):
    def function(m, F, x, first, second, last):
        return F.linear(F.conv2d(F.conv2d(x, first, padding=1).tanh(), second).flatten(1), last)

    checked(Case(function, [(31, 2, 32, 32), (9, 2, 3, 3), (10, 9, 1, 1), (3, 10 * 32 * 32)]), target)
    assert blocked((31, 9, 32, 32), 0, 16).strides[1] % 1024


def test_each_of_a_few_groups_goes_through_winograd(checked):
    codes = checked(conv((3, 134, 14, 13), (150, 67, 3, 3), padding=1, groups=2))
    assert [code.kernel.axes[0].size for code in codes if code.kernel.is_contraction] == [36] * 6


def test_a_wide_layer_repacks_what_a_narrow_one_left_with_the_batch_in_its_lanes(checked):
    def function(m, F, x, narrow, wide):
        return F.conv2d(F.conv2d(x, narrow, padding=1).relu(), wide, stride=2)

    codes = checked(Case(function, [(16, 16, 27, 27), (9, 16, 3, 3), (64, 9, 3, 3)]))
    packed = [code.kernel.stores[0][0].buffer for code in codes if code.kernel.name.endswith("pack")]
    copy = next(buffer for buffer in packed if buffer.shape == (16, 9, 27, 27))
    readers = [code for code in codes if code.kernel.is_contraction and copy in code.kernel.buffers]
    assert len(readers) == 2  # The forward pass, and the gradient of the weights.
