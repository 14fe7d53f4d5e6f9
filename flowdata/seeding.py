"""Randomness belongs to a batch's place in the run, never to the worker that happens to load it.

So before user code runs, every generator that it could draw from is seeded from that place.
"""

import _random
import ctypes
import dis
import functools
import hashlib
import operator
import random
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from flowdata.arrays import tensor_libraries

inside_loader = ContextVar("inside_loader", default=False)
"""True while a loader runs its sampler under the epoch's seed."""

_python: Any = random._inst  # The generator behind the functions of `random`.
_legacy: Any = np.random.mtrand  # Home of NumPy's global generator, `_rand`.
_LONG = 64  # A container longer than this is searched only if its first item holds a generator.
_DEEP = 24
_MASK = 2**64 - 1
_PLAIN = frozenset({str, bytes, int, float, bool, type(None), np.ndarray})
_OURS = frozenset({"flowcore", "flowdata", "flowvision"})


class Place(NamedTuple):
    """Where a batch stands in a run. `position` counts the samples that the epoch put before it."""

    seed: int
    epoch: int
    position: int

    def batch_seed(self, salt: int) -> int:
        """Hash the place and `salt` to 53 bits. It is `mix`'s quicker cousin, for use on every batch."""
        seed, epoch, position = self
        total = seed * 0x9E3779B97F4A7C15 + epoch * 0xD1B54A32D192ED03 + position * 0x8CB92BA72F3D8DD7
        total = (total + salt * 0xAEF17502108EF2D9) & _MASK
        return ((total ^ total >> 31) * 0xBF58476D1CE4E5B9 & _MASK) >> 11


def mix(*parts: int | str) -> int:
    """Hash Python ints and strings to a 53-bit seed, which survives any JSON reader."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 11


def check_seed(caller: str, seed: Any, generator: Any) -> int | None:
    """Return `seed` as a Python int, if there is one."""
    if seed is None:
        return None
    if generator is not None:
        raise ValueError(f"{caller}: expected a seed or a generator, got both")
    if not isinstance(seed, (int, np.integer)) or seed < 0:
        raise ValueError(f"{caller}: expected seed to be an integer of 0 or more, got {seed!r}")
    return operator.index(seed)


def draw_seed(generator: Any = None) -> int:
    """Draw a seed from `generator`, else from torch's global one if torch is imported, else from NumPy's."""
    torch = sys.modules.get("torch")
    # What a loader's seed gives must not depend on whether torch happens to be imported.
    if generator is None and torch and not inside_loader.get():
        generator = torch.default_generator
    if generator is None or isinstance(generator, np.random.RandomState):
        return int((generator or np.random).randint(1 << 53, dtype=np.int64))
    if isinstance(generator, np.random.Generator):
        return int(generator.integers(1 << 53))
    if isinstance(generator, random.Random):
        return generator.getrandbits(53)
    if torch and isinstance(generator, torch.Generator):
        return int(torch.randint(1 << 53, (), generator=generator, device=generator.device))
    if (flow := sys.modules.get("flowcore")) and isinstance(generator, flow.Generator):
        return mix(int(generator.keys(1)))
    raise TypeError(
        f"expected a generator of flowcore, torch, NumPy or random, got {type(generator).__name__}. For an integer, "
        "pass seed=."
    )


def _memory_of(value: object, cls: type) -> memoryview:
    """Return the C fields that `cls` gives `value`, which must outlive the view."""
    header = object.__basicsize__
    return memoryview((ctypes.c_char * (cls.__basicsize__ - header)).from_address(id(value) + header)).cast("B")


def _find_spare_normal() -> slice:
    """Return where a RandomState keeps the unused half of its last pair of normal draws: a flag, then it."""
    probe: Any = np.random.RandomState(0)
    probe.standard_normal()
    end = bytes(_memory_of(probe, type(probe))).index(np.float64(probe.get_state()[4]).tobytes()) + 8
    return slice(end - 16, end)


# The public ways to save these two states convert 625 words one by one, and take longer than loading a small
# batch. So one is copied as bytes; the other is swapped out, which leaves only its spare draw to copy.
_PYTHON_TWISTER = _memory_of(_python, _random.Random)
_NUMPY_SPARE = _memory_of(_legacy._rand, np.random.RandomState)[_find_spare_normal()]
_WORDS = 624  # A twister is this many words and a position: Python's has it before them, and NumPy's after.
_PYTHON_WORDS = _PYTHON_TWISTER.cast("I")[: _WORDS + 1]
_NOISE = np.random.PCG64(0).random_raw(_WORDS + 1)  # NumPy promises that this stream never changes.


def _words_of(twister: np.random.MT19937) -> memoryview:
    return memoryview((ctypes.c_uint32 * (_WORDS + 1)).from_address(twister.ctypes.state_address)).cast("B").cast("I")


class _Filler:
    """Fills both twisters for a seed: fixed noise times an odd hash of the seed, each half folded into the next.

    Their own seeding goes word by word and takes as long as loading a small batch, and NumPy's takes only 32 bits.
    """

    def __init__(self, twister: np.random.MT19937) -> None:
        self._factor, self._products = np.zeros((), np.uint64), np.empty_like(_NOISE)
        halves = self._products.view(np.uint32)
        folded = np.empty(len(halves), np.uint32)
        self._fold = functools.partial(np.bitwise_xor, halves[:-2], halves[1:-1], folded[1:-1])
        folded[0] = folded[-1] = _WORDS
        self._first, self._second = folded[: _WORDS + 1].data, folded[_WORDS + 1 :].data
        self._numpys_words = _words_of(twister)

    def fill(self, seed: int) -> None:
        self._factor[()] = (seed * 2 + 1) * 0x9E3779B97F4A7C15 & _MASK
        np.multiply(_NOISE, self._factor, self._products)
        self._fold()
        _PYTHON_WORDS[:], self._numpys_words[:] = self._first, self._second


class Generators:
    """The global generators of `random`, NumPy, torch and flowcore, and some held ones: seeded and restored as one."""

    def __init__(self, held: Mapping[str, Any]) -> None:
        self.held = held
        self._twister = np.random.MT19937(0)
        self._fill = _Filler(self._twister).fill

    def __reduce__(self) -> tuple[Any, ...]:
        return Generators, (self.held,)

    def seed(self, seed: int) -> None:
        self._fill(seed)
        _python.gauss_next = None
        _legacy.set_bit_generator(self._twister)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed & 0xFFFFFFFF)
        if flow := sys.modules.get("flowcore"):
            flow.set_rng_state((seed, 0))
        for path, generator in self.held.items():
            reseed(generator, mix(seed, path))

    def seed_for_order(self, seed: int) -> None:
        """A stored state relies on an epoch's order, so that rests only on the seeding that each library promises."""
        self.seed(seed)
        for (module, name), own in zip(global_generators(), (seed, seed, seed >> 21), strict=False):
            reseed(getattr(module, name), own)

    def borrow(self, seed: int, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` under `seed`, and leave the caller's streams as they were."""
        saved = self.save()
        try:
            self.seed(seed)
            return function(*args)
        finally:
            self.restore(saved)

    def bookmark(self) -> Callable[[], None]:
        """Return a function that takes back every draw from here on."""
        saved, bits = self.save(), _legacy.get_bit_generator()
        words = _words_of(bits).cast("B") if type(bits) is np.random.MT19937 else None
        state = words.tobytes() if words else bits.state

        def rewind() -> None:
            if words:
                words[:] = state
            else:
                bits.state = state
            self.restore(saved)

        return rewind

    def save(self) -> tuple[Any, ...]:
        """NumPy's global state is only set aside, so `seed` must follow before anything draws."""
        torch, flow = sys.modules.get("torch"), sys.modules.get("flowcore")
        return (
            _PYTHON_TWISTER.tobytes(),
            _python.gauss_next,
            _legacy.get_bit_generator(),
            _NUMPY_SPARE.tobytes(),
            torch and torch.default_generator.get_state(),
            flow and flow.get_rng_state(),
            self.held and [get_state(generator) for generator in self.held.values()],
        )

    def restore(self, saved: tuple[Any, ...]) -> None:
        _PYTHON_TWISTER[:], _python.gauss_next, bits, spare, torch, flow, held = saved
        _legacy.set_bit_generator(bits)
        _NUMPY_SPARE[:] = spare
        if torch is not None:
            sys.modules["torch"].default_generator.set_state(torch)
        if flow is not None:
            sys.modules["flowcore"].set_rng_state(flow)
        if held:
            for generator, state in zip(self.held.values(), held, strict=True):
                set_state(generator, state)


def reseed(generator: Any, seed: int) -> None:
    """Seed a generator of any library in place, so that everything that shares it follows."""
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed(seed & 0xFFFFFFFF)
    else:
        generator.manual_seed(seed)


def global_generators() -> list[tuple[Any, str]]:
    """Return the module and name of the global generators of `random`, NumPy and, if imported, torch."""
    torch = sys.modules.get("torch")
    return [(random, "_inst"), (_legacy, "_rand"), *([(torch, "default_generator")] if torch else [])]


def held_generators(roots: Mapping[str, Any], ignore: Iterable[Any] = ()) -> dict[str, Any]:
    """Find the generators that `roots` can reach, keyed by a path that is the same in every process.

    The search follows attributes, containers, closures and the globals that the user's own code names.
    """
    kinds = (
        random.Random,
        np.random.Generator,
        np.random.RandomState,
        *(each.Generator for each in tensor_libraries()),
    )
    seen = {id(value): value for value in (*(getattr(*home) for home in global_generators()), *ignore)}
    found: dict[str, Any] = {}

    def visit(value: Any, path: str, depth: int) -> None:
        if type(value) in _PLAIN or id(value) in seen or depth > _DEEP:
            return
        seen[id(value)] = value
        if issubclass(type(value), kinds):
            if not isinstance(value, random.SystemRandom):
                found[path] = value
            return
        for name, child in _references(value):
            visit(child, f"{path}.{name}", depth + 1)
        if issubclass(type(value), (list, tuple, dict)):
            before = len(found)
            for i, item in enumerate(value.values() if isinstance(value, dict) else value):
                visit(item, f"{path}[{i}]", depth + 1)
                if len(value) > _LONG and len(found) == before:
                    break

    for name, root in roots.items():
        visit(root, name, 0)
    return found


def outside_values(owner: Any) -> dict[str, Any]:
    """Return the globals and closure variables that the user's code in `owner` names, by way of its helpers too."""
    found: dict[str, Any] = {}
    members = [*getattr(owner, "__dict__", {}).values(), *(member for _, member in _references(type(owner)))]
    functions = [each for each in members if type(each) is types.FunctionType and is_users(each.__module__)]
    for function in functions:
        for name, held in _references(function):
            value = dict(_references(held)).get("cell") if type(held) is types.CellType else held
            if type(value) is types.FunctionType:
                functions += [value] if is_users(value.__module__) and value not in functions else []
            elif value is not None and not isinstance(value, (type, types.ModuleType)):
                found[f"{name} of {function.__name__}"] = value
    return found


def _references(value: Any) -> Iterable[tuple[Any, Any]]:
    kind = type(value)
    if kind in (types.MethodType, types.BuiltinMethodType):
        yield from (("self", value.__self__), ("function", getattr(value, "__func__", None)))
    elif kind in (staticmethod, classmethod):
        yield "function", value.__func__
    elif kind is functools.partial:
        yield from (("function", value.func), ("args", value.args), ("keywords", value.keywords))
    elif kind is types.FunctionType:
        yield from (("defaults", value.__defaults__), ("keywords", value.__kwdefaults__))
        yield from zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        if is_users(value.__module__):
            yield from _globals_of(value)
    elif kind is types.CellType:
        if value != types.CellType():
            yield "cell", value.cell_contents
    elif issubclass(kind, type):
        for base in value.__mro__:
            if is_users(base.__module__):
                yield from sorted(vars(base).items(), key=operator.itemgetter(0))
    elif not issubclass(kind, types.ModuleType):
        state: Any = object.__getstate__(value) if hasattr(kind, "__slots__") or kind.__dictoffset__ else None
        for attributes in state if isinstance(state, tuple) else [state]:
            yield from (attributes or {}).items()
        yield "class", kind


def _globals_of(function: types.FunctionType) -> Iterable[tuple[str, Any]]:
    code = function.__code__
    for name in _global_names(code):
        value = function.__globals__.get(name)
        yield name, value
        if type(value) is types.ModuleType and is_users(value.__name__):
            yield from ((f"{name}.{member}", vars(value).get(member)) for member in code.co_names)


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> list[str]:
    # Not all of `co_names`: a spawned worker gets only the true globals, and must find the same paths.
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return names + [name for each in inner for name in _global_names(each)]


@functools.cache
def is_users(module: str | None) -> bool:
    """Installed libraries are searched only through their objects: their code reaches everywhere."""
    package = str(module).partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package == "__main__" or not (package in sys.stdlib_module_names | _OURS or "-packages" in file)


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
