import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flowcore as flow
from flowcore import nn, ordering
from flowcore.backends.cpu import backend
from flowcore.backends.cpu.instructions import REGISTRY
from flowcore.compiler.kernel import Buffer
from flowcore.compiler.lower import lower
from flowcore.compiler.partition import MAX_EPILOGUE, MAX_TERMS, Cluster, partition
from flowcore.compiler.simplify import simplify
from flowcore.ir import Node, make_node
from flowcore.nn import functional as F
from flowcore.ops import pointwise
from flowvision.models import LeNet
from tests.flowcore.case import Case
from tests.flowcore.cases import values_and_gradients
from tests.flowcore.layer_cases import conv
from tests.flowcore.support import Function, Train, assert_close, fashion_batches, interpret, plans_of, traced


def clusters_of(function, *shapes):
    program, _, _ = traced(lambda *x: [function(*x)], [np.zeros(shape, np.float32) for shape in shapes])
    return partition(simplify(program))


def ops_of(cluster):
    return [node.op.name for node in cluster.ops]


def test_bias_and_activation_join_their_convolution():
    (cluster,) = clusters_of(lambda x, w, b: F.conv2d(x, w, b).relu(), (4, 3, 8, 8), (5, 3, 3, 3), (5,))
    assert {"conv2d", "add", "relu"} <= set(ops_of(cluster))
    assert len(cluster.outputs) == 1


def test_what_follows_a_linear_layer_joins_it_at_any_rank():
    (cluster,) = clusters_of(lambda x, w, b: x + F.gelu(F.linear(x, w, b)), (2, 3, 5, 20), (20, 20), (20,))
    assert {"inner", "erf"} <= set(ops_of(cluster))


def test_a_long_epilogue_stays_out_of_its_product():
    def function(x, w):
        y = x @ w
        return sum(y * x[:, :1].tanh() ** power for power in range(MAX_EPILOGUE))

    (product,) = [cluster for cluster in clusters_of(function, (9, 20), (20, 30)) if "inner" in ops_of(cluster)]
    assert "add" not in ops_of(product)


def test_a_matrix_that_a_batch_shares_has_one_product_for_its_gradient():
    def gradient(x, w):
        (x @ w.requires_grad_()).square().sum().backward()
        return w.grad

    assert [cluster.shape for cluster in clusters_of(gradient, (7, 5, 20), (20, 30))] == [
        (7, 5, 30),
        (30, 20),
        (20, 30),
    ]


@pytest.mark.parametrize("norm", [lambda x: F.layer_norm(x, (20,)), lambda x: F.group_norm(x, 2)])
def test_a_norm_stores_nothing_of_its_inputs_size_but_the_gradient(norm):
    def gradient(x, g):
        norm(x.requires_grad_()).backward(g)
        return x.grad

    shape = (3, 6, 20)
    assert sum(node.shape == shape for cluster in clusters_of(gradient, shape, shape) for node in cluster.outputs) == 1


@pytest.mark.parametrize(("activation", "op"), [(F.silu, "sigmoid"), (F.gelu, "erf")])
@pytest.mark.parametrize(("rows", "times"), [(8, 1), (512, 2)])
def test_a_large_activation_is_computed_again_by_whoever_reads_its_input_anyway(activation, op, rows, times):
    def gradient(x, w):
        (activation(x.requires_grad_()) @ w).square().sum().backward()
        return x.grad

    clusters = clusters_of(gradient, (rows, 512), (512, 20))
    assert sum(op in ops_of(cluster) for cluster in clusters) == times


def test_constants_repeats_and_dead_code_are_removed():
    def function(x):
        x.log()
        return x.exp() + x.exp() * (flow.ones(3) * 2 + 1)

    (cluster,) = clusters_of(function, (3,))
    assert sorted(ops_of(cluster)) == ["add", "copy", "exp", "full", "mul"]


def test_fusion_never_makes_a_cycle():
    """Both ends of the diamond are pointwise, and fusing them would put the product inside its own input."""

    def diamond(x):
        y = x.exp()
        return y + y @ y

    ready = set()
    clusters = clusters_of(diamond, (20, 20))
    for cluster in clusters:
        assert all(node.op is None or node in ready for node in cluster.inputs)
        ready.update(cluster.outputs)
    assert len(clusters) == 2


def test_a_chain_of_ten_thousand_ops_makes_bounded_kernels():
    def chain(x):
        for _ in range(5_000):
            x = (x + 1).T
        return x

    graph = Function(chain)
    assert graph(np.zeros((2, 3), np.float32)).tolist() == [[5_000] * 3] * 2
    assert len(plans_of(graph)[0].clusters) <= 5_000 // MAX_TERMS + 2


def test_a_chain_of_reshapes_and_transposes_keeps_short_index_maps():
    def shuffle(x):
        for _ in range(60):
            x = x.T.reshape(6, 35)
        return x

    x = np.arange(210).reshape(6, 35)
    assert Function(shuffle)(x).tolist() == shuffle(x).tolist()


def square_and_add(dtype="float32"):
    x = Node((3,), np.dtype(dtype))
    square = make_node(pointwise.mul, x, x)
    both = make_node(pointwise.add, square, square)
    return x, square, both, {node: Buffer(node.shape, node.dtype) for node in (x, both)}


def test_a_cluster_lowers_from_any_order_with_operands_used_twice():
    x, square, both, buffers = square_and_add()
    (kernel,) = lower(Cluster([both], dict.fromkeys([both, square]), {x: None}), "G_0", buffers, REGISTRY)
    assert [scalar.instruction for scalar in kernel.body] == ["load", "mul", "add"]
    assert repr(kernel).startswith("kernel G_0 for i0 < 3")


def test_a_cycle_names_its_ops():
    x, square, both, buffers = square_and_add()
    square.inputs = (x, both)
    with pytest.raises(ValueError, match=r"cycle.*add.*mul"):
        lower(Cluster([both], dict.fromkeys([both, square]), {x: None}), "G_0", buffers, REGISTRY)


def test_a_missing_kernel_names_the_op_dtype_device_and_what_is_registered():
    with pytest.raises(NotImplementedError, match=r"bitwise_and has no kernel for float32 on cpu.*bool, uint8"):
        Function(lambda x: x & x)(np.zeros(3, np.float32))


@given(st.lists(st.lists(st.integers(0, 30), max_size=3), max_size=30), st.randoms())
def test_sorting_puts_inputs_first(picks, random):
    inputs = [[pick % item for pick in chosen] if item else [] for item, chosen in enumerate(picks)]
    items = random.sample(range(len(inputs)), len(inputs))
    for order in (ordering.sort(items, inputs.__getitem__), ordering.reachable(items, inputs.__getitem__)):
        assert sorted(order) == sorted(items)
        assert all(order.index(source) < order.index(item) for item in order for source in inputs[item])


def test_the_lenet_step_is_few_kernels_that_reuse_memory():
    step = Train(LeNet())
    step(*fashion_batches(64, 64)[0])
    (plan,) = plans_of(step)
    assert len(plan.codes) <= 60
    temporaries = [buffer for buffer, place in plan.places.items() if place.base == 0]
    assert plan.arena_bytes < 0.8 * sum(buffer.size * buffer.dtype.itemsize for buffer in temporaries)


def test_an_inference_norm_joins_its_convolution():
    graph = Function(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval())
    graph(np.ones((2, 3, 9, 9), np.float32))
    assert [len(cluster.shape) for cluster in plans_of(graph)[0].clusters].count(4) == 1


def test_updates_run_early_and_activations_are_computed_again_to_save_memory(monkeypatch):
    def train(large):
        monkeypatch.setattr("flowcore.compiler.order.LARGE", large)
        monkeypatch.setattr("flowcore.compiler.order.CROWDED", large)
        monkeypatch.setattr(backend, "_compiler_version", lambda: large)
        flow.manual_seed(0)
        blocks = [(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU()) for _ in range(8)]
        step = Train(nn.Sequential(*[layer for block in blocks for layer in block]))
        losses = [step(flow.randn(200, 32), flow.arange(200) % 32).item() for _ in range(3)]
        return losses, plans_of(step)[0]

    (expected, keeping), (losses, plan) = train(2**30), train(2000)
    assert losses == expected
    assert plan.arena_bytes < 0.75 * keeping.arena_bytes
    writes = [n for n, cluster in enumerate(plan.clusters) if cluster.outputs[0] in plan.program.writes.values()]
    assert min(n for n in writes if plan.clusters[n].shape == (32, 32)) < 0.7 * len(plan.clusters)


MOVES = [
    lambda a, b: a + b.mean(),
    lambda a, b: a * b.sum(0)[:1],
    lambda a, b: a.relu() - a * 0.5,
    lambda a, b: a.T,
    lambda a, b: a.reshape(a.shape[::-1]),
    lambda a, b: a[a.shape[0] // 3 :, ::2],
    lambda a, b: a - a.amax(1, keepdim=True),
    lambda a, b: a.sum(0, keepdim=True).expand(5, -1),
    lambda a, b: a @ a.T / a.shape[1],
    lambda a, b: a.where(a > b[0, 0] + 0.01, a.T.T * 2),
    lambda a, b: F.softmax(a, 0),
    lambda a, b: a.unfold(1, min(3, a.shape[1]), 2).flatten(1),
    lambda a, b: a[flow.arange(7) * 5 % len(a)].tanh(),
    lambda a, b: a.gather(1, a.argmax(1, keepdim=True)) * a.sigmoid(),
    lambda a, b: flow.cat([a, a[:, :2] * b.mean(), a.flip(0)], 1),
    lambda a, b: a.scatter_add(0, (a > 0).long() * (len(a) - 1), a.erf()),
    lambda a, b: a.cumsum(1) * flow.rand_like(a),
    lambda a, b: overwritten(a, b.amin()),
]


def overwritten(a, value):
    a = a.clone()
    a[1::2, -1] = value
    return a


@settings(max_examples=30)
@given(
    st.tuples(*[st.sampled_from([1, 3, 9, 12, 17, 40])] * 2),
    st.lists(st.tuples(st.sampled_from(MOVES), st.integers(1, 3), st.integers(1, 9)), min_size=2, max_size=8),
)
def test_random_programs_and_their_gradients(shape, moves):
    def program(m, F, x):
        values = [x]
        for move, first, second in moves:
            values.append(move(values[-first % len(values)], values[-second % len(values)]))
        return *values[-2:], (values[-1].unsqueeze(1) * values[-1]).sum(1).sum()

    check_compiled(Case(program, [shape]), against_eager=True)


@settings(max_examples=25)
@given(st.data())
def test_random_convolutions_and_their_gradients(data):
    def draw(low, high, count=2):
        return data.draw(st.tuples(*[st.integers(low, high)] * count))

    (batch, filters), (channels, groups), size, dilation = draw(1, 18), draw(1, 3), draw(1, 4), draw(1, 2)
    image = [d * (k - 1) + extra for k, d, extra in zip(size, dilation, draw(1, 14), strict=True)]
    options = {"stride": draw(1, 3), "padding": draw(0, 3), "dilation": dilation, "groups": groups}
    check_compiled(conv((batch, channels * groups, *image), (filters * groups, channels, *size), **options))


def check_compiled(case, against_eager=False):
    def both_passes(*inputs):
        return values_and_gradients(flow, case, inputs)

    arrays = case.arrays(np.float64)
    state, compiled = flow.get_rng_state(), Function(both_passes)(*arrays)
    flow.set_rng_state(state)
    expected = both_passes(*map(flow.tensor, arrays)) if against_eager else interpret(both_passes, arrays)
    for got, wanted in zip(compiled, expected, strict=True):
        np.testing.assert_allclose(got.numpy(), wanted, 1e-9, 1e-9)


def test_strided_and_reversed_inputs_need_no_copy():
    x = np.random.default_rng(0).standard_normal((20, 30), np.float32)
    graph = Function(lambda a: [a @ a.T, a * 2, a.sum(0)])
    for view in (x.T, x[::-1, 3::2], np.broadcast_to(x[0], (9, 30))):
        assert_close(graph(view), [view @ view.T, view * 2, view.sum(0)])
