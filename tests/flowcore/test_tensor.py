import copy
import pickle

import numpy as np
import pytest
from PIL import Image

import flowcore as flow
from flowcore.nn import functional as F
from flowcore.tensors.fusion import fused


def test_creation_follows_pytorch_dtypes():
    made = [flow.tensor([1.5]), flow.tensor([1]), flow.tensor(True), flow.tensor(np.zeros(1)), flow.arange(1, 2, 0.5)]
    assert [x.dtype for x in made] == [flow.float32, flow.int64, flow.bool, flow.float64, flow.float32]
    assert flow.arange(10, 0, -4).tolist() == [10, 6, 2]
    assert flow.full((2,), 7).tolist() == [7, 7]


def test_as_tensor_shares_memory_and_tensor_copies():
    array = np.zeros(3, np.float32)
    shared, copied = flow.as_tensor(array), flow.tensor(array)
    shared[1:] += 2
    assert (array.tolist(), copied.tolist()) == ([0, 2, 2], [0, 0, 0])
    assert np.shares_memory(np.asarray(shared), array)
    assert np.shares_memory(np.from_dlpack(shared), array)


def test_arrays_work_wherever_tensors_do(device):
    x, array = flow.ones(2, device=device, requires_grad=True), np.array([2, 3], np.float32)
    (array * x + x @ array - F.relu(x) / array).sum().backward()
    assert x.grad.device is device
    np.testing.assert_allclose(x.grad, 3 * array - 1 / array, 1e-6)


def test_views_write_through_in_eager_mode(device):
    x = flow.zeros(3, 4, device=device)
    x[1] = 1
    x.T[2].add_(flow.arange(3.0, device=device))
    x[:, 1:] = x[:, :-1]
    assert x.tolist() == [[0, 0, 0, 0], [1, 1, 1, 2], [0, 0, 0, 2]]


def test_gradients_accumulate_and_own_their_memory():
    a, b = flow.ones(2, requires_grad=True), flow.ones(2, requires_grad=True)
    (a + b).sum().backward()
    loss = (a * 3).sum()
    loss += a.mean()
    loss.backward(retain_graph=True)
    loss.backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([8, 8], [1, 1])
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()


def test_leaves_share_a_gradient_neither_with_each_other_nor_with_the_caller():
    a, b, given = flow.ones(2, requires_grad=True), flow.ones(2, requires_grad=True), flow.ones(2)
    ((a + b) * 2).backward(given)
    a.grad.add_(1)
    assert b.grad.tolist() == [2, 2]
    a.grad = None
    (a + 1).backward(given)
    a.grad.add_(1)
    assert given.tolist() == [1, 1]


def test_a_deep_chain_needs_no_recursion():
    x = y = flow.ones((), requires_grad=True)
    for _ in range(3000):
        y = y + x
    y.backward()
    assert x.grad.item() == 3001


def test_no_grad_is_a_context_and_a_decorator():
    x = flow.ones(1, requires_grad=True)
    double = flow.no_grad()(lambda: x * 2)
    with flow.no_grad(), flow.enable_grad():
        assert (x * 2).requires_grad
    assert [double().requires_grad, double().requires_grad, flow.is_grad_enabled()] == [False, False, True]


def test_a_write_that_would_corrupt_a_gradient_is_an_error():
    w, x = flow.ones(2, 2, requires_grad=True), flow.ones(1, 2)
    results = [(w * x).sum(), F.linear(x, w).sum(), (w + x).sum()]
    x[0].zero_()
    for result in results[:2]:
        with pytest.raises(RuntimeError, match="changed in place"):
            result.backward()
    results[2].backward()
    assert w.grad.tolist() == [[1, 1], [1, 1]]
    with pytest.raises(RuntimeError, match="leaf"):
        w.add_(1)
    y = w * 2
    row = y[0]
    with pytest.raises(RuntimeError, match="through a view"):
        row.mul_(2)
    y.mul_(2)
    with pytest.raises(RuntimeError, match="before its base was changed"):
        row.sum()
    total = flow.zeros(2, 2)
    flat = total.view(4)
    total += w
    with pytest.raises(RuntimeError, match="before its base was changed"):
        flat.sum()


def test_reading_and_printing():
    x = flow.tensor([[1.5, 2]], requires_grad=True)
    assert repr(x) == "tensor([[1.5, 2. ]], requires_grad=True)"
    assert repr(x.double().sum()) == "tensor(3.5, dtype=float64, grad_fn=<sum>)"
    assert f"{x.sum():.2f} {x.sum()} {int(x[0, 1])} {len(x)}" == "3.50 3.5 2 1"
    assert ["a", "b"][flow.tensor(1)] == "b"
    assert [row.tolist() for row in x.T] == [[1.5], [2]]


def test_pickles_and_copies_are_independent(device):
    x = flow.nn.Parameter(flow.ones(2, device=device))
    for twin in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x)):
        assert (type(twin), twin.device, twin.requires_grad) == (flow.nn.Parameter, device, True)
        twin.data.add_(1)
        assert (twin.tolist(), x.tolist()) == ([2, 2], [1, 1])


def test_a_seed_repeats_every_generator():
    def draws(seed):
        flow.manual_seed(seed)
        return [flow.rand(2).tolist(), flow.randn(2).tolist(), flow.randint(1000, (2,)).tolist(), np.random.rand()]

    assert draws(1) == draws(1)
    assert all(a != b for a, b in zip(draws(1), draws(2), strict=True))


def test_old_constructors_copy_data_or_take_sizes():
    assert repr(flow.Tensor(np.arange(2))) == repr(flow.FloatTensor([0, 1])) == "tensor([0., 1.])"
    assert [flow.Tensor(2, 3).shape, flow.Tensor().shape, flow.LongTensor(4).shape] == [(2, 3), (0,), (4,)]
    assert flow.ones(1).type(flow.LongTensor).dtype == flow.int64


def test_keywords_that_pytorch_also_takes():
    x = flow.arange(6).reshape(shape=(2, 3)).to(memory_format=flow.channels_last)
    assert x.sum(axis=1, keepdims=True).tolist() == [[3], [12]]
    assert flow.flip(x, dims=[1]).permute(dims=(1, 0)).argmax(axis=0).tolist() == [0, 0]
    assert flow.cat([flow.zeros(size=(1, 2)), flow.randn(size=(1, 1))], axis=1).shape == (1, 3)
    assert flow.full((1,), x.max()).tolist() == [5]
    assert [4 in +x, 6 in x] == [True, False]


def test_every_augmented_assignment_writes_in_place():
    x = alias = flow.tensor([3, 4])
    x **= 2
    x //= 2
    x %= 5
    x |= 8
    x &= 13
    x ^= 1
    assert alias.tolist() == [13, 8]
    assert flow.ones(2).addcmul_(x, x, value=2).addcdiv_(x, x, value=-1).tolist() == [338, 128]


def test_masked_select_broadcasts_from_the_last_dimension():
    assert flow.arange(4).view(2, 2).masked_select(flow.tensor([True, False])).tolist() == [0, 2]


def test_grad_reaches_leaves_and_results_and_stores_nothing():
    x, unused = flow.tensor([1.0, 2], requires_grad=True), flow.ones(1, requires_grad=True)
    y = x * 3
    loss = (y * y).sum()
    assert [g.tolist() for g in flow.autograd.grad(loss, [x, y], retain_graph=True)] == [[18, 36], [6, 12]]
    assert x.grad is None
    assert flow.autograd.grad(loss, unused, retain_graph=True, allow_unused=True) == (None,)
    with pytest.raises(RuntimeError, match=r"inputs \[1\]"):
        flow.autograd.grad(loss, [x, unused])


def test_a_fused_function_takes_a_numpy_scalar_as_a_number():
    scaled = fused(lambda x, factor: x * factor)
    assert [scaled(flow.ones(1), np.float32(factor)).item() for factor in (2, 3)] == [2, 3]


M, IMAGES = flow.ones(2, 3), flow.ones(1, 3, 4, 4)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: M + flow.ones(2), RuntimeError, r"add: shapes \(2, 3\) and \(2,\)"),
        (lambda: M @ M, RuntimeError, "cannot be multiplied"),
        (lambda: M.reshape(4, -1), RuntimeError, "6 elements"),
        (lambda: M.T.view(6), RuntimeError, "use reshape"),
        (lambda: M.sum(2), IndexError, "expected -2 to 1"),
        (lambda: M[2], IndexError, "index 2 is out of range"),
        (lambda: M[M[0] > 0], IndexError, r"mask of shape \(3,\) does not fit"),
        (lambda: M[:, [0, -4]], IndexError, "index -4 is out of range for dimension 1"),
        (lambda: M[M], TypeError, "integer indices"),
        (lambda: M[0.5], IndexError, "got 0.5"),
        (lambda: M.long() // 0, IndexError, "division by zero"),
        (lambda: flow.cat([M, M.T]), RuntimeError, r"\(2, 3\) and \(3, 2\) must differ only"),
        (lambda: flow.stack([M, M.T]), RuntimeError, "one shape"),
        (lambda: flow.cat([]), ValueError, "one or more"),
        (lambda: M.topk(4), RuntimeError, "cannot take 4"),
        (lambda: M.split([1, 3], 1), RuntimeError, "size 3"),
        (lambda: M.item(), RuntimeError, "one element"),
        (lambda: M.long().mean(), TypeError, r"\.float\(\)"),
        (lambda: M.long().div_(2), RuntimeError, "cannot be written"),
        (lambda: M[:1].expand(4, 3).add_(1), RuntimeError, "repeats its elements"),
        (lambda: M.backward(), RuntimeError, "requires grad"),
        (lambda: M.to("gpu"), ValueError, "unknown device"),
        (lambda: flow.tensor(["a"]), TypeError, "cannot hold"),
        (lambda: flow.Tensor((2, 3)), TypeError, "a shape or values"),
        (lambda: M.masked_select(M), TypeError, "bool mask"),
        (lambda: F.conv2d(Image.new("L", (4, 4)), IMAGES), TypeError, "as input, got Image. Use transforms.ToTensor"),
        (lambda: F.cross_entropy(M, [0, 1]), TypeError, "tensor as target, got list"),
        (lambda: flow.nn.Sequential([flow.nn.ReLU()]), TypeError, r"\*layers"),
        (lambda: fused(lambda x: x + M)(M), RuntimeError, "not given"),
        (lambda: F.linear(IMAGES, M), RuntimeError, "takes 3 features"),
        (lambda: F.linear(M.double(), M), TypeError, "float64 and float32"),
        (lambda: F.conv2d(IMAGES.to(flow.uint8), IMAGES), TypeError, "ToTensor"),
        (lambda: F.conv2d(IMAGES.permute(0, 2, 3, 1), IMAGES), RuntimeError, "Channels come first"),
        (lambda: F.conv2d(IMAGES[..., :2], IMAGES), RuntimeError, "does not fit"),
        (lambda: F.conv2d(IMAGES, IMAGES, stride=0), ValueError, "stride"),
        (lambda: F.max_pool2d(IMAGES, 5), RuntimeError, "does not fit"),
        (lambda: F.cross_entropy(M, flow.tensor([0, 3])), IndexError, "label 3"),
        (lambda: F.cross_entropy(M, flow.tensor([[0], [1]])), RuntimeError, r"target of shape \(2,\)"),
        (lambda: F.cross_entropy(M, flow.ones(2)), TypeError, r"\.long\(\)"),
        (lambda: F.mse_loss(M, M[0]), RuntimeError, "equal shapes"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_the_old_constructors_take_numpy_integers_as_sizes():
    assert flow.Tensor(np.int64(2), 3).shape == (2, 3)
