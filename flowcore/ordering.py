"""Topological order in linear time, with no recursion, for ops, formulas and backward passes alike."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable


def reachable[T: Hashable](roots: Iterable[T], inputs: Callable[[T], Iterable[T]]) -> list[T]:
    """Return the roots and all that they depend on, each after its inputs. The graph must be acyclic."""
    order: list[T] = []
    seen: set[T] = set()
    stack: list[tuple[T, bool]] = [(root, False) for root in roots][::-1]
    while stack:
        item, inputs_done = stack.pop()
        if inputs_done:
            order.append(item)
        elif item not in seen:
            seen.add(item)
            stack.append((item, True))
            stack += [(source, False) for source in inputs(item)][::-1]
    return order


def sort[T: Hashable](items: Iterable[T], inputs: Callable[[T], Iterable[T]]) -> list[T]:
    """Return `items`, given in any order, each after those of its inputs that are among them."""
    waiting = dict.fromkeys(items, 0)
    users: dict[T, list[T]] = {item: [] for item in waiting}
    for item in waiting:
        # An input used twice is counted twice here, and released twice below.
        for source in inputs(item):
            if source in users:
                users[source].append(item)
                waiting[item] += 1
    ready = deque(item for item, count in waiting.items() if not count)
    order = []
    while ready:
        order.append(ready.popleft())
        for user in users[order[-1]]:
            waiting[user] -= 1
            if not waiting[user]:
                ready.append(user)
    if len(order) < len(waiting):
        stuck = ", ".join(str(item) for item, count in waiting.items() if count)
        raise ValueError(f"these ops form a cycle, or wait for one: {stuck}")
    return order
