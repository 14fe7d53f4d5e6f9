"""cuBLAS and cuDNN in NumPy. The first is reached through real C calls, so arguments are packed as they would be."""

import ctypes
import enum
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np

from flowcore import dtypes
from flowcore.ops import products
from tests.emulator.machine import CudaError

NOT_SUPPORTED, INVALID_VALUE = 15, 7


def _dtype(name):
    return getattr(dtypes, name)


def _widen(array, tf32):
    """In float64, after dropping the bits that TF32 drops."""
    if tf32:
        array = ((np.array(array).view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
    return array.astype(np.float64)


def cublas(machine):
    """What `ctypes.CDLL` would return: functions that know nothing of their parameters."""
    if machine.faults.get("cuBLAS") == "absent":
        raise OSError("libcublas.so: cannot open shared object file")
    handles = {}

    def create(address):
        c_void_p.from_address(address).value = handle = (1 << 40) + len(handles)
        handles[handle] = SimpleNamespace(device=machine.local.device, stream=0, workspace=None)

    def get_version(handle, address):
        c_int.from_address(address).value = 130000

    def set_stream(handle, stream):
        handles[handle].stream, handles[handle].workspace = stream or 0, None

    def set_workspace(handle, address, nbytes):
        assert machine.pool.holds(address, nbytes)
        handles[handle].workspace = address

    def batched(handle, transa, transb, m, n, k, alpha, *rest):
        a, b, (beta, *c), (count, compute, algorithm) = rest[:4], rest[4:8], rest[8:13], rest[13:]
        state, dtype = handles[handle], _dtype({0: "float32", 1: "float64", 2: "float16", 14: "bfloat16"}[c[1]])
        assert state.device == machine.local.device and state.workspace and a[1] == b[1] == c[1] and algorithm == -1
        assert compute in {"float64": [70], "float32": [68, 77]}.get(dtype.name, [68])
        number = ctypes.c_double if compute == 70 else ctypes.c_float
        assert (number.from_address(alpha).value, number.from_address(beta).value) == (1, 0)

        def column_major(matrix, rows, columns, transposed):
            address, _, leading, step = matrix
            stored = (columns, rows) if transposed else (rows, columns)
            assert leading >= stored[0] and address % 16 == 0
            view = machine.view(address, (count, *stored), (step, 1, leading), dtype)
            return view.mT if transposed else view

        left, right, result = column_major(a, m, k, transa), column_major(b, k, n, transb), column_major(c, m, n, 0)
        machine.counts["tf32"] += compute == 77
        compute_product = lambda: _widen(left, compute == 77) @ _widen(right, compute == 77)  # noqa: E731
        machine.call_library("cuBLAS", state.stream, [a[0], b[0], c[0]], compute_product, result)

    def single(*x):
        batched(*x[:10], 0, *x[10:13], 0, *x[13:17], 0, 1, *x[17:])

    def export(function, *types):
        def status(*arguments):
            try:
                function(*arguments)
            except CudaError:
                return NOT_SUPPORTED
            except AssertionError:
                return INVALID_VALUE
            return 0

        callback = ctypes.CFUNCTYPE(c_int, *types)(status)
        bare = ctypes.CFUNCTYPE(c_int)(ctypes.cast(callback, c_void_p).value)
        bare.callback = callback
        return bare

    def gemm_types(*stride):
        matrix = (c_void_p, c_int, c_int, *stride)
        return c_void_p, *[c_int] * 5, c_void_p, *matrix, *matrix, c_void_p, *matrix, c_int, c_int

    return SimpleNamespace(
        cublasCreate_v2=export(create, c_void_p),
        cublasGetVersion_v2=export(get_version, c_void_p, c_void_p),
        cublasSetMathMode=export(lambda handle, mode: handles[handle], c_void_p, c_int),
        cublasSetStream_v2=export(set_stream, c_void_p, c_void_p),
        cublasSetWorkspace_v2=export(set_workspace, c_void_p, c_void_p, c_size_t),
        cublasGemmEx=export(single, *gemm_types()),
        cublasGemmStridedBatchedEx=export(batched, *gemm_types(c_longlong), c_int),
    )


def _convolve(op, conv, a, b):
    """As the op's own NumPy function, but by matrix products, which are many times faster."""
    if op is products.conv2d_input_grad:
        padded = conv.pad(np.zeros(conv.images))
        terms = np.einsum("ngoyx,gochw->ngcyxhw", conv.by_group(a, 1), conv.by_group(b, 0), optimize=True)
        for tap in np.ndindex(conv.weights[2:]):
            conv.windows(padded)[..., *tap] += terms[..., *tap]
        return padded[..., conv.padding[0] :, conv.padding[1] :][..., : conv.images[2], : conv.images[3]]
    windows = conv.windows(conv.pad(a))
    if op is products.conv2d:
        return np.einsum("ngcyxhw,gochw->ngoyx", windows, conv.by_group(b, 0), optimize=True).reshape(conv.output)
    return np.einsum("ngcyxhw,ngoyx->gochw", windows, conv.by_group(b, 1), optimize=True).reshape(conv.weights)


data_type = enum.Enum("data_type", {"HALF": "float16", "BFLOAT16": "bfloat16", "FLOAT": "float32", "DOUBLE": "float64"})
numerical_note = enum.Enum("numerical_note", "TENSOR_CORE DOWN_CONVERT_INPUTS NONDETERMINISTIC")
behavior_note = enum.Enum("behavior_note", "RUNTIME_COMPILATION")
heur_mode = enum.Enum("heur_mode", "A FALLBACK")
# Each engine's name, notes and workspace.
ENGINES = [
    ("compiled", {behavior_note.RUNTIME_COMPILATION}, 0),
    ("atomic", {numerical_note.TENSOR_CORE, numerical_note.NONDETERMINISTIC}, 4000),
    ("tensor", {numerical_note.TENSOR_CORE}, 1000),
    ("plain", set(), 0),
    ("plain", set(), 0),
]


class cudnnGraphNotSupportedError(Exception):
    pass


class tensor:
    def __init__(self, dim=None, stride=None, data_type=None):
        self._dim, self._stride, self._data_type, self._output = dim, stride, data_type, False

    def _set(self, **values):
        vars(self).update(values)
        return self

    def set_output(self, output):
        return self._set(_output=output)

    def set_data_type(self, data_type):
        return self._set(_data_type=data_type)

    def set_uid(self, uid):
        return self

    def set_dim(self, dim):
        return self._set(_dim=dim)

    def set_stride(self, stride):
        return self._set(_stride=stride)


def cudnn(machine):
    """The front end's module."""
    if machine.faults.get("cuDNN") == "absent":
        raise ModuleNotFoundError("No module named 'cudnn'")
    streams = {}

    def create_handle():
        streams[handle := len(streams) + 1] = 0
        return handle

    def set_stream(handle, stream):
        streams[handle] = stream

    class pygraph:
        def __init__(self, io_data_type, intermediate_data_type, compute_data_type, handle):
            assert handle in streams
            self._stage, self._barred, self._built = 0, set(), set()

        def _reach(self, stage):
            assert self._stage == stage - 1, "the front end's steps are out of order"
            self._stage = stage

        def tensor(self, dim, stride, data_type):
            return tensor(dim, stride, data_type)

        def _add(self, op, operands, images, weights, geometry):
            self._op, self._tensors, self._geometry = op, [*operands, tensor()], geometry
            self._images, self._weights = self._tensors[images], self._tensors[weights]
            return self._tensors[2]

        def conv_fprop(self, image, weight, padding, stride, dilation):
            return self._add(products.conv2d, (image, weight), 0, 1, (stride, padding, dilation))

        def conv_dgrad(self, loss, filter, padding, stride, dilation):
            return self._add(products.conv2d_input_grad, (loss, filter), 2, 1, (stride, padding, dilation))

        def conv_wgrad(self, image, loss, padding, stride, dilation):
            return self._add(products.conv2d_weight_grad, (image, loss), 0, 2, (stride, padding, dilation))

        def validate(self):
            assert self._tensors[2]._output
            self._reach(1)

        def build_operation_graph(self):
            self._reach(2)

        def create_execution_plans(self, modes):
            self._reach(3)

        def deselect_numeric_notes(self, notes):
            assert self._stage == 3
            self._barred.update(notes)

        def deselect_behavior_notes(self, notes):
            self.deselect_numeric_notes(notes)

        def deselect_workspace_greater_than(self, nbytes):
            assert nbytes > 4000

        def check_support(self):
            self._reach(4)

        def get_execution_plan_count(self):
            return len(ENGINES)

        def build_plan_at_index(self, index):
            if ENGINES[index][1] & self._barred:
                raise cudnnGraphNotSupportedError("Deselecting execution plan")
            self._built.add(index)

        def get_plan_name_at_index(self, index):
            return ENGINES[index][0]

        def get_workspace_size_plan_at_index(self, index):
            return ENGINES[index][2]

        def execute_plan_at_index(self, tensor_dict, workspace, index, handle=None):
            addresses = [tensor_dict[x] for x in self._tensors]
            assert index in self._built and all(type(x) is int and x % 16 == 0 for x in (*addresses, workspace))
            _, notes, nbytes = ENGINES[index]
            assert not nbytes or machine.pool.holds(workspace, nbytes)
            a, b, result = (
                machine.view(address, x._dim, x._stride, _dtype(x._data_type.value))
                for address, x in zip(addresses, self._tensors, strict=True)
            )
            images, weights = tuple(self._images._dim), tuple(self._weights._dim)
            conv = products.Conv(images, weights, *map(tuple, self._geometry), images[1] // weights[1])
            tf32 = numerical_note.TENSOR_CORE in notes and result.dtype == np.float32
            machine.counts["tf32"] += tf32

            def compute():
                ctypes.memset(workspace, 0xFF, nbytes)
                return _convolve(self._op, conv, _widen(a, tf32), _widen(b, tf32))

            machine.call_library("cuDNN", streams[handle], addresses, compute, result)

    members = (data_type, numerical_note, behavior_note, heur_mode, cudnnGraphNotSupportedError, tensor, pygraph)
    named = {member.__name__: member for member in (*members, create_handle, set_stream)}
    return SimpleNamespace(**named, backend_version=lambda: 90000, __version__="emulated")
