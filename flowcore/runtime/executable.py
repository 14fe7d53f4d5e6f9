"""A finished trace, compiled and loaded: arrays in, new arrays out."""

import threading
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial

from flowcore import backends
from flowcore.backends.cuda import alarm, switches
from flowcore.compiler.plan import Plan, compile_plan
from flowcore.devices import CPU, Device
from flowcore.dtypes import int64
from flowcore.ops.record import Family
from flowcore.runtime import generator
from flowcore.runtime.array import Array, GpuArray, HostArray, Storage, empty
from flowcore.runtime.trace import Lazy, Trace

_SHARED = "a compiled step writes to a tensor that shares memory with another of its tensors: clone() one of them"


class Executable:
    def __init__(self, trace: Trace, results: Sequence[Lazy], guarded: bool = True) -> None:
        """Unless it is `guarded`, a plan writes even while a GPU's alarm is set."""
        self.device, index = trace.device, trace.device.index
        self._reports: alarm.Reports | None = None
        if index is not None and (trace.checks or (guarded and trace.writes_state)):
            checks = [(check.message, check.culprit.dtype) for check in trace.checks]
            self._reports = alarm.Reports(backends.cuda_driver(index), checks, trace.tag)
        self._program = program = trace.finish(results, sticky=self._reports is not None)
        self._written = [slot for slot, node in enumerate(trace.arguments) if node in program.writes]
        self._read = [slot for slot, node in enumerate(trace.arguments) if node not in program.writes]
        self._is_graph = trace.tag is not None
        self._targets: _Targets | None = None
        self._visitors = [
            slot
            for slot, (node, lazy) in enumerate(trace.arguments.items())
            if lazy.device is not self.device and node is not trace.key
        ]
        if set(self._written) & set(self._visitors):
            raise RuntimeError(f"a graph on {self.device} cannot write to a CPU tensor: move it with .to()")
        for slot in self._visitors:
            program.arguments[slot].strides = None  # The copy that each run makes is dense.
        self._draws, self._key_slot = trace.draws, program.arguments.index(trace.key) if trace.key else None
        self._result_devices = [lazy.device for lazy in results]
        self._messages = [check.message for check in trace.checks]
        # An eager plan is one of many, and sees new addresses on each call: it should hold no graph or arena.
        self._replayed = self._is_graph and not alarm.blocking
        self._compile()

    def _compile(self) -> None:
        index, seen, self._switches = self.device.index, switches.snapshot(), None
        if index is None:
            self._launch = backends.cpu_backend().launcher(self._program, lambda: self.plan)
            return
        backend = backends.cuda_backend(index, self._replayed)
        self.plan = compile_plan(self._program, backend)
        self._launch = backend.load(self.plan)
        if any(node.family is Family.CONTRACTION for cluster in self.plan.clusters for node in cluster.ops):
            self._switches = seen

    @cached_property
    def plan(self) -> Plan:
        """The CPU needs this only for a program that it has never seen, or to show it."""
        return compile_plan(self._program, backends.cpu_backend())

    def run(self, arguments: Sequence[Array], key: Array | None = None) -> list[Array]:
        """The arguments must have the specs that were traced: kernels trust them. The random `key` is added here."""
        if self._switches and self._switches != switches.snapshot():
            self._compile()
        launch = self._launch
        if (slot := self._key_slot) is not None:
            if key is None and self.device is not CPU:
                return _counter_of(self.device).lend(self._draws, partial(self.run, arguments))
            arguments = [*arguments[:slot], key or HostArray(generator.default.keys(self._draws)), *arguments[slot:]]
        storages = self._check_writes(arguments) if self._written else ()
        if self._visitors:
            arguments = list(arguments)
            for slot in self._visitors:
                arguments[slot] = arguments[slot].to(self.device)
        outputs = [empty(node.shape, node.dtype, self.device) for node in self._program.results]
        for storage in storages:
            storage.version += 1
        if self._reports:
            self._reports.launch(launch, [array.address for array in arguments], [array.address for array in outputs])
        else:
            launch([array.address for array in (*arguments, *outputs)])
            for message, report in zip(self._messages, outputs[len(self._result_devices) :], strict=True):
                if culprit := report.numpy().item():
                    raise IndexError(message.format(culprit))
        return list(map(Array.to, outputs, self._result_devices))

    def _check_writes(self, arguments: Sequence[Array]) -> Collection[Storage]:
        """Return the storages that will be written. A graph writes the same ones on each call, and remembers them."""
        written, known = [arguments[slot] for slot in self._written], self._targets
        targets = known if known and known.arrays == written else _Targets(written)
        self._targets = targets if self._is_graph else None
        for slot in self._read:
            if arguments[slot].storage in targets.storages or arguments[slot].address in targets.addresses:
                raise RuntimeError(_SHARED)
        return targets.storages


class _Targets:
    def __init__(self, arrays: list[Array]) -> None:
        check_writeable(*arrays)
        # Two tensors made from one NumPy array have a storage each, but the same address.
        addresses = [array.address for array in arrays if all(array.shape)]
        self.arrays, self.storages, self.addresses = arrays, dict.fromkeys([a.storage for a in arrays]), {*addresses}
        if len(self.storages) < len(arrays) or len(self.addresses) < len(addresses):
            raise RuntimeError(_SHARED)


class _Counter:
    """The generator's next key in a GPU's memory, where each plan that draws advances it."""

    def __init__(self, device: Device) -> None:
        self._key, self._lock = GpuArray.empty((), int64, device), threading.Lock()
        self._held: int | None = None
        """What the key will be once the queued work has run, if that is known."""

    def lend(self, draws: int, run: Callable[[Array], list[Array]]) -> list[Array]:
        """The host's generator decides. Its key is uploaded only if something else has drawn, or has seeded it."""
        with self._lock:
            key, held, self._held = generator.default.keys(draws), self._held, None
            if int(key) != held:
                self._key.upload(key)
            results = run(self._key)
            self._held = generator.wrapped(int(key) + generator.key_offset(draws))
        return results


_counter_of = backends.once(_Counter)


def check_writeable(*values: Array | Lazy) -> None:
    if False in [value.writeable for value in values]:
        raise RuntimeError("cannot write to a tensor that is read-only or repeats its elements: clone() it first")
