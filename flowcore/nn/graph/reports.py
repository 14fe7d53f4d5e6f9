"""Shows a compiled plan: what its kernels cost, and how its ops connect."""

import json
import statistics
from collections.abc import Mapping
from typing import NamedTuple

from flowcore.compiler.kernel import Layout
from flowcore.compiler.partition import Cluster
from flowcore.compiler.plan import Plan
from flowcore.ir import Node
from flowcore.ops import pointwise
from flowcore.ops.record import Family
from flowcore.runtime.executable import Executable
from flowcore.tensors.creation import zeros


class KernelTime(NamedTuple):
    name: str
    seconds: float
    flops: int
    """Of a matrix product or convolution, else 0."""
    work: str


class Profile(NamedTuple):
    kernels: list[KernelTime]
    """In running order."""
    arena_bytes: int
    argument_bytes: int
    result_bytes: int

    def __repr__(self) -> str:
        total, width = sum(k.seconds for k in self.kernels), max([6, *[len(k.name) for k in self.kernels]])
        lines = [f"{'kernel':{width}} {'ms':>9} {'share':>6} {'GFLOP/s':>8}  work"]
        for name, seconds, flops, work in sorted(self.kernels, key=lambda kernel: -kernel.seconds):
            rate = f"{flops / seconds / 1e9:.0f}" if flops and seconds else ""
            lines.append(f"{name:{width}} {seconds * 1e3:9.3f} {seconds / (total or 1):6.1%} {rate:>8}  {work}")
        arena, arguments, results = (f"{size / 2**20:.2f} MiB" for size in self[1:])
        memory = f"temporaries {arena}, inputs and state {arguments}, outputs {results}"
        return "\n".join([*lines, f"{len(self.kernels)} kernels, {total * 1e3:.3f} ms; {memory}"])


def profile(executable: Executable, runs: int) -> Profile:
    """The plan runs on zeros of its own, so nothing that the user holds is changed."""
    plan, program = executable.plan, executable.plan.program
    extents = [(node, _extent(node)) for node in (*program.arguments, *program.results)]
    scratch = [zeros(len(extent), dtype=node.dtype, device=executable.device) for node, extent in extents]
    addresses = [
        tensor._read().address - extent.start * node.dtype.itemsize  # type: ignore[union-attr]
        for tensor, (node, extent) in zip(scratch, extents, strict=True)
    ]
    times = zip(*[executable._launch.profile(addresses) for _ in range(runs + 1)][1:], strict=True)
    kernels = []
    for code, seconds in zip(plan.codes, times, strict=True):
        kernel = code.kernel
        flops = 2 * kernel.size * kernel.fold.length if kernel.fold and kernel.is_contraction else 0
        flops *= code.loop.turns if code.loop else 1
        number = int(kernel.name.removeprefix(f"{program.name}_").partition("_")[0])
        kernels.append(KernelTime(kernel.name, statistics.median(seconds), flops, _work(plan.clusters[number])))
    sizes = [sum(node.size * node.dtype.itemsize for node in nodes) for nodes in (program.arguments, program.results)]
    return Profile(kernels, plan.arena_bytes, *sizes)


def to_dot(plan: Plan, names: Mapping[Node, str]) -> str:
    """A box for each cluster, and an oval for each argument and result. A dashed arrow writes state."""
    program, lines = plan.program, [f"digraph {_quoted(plan.program.name)} {{"]
    source = {node: f"argument{number}" for number, node in enumerate(program.arguments)}
    lines += [f"  {key} [label={_quoted(names.get(node, 'state'), _type(node))}];" for node, key in source.items()]
    for number, cluster in enumerate(plan.clusters):
        lines.append(f"  cluster{number} [shape=box, label={_quoted(f'{program.name}_{number}', _work(cluster))}];")
        lines += [f"  {key} -> cluster{number};" for key in dict.fromkeys(map(source.__getitem__, cluster.inputs))]
        source |= dict.fromkeys(cluster.outputs, f"cluster{number}")
    for number, node in enumerate(program.results):
        lines.append(f"  result{number} [label={_quoted(f'result {number}', _type(node))}];")
        lines += [f"  {source[node]} -> result{number};"] if node in source else []
    lines += [f"  {source[new]} -> {source[old]} [style=dashed];" for old, new in program.writes.items() if old.size]
    return "\n".join([*lines, "}\n"])


def _extent(node: Node) -> range:
    return Layout.of(node).extent if node.size else range(0)


def _work(cluster: Cluster) -> str:
    nodes = sorted(cluster.ops, key=lambda node: node.serial)
    ops = dict.fromkeys(
        n.op for n in nodes if n.family not in (Family.VIEW, Family.SOURCE) and n.op is not pointwise.copy
    )
    return f"{' '.join(map(str, ops)) or 'copy'} {list(cluster.shape)}"


def _type(node: Node) -> str:
    return f"{node.dtype}{list(node.shape)}"


def _quoted(*lines: str) -> str:
    return json.dumps("\n".join(lines), ensure_ascii=False)
