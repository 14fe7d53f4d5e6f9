import flowcore as flow
from flowvision import datasets, transforms
from tests.pytorch_style import make_network, train_and_test


def test_a_pytorch_style_loop_runs_unchanged():
    dataset = datasets.FashionMNISTSample(False, transforms.ToTensor())
    losses, accuracy = train_and_test(flow, make_network(flow), dataset, 6, shuffle=True)
    assert losses[-1] < losses[0] / 2
    assert accuracy > 0.6
