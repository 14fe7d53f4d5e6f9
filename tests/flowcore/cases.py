"""The op table. A row runs on flowcore or on torch: `m` is the library and `F` its nn.functional."""

import numpy as np

from tests.flowcore.case import INTEGERS, SPECIAL, TIES, Case, labels
from tests.flowcore.layer_cases import LAYER_CASES


def assigned(m, F, x, v, i):
    y = x * 2
    y[1, ::3] = v
    y[i, 2] = v * v
    y[y > 2] = 0.5
    y[:, i, i] = 3
    return y


def hooked(m, F, x):
    y = x * x
    if y.requires_grad:
        y.register_hook(lambda g: g.clamp(min=0))
        y.register_hook(lambda g: g * 3)
    return y + y.sin(), x.exp()


CASES = {
    "hooks": Case(hooked, [(3, 7)], False),
    "numpy_scalars": Case(
        lambda m, F, x, i: (x.sum() * np.float64(2), i / np.float64(4), m.full((2,), np.float64(1), device=x.device)),
        [(5,), INTEGERS],
    ),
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
    "casts_that_wrap": Case(
        lambda m, F, x: (x.byte().float(), x.byte() > 100, x.to(m.int8).float()),
        [np.tile([-3.5, 300, 255.9, 256, -200], 8)],
        False,
    ),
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
    "functions": Case(lambda m, F, x: (x.tanh(), x.sigmoid(), x.erf(), x.sin() * x.cos(), x.expm1()), [(37,)]),
    "functions_of_special_values": Case(
        lambda m, F, x: [f(x.detach()) for f in (m.tanh, m.sigmoid, m.erf, m.floor, m.isinf, m.isfinite, m.sign)],
        [SPECIAL],
        False,
    ),
    "powers": Case(
        lambda m, F, a, b: ((a * a + 1) ** b, 2**a, a**3, a.exp() ** -1.5, a.exp().rsqrt(), (a * a).log1p(), a**0),
        [(9,), (2, 9)],
    ),
    "rounding": Case(
        lambda m, F, x: (x.floor(), x.ceil(), x.round(), x.trunc(), x.detach() // 2, x % -2), [INTEGERS / 2], False
    ),
    "integer_division": Case(
        lambda m, F, i, j: (i // j, i % j, m.div(i, j, rounding_mode="trunc"), 7 // j, i**2, i.byte() // 3),
        [INTEGERS, labels(-4, -1, 1, 2, 3, 5, -2)],
    ),
    "clamp_lerp": Case(lambda m, F, a, b: (a.clamp(-0.5, 0.7), a.clamp(min=b), a.lerp(b, 0.3)), [(3, 9), (9,)]),
    "clamp_on_its_bounds": Case(
        lambda m, F, a, b: (a.clamp(0, 3), a.clamp(min=b), a.clamp(max=b), F.elu(a)), [TIES, TIES.T], False
    ),
    "inexact_remainders": Case(
        lambda m, F, x: (x.detach() // 0.1, x % 0.3, x % np.inf, x % 0, (x > 0) ** 2), [INTEGERS / 2], False
    ),
    "statistics": Case(
        lambda m, F, x: (x.var(), x.std(1, unbiased=False), x.norm(), x.norm(1, 0), x.logsumexp(1), x.prod(0)),
        [(5, 19)],
    ),
    "statistics_of_zeros": Case(lambda m, F, x: (x.prod(0), x.prod(1), x[2:, :2].norm()), [TIES], False),
    "cumsum": Case(lambda m, F, x: (x.cumsum(0), x.cumsum(-1), (x > 0).cumsum(1)), [(3, 21)]),
    "argmin": Case(lambda m, F, x: (x.argmin(), *x.min(1), x.min()), [(6, 21)]),
    "topk": Case(lambda m, F, x: (*x.topk(3), *x.topk(2, 0, largest=False)), [(5, 23)]),
    "sort": Case(lambda m, F, x: (*x.sort(), x.argsort(1, descending=True)), [(3, 23)]),
    "sort_of_ties_and_nan": Case(
        lambda m, F, x: [y.argsort(dim=0, descending=d, stable=True) for y in (x, x.repeat(3)) for d in (False, True)],
        [np.array([np.nan, 1, np.inf, -np.inf, np.nan, 1, -np.inf])],
        False,
    ),
    "cat_stack": Case(
        lambda m, F, a, b: (m.cat([a, b * 2, a[:, :0], b], 1), m.stack([a, a * a, a + 1], -1)), [(3, 11), (3, 2)]
    ),
    "split": Case(lambda m, F, x: (*x.split(4, 1), x.chunk(2)[1] * 2, x.unbind(1)[3]), [(3, 10)]),
    "rearrange": Case(
        lambda m, F, x: (x.flip(0, 1), x.roll(4, 1), x.repeat(2, 1, 2), x.repeat_interleave(2, 0), x.tril(1)), [(3, 10)]
    ),
    "gather": Case(
        lambda m, F, x, i: (x.gather(1, i), x.T.gather(0, i.T), x.index_select(1, i[0]) * 2),
        [(11, 6), np.arange(90).reshape(10, 9) ** 2 % 7 % 6],
    ),
    "index_rows": Case(lambda m, F, x, i: x.exp()[i] + 1, [(5, 3, 19), labels([4, -1, 0], [0, 2, -5])]),
    "index_several": Case(
        lambda m, F, x, i: (x[i, :, i - 1], x[1:, i[:, None], [0, 3]], x[2, ..., i[0]], x[i[:0]]),
        [(4, 3, 5), labels(2, 0, 1, 2)],
    ),
    "scatter": Case(
        lambda m, F, x, s, i: (x.scatter_add(1, i, s), x.scatter(1, i[:, :2], s[:, :2]), x.scatter(1, i, 7.0)),
        [(10, 4), (10, 9), np.arange(90).reshape(10, 9) % 4],
    ),
    "scatter_at_one_index": Case(lambda m, F, x, i: x.scatter(0, i, value=1), [(5,), np.array(3)]),
    "assignment": Case(assigned, [(4, 5, 9), (2, 9), labels(3, 0)]),
    "any_all": Case(lambda m, F, x: ((x > 2).any(1), (x > -2).all(0), (x > 9).any()), [(7, 70)]),
    "empty": Case(lambda m, F, x, w: (x.sum(0), x * 2, F.linear(x, w), x.T @ x), [(0, 4), (3, 4)]),
    "matmul": Case(lambda m, F, a, b: a @ b, [(13, 29), (29, 17)]),
    "matmul_vectors": Case(lambda m, F, a, v: (a @ v, v @ a.T, v @ v), [(5, 19), (19,)]),
    "matmul_batched": Case(lambda m, F, a, b: a @ b, [(2, 1, 5, 9), (3, 9, 4)]),
    "matmul_shared": Case(lambda m, F, a, b: (a @ b, a.transpose(0, 2) @ b, a[:0] @ b), [(2, 3, 5, 9), (9, 4)]),
    "matmul_with_itself": Case(lambda m, F, a: a @ a + a, [(18, 18)]),
    **LAYER_CASES,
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
    return list(outputs) if isinstance(outputs, tuple | list) else [outputs]


def cotangent(output):
    return np.random.default_rng(1).standard_normal(tuple(output.shape))
