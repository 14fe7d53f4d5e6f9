"""`recipes.cifar_fast` against the same recipe in PyTorch, from the same weights and on the same batches."""

import signal
import sys

import numpy as np
import pytest
import torch

from benchmarks import cifar_fast as peer
from flowvision import datasets
from recipes import cifar_fast, harness


def test_cifar_fast_takes_pytorch_s_steps_across_a_resume(mirror, tmp_path, monkeypatch):
    monkeypatch.setenv("FLOW_DATA", str(tmp_path))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    batches, start, fit, read = [], {}, harness.fit, cifar_fast.DeviceImages.__getbatch__

    def noting_read(dataset, indices):
        batch = read(dataset, indices)
        if dataset.augment:
            batches.append([torch.tensor(np.asarray(part)) for part in batch])
            if len(batches) == 7:  # After the first step of Lookahead, and within an epoch.
                signal.raise_signal(signal.SIGTERM)
        return batch

    def noting_fit(model, *args, **kwargs):
        start.update({name: torch.tensor(tensor.numpy()) for name, tensor in model.state_dict().items()})
        return fit(model, *args, **kwargs)

    monkeypatch.setattr(cifar_fast.DeviceImages, "__getbatch__", noting_read)
    monkeypatch.setattr(harness, "fit", noting_fit)
    command = ["--images=16", "--width=4", "--batch-size=8", "--epochs=4", "--out", str(tmp_path / "run")]
    with pytest.raises(SystemExit):
        cifar_fast.main(command)
    cifar_fast.main([*command, "--resume"])
    saved = harness.load_checkpoint(tmp_path / "run" / "last.safetensors")

    model = peer.Net(peer.tensors(datasets.CIFAR10(), 16)[0], 4)
    # An eigenvector's sign is arbitrary.
    torch.testing.assert_close(start["whiten.weight"].abs(), model.whiten.weight.abs(), atol=1e-3, rtol=1e-3)
    model.load_state_dict(start)
    trainer = peer.Trainer(model, 8, epochs=4, steps_per_epoch=2)
    losses = np.reshape([trainer(*batch)[0] for batch in batches], (4, 2)).sum(1) / 16
    assert [epoch["loss"] for epoch in saved["place"]["history"]] == pytest.approx(losses, rel=1e-4)
    for name, expected in model.state_dict().items():
        np.testing.assert_allclose(saved["model"][name], expected, rtol=1e-3, atol=1e-4, err_msg=name)
    images, labels = peer.tensors(datasets.CIFAR10(train=False), 3)
    loss = torch.nn.functional.cross_entropy(model.eval().six_views(images), labels, label_smoothing=0.2)
    assert saved["place"]["history"][-1]["test_loss"] == pytest.approx(loss.item(), rel=1e-4)
