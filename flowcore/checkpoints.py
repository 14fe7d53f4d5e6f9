"""A checkpoint is a safetensors file. Each tensor is named by its path, and the rest is JSON in the metadata.

Nothing is pickled, so loading runs no code, and other libraries read a saved `state_dict` as their own.
"""

import json
import os
import secrets
import shutil
import zlib
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from flowcore import cuda, dtypes
from flowcore.devices import CPU, Device
from flowcore.runtime.array import Array
from flowcore.tensors.creation import as_tensor, is_array
from flowcore.tensors.tensor import Tensor

VERSION = 1

type File = str | os.PathLike[str]
type Arrays = dict[str, NDArray[Any]]
_JSON = (bool, int, float, str, type(None))


def save(obj: Any, f: File) -> None:
    """Write dicts, lists and tuples of tensors, arrays and JSON values. If that fails, an old file stays whole."""
    path = _path("save", f)
    encoder = _Encoder()
    tree = encoder.encode(obj, ())
    note = {"version": VERSION, "crc32": _checksum(tree, encoder.arrays), "tree": tree}
    try:
        data = safetensors.numpy.save(encoder.arrays, {"flowcore": json.dumps(note)})
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"save: safetensors cannot hold this ({error}). It takes the usual dtypes, and 100 MB of plain values"
        ) from error
    replace_file(path, data)


def load(
    f: File, map_location: Device | str | Mapping[str, Device | str] | None = None, *, weights_only: bool = True
) -> Any:
    """Read what `save` wrote, or any safetensors file as a dict. `weights_only` changes nothing: no code ever runs.

    Tensors go back to their devices, unless `map_location` gives one device, or one for each saved device's name.
    """
    path = _path("load", f)
    if is_pytorch_file(path):
        raise ValueError(
            f"load: {path} is a zip or pickle, as torch.save writes, and flow.load reads only safetensors. "
            f"Convert it where torch is installed: flow.save(torch.load({str(path)!r}, 'cpu'), 'new.safetensors')"
        )
    tree, arrays = _read(path)

    @cache
    def place(name: str, saved_on: str) -> Tensor:
        wanted = map_location.get(saved_on) if isinstance(map_location, Mapping) else map_location
        if wanted is None and saved_on != "cpu" and not cuda.is_available():
            raise RuntimeError(f"load: {path} has tensors on {saved_on}, and there is no GPU: pass map_location='cpu'")
        return as_tensor(arrays[name], device=Device(wanted or saved_on))

    return _decode(tree, arrays, place)


def is_pytorch_file(path: Path) -> bool:
    """By its first bytes, since `.pth` and `.pt` are also given to files that `save` writes."""
    with path.open("rb") as file:
        start = file.read(9)
    return start[8:] != b"{" and start.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"))


class _Encoder:
    """Makes a JSON tree in which all but plain values are lists that open with their kind."""

    def __init__(self) -> None:
        self.arrays: Arrays = {}
        self._first_names: dict[Any, str] = {}

    def encode(self, value: Any, path: tuple[Any, ...]) -> Any:
        value = _plain(value)
        if isinstance(value, _JSON):
            return value
        if isinstance(value, Mapping):
            items = [(_plain(key), child) for key, child in value.items()]
            if odd := [key for key, _ in items if not isinstance(key, _JSON)]:
                raise TypeError(f"save: {_where(path)} has the key {odd[0]!r}: expected strings or numbers")
            return ["dict", *[[key, self.encode(child, (*path, key))] for key, child in items]]
        if isinstance(value, list | tuple):
            children = [self.encode(child, (*path, number)) for number, child in enumerate(value)]
            return ["list" if isinstance(value, list) else "tuple", *children]
        if isinstance(value, np.ndarray) and value.dtype.kind not in "OSUMmc" and not value.dtype.fields:
            return ["array", self._store(value, path)]
        if is_array(value) and not isinstance(value, np.ndarray | np.generic):
            return self._tensor(as_tensor(value), path)
        kind = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
        remedy = "Save its state_dict()" if hasattr(value, "state_dict") else "Convert it to one of those"
        raise TypeError(
            f"save: {_where(path)} is {kind}, and a checkpoint holds only tensors, arrays of real numbers, numbers, "
            f"strings and None, in dicts, lists and tuples. {remedy}"
        )

    def _tensor(self, tensor: Tensor, path: tuple[Any, ...]) -> Any:
        """Tied tensors are written under each name, for other libraries, and `load` takes them all from the first."""
        name, memory = self._store(tensor.numpy(), path), tensor._read()
        assert isinstance(memory, Array)
        first = self._first_names.setdefault((memory.storage, memory.address, memory.spec), name)
        return ["tensor", first, str(tensor.device), tensor.requires_grad]

    def _store(self, array: NDArray[Any], path: tuple[Any, ...]) -> str:
        name = ".".join(map(str, path))
        while name in self.arrays or name == "__metadata__":
            name += f"#{len(self.arrays)}"
        # safetensors copies from the address and ignores strides.
        self.arrays[name] = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        return name


def _decode(tree: Any, arrays: Arrays, place: Callable[[str, str], Tensor]) -> Any:
    match tree:
        case ["dict", *items]:
            return {key: _decode(child, arrays, place) for key, child in items}
        case ["list" | "tuple" as kind, *children]:
            return (list if kind == "list" else tuple)(_decode(child, arrays, place) for child in children)
        case ["array", name]:
            return arrays[name]
        case ["tensor", name, device, requires_grad]:
            return place(name, device).detach().requires_grad_(requires_grad)
    return tree


def _read(path: Path) -> tuple[Any, Arrays]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            kinds = {file.get_slice(name).get_dtype() for name in names}
            if narrow := sorted(kind for kind in kinds if kind.startswith(("F4", "F6_", "F8_"))):
                raise NotImplementedError(f"load: {path} holds {narrow[0]} values, and a tensor's have 16 bits or more")
            if "BF16" in kinds:
                dtypes.checked(dtypes.bfloat16)  # NumPy knows the name only after its first use.
            arrays = {name: file.get_tensor(name) for name in names}
            text = (file.metadata() or {}).get("flowcore")
        if text is None:
            return ["dict", *[[name, ["tensor", name, str(CPU), False]] for name in arrays]], arrays
        note = json.loads(text)
        if note["version"] == VERSION:
            _verify(note, arrays)
    except NotImplementedError:
        raise
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"load: {path} is damaged, cut short or not a safetensors file ({error})") from error
    if note["version"] != VERSION:
        raise RuntimeError(f"load: {path} has format {note['version']}, and this is {VERSION}: upgrade flowcore")
    return note["tree"], arrays


def _verify(note: dict[str, Any], arrays: Arrays) -> None:
    """Raises if the file is damaged, or if another writer gave it a tree that cannot be decoded. Copies nothing."""

    def stand_in(name: str, saved_on: str) -> Tensor:
        Device(saved_on)
        return as_tensor(arrays[name])

    if note["crc32"] != _checksum(note["tree"], arrays):
        raise ValueError("its contents do not match their checksum")
    _decode(note["tree"], arrays, stand_in)


def _checksum(tree: Any, arrays: Arrays) -> int:
    names = sorted(arrays)
    layouts = [(name, arrays[name].dtype.name, arrays[name].shape) for name in names]
    total = zlib.crc32(json.dumps([tree, layouts]).encode())
    for name in names:
        total = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, total)
    return total


def replace_file(path: Path, content: bytes) -> None:
    """Put `content` on the disk beside `path`, and only then give it that name."""
    path = path.resolve()  # A link stays a link.
    if not path.parent.is_dir():
        raise FileNotFoundError(f"save: the folder {path.parent} does not exist")
    if path.exists() and not path.is_file():
        raise OSError(f"save: {path} is a folder or a device, and not a file")
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:  # It names the draft, or no file at all.
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)
    if os.name == "posix":  # The new name is safe from a power cut once the folder is.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _path(action: str, f: File) -> Path:
    if not isinstance(f, str | os.PathLike):
        raise TypeError(f"{action}: expected the path of a file, got a {type(f).__name__}")
    return Path(f).expanduser()


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _where(path: tuple[Any, ...]) -> str:
    return "obj" + "".join(f"[{key!r}]" for key in path)
