import copy
import functools
import importlib
import math
import pkgutil
from typing import TypeAliasType

import numpy as np
import pytest

import flowcore as flow
from flowcore import nn, optim
from flowcore.nn import functional as F
from flowcore.nn import init
from tests.flowcore.support import Function, Train, assert_close, eager_step, optimizer_of, plans_of

RANDOM = np.random.default_rng(0)
IMAGES = (RANDOM.standard_normal((3, 4, 7, 6)) * 3).astype(np.float32)
ROWS, OTHER_ROWS = IMAGES[:2, :, 0, :5].copy()
SHARES, LABELS = RANDOM.random((4, 5), np.float32), np.array([4, 0, 1, 1])

# How to make each module, where `m` is the library, and its inputs.
MODULES = [
    (lambda m: m.nn.Linear(6, 2, bias=False), IMAGES),
    (lambda m: m.nn.Conv2d(4, 2, 3, 2, 1, 2, 2, False), IMAGES),
    (lambda m: m.nn.Conv2d(4, 2, (2, 3), padding="same", padding_mode="reflect"), IMAGES),
    (lambda m: m.nn.ConvTranspose2d(4, 6, (3, 2), 2, 1, (1, 0), 2), IMAGES),
    (lambda m: m.nn.Sequential(m.nn.Upsample(scale_factor=2), m.nn.Upsample(9, None, "bilinear", True)), IMAGES),
    (lambda m: m.nn.MaxPool2d(3, 2, ceil_mode=True), IMAGES),
    (lambda m: m.nn.AvgPool2d(3, 2, 1, True, False), IMAGES),
    (lambda m: m.nn.AdaptiveAvgPool2d((None, 3)), IMAGES),
    (lambda m: m.nn.AdaptiveMaxPool2d(1), IMAGES),
    (lambda m: m.nn.BatchNorm2d(4, 0.1, 0.3), IMAGES),
    (lambda m: m.nn.BatchNorm1d(5, momentum=None, affine=False), ROWS),
    (lambda m: m.nn.BatchNorm1d(4, track_running_stats=False), IMAGES[..., 0]),
    (lambda m: m.nn.LayerNorm(5, 0.1, bias=False), ROWS),
    (lambda m: m.nn.GroupNorm(2, 4), IMAGES),
    (lambda m: m.nn.Sequential(m.nn.Flatten(0), m.nn.Unflatten(0, (2, 10)), m.nn.Identity(3)), ROWS),
    (lambda m: m.nn.Sequential(m.nn.ZeroPad2d(1), m.nn.ReflectionPad2d((2, 0, 1, 3))), IMAGES),
    (lambda m: m.nn.Sequential(m.nn.Dropout(0), m.nn.Dropout2d(0, True)), IMAGES),
    (lambda m: m.nn.Sequential(m.nn.ELU(0.5), m.nn.LeakyReLU(0.2, True), m.nn.SiLU(), m.nn.ReLU(True)), ROWS),
    (lambda m: m.nn.Sequential(m.nn.Hardswish(), m.nn.GELU("tanh"), m.nn.Softplus(2), m.nn.ReLU6()), ROWS),
    (lambda m: m.nn.Sequential(m.nn.Hardsigmoid(), m.nn.Sigmoid(), m.nn.Tanh()), ROWS),
    (lambda m: m.nn.Sequential(m.nn.LogSoftmax(1), m.nn.Softmax(0)), ROWS),
    (lambda m: m.nn.CrossEntropyLoss(m.tensor(SHARES[0]), ignore_index=0, label_smoothing=0.1), ROWS, LABELS),
    (lambda m: m.nn.NLLLoss(m.tensor(SHARES[0]), ignore_index=1, reduction="sum"), ROWS, LABELS),
    (lambda m: m.nn.MSELoss(reduction="none"), ROWS, OTHER_ROWS),
    (lambda m: m.nn.L1Loss(reduction="sum"), ROWS, OTHER_ROWS),
    (lambda m: m.nn.SmoothL1Loss(beta=2), ROWS, OTHER_ROWS),
    (lambda m: m.nn.BCELoss(m.tensor(SHARES[0])), SHARES, SHARES.round()),
    (lambda m: m.nn.BCEWithLogitsLoss(m.tensor(SHARES[0]), pos_weight=m.tensor(SHARES[1])), ROWS, SHARES),
    (lambda m: m.nn.KLDivLoss(reduction="batchmean"), ROWS, SHARES),
]
each_module = pytest.mark.parametrize("row", MODULES, ids=lambda row: row[0].__code__.co_names[-1])


def passes(library, module, *inputs):
    """The output, the gradients of the first input and the parameters, and the buffers."""
    module.zero_grad()
    output = module(inputs[0].requires_grad_(), *inputs[1:])
    output.backward(library.arange(output.numel()).reshape(output.shape).cos().to(output))
    return [output, inputs[0].grad, *[p.grad for p in module.parameters()], *module.buffers()]


@each_module
def test_a_module_acts_alike_in_a_graph(row):
    make, *inputs = row
    eager = make(flow)
    compiled = copy.deepcopy(eager)
    graph = Function(lambda *inputs: passes(flow, compiled, *inputs))
    for _ in range(2):
        assert_close(graph(*inputs), passes(flow, eager, *map(flow.tensor, inputs)))


@each_module
def test_halves_give_halves_and_float32_losses(row):
    make, *inputs = row
    module, halves = make(flow), [flow.tensor(x).bfloat16() if x.dtype.kind == "f" else x for x in inputs]
    expected = module(halves[0].float(), *halves[1:])
    keeps_float32 = "Norm" in type(module).__name__  # As under mixed precision.
    output = (module if keeps_float32 else module.bfloat16())(*halves)
    assert output.dtype == (flow.float32 if len(inputs) > 1 else flow.bfloat16)
    assert_close([output.float()], [expected], 2e-2)


def test_every_layer_is_exported():
    for file in pkgutil.iter_modules(nn.layers.__path__):
        topic = importlib.import_module(f"flowcore.nn.layers.{file.name}")
        own = {k: v for k, v in vars(topic).items() if k[0] != "_" and getattr(v, "__module__", "") == topic.__name__}
        own = {name: value for name, value in own.items() if not isinstance(value, TypeAliasType)}
        for name, value in own.items() if file.name != "arguments" else ():
            home, other = (nn, F) if isinstance(value, type) else (F, nn)
            assert getattr(home, name) is value
            assert name in home.__all__
            assert not hasattr(other, name)


def test_batch_norm_keeps_its_precision_far_from_zero():
    layer, images = nn.BatchNorm2d(4, momentum=1), IMAGES + np.float32(10_000)
    output, exact = layer(images).numpy(), images.astype(np.float64)
    assert_close([layer.running_var.double()], [exact.var((0, 2, 3), ddof=1)], 1e-5)
    assert output.std((0, 2, 3)) == pytest.approx([1] * 4, abs=1e-3)


def test_batch_norm_counts_a_batch_once_and_only_in_training():
    layer = nn.BatchNorm2d(4)
    layer(IMAGES).sum().backward()
    assert layer(IMAGES[:0]).shape == IMAGES[:0].shape
    layer.eval()(IMAGES).sum().backward()
    assert_close([layer.running_mean], [IMAGES.mean((0, 2, 3)) / 10])
    state = layer.state_dict()
    assert state.pop("num_batches_tracked").item() == 2
    assert not any(layer.load_state_dict(state))


def small_network():
    layers = [nn.Conv2d(4, 5, 3, bias=False), nn.BatchNorm2d(5), nn.ReLU(True), nn.Dropout2d(0.2), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(), nn.Linear(20, 5))


def test_a_graph_trains_with_the_masks_and_statistics_of_eager_mode(device):
    eager = small_network()
    step = Train(copy.deepcopy(eager).to(device))
    optimizer = optim.SGD(eager.parameters(), **optimizer_of(step).defaults)
    for run in (step, lambda *batch: eager_step(eager, optimizer, *batch)):
        flow.manual_seed(1)
        for _ in range(3):
            run(IMAGES, LABELS[:3])
    assert_close(step.model.state_dict().values(), eager.state_dict().values(), 1e-4)
    assert_close([Function(step.model.eval())(flow.tensor(IMAGES, device=device))], [eager.eval()(IMAGES)], 1e-4)


def test_eager_mode_trains_alike_on_a_gpu(gpu):
    here = small_network()
    there = copy.deepcopy(here).cuda()
    for model in (here, there):
        flow.manual_seed(1)
        eager_step(model, optim.SGD(model.parameters(), 0.1), IMAGES, LABELS[:3])
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    assert_close(*[[*model.state_dict().values(), model[0].weight.grad] for model in (there, here)], 1e-4)


def test_a_bad_label_leaves_all_state_untouched(device):
    model = small_network().to(device)
    optimizer = optim.Adam(model.parameters())
    step = Function(lambda images, labels: F.cross_entropy(model(images), labels).backward())
    step.add_optimizer(optimizer)

    def state():
        moments = [x for own in optimizer.state.values() for x in own.values()]
        return [x.tolist() for x in (*model.state_dict().values(), *moments)]

    step(IMAGES, LABELS[:3])
    before = state()
    with pytest.raises(IndexError, match="label 5 is not one of the 5 classes"):
        step(IMAGES, LABELS[:3] + 1)
    assert state() == before


def test_a_graph_stores_no_centred_copy_for_batch_norm():
    layer = nn.BatchNorm2d(4)
    graph = Function(lambda x: passes(flow, layer, x))
    graph(IMAGES)
    clusters = plans_of(graph)[0].clusters
    stored = [node for cluster in clusters for node in cluster.outputs if node.shape == IMAGES.shape]
    assert len(stored) == 3  # The output, its cotangent and the gradient.


@pytest.mark.parametrize("inplace", [False, True])
def test_dropout_scales_what_it_keeps_and_its_gradient_has_the_same_mask(inplace):
    x = flow.ones(100, 100, requires_grad=True)
    output = F.dropout(x * 1, np.float64(0.75), inplace=inplace)
    output.sum().backward()
    assert set(output.flatten().tolist()) == {0, 4}
    assert output.mean().item() == pytest.approx(1, abs=0.06)
    assert x.grad.equal(output)
    assert not F.dropout(x, 0.75).equal(output)
    assert not F.dropout(x, 1).any()


def test_dropout2d_drops_whole_channels():
    kept = nn.Dropout2d()(flow.ones(6, 5, 2, 2)).sum((2, 3))
    assert set(kept.flatten().tolist()) == {0, 8}
    assert len({tuple(row) for row in kept.tolist()}) > 1


@pytest.mark.parametrize("activation", [F.relu, F.relu6, F.leaky_relu, F.silu])
def test_an_activation_in_place_changes_its_input_and_nothing_else(activation):
    def run(inplace):
        x = flow.tensor(ROWS * 2, requires_grad=True)
        y = x * 1
        alias, output = y.detach(), activation(y, inplace=inplace)
        assert (output is y, alias.equal(output)) == (inplace, inplace)
        (output * OTHER_ROWS).sum().backward()
        return output, x.grad

    assert_close(run(True), run(False))


@pytest.mark.parametrize("compiled", [False, True])
def test_modules_in_place_can_follow_a_view(compiled):
    model = nn.Sequential(nn.Conv2d(4, 1, 3), nn.Flatten(), nn.Dropout(0.5, True), nn.Flatten(0), nn.ReLU(True))
    both = functools.partial(passes, flow, model)
    call = Function(both) if compiled else both

    def run(x):
        flow.manual_seed(0)
        return call(x)

    found = run(flow.tensor(IMAGES))
    model[2].inplace = model[4].inplace = False
    assert_close(found, run(flow.tensor(IMAGES)))


def test_an_activation_in_place_cannot_spoil_a_gradient():
    x = flow.tensor(ROWS, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        F.relu(x, inplace=True)
    y = x * 1
    view, square = y[0], y * y
    F.relu(y, inplace=True)
    with pytest.raises(RuntimeError, match="changed in place"):
        square.sum().backward()
    with pytest.raises(RuntimeError, match="view was taken before"):
        view * 2


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("clip", "norm", "clipped"),
    [
        (lambda weights: nn.utils.clip_grad_norm_(weights, 6.5), 13, [1.5, -2, 6]),
        (lambda weights: nn.utils.clip_grad_norm_(weights, 20, 1), 19, [3, -4, 12]),
        (lambda weights: nn.utils.clip_grad_norm_(iter(weights), 3, math.inf), 12, [0.75, -1, 3]),
        (lambda weights: nn.utils.clip_grad_value_(weights, 3.5), None, [3, -3.5, 3.5]),
    ],
)
def test_gradients_are_clipped(clip, norm, clipped, compiled):
    weights = [nn.Parameter(flow.ones(size)) for size in (2, 1, 4)]

    def run(slopes):
        (flow.cat(weights[:2]) * slopes).sum().backward()
        return clip(weights), flow.cat([weight.grad for weight in weights[:2]])

    found, gradients = (Function(run) if compiled else run)(flow.tensor([3.0, -4, 12]))
    assert (found and found.item(), gradients.tolist()) == (pytest.approx(norm), pytest.approx(clipped))


@pytest.mark.parametrize(
    ("fill", "mean", "std"),
    [
        (lambda x: init.kaiming_normal_(x, mode="fan_out", nonlinearity="relu"), 0, (2 / 900) ** 0.5),
        (lambda x: init.kaiming_uniform_(x, math.sqrt(5)), 0, (1 / 3 / 450) ** 0.5),
        (lambda x: init.xavier_uniform_(x, init.calculate_gain("tanh")), 0, 5 / 3 * (2 / 1350) ** 0.5),
        (init.xavier_normal_, 0, (2 / 1350) ** 0.5),
        (init.trunc_normal_, 0, 0.8796),
        (lambda x: init.trunc_normal_(x, 1, 2, 1, math.inf), 2.5958, 1.2056),
        (lambda x: init.trunc_normal_(x, a=10, b=11), 10.0981, 0.0971),
    ],
)
def test_initial_weights_have_their_mean_and_spread(fill, mean, std):
    values = fill(nn.Parameter(flow.zeros(100, 50, 3, 3))).numpy()
    assert (values.mean(), values.std()) == pytest.approx((mean, std), abs=0.02 * std)


def test_orthogonal_and_dirac_weights_keep_their_input(device):
    wide, tall = (init.orthogonal_(flow.zeros(shape, device=device), 2).flatten(1) for shape in [(3, 2, 4), (5, 3)])
    assert_close([wide @ wide.T, tall.T @ tall], [init.eye_(flow.zeros(3, 3)) * 4] * 2)
    layer = nn.Conv2d(4, 4, 3, padding="same", groups=2, bias=False, device=device)
    init.dirac_(layer.weight, 2)
    assert_close([layer(IMAGES)], [IMAGES])


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: nn.BatchNorm2d(3)(IMAGES), RuntimeError, r"needs parameters of shape \(4,\), got \(3,\)"),
        (lambda: nn.CrossEntropyLoss()(flow.arange(4), ROWS), TypeError, "Swap them"),
        (lambda: nn.BatchNorm2d(5)(ROWS), ValueError, r"\(N, C, H, W\), got \(4, 5\)"),
        (lambda: nn.BatchNorm1d(5)(ROWS[:1]), ValueError, "drop_last"),
        (lambda: F.batch_norm(ROWS, None, None), ValueError, "running_mean"),
        (lambda: nn.LayerNorm(4)(ROWS), RuntimeError, r"ends in \(4,\)"),
        (lambda: nn.GroupNorm(3, 4), ValueError, "3 groups"),
        (lambda: nn.Conv2d(1, 1, 3, 2, "same"), ValueError, "stride 1"),
        (lambda: nn.Conv2d(1, 1, 3, padding_mode="mirror"), ValueError, "reflect"),
        (lambda: F.avg_pool2d(IMAGES, 9), RuntimeError, "does not fit"),
        (lambda: F.adaptive_avg_pool2d(ROWS, 1), RuntimeError, r"\(N, C, H, W\)"),
        (lambda: F.pad(ROWS, (5, 0), "reflect"), RuntimeError, "too short"),
        (lambda: F.pad(ROWS, (1, 1, 1)), ValueError, "two amounts"),
        (lambda: nn.Dropout(50), ValueError, "from 0 to 1"),
        (lambda: F.gelu(LABELS), TypeError, "floating-point"),
        (lambda: F.softmax(IMAGES), ValueError, "dim=1"),
        (lambda: F.cross_entropy(ROWS, LABELS * 1.0), TypeError, r"\.long\(\)"),
        (lambda: F.cross_entropy(ROWS, LABELS, SHARES[0, :4]), RuntimeError, "each of 5 classes"),
        (lambda: F.l1_loss(ROWS, ROWS[:, :1]), RuntimeError, "equal shapes"),
        (lambda: F.binary_cross_entropy(ROWS, SHARES), IndexError, "with_logits"),
        (lambda: F.one_hot(LABELS, 4), IndexError, "label 4"),
        (lambda: init.kaiming_normal_(flow.ones(3)), ValueError, "biases"),
        (lambda: init.zeros_(None), TypeError, "bias may be None"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_an_embedding_keeps_its_padding_at_zero_and_refuses_a_bad_row():
    table = nn.Embedding(4, 3, padding_idx=1)
    step = Train(table)
    step(np.array([1, 2, 1]), np.array([0, 1, 2]))
    assert table.weight.any(1).tolist() == [True, False, True, True]
    with pytest.raises(IndexError, match="index -1 is out of range"):
        table(flow.tensor([0, -1]))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: F.interpolate(IMAGES), "either size or scale_factor"),
        (lambda: F.interpolate(IMAGES[0], 3), r"shape \(N, C, H, W\)"),
        (lambda: F.interpolate(IMAGES, 3, mode="bicubic"), "mode must be 'bilinear'"),
        (lambda: F.interpolate(IMAGES, scale_factor=0.01), "leave a pixel"),
        (lambda: nn.ConvTranspose2d(3, 2, 3)(IMAGES), r"got \(3, 4, 7, 6\) and \(3, 2, 3, 3\)"),
        (lambda: nn.ConvTranspose2d(4, 2, 3, output_padding=1)(IMAGES), "below the stride"),
        (lambda: nn.Embedding(4, 3, 4), "not one of the 4 rows"),
    ],
)
def test_resizing_and_embedding_name_the_mistake(mistake, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        mistake()
