"""Turns `weights=` into a loaded model: it may be a file, a Hugging Face name or one of torchvision's names."""

import os
import pickle
import re
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import Path
from typing import Any, Protocol

from flowcore import checkpoints, nn
from flowvision import transforms

type Source = str | os.PathLike[str] | Enum | None

_HUB_FILE = "model.safetensors"
_SUFFIXES = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".tar")
_WRAPPERS = ("state_dict", "model_state_dict", "model")
"""Keys under which training scripts keep a model's state."""


class Weights(Enum):
    """torchvision's names for a model's weights. Each value is the name of its file."""

    @property
    def url(self) -> str:
        return f"https://download.pytorch.org/models/{self.value}"

    def transforms(self) -> transforms.Compose:
        """What prepares an RGB photograph for evaluation with these weights."""
        return transforms.Compose(
            [
                transforms.Resize(232 if self.name == "IMAGENET1K_V2" else 256),
                transforms.CenterCrop(224),
                transforms.ToTensor(),
                transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
            ]
        )


class Builder[M: nn.Module](Protocol):
    def __call__(self, *, weights: Source = None, pretrained: bool = False, progress: bool = True, **options: Any) -> M:
        """`options` go to the model's class. `pretrained` stands for "IMAGENET1K_V1", and `progress` is ignored."""


def builder[M: nn.Module](
    make: Callable[..., M], named: type[Weights] = Weights, on_hub: str | None = None
) -> Builder[M]:
    """The function that makes a model with `weights=`. The model's last layer must be its linear head."""

    def build(*, weights: Source = None, pretrained: bool = False, progress: bool = True, **options: Any) -> M:
        if weights is None and not pretrained:
            return make(**options)
        path = _find("IMAGENET1K_V1" if weights is None else weights, named, on_hub)
        state, model = _read(path), make(**options)
        head = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)][-1]
        own = model.get_submodule(head).state_dict(prefix=f"{head}.")
        classes = len(state.get(f"{head}.weight", ()))
        if classes != len(own[f"{head}.weight"]):
            if "num_classes" in options:
                state |= own
            elif classes:
                model = make(**options, num_classes=classes)
        try:
            model.load_state_dict(state)
        except RuntimeError as error:
            raise RuntimeError(f"{path} does not hold weights for this model: {error}") from None
        return model

    return build


def _find(weights: Source, named: type[Weights], on_hub: str | None) -> Path:
    if isinstance(weights, Enum):  # torchvision's own enumerations too.
        weights = f"{type(weights).__name__}.{weights.name}"
    if not isinstance(weights, str | os.PathLike):
        raise TypeError(f"weights must be a path or a name, got a {type(weights).__name__}. Use load_state_dict")
    path = Path(weights).expanduser()
    if path.exists():
        return path / _HUB_FILE if path.is_dir() else path
    if isinstance(weights, str) and not weights.endswith(_SUFFIXES):
        if (name := weights.removeprefix(f"{named.__name__}.")) in named.__members__:
            return _from_torch_cache(named[name], on_hub)
        if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", weights):
            return _from_hub(weights)
    raise FileNotFoundError(
        f"weights={str(weights)!r} is not a file, a Hugging Face name such as {on_hub or 'owner/model'!r}, "
        f"or one of torchvision's names for this model ({', '.join(named.__members__) or 'there are none'})"
    )


def _from_torch_cache(weights: Weights, on_hub: str | None) -> Path:
    home = os.environ.get("TORCH_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torch")
    path = Path(home, "hub", "checkpoints", weights.value).expanduser()
    if not path.is_file():
        other = f"Pass weights={on_hub!r}, which are other ImageNet weights and need no torch. Or: " if on_hub else ""
        raise FileNotFoundError(
            f"{weights} is a PyTorch pickle, which flowvision does not download. {other}"
            f"Install torch, and save {weights.url} as {path}"
        )
    return path


def _from_hub(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise ImportError(
            f"weights={name!r} is not a file, and a Hugging Face name needs: pip install huggingface_hub"
        ) from error
    try:
        return Path(hf_hub_download(name, _HUB_FILE))
    except OSError as error:
        raise FileNotFoundError(
            f"weights={name!r} is not a file, and Hugging Face did not give its {_HUB_FILE}. Check the name and "
            f"the connection, or fetch that file elsewhere and pass its path. {error}"
        ) from error


def _read(path: Path) -> dict[str, Any]:
    """The model's state, without what training scripts, DataParallel and torch.compile put around it."""
    state = _unpickle(path) if checkpoints.is_pytorch_file(path) else checkpoints.load(path, "cpu")
    if not isinstance(state, Mapping):
        raise TypeError(f"{path} holds a {type(state).__name__}, and not a state_dict")
    state = next((state[key] for key in _WRAPPERS if isinstance(state.get(key), Mapping)), state)
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", str(key)): value for key, value in state.items()}


def _unpickle(path: Path) -> Any:
    try:
        import torch
    except ImportError as error:
        raise ImportError(
            f"{path} is a PyTorch pickle, which only torch reads: pip install torch. Or convert it where torch is "
            f"installed, with safetensors.torch.save_file(torch.load({path.name!r}, 'cpu'), 'weights.safetensors')"
        ) from error
    try:
        return _as_arrays(torch.load(path, "cpu", weights_only=True), torch)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        if "not in the zipfile format" in str(error):
            raise ValueError(
                f"{path} is in the format from before PyTorch 1.6, which torch cannot read without the risk of running "
                "code. If you trust it, convert it once: torch.save(torch.load(path, weights_only=False), path)"
            ) from error
        raise ValueError(
            f"{path} is damaged, or holds more than tensors and could run code. If you trust it, load it in PyTorch "
            "and write only the state: torch.save(model.state_dict(), path)"
        ) from error


def _as_arrays(value: Any, torch: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_arrays(child, torch) for key, child in value.items()}
    if isinstance(value, torch.Tensor):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    return value
