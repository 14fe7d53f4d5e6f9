"""Writes LLVM IR as text, with structured control flow. Text is several times quicker than llvmlite.ir."""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


class Assembler:
    """The body of one function. Counters and addresses are i64."""

    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self.known: dict[Any, Any] = {}
        """What has been computed on the way to the current block, and so can be used again."""
        self._variables: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def define(self, header: str) -> str:
        body = "\n".join(line if line.endswith(":") else f"  {line}" for line in self._variables + self._lines)
        return "\n".join([*self.declarations, f"define {header} {{\n{body}\n  ret void\n}}\n"])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def fresh(self, instruction: str) -> str:
        """Emit an instruction whose result may differ each time."""
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {instruction}")
        return name

    def value(self, instruction: str) -> str:
        if instruction not in self.known:
            self.known[instruction] = self.fresh(instruction)
        name: str = self.known[instruction]
        return name

    def variable(self, type_: str) -> str:
        """Return the address of a local variable, which LLVM moves to a register."""
        name = f"%v{next(self._numbers)}"
        self._variables.append(f"{name} = alloca {type_}")
        return name

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        if condition in ("true", "false"):
            lines, known = len(self._lines), self.known
            self.known = known if condition == "true" else dict(known)
            yield
            if condition == "false":
                self._lines[lines:], self.known = [], known
            return
        label = f"if{next(self._numbers)}"
        self.do(f"br i1 {condition}, label %{label}, label %{label}.end")
        with self._block(label):
            yield
        self._go(f"{label}.end")

    @contextmanager
    def repeat(self) -> Iterator[str]:
        """An endless loop. Yields the label that `leave_if` takes."""
        label = f"loop{next(self._numbers)}"
        self.do(f"br label %{label}")
        with self._block(label):
            yield f"{label}.end"
        self.do(f"br label %{label}")
        self.do(f"{label}.end:")

    def leave_if(self, condition: str, end: str) -> None:
        label = f"stay{next(self._numbers)}"
        self.do(f"br i1 {condition}, label %{end}, label %{label}")
        self.do(f"{label}:")

    @contextmanager
    def count(self, start: str | int, stop: str | int) -> Iterator[str]:
        """Loop over range(start, stop)."""
        counter = self.variable("i64")
        self.do(f"store i64 {start}, ptr {counter}")
        with self.when(self.value(f"icmp slt i64 {start}, {stop}")), self.repeat() as end:
            current = self.fresh(f"load i64, ptr {counter}")
            yield current
            following = self.value(f"add nsw i64 {current}, 1")
            self.do(f"store i64 {following}, ptr {counter}")
            self.leave_if(self.value(f"icmp eq i64 {following}, {stop}"), end)

    def field(self, table: str, number: str | int) -> str:
        """The address of entry `number` in a table of 64-bit words."""
        return self.value(f"getelementptr i64, ptr {table}, i64 {number}")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is computed inside is not used again after it."""
        outer, self.known = self.known, dict(self.known)
        yield
        self.known = outer

    def _block(self, label: str) -> AbstractContextManager[None]:
        self.do(f"{label}:")
        return self.scope()

    def _go(self, label: str) -> None:
        self.do(f"br label %{label}")
        self.do(f"{label}:")
