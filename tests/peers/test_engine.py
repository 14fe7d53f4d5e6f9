"""flowcore against PyTorch: the op table, promotion, SGD, and LeNet from the same weights."""

import itertools
import operator

import numpy as np
import pytest
import torch

import flowcore as flow
from flowvision.models import LeNet
from tests.flowcore.cases import CASES, values_and_gradients
from tests.flowcore.support import Function, Train, assert_close, fashion_batches


def arrays(tensors):
    return [tensor.detach().numpy() for tensor in tensors]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_values_and_gradients(case):
    expected = arrays(values_and_gradients(torch, case, [torch.tensor(x) for x in case.arrays()]))
    assert_close(values_and_gradients(flow, case, [flow.tensor(x) for x in case.arrays()]), expected)
    assert_close(Function(lambda *inputs: values_and_gradients(flow, case, inputs))(*case.arrays()), expected)


def test_promotion():
    operands = [np.ones(shape, dtype) for dtype in (*flow.dtypes.COMPUTED, flow.float16) for shape in [(), (1,)]]
    for a, b, operation in itertools.product(operands, [*operands, True, 2, 0.5], [operator.mul, operator.truediv]):
        ours, theirs = (operation(m.tensor(a), m.tensor(b) if isinstance(b, np.ndarray) else b) for m in (flow, torch))
        assert ours.dtype == theirs.numpy().dtype, (a, b)


def torch_lenet():
    nn = torch.nn
    features = [nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)]
    classifier = [nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
    model = nn.Sequential()
    model.features, model.flatten, model.classifier = nn.Sequential(*features), nn.Flatten(), nn.Sequential(*classifier)
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {"lr": 0.02, "momentum": 0.9},
        {"lr": 0.01, "momentum": 0, "maximize": True},
        {"lr": 0.05, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.01},
        {"lr": 0.05, "momentum": 0.8, "nesterov": True},
    ],
)
def test_lenet_trains_alike_in_graph_eager_and_pytorch(settings):
    theirs, eager, compiled = torch_lenet(), LeNet(), LeNet()
    for model in (eager, compiled):
        model.load_state_dict(theirs.state_dict())
    start = [x.copy() for x in arrays(theirs.parameters())]
    step = Train(compiled, **settings)
    loops = [(m, model, m.optim.SGD(model.parameters(), **settings)) for m, model in [(torch, theirs), (flow, eager)]]
    for images, labels in fashion_batches(2 * 64 + 13, 64) * 2:
        loss = step(images, labels)
        for m, model, optimizer in loops:
            optimizer.zero_grad()
            other = m.nn.functional.cross_entropy(model(m.as_tensor(images)), m.as_tensor(labels))
            other.backward()
            optimizer.step()
            assert loss.item() == pytest.approx(other.item(), rel=1e-5)

    def changes(model):
        return [new - old for new, old in zip(arrays(model.parameters()), start, strict=True)]

    assert_close(changes(eager), changes(theirs), 1e-3)
    assert_close(changes(compiled), changes(theirs), 1e-3)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: torch.nn.Linear(2, 1)(flow.ones(2)), "PyTorch's linear got a flowcore tensor"),
        (lambda: flow.ones(2).to(torch.device("cpu")), "use flowcore's device"),
        (lambda: flow.ones(2, dtype=torch.long), "use flowcore's dtype"),
        (lambda: flow.nn.Sequential(torch.nn.ReLU()), r"got a torch\.nn\..*ReLU"),
        (lambda: flow.optim.SGD(torch.nn.Linear(1, 1).parameters()), r"got a torch\.nn\..*Parameter"),
    ],
)
def test_mixing_the_libraries_is_named(mistake, message):
    with pytest.raises(TypeError, match=message):
        mistake()


def test_a_draw_from_torch_in_build_is_refused():
    with pytest.raises(RuntimeError, match="or torch"):
        Function(lambda x: x * torch.rand(1).item())(flow.ones(1))


def test_torchs_bfloat16_is_taken_as_it_is():
    theirs = torch.tensor([[1.5, -3.0], [0.25, 2.0**100]], dtype=torch.bfloat16).T
    ours = flow.as_tensor(theirs)
    assert (ours.dtype, ours.float().tolist()) == (flow.bfloat16, theirs.tolist())
