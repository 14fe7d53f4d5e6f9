"""Connects the GPU's layouts, templates, libraries and launcher to the rest of the engine."""

from collections.abc import Sequence
from dataclasses import replace

from flowcore.backends.cuda.driver import Driver
from flowcore.backends.cuda.formulas import REGISTRY
from flowcore.backends.cuda.launch import LoadedPlan, Needs
from flowcore.backends.cuda.layouts import lay_out
from flowcore.backends.cuda.problem import Routine
from flowcore.backends.cuda.products import Route, Router
from flowcore.backends.cuda.schedule import schedule
from flowcore.backends.cuda.trials import GENERATED, Verdict, judge_of
from flowcore.compiler.kernel import Buffer, Element, Kernel, Layout, Layouts, total
from flowcore.compiler.plan import Code, Plan
from flowcore.dtypes import uint8
from flowcore.symbolic.scalar import Scalar

OVERLAP = 16
"""For so many codes after its last use, a buffer's memory is not reused, which would make them wait for it."""
LAUNCH_SECONDS, BYTES_PER_SECOND = 2e-6, 2e12
"""A rough price for the copies and the epilogue, which a library needs and a generated kernel does not."""


class CudaBackend:
    registry = REGISTRY

    def __init__(self, driver: Driver, replayed: bool) -> None:
        """A plan that is `replayed` becomes a CUDA graph, and keeps its arena between calls."""
        self.driver, self.replayed, self.overlap = driver, replayed, OVERLAP * replayed

    def generate(self, kernels: Sequence[Kernel], layouts: Layouts) -> list[Code]:
        lay_out(kernels, layouts)
        routes, judge = list(map(Router(layouts).route, kernels)), judge_of(self.driver)
        judge.decide(route.problem for route in routes if route)
        codes: list[Code] = []
        copied: set[int] = set()

        def add(*kernels: Kernel) -> None:
            codes.extend(code for kernel in kernels for code in schedule(kernel, layouts, self.driver.processors))

        for kernel, route in zip(kernels, routes, strict=True):
            if route is None:
                add(kernel)
                continue
            verdict, noted = judge.verdicts[route.problem], len(codes)
            copies = {id(copy): copy for copy in route.copies if id(copy) not in copied}
            if verdict.routine and _pays(verdict, verdict.routine, [*copies.values(), *route.epilogue]):
                add(*copies.values())
                copied.update(copies)
                noted = len(codes)
                codes.append(_call(kernel, route, verdict.routine, layouts))
                add(*route.epilogue)
            else:
                add(kernel)
            notes = "".join(f"// {line}\n" for line in verdict.describe())
            codes[noted] = codes[noted]._replace(source=notes + codes[noted].source)
        return codes

    def load(self, plan: Plan) -> LoadedPlan:
        return LoadedPlan(plan, self.driver, self.replayed and len(plan.codes) > 1)


def _pays(verdict: Verdict, routine: Routine, extras: Sequence[Kernel]) -> bool:
    moved = sum(2 * kernel.size * kernel.stores[0][1].dtype.itemsize for kernel in extras)
    price = len(extras) * LAUNCH_SECONDS + moved / BYTES_PER_SECOND
    return not verdict.seconds or verdict.seconds[routine.name] + price < verdict.seconds[GENERATED]


def _call(kernel: Kernel, route: Route, routine: Routine, layouts: Layouts) -> Code:
    """The routine as a kernel over whole buffers, which tells the memory planner what it reads and writes."""
    assert kernel.fold is not None
    so_far = total(kernel.fold.start.dtype)
    step = Scalar("fma", so_far.dtype, (*[Element(buffer, ()).load() for buffer in route.operands], so_far))
    workspace = Buffer((max(routine.workspace, 1),), uint8)
    layouts[workspace] = Layout.dense(workspace.shape)
    stores = tuple((Element(buffer, ()), so_far) for buffer in (route.result, workspace))
    bare = Kernel(kernel.name, kernel.axes, stores, replace(kernel.fold, step=step))
    return Code(bare, f"// Runs as {routine.name}.\n", 1, Needs(routine, frozenset(bare.buffers)))
