import numpy as np

import flowcore as flow
from flowcore import nn, optim
from flowcore.runtime.trace import Trace, tracing


class Function(nn.Graph):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def build(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class Train(nn.Graph):
    def __init__(self, model, **settings):
        super().__init__()
        self.model = model
        self.add_optimizer(optim.SGD(model.parameters(), **{"lr": 0.05, "momentum": 0.9, **settings}))

    def build(self, inputs, labels):
        loss = nn.functional.cross_entropy(self.model(inputs), labels)
        loss.backward()
        return loss


def optimizer_of(graph):
    return graph._optimizers[0]


def plans_of(graph):
    return [recording.executable.plan for _, recording in graph._recordings]


def eager_step(model, optimizer, inputs, labels):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    return loss


def traced(function, arrays):
    """The program of a function from arrays to a list of tensors."""
    trace = Trace("test")
    with tracing(trace):
        results = function(*[flow.Tensor(trace.argument(flow.as_tensor(array)._value.spec)) for array in arrays])
        results = [result._read() for result in results]
    captured = {node: array.numpy() for array, node in trace.captures.values()}
    return trace.finish(results), dict(zip(trace.arguments, arrays, strict=False)) | captured, len(results)


def interpret(function, arrays):
    """Run `function` through each op's NumPy function, with no compiler."""
    program, values, count = traced(function, arrays)
    for node in program.nodes():
        if node.op is not None:
            with np.errstate(all="ignore"):
                values[node] = np.asarray(node.op.numpy(*[values[source] for source in node.inputs], **node.attrs))
            assert (values[node].shape, values[node].dtype) == (node.shape, node.dtype), node
    return [values[node] for node in program.results[:count]]


def assert_close(actual, expected, tolerance=2e-5):
    """Lists of tensors or arrays. Sums may round differently, so the error is relative to the largest value."""
    for got, wanted in zip(actual, expected, strict=True):
        got, wanted = np.asarray(got), np.asarray(wanted)
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(got, wanted, strict=True)
            continue
        scale = np.abs(wanted).max(initial=0) if np.isfinite(wanted).all() else 0
        np.testing.assert_allclose(got, wanted, tolerance, tolerance * scale, strict=True)


def fashion_batches(count, batch_size):
    from flowdata import DataLoader, Subset
    from flowvision import datasets, transforms

    images = datasets.FashionMNISTSample(transform=transforms.ToTensor())
    return list(DataLoader(Subset(images, range(count)), batch_size))
