"""Models against torchvision's, with random weights and with pretrained ones."""

import argparse
import io
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from huggingface_hub import hf_hub_download
from PIL import Image

import flowcore as flow
from flowvision import models
from tests.flowcore.support import Function, assert_close
from tests.flowcore.test_layers import passes
from tests.peers.test_engine import arrays

PHOTOS = Path(__file__).parents[3] / "shared" / "data" / "photos.tar"
NOISE = np.random.default_rng(0).standard_normal((2, 3, 64, 64)).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("alexnet", {"num_classes": 5}),
        ("resnet34", {"zero_init_residual": True}),
        ("resnet50", {"groups": 2, "width_per_group": 8, "replace_stride_with_dilation": [False, True, True]}),
        ("mobilenet_v2", {"width_mult": 0.35}),
    ],
)
def test_models_start_alike_and_give_the_same_logits(name, options):
    torch.manual_seed(0)
    ours, theirs = getattr(models, name)(**options), getattr(torchvision.models, name)(**options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for own, other in zip(ours.parameters(), arrays(theirs.parameters()), strict=True):
        assert own.square().mean().item() == pytest.approx(np.square(other).mean(), rel=6 / other.size**0.5)
    for module in theirs.modules():
        if isinstance(module, torch.nn.BatchNorm2d):  # Untrained statistics would let the signal die out.
            torch.nn.init.uniform_(module.weight, 0.5, 1)
            module.momentum = 1
    theirs(torch.randn(16, 3, 64, 64))
    ours.load_state_dict(theirs.state_dict())
    assert_close([ours.eval()(NOISE)], arrays([theirs.eval()(torch.tensor(NOISE))]), 1e-4)


def test_a_resnet_has_the_same_gradients_and_statistics():
    theirs = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 10).double()
    ours, images = models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], 10).double(), NOISE.astype(np.float64)
    ours.load_state_dict(theirs.state_dict())
    assert repr(ours) == repr(theirs)
    assert_close(Function(lambda x: passes(flow, ours, x))(images), arrays(passes(torch, theirs, torch.tensor(images))))


@pytest.fixture(scope="module")
def photos():
    """Four photographs, or noise where there are none."""
    if not PHOTOS.exists():
        return NOISE
    prepare = torchvision.models.ResNet18_Weights.DEFAULT.transforms()
    with tarfile.open(PHOTOS) as archive:
        files = [archive.extractfile(member) for member in archive if member.name.endswith(".JPEG")]
        chosen = [io.BytesIO(file.read()) for file in files[:: len(files) // 4][:4]]
    return np.stack([prepare(Image.open(file).convert("RGB")) for file in chosen])


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_pretrained_weights_give_torchvisions_logits(name, photos):
    ours, theirs = getattr(models, name)(weights=f"timm/{name}.a1_in1k"), getattr(torchvision.models, name)()
    theirs.load_state_dict(safetensors.torch.load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")))
    assert_close([Function(ours.eval())(photos)], arrays([theirs.eval()(torch.tensor(photos))]), 1e-4)


@pytest.mark.parametrize("as_zip", [True, False])
def test_torchvisions_names_load_from_torchs_cache(as_zip, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    theirs, named = torchvision.models.mobilenet_v2(), torchvision.models.MobileNet_V2_Weights.DEFAULT
    path = Path(torch.hub.get_dir(), "checkpoints", named.url.rpartition("/")[2])
    path.parent.mkdir(parents=True)
    state = {key: value for key, value in theirs.state_dict(keep_vars=True).items() if "num_batches" not in key}
    torch.save(state, path, _use_new_zipfile_serialization=as_zip)
    if not as_zip:
        with pytest.raises(ValueError, match=r"before PyTorch 1\.6"):
            models.mobilenet_v2(weights=named)
        torch.save(torch.load(path, weights_only=False), path)
    assert_close(models.mobilenet_v2(weights=named).parameters(), arrays(theirs.parameters()), 0)


def test_weight_names_have_torchvisions_addresses():
    for name in [name for name in models.__all__ if name.endswith("_Weights")]:
        ours, theirs = (
            {k: v.url for k, v in getattr(m, name).__members__.items()} for m in (models, torchvision.models)
        )
        assert ours == theirs


def test_weights_prepare_a_photograph_alike():
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 41, 3), np.uint8)).resize((410, 300))
    for name in models.ResNet50_Weights.__members__:
        ours, theirs = (m.ResNet50_Weights[name].transforms()(photo) for m in (models, torchvision.models))
        np.testing.assert_allclose(ours, theirs, atol=0.04)


def test_a_pickle_of_more_than_tensors_is_refused(tmp_path):
    torch.save({"options": argparse.Namespace()}, tmp_path / "run.pth")
    with pytest.raises(ValueError, match="could run code"):
        models.lenet(weights=tmp_path / "run.pth")


def test_torch_reads_a_saved_state_dict(tmp_path):
    ours, theirs = flow.nn.BatchNorm1d(3).bfloat16(), torch.nn.BatchNorm1d(3).bfloat16()
    flow.nn.init.normal_(ours.weight)
    flow.save(ours.state_dict(), tmp_path / "state")
    theirs.load_state_dict(safetensors.torch.load_file(tmp_path / "state"))
    assert theirs.weight.tolist() == ours.weight.tolist()
