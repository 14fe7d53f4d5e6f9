import sys
import types
import zipfile

import numpy as np
import pytest

import flowcore as flow
from flowvision import models
from tests.flowcore.support import Train, assert_close, fashion_batches, traced


@pytest.fixture
def saved(tmp_path):
    model = models.LeNet(num_classes=7)
    flow.save(model.state_dict(), tmp_path / "model.safetensors")
    return model.state_dict(), tmp_path / "model.safetensors"


@pytest.mark.parametrize(
    ("name", "image", "classes", "parameters"),
    [
        ("mlp", (1, 28, 28), 10, 203_530),
        ("lenet", (1, 28, 28), 10, 44_426),
        ("resnet9", (3, 32, 32), 10, 6_573_120),
        ("resnet18", (3, 65, 47), 1000, 11_689_512),
        ("resnet50", (3, 224, 224), 1000, 25_557_032),
        ("mobilenet_v2", (3, 224, 224), 1000, 3_504_872),
        ("alexnet", (3, 63, 63), 1000, 61_100_840),
    ],
)
def test_models_have_their_published_sizes(name, image, classes, parameters):
    model = getattr(models, name)()
    program, _, _ = traced(lambda images: [model(images)], [np.zeros((2, *image), np.float32)])
    assert (program.results[0].shape, sum(p.numel() for p in model.parameters())) == ((2, classes), parameters)


def test_a_narrow_resnet9_learns():
    step, batches = Train(models.ResNet9(in_channels=1, width=8), lr=0.2), fashion_batches(640, 32)
    losses = [step(images, labels).item() for images, labels in batches * 2]
    assert np.mean(losses[-5:]) < losses[0] / 2


def test_weights_come_from_a_file_or_its_folder_and_set_the_classes(saved):
    state, path = saved
    for source in (path, str(path), path.parent):
        assert_close(models.lenet(weights=source).state_dict().values(), state.values(), 0)


def test_another_num_classes_gets_a_fresh_head(saved):
    state, path = saved
    *body, weight, bias = models.lenet(weights=path, num_classes=3).state_dict().values()
    assert_close(body, list(state.values())[:-2], 0)
    assert (weight.shape, bias.shape, weight.all().item()) == ((3, 84), (3,), True)
    assert models.lenet(weights=path, num_classes=7).classifier[-1].bias.equal(state["classifier.4.bias"])


def test_a_training_checkpoint_is_unwrapped_whatever_its_suffix(saved):
    state, path = saved
    flow.save({"epoch": 3, "model": {f"module.{k}": v for k, v in state.items()}}, path := path.with_suffix(".pth"))
    assert_close(models.lenet(weights=path).state_dict().values(), state.values(), 0)


def test_a_hugging_face_name_is_fetched_or_explained(saved, monkeypatch):
    def download(name, file):
        if (name, file) != ("owner/lenet.v1", "model.safetensors"):
            raise OSError("404")
        return str(saved[1])

    monkeypatch.setitem(sys.modules, "huggingface_hub", types.SimpleNamespace(hf_hub_download=download))
    assert_close(models.lenet(weights="owner/lenet.v1").state_dict().values(), saved[0].values(), 0)
    with pytest.raises(FileNotFoundError, match=r"Check the name.*404"):
        models.lenet(weights="owner/other")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match="pip install huggingface_hub"):
        models.lenet(weights="owner/lenet.v1")


def test_a_pickle_without_torch_says_what_to_do(tmp_path, monkeypatch):
    with zipfile.ZipFile(path := tmp_path / "weights.pth", "w") as archive:
        archive.writestr("weights/data.pkl", "")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"pip install torch.*save_file"):
        models.resnet18(weights=path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pretrained": True}, r"timm/resnet50\.a1_in1k.*https://.*resnet50-0676ba61\.pth as .*checkpoints"),
        ({"weights": "DEFAULT"}, "resnet50-11ad3fa6"),
        ({"weights": models.ResNet50_Weights.DEFAULT}, "resnet50-11ad3fa6"),
        ({"weights": models.ResNet18_Weights.DEFAULT}, "names for this model"),
        ({"weights": "runs/best.safetensors"}, "is not a file"),
    ],
)
def test_weights_that_are_not_there_say_what_to_do(options, message, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(FileNotFoundError, match=message):
        models.resnet50(**options)


def test_the_weights_of_another_model_are_refused_by_their_keys(saved):
    with pytest.raises(RuntimeError, match=r"model\.safetensors .* missing keys: layers.*unexpected keys: features"):
        models.mlp(weights=saved[1])
