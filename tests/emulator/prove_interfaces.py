"""Holds the emulator, and flowcore's calls, to the installed CuPy, cuBLAS and cuDNN. None of this needs a GPU."""

import ast
import ctypes
import enum
import inspect
import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import cupy
import pytest
from cuda.pathfinder import find_nvidia_header_directory

from benchmarks import gpu_probes
from flowcore import dtypes
from flowcore.backends.cuda import cublas, cudnn, driver
from flowcore.backends.cuda.layouts import CHANNELS_LAST, ordered
from flowcore.backends.cuda.problem import Problem
from flowcore.ops import products
from tests.emulator import cupy as emulated_cupy
from tests.emulator import libraries


def members(fake, real, path):
    """Yield each public function and constant of an emulated module, with the real one. A missing one raises."""
    for name, value in vars(fake).items():
        if name.startswith("_") and name not in ("__init__", "__call__", "__enter__", "__exit__", "__dlpack__"):
            continue
        theirs = getattr(real, name)
        if isinstance(value, enum.EnumMeta):
            assert set(value.__members__) <= set(theirs.__members__)
        elif isinstance(value, SimpleNamespace | type):
            yield from members(value, theirs, f"{path}.{name}")
        else:
            yield f"{path}.{name}", value, theirs, real


def parameters(function, owner):
    """The names of a compiled function's parameters, from the signature that starts its docstring or its class's."""
    if inspect.isfunction(function):
        return list(inspect.signature(function).parameters)
    for text in (owner.__doc__ if function.__name__ == "__init__" else None, function.__doc__):
        if found := re.match(r"(?:.*\nOverloaded function.\s+1\.)?\s*[\w.]+\((.*)\)", text or ""):
            listed = re.sub(r"<.*?>|\[.*?\]|\(.*?\)", "", found[1].partition(") ->")[0])
            return [re.split("[:=]", part)[0].split()[-1].lstrip("*") for part in listed.split(",") if part.strip()]
    return None


def names(listed):
    return [name for name in listed if name not in ("self", "")]


def test_the_emulated_cupy_has_only_real_names_and_signatures():
    compared, unknown = 0, set()
    for path, ours, theirs, owner in members(emulated_cupy.module, cupy, "cupy"):
        if isinstance(ours, int):
            assert ours == theirs, path
        elif inspect.isfunction(ours):
            if (real := parameters(theirs, owner)) is None:
                unknown.add(path.rpartition(".")[2])
            elif (own := names(inspect.signature(ours).parameters)) not in ([], ["args"]):
                assert own == names(real)[: len(own)], path
                compared += 1
    assert compared > 20 and unknown <= {"__init__", "__call__", "__enter__", "__exit__"}


def test_only_the_driver_imports_cupy():
    for path in Path(driver.__file__).parents[2].rglob("*.py"):
        imports = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Import | ast.ImportFrom)]
        assert any("cupy" in ast.unparse(node) for node in imports) == (str(path) == driver.__file__), path


def test_real_cupy_objects_take_what_the_driver_gives_them():
    """As far as they go without a GPU. The tests hide any that there is."""
    with pytest.raises(RuntimeError, match="no NVIDIA driver") as caught:
        driver.Driver(0)
    assert isinstance(caught.value.__cause__, cupy.cuda.runtime.CUDARuntimeError)
    assert issubclass(cupy.cuda.runtime.CUDARuntimeError, RuntimeError)
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)
    assert cupy.RawKernel("", driver.ENTRY, driver.OPTIONS).options == driver.OPTIONS

    bare = driver.Driver.__new__(driver.Driver)
    bare._cupy, bare._cuda, bare.index = cupy, cupy.cuda, 1
    for dtype in (dtypes.float32, dtypes.bfloat16, dtypes.bool_):
        array = bare.export(None, 4096, (2, 3), dtype, (1, -2))
        described = array.data.ptr, array.data.device_id, array.dtype, array.strides
        assert described == (4096, 1, dtype, (dtype.itemsize, -2 * dtype.itemsize))


def header(library, name):
    return re.sub(r"(?s)/\*.*?\*/", "", Path(find_nvidia_header_directory(library), name).read_text())


def declared_types(text, name):
    kinds = {
        r"\*|Handle_t|Desc_t|Layout_t|cudaStream_t": ctypes.c_void_p,
        "size_t": ctypes.c_size_t,
        "uint64_t": ctypes.c_uint64,
        "long long|int64_t": ctypes.c_int64,
        "": ctypes.c_int,
    }
    listed = re.search(rf"CUBLASWINAPI\s+{name}\(([^)]*)\)", text)[1].split(",")
    return [next(kind for pattern, kind in kinds.items() if re.search(pattern, parameter)) for parameter in listed]


def test_the_probes_call_cublaslt_and_cupy_as_those_declare():
    text = header("cublas", "cublasLt.h")
    assert {name: declared_types(text, name) for name in gpu_probes.LT_SIGNATURES} == gpu_probes.LT_SIGNATURES
    assert all(re.search(rf"CUBLASLT_{name} = {value},", text) for name, value in gpu_probes.LT_CONSTANTS.items())
    for dtype, tf32 in [("float32", False), ("float32", True), ("float16", False), ("bfloat16", False)]:
        assert all(gpu_probes.describe_linear(dtype, tf32, 4096))
    runtime = cupy.cuda.runtime
    assert parameters(runtime.hostRegister, runtime) == ["ptr", "size", "flags"]
    assert parameters(runtime.hostUnregister, runtime) == ["ptr"]


def test_cublas_is_called_as_its_header_says():
    text, library = header("cublas", "cublas_api.h"), cublas.load()
    for name, types in cublas.SIGNATURES.items():
        assert types == declared_types(text, name) and hasattr(library, name), name

    values = dict(re.findall(r"(\w+) *= *(-?\d+)", text + header("cudart", "library_types.h")))
    constants = [name for name in vars(cublas) if re.match("COMPUTE_|MATH_|GEMM_", name)]
    assert len(constants) == 5 and all(int(values[f"CUBLAS_{name}"]) == getattr(cublas, name) for name in constants)
    assert (values["CUBLAS_OP_N"], values["CUBLAS_OP_T"]) == ("0", "1")
    suffixes = {"float32": "32F", "float64": "64F", "float16": "16F", "bfloat16": "16BF"}
    assert {name: int(values[f"CUDA_R_{suffix}"]) for name, suffix in suffixes.items()} == cublas.DATA_TYPES


@pytest.fixture(scope="module")
def front_end():
    return cudnn.load()


def test_the_emulated_cudnn_has_only_real_names_and_keywords(front_end):
    compared = 0
    for path, ours, theirs, owner in members(libraries.cudnn(SimpleNamespace(faults={})), front_end, "cudnn"):
        # The convolutions have no signature. They check their keywords when called, as they are in the next test.
        if re.search(r"pygraph.tensor|pygraph.__init__|execute|set_stream$", path):
            own, real = names(inspect.signature(ours).parameters), names(parameters(theirs, owner))
            assert own == real[: len(own)] if "execute" in path else set(own) <= set(real), path
            compared += 1
    assert compared == 4


CONVOLUTIONS = [
    products.Conv((16, 3, 224, 224), (64, 3, 7, 7), (2, 2), (3, 3), (1, 1), 1),
    products.Conv((1, 256, 14, 14), (512, 256, 1, 1), (2, 2), (0, 0), (1, 1), 1),
    products.Conv((5, 1, 28, 27), (32, 1, 5, 4), (1, 3), (2, 0), (1, 1), 1),
    products.Conv((2, 96, 9, 9), (96, 1, 3, 3), (2, 2), (1, 1), (1, 1), 96),
    products.Conv((2, 64, 3, 3), (32, 16, 3, 3), (1, 1), (1, 1), (2, 2), 4),
]


@pytest.mark.parametrize("conv", CONVOLUTIONS, ids=str)
def test_cudnn_validates_each_description(conv, front_end):
    shapes = {
        products.conv2d: (conv.images, conv.weights, conv.output),
        products.conv2d_input_grad: (conv.output, conv.weights, conv.images),
        products.conv2d_weight_grad: (conv.images, conv.output, conv.weights),
    }
    handle = front_end.Handle(0, ordinal=0, stream=0)  # Making a real one needs a GPU.
    floats = (dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64)
    for op, dtype, order in itertools.product(shapes, floats, (CHANNELS_LAST, range(4))):
        layouts = tuple(ordered(shape, order) for shape in shapes[op])
        _, tensors = cudnn.describe(front_end, handle, Problem(op, conv, dtype, layouts, False, False, True))
        assert [(tuple(x.get_dim()), tuple(x.get_stride())) for x in tensors] == [(x.shape, x.strides) for x in layouts]
        assert len({x.get_uid() for x in tensors}) == 3
