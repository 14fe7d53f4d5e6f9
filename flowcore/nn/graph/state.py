"""A graph's state dict: each module's under its name, and all the rest under one more key."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from flowcore.nn.module import Module
from flowcore.tensors.random import get_rng_state, set_rng_state

KEY, VERSION = "__graph__", 1


class Parts(NamedTuple):
    modules: Mapping[str, Module]
    others: Mapping[str, Sequence[Any]]
    """The optimizers, schedules and scalers, by kind."""

    def state_dict(self) -> dict[str, Any]:
        rest = {kind: [part.state_dict() for part in parts] for kind, parts in self.others.items()}
        modules = {name: module.state_dict() for name, module in self.modules.items()}
        return {**modules, KEY: {"version": VERSION, **rest, "random": list(get_rng_state())}}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool) -> None:
        rest = state.get(KEY, {})
        if rest.get("version", VERSION) > VERSION:
            raise ValueError(f"the state has version {rest['version']}, and this flowcore reads {VERSION}: upgrade it")
        if strict and (problems := self._mismatches(state, rest)):
            raise RuntimeError(f"cannot load the state of the graph: {'; '.join(problems)}")
        before = copy.deepcopy(self.state_dict())
        try:
            self._load(state, rest, strict)
        except BaseException:
            self._load(before, before[KEY], True)
            raise

    def _mismatches(self, state: Mapping[str, Any], rest: Mapping[str, Any]) -> list[str]:
        own = [*self.modules, KEY]
        keys = {"missing": [k for k in own if k not in state], "unexpected": [k for k in state if k not in own]}
        problems = [f"{kind} keys: {', '.join(map(str, names))}" for kind, names in keys.items() if names]
        for kind, parts in self.others.items():
            if rest and len(rest[kind]) != len(parts):
                problems.append(f"it has {len(rest[kind])} {kind}, and the graph has {len(parts)}")
        return problems

    def _load(self, state: Mapping[str, Any], rest: Mapping[str, Any], strict: bool) -> None:
        for name in self.modules.keys() & state.keys():
            self.modules[name].load_state_dict(state[name], strict)
        for kind, parts in self.others.items():
            for part, saved in zip(parts, rest.get(kind, ()), strict=False):
                part.load_state_dict(saved)
        if "random" in rest:
            set_rng_state(rest["random"])
