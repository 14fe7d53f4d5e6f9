"""Runs a whole plan in one native call for each thread.

The threads claim each kernel's tasks, their own share first, and move on when all the tasks are done.
Nobody waits for a thread that has not come, so a sleeping or descheduled worker holds up no launch. A task's
result does not depend on who runs it. After a millisecond or so with no launch, workers go to sleep.
"""

import ctypes
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowcore.backends.cpu import jit
from flowcore.backends.cpu.assembler import Assembler
from flowcore.backends.cpu.target import host

PARAMETERS = "ptr %places, ptr %bases, i64 %task, i64 %turn, i64 %slot, i64 %me"
"""Of the function of a step."""

_LINE = 8
"""Words in a cache line. Each counter has a line to itself."""
_BUSY_POLLS = 1000
_IDLE_POLLS = 3000

# The words of @pool. Those before _YIELD describe the launch in progress.
_LAUNCH, _PRESENT, _JOB, _BASES, _COUNTERS, _THREADS, _YIELD = range(0, 7 * _LINE, _LINE)
_POOL_WORDS = 7 * _LINE


class Step(NamedTuple):
    """The threads share the calls of `function`, one for each task of each turn.

    The turns run side by side. Their slots count from 0, and say which copy of the private buffers each one has.
    """

    function: int
    places: int
    tasks: int
    first_turn: int = 0
    turns: int = 1


def make_job(steps: Sequence[Step]) -> NDArray[np.int64]:
    return np.array([len(steps), *[word for step in steps for word in step]], np.int64)


def in_turns(job: NDArray[np.int64], turns: int) -> Step:
    """A step in which a thread runs a turn of a whole job by itself, in its own slot. The caller keeps the job."""
    return Step(_runtime()["turn"], job.ctypes.data, 1, 0, turns)


class Pool:
    """The calling thread, and as many workers as launches have asked for. One launch at a time."""

    def __init__(self) -> None:
        library = _runtime()
        words = (ctypes.c_int64 * _POOL_WORDS).from_address(library["pool"])
        words[:] = [0] * _POOL_WORDS
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        words[_YIELD] = ctypes.cast(give_way, ctypes.c_void_p).value or 0
        pointer, word = ctypes.c_void_p, ctypes.c_int64
        self._launch = ctypes.CFUNCTYPE(None, pointer, pointer, pointer, word)(library["launch"])
        self._serve = ctypes.CFUNCTYPE(None, word)(library["serve"])
        self._alarms: list[threading.Lock] = []
        self._counters = (ctypes.c_int64 * 0)()

    def run(self, job: int, steps: int, bases: bytes, threads: int) -> None:
        words = steps * (threads + 1) * _LINE
        if len(self._counters) < words:
            self._counters = (ctypes.c_int64 * words)()
        ctypes.memset(self._counters, 0, 8 * words)
        while len(self._alarms) < threads - 1:
            self._alarms.append(threading.Lock())
            arguments = (len(self._alarms), self._alarms[-1])
            threading.Thread(target=self._work, args=arguments, name="flowcore worker", daemon=True).start()
        for alarm in self._alarms[: threads - 1]:
            if alarm.locked():
                alarm.release()
        self._launch(job, bases, self._counters, threads)

    def _work(self, number: int, alarm: threading.Lock) -> None:
        while alarm.acquire():
            self._serve(number)


@cache
def _runtime() -> dict[str, int]:
    """The pool's state lives in the library, which is never unloaded: workers may be inside it at exit."""
    pool = f"@pool = global [{_POOL_WORDS} x i64] zeroinitializer, align 64\n"
    pause = "declare void @llvm.x86.sse2.pause()\n" if _is_x86() else ""
    source = pool + pause + _emit_run() + _emit_turn() + _emit_launch() + _emit_serve()
    library: dict[str, int] = jit.load([source], host(), "pool", "launch", "serve", "turn")[0]
    return library


def _is_x86() -> bool:
    return "+sse2" in host().features.split(",")


def _read(asm: Assembler, address: str, type_: str = "i64") -> str:
    return asm.fresh(f"load atomic {type_}, ptr {address} seq_cst, align 8")


def _write(asm: Assembler, word: int, value: str) -> None:
    asm.do(f"store atomic {value}, ptr {asm.field('@pool', word)} seq_cst, align 8")


def _add(asm: Assembler, address: str, amount: str | int) -> str:
    return asm.fresh(f"atomicrmw add ptr {address}, i64 {amount} seq_cst")


@contextmanager
def _polling(asm: Assembler) -> Iterator[tuple[str, str]]:
    """Repeat the body, at first at once and then letting other threads run. Yields (count, exit label)."""
    counter = asm.variable("i64")
    asm.do(f"store i64 0, ptr {counter}")
    with asm.repeat() as end:
        polls = asm.fresh(f"load i64, ptr {counter}")
        yield polls, end
        asm.do(f"store i64 {asm.value(f'add i64 {polls}, 1')}, ptr {counter}")
        if _is_x86():
            asm.do("call void @llvm.x86.sse2.pause()")
        with asm.when(asm.value(f"icmp sgt i64 {polls}, {_BUSY_POLLS}")):
            asm.fresh(f"call i32 {_read(asm, asm.field('@pool', _YIELD), 'ptr')}()")


def _emit_run() -> str:
    asm = Assembler()
    value = asm.value
    job, bases, counters = (_read(asm, asm.field("@pool", word), "ptr") for word in (_JOB, _BASES, _COUNTERS))
    threads, finished = _read(asm, asm.field("@pool", _THREADS)), asm.variable("i64")
    words_per_step = value(f"mul i64 {value(f'add i64 {threads}, 1')}, {_LINE}")
    with asm.when(value(f"icmp slt i64 %me, {threads}")), asm.count(0, value(f"load i64, ptr {job}")) as step:
        function, places, each, first_turn, turns = _fields(asm, job, step)
        tasks = value(f"mul i64 {each}, {turns}")
        done = asm.field(counters, value(f"mul i64 {step}, {words_per_step}"))
        asm.do(f"store i64 0, ptr {finished}")
        with asm.count(0, threads) as distance:
            share = value(f"urem i64 {value(f'add i64 %me, {distance}')}, {threads}")
            following = value(f"add i64 {share}, 1")
            first, last = (value(f"udiv i64 {value(f'mul i64 {k}, {tasks}')}, {threads}") for k in (share, following))
            claimed = asm.field(done, value(f"mul i64 {following}, {_LINE}"))
            # Looking first keeps many threads from all writing to the counters of empty shares.
            unclaimed = value(f"add i64 {first}, {_read(asm, claimed)}")
            with asm.when(value(f"icmp slt i64 {unclaimed}, {last}")), asm.repeat() as end:
                task = value(f"add i64 {first}, {_add(asm, claimed, 1)}")
                asm.leave_if(value(f"icmp sge i64 {task}, {last}"), end)
                slot, task = (value(f"{opcode} i64 {task}, {each}") for opcode in ("udiv", "urem"))
                _call(asm, function, places, bases, task, value(f"add i64 {first_turn}, {slot}"), slot)
                so_far = asm.fresh(f"load i64, ptr {finished}")
                asm.do(f"store i64 {value(f'add i64 {so_far}, 1')}, ptr {finished}")
        count = asm.fresh(f"load i64, ptr {finished}")
        with asm.when(value(f"icmp ne i64 {count}, 0")):
            _add(asm, done, count)
        with _polling(asm) as (_, end):
            asm.leave_if(value(f"icmp eq i64 {_read(asm, done)}, {tasks}"), end)
    return asm.define("internal void @run(i64 %me) nounwind noinline")


def _emit_turn() -> str:
    asm = Assembler()
    with asm.count(0, asm.value("load i64, ptr %places")) as step:
        function, places, tasks, *_ = _fields(asm, "%places", step)
        with asm.count(0, tasks) as task:
            _call(asm, function, places, "%bases", task, "%turn", "%me")
    return asm.define(f"void @turn({PARAMETERS}) nounwind")


def _call(asm: Assembler, function: str, places: str, bases: str, task: str, turn: str, slot: str) -> None:
    asm.do(f"call void {function}(ptr {places}, ptr {bases}, i64 {task}, i64 {turn}, i64 {slot}, i64 %me)")


def _fields(asm: Assembler, job: str, step: str) -> list[str]:
    row = asm.field(job, asm.value(f"mul i64 {step}, {len(Step._fields)}"))
    types = "ptr", "ptr", "i64", "i64", "i64"
    return [asm.value(f"load {type_}, ptr {asm.field(row, word)}") for word, type_ in enumerate(types, 1)]


def _emit_launch() -> str:
    """The launch number is odd while a launch is open to workers."""
    asm = Assembler()
    for word, value in {
        _JOB: "ptr %job",
        _BASES: "ptr %bases",
        _COUNTERS: "ptr %counters",
        _THREADS: "i64 %threads",
    }.items():
        _write(asm, word, value)
    _add(asm, asm.field("@pool", _LAUNCH), 1)
    asm.do("call void @run(i64 0)")
    _add(asm, asm.field("@pool", _LAUNCH), 1)
    with _polling(asm) as (_, end):
        asm.leave_if(asm.value(f"icmp eq i64 {_read(asm, asm.field('@pool', _PRESENT))}, 0"), end)
    return asm.define("void @launch(ptr %job, ptr %bases, ptr %counters, i64 %threads) nounwind")


def _emit_serve() -> str:
    asm = Assembler()
    number, present, served = asm.field("@pool", _LAUNCH), asm.field("@pool", _PRESENT), asm.variable("i64")
    asm.do(f"store i64 0, ptr {served}")
    with asm.repeat() as sleep:
        with _polling(asm) as (polls, end):
            launch = _read(asm, number)
            is_new = asm.value(f"icmp ne i64 {launch}, {asm.fresh(f'load i64, ptr {served}')}")
            asm.leave_if(asm.value(f"and i1 {is_new}, {asm.value(f'trunc i64 {launch} to i1')}"), end)
            asm.leave_if(asm.value(f"icmp sgt i64 {polls}, {_IDLE_POLLS}"), sleep)
        asm.do(f"store i64 {launch}, ptr {served}")
        # Sign in, then look again: if the launch is still open, its tables stay valid until we sign out.
        _add(asm, present, 1)
        with asm.when(asm.value(f"icmp eq i64 {launch}, {_read(asm, number)}")):
            asm.do("call void @run(i64 %me)")
        _add(asm, present, -1)
    return asm.define("void @serve(i64 %me) nounwind")
