"""The three passes of a convolution by cuDNN, through NVIDIA's graph front end."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from flowcore.backends.cuda.driver import Stream
from flowcore.backends.cuda.problem import Problem, Routine
from flowcore.dtypes import float32, float64
from flowcore.ops import products

MAX_WORKSPACE_BYTES = 1 << 30

_DATA_TYPES = {"float16": "HALF", "bfloat16": "BFLOAT16", "float32": "FLOAT", "float64": "DOUBLE"}
# The front end's method for each op, and its names for the op's operands.
_PASSES = {
    products.conv2d: ("conv_fprop", "image", "weight"),
    products.conv2d_input_grad: ("conv_dgrad", "loss", "filter"),
    products.conv2d_weight_grad: ("conv_wgrad", "image", "loss"),
}


def load() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    # The front end opens these by their bare names, which finds a wheel's copy only if it is already loaded.
    for name in ("cudart", "cublasLt", "cudnn"):
        load_nvidia_dynamic_lib(name)
    import cudnn

    return cudnn


def describe(cudnn: Any, handle: Any, problem: Problem) -> tuple[Any, list[Any]]:
    """Return a validated graph, and its tensors for the operands and the result. This needs no GPU."""
    assert problem.conv is not None
    stored = getattr(cudnn.data_type, _DATA_TYPES[problem.dtype.name])
    computed = stored if problem.dtype == float64 else cudnn.data_type.FLOAT
    graph = cudnn.pygraph(
        io_data_type=stored, intermediate_data_type=computed, compute_data_type=computed, handle=handle
    )
    *given, wanted = problem.layouts
    operands = [graph.tensor(dim=list(x.shape), stride=list(x.strides), data_type=stored) for x in given]
    method, *names = _PASSES[problem.op]
    geometry = {name: list(getattr(problem.conv, name)) for name in ("padding", "stride", "dilation")}
    result = getattr(graph, method)(**dict(zip(names, operands, strict=True)), **geometry)
    result.set_output(True).set_data_type(stored).set_dim(list(wanted.shape)).set_stride(list(wanted.strides))
    tensors = [tensor.set_uid(uid) for uid, tensor in enumerate((*operands, result), 1)]
    graph.deselect_workspace_greater_than(MAX_WORKSPACE_BYTES)
    graph.validate()
    return graph, tensors


class Cudnn:
    def __init__(self) -> None:
        self._cudnn = load()
        self._handle = self._cudnn.create_handle()
        self.version = f"{self._cudnn.backend_version()}, front end {self._cudnn.__version__}"

    def routines(self, problem: Problem) -> Iterator[Routine]:
        cudnn = self._cudnn
        graph, tensors = describe(cudnn, self._handle, problem)
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        notes = cudnn.numerical_note
        barred = [notes.DOWN_CONVERT_INPUTS, *[notes.NONDETERMINISTIC] * problem.deterministic]
        graph.deselect_numeric_notes(barred + [notes.TENSOR_CORE] * (problem.dtype == float32 and not problem.tf32))
        graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])  # Each would take seconds.
        graph.check_support()

        def run(index: int, a: int, b: int, c: int, workspace: int, stream: Stream) -> None:
            # Addresses must be ints, and the handle given: anything else would involve another stream.
            cudnn.set_stream(handle=self._handle, stream=stream.ptr)
            graph.execute_plan_at_index(dict(zip(tensors, (a, b, c), strict=True)), workspace, index, self._handle)

        for index in range(graph.get_execution_plan_count()):
            try:
                graph.build_plan_at_index(index)
            except (RuntimeError, ValueError, cudnn.cudnnGraphNotSupportedError):
                continue  # It is barred, or does not support the problem after all.
            name = f"cuDNN {graph.get_plan_name_at_index(index)}"
            yield Routine(name, graph.get_workspace_size_plan_at_index(index), partial(run, index))
