"""Scripts in the manner of PyTorch's tutorials, cut short, with flowcore under torch's names."""

import copy
import tomllib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import flowcore as torch
import flowcore.nn as nn
import flowcore.nn.functional as F
import flowcore.optim as optim
import flowvision as torchvision
from flowcore.optim.lr_scheduler import StepLR
from flowcore.utils.data import DataLoader, TensorDataset
from flowvision import datasets, models, transforms


@pytest.fixture
def chosen():
    torch.manual_seed(1)
    return torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"


class Digits(nn.Module):
    def __init__(self):
        super(Digits, self).__init__()  # noqa: UP008
        self.conv, self.dropout, self.fc = nn.Conv2d(1, 4, 3, 1), nn.Dropout(0.25), nn.Linear(676, 10)

    def forward(self, x):
        x = self.dropout(F.max_pool2d(F.relu(self.conv(x)), 2))
        return F.log_softmax(self.fc(torch.flatten(x, 1)), dim=1)


def test_mnist_with_adadelta_and_a_checkpoint(chosen, tmp_path):
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.1307,), (0.3081,))])
    loader = torch.utils.data.DataLoader(datasets.FashionMNISTSample(False, transform), batch_size=50, shuffle=True)
    model = Digits().to(torch.device(chosen))
    optimizer = optim.Adadelta(model.parameters(), lr=1.0)
    scheduler = StepLR(optimizer, step_size=1, gamma=0.7)
    for _ in range(2):
        model.train()
        for data, target in loader:
            optimizer.zero_grad()
            F.nll_loss(model(data.to(chosen)), target.to(chosen)).backward()
            optimizer.step()
        scheduler.step()
    torch.save(model.state_dict(), tmp_path / "mnist_cnn.pt")

    model, correct = Digits().to(chosen).eval(), 0
    model.load_state_dict(torch.load(tmp_path / "mnist_cnn.pt", weights_only=True))
    with torch.no_grad():
        for data, target in loader:
            pred = model(data.to(chosen)).argmax(dim=1, keepdim=True)
            correct += pred.eq(target.to(chosen).view_as(pred)).sum().item()
    assert correct / len(loader.dataset) > 0.6


def test_quickstart_and_the_report_by_class(chosen):
    data = datasets.FashionMNISTSample(False, transforms.ToTensor())
    loader, loss_fn = DataLoader(data, batch_size=50), nn.CrossEntropyLoss()
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 32), nn.ReLU(), nn.Linear(32, 10)).to(chosen)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for X, y in [*loader] * 3:
        loss_fn(model(X.to(chosen)), y.to(chosen)).backward()
        optimizer.step()
        optimizer.zero_grad()

    images, labels = next(iter(loader))
    grid = torchvision.utils.make_grid(images[:4]) / 2 + 0.5
    assert np.transpose(grid.numpy(), (1, 2, 0)).shape == (32, 122, 3)
    _, predictions = torch.max(model(images.to(chosen)).data.cpu(), 1)
    by_class = dict.fromkeys(data.classes, 0)
    for label, prediction in zip(labels, predictions, strict=True):
        if label == prediction:
            by_class[data.classes[label]] += 1
    assert sum(by_class.values()) == (predictions == labels).type(torch.float).sum().item() > 25
    assert model(torch.as_tensor(data[0][0]).to(chosen))[0].argmax(0).item() == predictions[0].item()


def test_transfer_learning_trains_only_the_new_head(chosen, tmp_path):
    for name, colour in [("ants", "red"), ("bees", "yellow")]:
        (tmp_path / name).mkdir()
        for number in range(4):
            Image.new("RGB", (20, 16), colour).save(tmp_path / name / f"{number}.jpg")
    steps = [transforms.RandomResizedCrop(16), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    loader = DataLoader(datasets.ImageFolder(tmp_path, transforms.Compose(steps)), batch_size=8, shuffle=True)
    model = models.resnet18()
    for param in model.parameters():
        param.requires_grad = False
    model.fc = nn.Linear(model.fc.in_features, 2)
    model = model.to(chosen)
    start = copy.deepcopy(model.state_dict())
    optimizer = optim.SGD(model.fc.parameters(), lr=0.01, momentum=0.9)
    for _ in range(4):
        for inputs, labels in loader:
            optimizer.zero_grad()
            with torch.set_grad_enabled(True):
                outputs = model(inputs.to(chosen))
                nn.CrossEntropyLoss()(outputs, labels.to(chosen)).backward()
                optimizer.step()
            corrects = torch.sum(torch.max(outputs, 1)[1].cpu() == labels.data)
    assert f"{corrects.double() / 8:.4f}" == "1.0000"
    assert [name for name, p in model.named_parameters() if not torch.equal(p, start[name])] == ["fc.weight", "fc.bias"]


def test_linear_regression_by_hand():
    torch.manual_seed(0)
    x = torch.Tensor(np.random.randn(64, 2))
    loader = DataLoader(TensorDataset(x, x @ torch.FloatTensor([[2], [-3.4]]) + 4.2), 16, shuffle=True)
    w, b = torch.normal(0, 0.01, size=(2, 1), requires_grad=True), torch.zeros(1, requires_grad=True)
    for _ in range(20):
        for inputs, targets in loader:
            torch.mean((torch.matmul(inputs, w) + b - targets) ** 2).backward()
            with torch.no_grad():
                for param in (w, b):
                    param -= 0.1 * param.grad
                    param.grad.zero_()
    assert [*w.flatten().tolist(), b.item()] == pytest.approx([2, -3.4, 4.2], abs=0.01)


def test_the_version_is_the_distributions():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert torch.__version__ == project["version"]


def test_a_conditional_generator_learns_to_fool_its_critic(chosen):
    grow = nn.ConvTranspose2d(8, 4, 4, 1, 0, bias=False), nn.BatchNorm2d(4), nn.ReLU(True), nn.Upsample(scale_factor=2)
    codes, generator = nn.Embedding(3, 8).to(chosen), nn.Sequential(*grow, nn.ConvTranspose2d(4, 1, 4, 2, 1)).to(chosen)
    critic = nn.Sequential(nn.Conv2d(1, 1, 16), nn.Sigmoid()).to(chosen)
    optimizer, losses = optim.Adam([*codes.parameters(), *generator.parameters()], 0.01, (0.5, 0.999)), []
    for _ in range(5):
        optimizer.zero_grad()
        fake = generator(codes(torch.arange(3, device=chosen))[..., None, None])
        losses.append(nn.BCELoss()(critic(fake).view(-1), torch.full((3,), 1.0, device=chosen)))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1].item() < losses[0].item() / 2
