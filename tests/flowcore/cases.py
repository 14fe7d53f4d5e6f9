"""The op table. A row runs on flowcore or on torch: `m` is the library and `F` its nn.functional."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    function: Callable
    inputs: list
    """For each input a shape, filled with normal floats, or the array itself."""
    smooth: bool = True
    """False where the values sit on a kink or are not finite, which finite differences cannot judge."""

    def arrays(self, dtype=np.float32):
        random = np.random.default_rng(zlib.crc32(repr(self.inputs).encode()))
        drawn = [random.standard_normal(x) if isinstance(x, tuple) else x for x in self.inputs]
        return [np.array(x, dtype if np.asarray(x).dtype.kind == "f" else None) for x in drawn]


def conv(images, weights, **options):
    return Case(lambda m, F, x, w, b: F.conv2d(x, w, b, **options), [images, weights, weights[:1]])


def pool(images, *arguments, **options):
    return Case(lambda m, F, x: F.max_pool2d(x, *arguments, **options), [images], isinstance(images, tuple))


def labels(*values):
    return np.array(values)


SPECIAL = np.array([0.0, 1.0, -2.5, 1e-30, 88.0, 100.0, -110.0, np.inf, -np.inf, np.nan])
TIES = np.array([[1.0, 3, 3, 0], [3, 3, 2, 0], [0, 0, 5, 5], [0, 0, 5, 1]])
INTEGERS = np.arange(-9, 12).reshape(3, 7)

CASES = {
    "arithmetic": Case(lambda m, F, a, b: (a + b) * (a - 2) / (b * b + 1) - (3 - a) + 1 / (2 + a**2), [(3, 7), (3, 7)]),
    "broadcast": Case(lambda m, F, a, b, c: a * b + c, [(5, 1, 9), (3, 1), ()]),
    "exp_log_sqrt": Case(lambda m, F, x: (x.exp() + 1).log().sqrt(), [(19,)]),
    "special_values": Case(lambda m, F, x: (x.detach().exp(), x.detach().log(), x.detach().relu()), [SPECIAL], False),
    "relu_abs_neg": Case(lambda m, F, x: F.relu(x) * x.abs() + -x, [(4, 11)]),
    "relu_at_zero": Case(lambda m, F, x: x.relu() + x.abs(), [TIES - 3], False),
    "extremes": Case(lambda m, F, a, b: m.maximum(a, b) * m.minimum(a, 2 * b), [(6, 5), (5,)]),
    "extremes_of_ties": Case(lambda m, F, x: m.maximum(x, x.T) + m.minimum(x, x.T) * 3, [TIES], False),
    "where": Case(lambda m, F, a, b: m.where((a > b) & (a <= 1) | ~(b >= -1), a, b * 2), [(9, 4), (9, 1)]),
    "comparisons": Case(lambda m, F, x: (x == 1, x != x, x < 0, x >= 1, x.isnan(), x.bool()), [SPECIAL], False),
    "integers": Case(lambda m, F, i: (i * i - 3, -i, ~i, i & 6, i / 4, i.sum(0), (i > 2).sum(), i.amin()), [INTEGERS]),
    "narrow_integers": Case(
        lambda m, F, i, j: (i * 40 + 7, i + j, i.float(), j.amax(1), j * j),
        [INTEGERS.astype("u1"), INTEGERS.astype("i1")],
    ),
    "casts": Case(lambda m, F, x: ((x * 5).long(), (x.double() * x).to(x.dtype), (x > 0).int()), [(13,)]),
    "sources": Case(lambda m, F, x: x * m.arange(2, 13, device=x.device) + m.ones(3, 1, device=x.device), [(11,)]),
    "reshape_permute": Case(lambda m, F, x: x.permute(2, 0, 1).reshape(6, 10).T.flatten()[None] * 2, [(3, 4, 5)]),
    "slices": Case(lambda m, F, x: x[1:, ::2, -1] * x[:-1, 1::2, None, 0].squeeze(2), [(4, 6, 3)]),
    "expand": Case(lambda m, F, x: x.expand(3, -1, 18) * 2, [(5, 1)]),
    "unfold": Case(lambda m, F, x: x.unfold(1, 5, 2) * 2, [(3, 14)]),
    "unfold_long": Case(lambda m, F, x: x.unfold(0, 20, 1) * 2, [(45, 3)]),
    "in_place": Case(lambda m, F, a, b: (a * 1).mul_(b).add_(a, alpha=2).relu_(), [(5, 3), (3,)]),
    "sums": Case(lambda m, F, x: (x.sum(), x.sum(1), x.sum((0, 2), keepdim=True), x.mean(-1)), [(3, 19, 21)]),
    "long_sums": Case(lambda m, F, x: (x.mean(), x.mean((0, 2)), x.mean(0)), [(301, 3, 101)]),
    "short_sum_in_long_sum": Case(lambda m, F, x: x.sum(1).sum(), [(2, 2, 9)]),
    "mean_of_pool": Case(lambda m, F, x: F.max_pool2d(x, 2).mean(), [(2, 3, 8, 8)]),
    "amax_amin": Case(lambda m, F, x: (x.amax(0), x.amin(1, keepdim=True), x.max()), [(5, 37)]),
    "amax_of_ties": Case(lambda m, F, x: (x.amax(1), *x.max(0)), [TIES], False),
    "argmax": Case(lambda m, F, x: (x.argmax(), x.argmax(1), *x.max(0, keepdim=True)), [(21, 6)]),
    "max_of_nan": Case(lambda m, F, x: (x.detach().amax(), x.argmax(), x[:-1].argmax()), [SPECIAL], False),
    "any_all": Case(lambda m, F, x: ((x > 2).any(1), (x > -2).all(0), (x > 9).any()), [(7, 70)]),
    "empty": Case(lambda m, F, x, w: (x.sum(0), x * 2, F.linear(x, w), x.T @ x), [(0, 4), (3, 4)]),
    "matmul": Case(lambda m, F, a, b: a @ b, [(13, 29), (29, 17)]),
    "matmul_vectors": Case(lambda m, F, a, v: (a @ v, v @ a.T, v @ v), [(5, 19), (19,)]),
    "matmul_batched": Case(lambda m, F, a, b: a @ b, [(2, 1, 5, 9), (3, 9, 4)]),
    "matmul_with_itself": Case(lambda m, F, a: a @ a + a, [(18, 18)]),
    "linear": Case(lambda m, F, x, w, b: F.linear(x, w, b), [(2, 17, 12), (7, 12), (7,)]),
    "conv": conv((9, 2, 9, 8), (5, 2, 3, 4)),
    "conv_padded": conv((17, 3, 7, 13), (4, 3, 3, 3), padding=1),
    "conv_strided": conv((2, 5, 11, 10), (18, 5, 3, 2), stride=(2, 3), padding=(2, 1)),
    "conv_dilated": conv((3, 2, 12, 9), (3, 2, 3, 3), dilation=2, padding=1),
    "conv_grouped": conv((2, 6, 6, 5), (9, 2, 3, 3), groups=3),
    "conv_depthwise": conv((1, 20, 6, 7), (20, 1, 3, 3), groups=20, padding=1),
    "conv_1x1": conv((1, 19, 5, 5), (33, 19, 1, 1)),
    "conv_one_image": conv((3, 6, 6), (2, 3, 6, 6)),
    "conv_large_batch": conv((67, 2, 24, 24), (3, 2, 3, 3)),
    "pool": pool((9, 3, 7, 8), 2),
    "pool_overlapping": pool((2, 3, 9, 10), 3, stride=2, padding=1),
    "pool_dilated": pool((2, 9, 9), (2, 3), stride=(3, 1), dilation=2),
    "pool_wide": pool((2, 2, 10, 11), 5),
    "pool_of_ties": pool(TIES[None, None], 2),
    "softmax": Case(lambda m, F, x: (F.softmax(x, 0), F.log_softmax(x * 30, -1)), [(6, 23)]),
    "cross_entropy": Case(lambda m, F, x, y: F.cross_entropy(x, y), [(5, 10), labels(3, 0, -100, 9, 3)]),
    "cross_entropy_per_pixel": Case(
        lambda m, F, x, y: F.cross_entropy(x, y, reduction="none", ignore_index=1),
        [(2, 20, 2), labels([1, 19], [0, 4])],
    ),
    "cross_entropy_mean_over_pixels": Case(
        lambda m, F, x, y: F.cross_entropy(x, y), [(4, 4, 5, 5), np.arange(100).reshape(4, 5, 5) % 7 % 4]
    ),
    "nll": Case(lambda m, F, x, y: F.nll_loss(x, y, reduction="sum"), [(3, 4), labels(3, 0, 1)]),
    "mse": Case(lambda m, F, a, b: F.mse_loss(a, b), [(7, 3), (7, 3)]),
}


def values_and_gradients(library, case, inputs):
    """The outputs, then the gradients of the float inputs for fixed random cotangents."""
    floats = [x.requires_grad_() for x in inputs if "float" in str(x.dtype)]
    outputs = outputs_of(library, case, inputs)
    terms = [
        (y * library.tensor(cotangent(y), dtype=y.dtype, device=y.device)).sum() for y in outputs if y.requires_grad
    ]
    if terms:
        sum(terms).backward()
    return [*outputs, *[x.grad for x in floats if x.grad is not None]]


def outputs_of(library, case, inputs):
    outputs = case.function(library, library.nn.functional, *inputs)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def cotangent(output):
    return np.random.default_rng(1).standard_normal(tuple(output.shape))
