"""What each contender runs on a GPU, on made-up data. A job ends by reading a value, so it includes all its work."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.jobs import LR, MOMENTUM, batch
from benchmarks.measure import Job
from benchmarks.networks import Workload, model

STEPS = 20
"""In one job, so that the host can run ahead as it does in training."""
EPOCH_IMAGES = 60_000
RESNET50 = {size: Workload(partial(model, "resnet50"), (size, 3, 224, 224)) for size in (1, 2, 4, 8, 16)}


def airbench(nn: Any) -> Any:
    """The layers of `recipes.cifar_fast`."""
    layers = [nn.Conv2d(3, 24, 2).requires_grad_(False), nn.GELU()]
    for inputs, outputs in (24, 64), (64, 256), (256, 256):
        first, second = (nn.Conv2d(channels, outputs, 3, padding=1, bias=False) for channels in (inputs, outputs))
        layers += [first, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.GELU()]
        layers += [second, nn.BatchNorm2d(outputs), nn.GELU()]
    return nn.Sequential(*layers, nn.MaxPool2d(3), nn.Flatten(), nn.Linear(256, 10, bias=False))


def graph_steps(workload: Workload, half: bool = False) -> Job:
    import flowcore as flow

    step, data = _graph(workload, half), [flow.tensor(array, device="cuda") for array in batch(workload.shape)]
    return _repeated(lambda: step(*data))


def graph_epoch(workload: Workload) -> Job:
    import flowcore as flow
    from flowdata import DataLoader
    from flowvision import datasets, transforms

    dataset = datasets.FashionMNISTSample(transform=transforms.ToTensor())
    dataset.data, dataset.targets = _pictures()
    step, loader = _graph(workload, False), DataLoader(dataset, 256, shuffle=True, to=flow.cuda.Uploader())
    return lambda: [step(*data) for data in loader].pop().item()


def torch_steps(workload: Workload, half: bool = False, captured: bool = False, compiled: bool = False) -> Job:
    import torch

    step, (images, labels) = _torch(workload, half, compiled), (torch.tensor(x).cuda() for x in batch(workload.shape))
    images = images.to(memory_format=torch.channels_last)
    if not captured:
        return _repeated(lambda: step(images, labels))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step(images, labels)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = step(images, labels)
    # The closure keeps alive all that the graph uses.
    return _repeated(lambda: (graph.replay(), step, images, labels, loss)[-1])


def torch_epoch(workload: Workload, workers: int) -> Job:
    import torch
    from torchvision import datasets, transforms

    dataset = datasets.FashionMNIST.__new__(datasets.FashionMNIST)
    dataset.data, dataset.targets = map(torch.tensor, _pictures())
    dataset.transform, dataset.target_transform = transforms.ToTensor(), None
    options = {"num_workers": workers, "persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    step, loader = _torch(workload), torch.utils.data.DataLoader(dataset, 256, True, pin_memory=True, **options)
    return lambda: [step(*[x.cuda(non_blocking=True) for x in data]) for data in loader].pop().item()


def check_transforms(device: str = "cuda") -> None:
    """A dataset that lives on the device gives, augmented there, the batches that NumPy gives."""
    import flowcore as flow
    from flowdata import DataLoader, TensorDataset
    from flowvision import transforms as T

    arrays = [array[:512] for array in _pictures()]
    arrays[0] = arrays[0][..., None].repeat(3, -1)
    pipeline = T.Compose([T.RandomCrop(28, padding=4), T.RandomHorizontalFlip(), T.ToTensor(), T.RandomErasing()])
    loaders = [
        DataLoader(TensorDataset(*tensors), 128, shuffle=True, seed=0, batch_transform=pipeline)
        for tensors in ([flow.tensor(array, device=device) for array in arrays], arrays)
    ]
    for found, expected in zip(*loaders, strict=True):
        for tensor, array in zip(found, expected, strict=True):
            assert tensor.device is flow.device(device)
            np.testing.assert_allclose(tensor.cpu().numpy(), array, atol=1e-6)
    print("the same batches as on the CPU")


def _pictures() -> tuple[Any, Any]:
    random = np.random.default_rng(0)
    return random.integers(256, size=(EPOCH_IMAGES, 28, 28), dtype=np.uint8), random.integers(10, size=EPOCH_IMAGES)


def _repeated(step: Callable[[], Any]) -> Job:
    return lambda: [step() for _ in range(STEPS)].pop().item()


def _graph(workload: Workload, half: bool) -> Any:
    import flowcore as flow
    from flowcore import nn, optim

    class Step(nn.Graph):
        def __init__(self) -> None:
            super().__init__()
            self.model = workload.network(nn).cuda()
            self.add_optimizer(optim.SGD(self.model.parameters(), lr=LR, momentum=MOMENTUM))
            self.config.enable_amp(half, dtype=flow.bfloat16)

        def build(self, images: Any, labels: Any) -> Any:
            loss = nn.functional.cross_entropy(self.model(images), labels)
            loss.backward()
            return loss

    return Step()


def _torch(workload: Workload, half: bool = False, compiled: bool = False) -> Callable[[Any, Any], Any]:
    import torch

    torch.backends.cudnn.benchmark = True
    model = workload.network(torch.nn).to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=LR, momentum=MOMENTUM, fused=True)
    forward = torch.compile(model) if compiled else model

    def step(images: Any, labels: Any) -> Any:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=half):
            loss = torch.nn.functional.cross_entropy(forward(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
