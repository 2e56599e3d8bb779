"""The private names of torch that the package uses. Importing this names any that is missing."""

import ctypes
import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ._shared.patching import missing_hook, require

_SHAPES = "torch.fx.experimental.symbolic_shapes"
guard_or_false = require(_SHAPES, "guard_or_false")
statically_known_true = require(_SHAPES, "statically_known_true")
free_unbacked_symbols = require(_SHAPES, "free_unbacked_symbols")
sympy_interp = require("torch.utils._sympy.interp", "sympy_interp")
PythonReferenceAnalysis = require("torch.utils._sympy.reference", "PythonReferenceAnalysis")
FloorDiv = require("torch.utils._sympy.functions", "FloorDiv")
FakeTensor = require("torch._subclasses.fake_tensor", "FakeTensor")
disable_current_modes = require("torch.utils._python_dispatch", "_disable_current_modes")
enable_python_dispatcher = require("torch._dispatch.python", "enable_python_dispatcher")
contiguous_strides = require("torch._prims_common", "make_contiguous_strides_for")
tree_leaves = require("torch.utils._pytree", "tree_leaves")
OpOverload = require("torch._ops", "OpOverload")
HigherOrderOperator = require("torch._ops", "HigherOrderOperator")
assert_async = require("torch", "_assert_async")
fused_dropout = require("torch", "_fused_dropout")

TracingContext = require("torch._guards", "TracingContext")
install_guard = require("torch._dynamo.guards", "install_guard")
dynamo_torch_variables = require("torch._dynamo.variables.torch")
functorch_config = require("torch._functorch.config")
partitioners = require("torch._functorch.partitioners")
must_recompute = require("torch._functorch.partitioners", "must_recompute")
require("torch._functorch.config", "graphsafe_rng_functionalization")

inductor_config = require("torch._inductor.config")
compile_fx_module = require("torch._inductor.compile_fx")
select_decomp_table = require("torch._inductor.decomposition", "select_decomp_table")
ir = require("torch._inductor.ir")
lowering = require("torch._inductor.lowering")
V = require("torch._inductor.virtualized", "V")
ops = require("torch._inductor.virtualized", "ops")
CppOverrides = require("torch._inductor.codegen.cpp", "CppOverrides")
DTYPE_TO_CPP = require("torch._inductor.codegen.cpp_utils", "DTYPE_TO_CPP")
require("torch._inductor.codegen.cpp", "CppOverrides.inline_asm_elementwise")
cpp_vector_type = require("torch._inductor.codegen.cpp", "CppVecKernel._get_vec_type")


def schema_of(op: Any) -> Any:
    return op._schema


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def hint(expression: Any) -> int:
    """The value of a size in the call that is being compiled."""
    sizes = V.graph.sizevars
    return int((getattr(sizes, "optimization_hint", None) or sizes.size_hint)(expression))


def concatenate(parts: list[Any], dimension: int) -> Any:
    """Have lowered tensors write into one buffer, where aten.cat might compute them masked."""
    # ConcatKernel looks for layouts among the operands of the node that is being lowered.
    stand_in = torch.fx.Graph().call_function(torch.ops.aten.cat.default, ([], dimension))
    with V.graph.set_current_node(stand_in):
        return ir.TensorBox(ir.ConcatKernel.create(parts, dimension))


def with_picklable_table(options: dict[str, Any]) -> dict[str, Any]:
    """torch 2.12 puts custom decompositions in a local function, which turns its caches off."""
    get_table: Any = options.get("get_decomp_fn")
    if "<locals>" not in getattr(get_table, "__qualname__", ""):
        return options
    return {**options, "get_decomp_fn": get_table().copy}


def guard_input(placeholder: torch.fx.Node, holds: Callable[[Any], bool], text: str) -> None:
    """Make Dynamo compile again when ``holds`` is false of this input of its graph."""
    source = getattr(placeholder, "_dynamo_source", None)
    if source is None or TracingContext.try_get() is None:
        return

    def add_guard(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(holds, [text], guard.user_stack)

    install_guard(source.make_guard(add_guard))


def current_cuda_device() -> int:
    return torch._C._cuda_getDevice()


def raw_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


class PhiloxState(NamedTuple):
    """While a CUDA graph is captured, ``seed`` and ``offset`` are addresses on the device."""

    seed: int
    offset: int
    offset_in_graph: int
    captured: bool


class _PhiloxCudaState(ctypes.Structure):
    """at::PhiloxCudaState, from ATen/cuda/detail/PhiloxCudaStateRaw.cuh."""

    _fields_ = (
        ("seed", ctypes.c_int64),
        ("offset", ctypes.c_int64),
        ("offset_in_graph", ctypes.c_int64),
        ("captured", ctypes.c_bool),
    )


@functools.cache
def _philox_cuda_state() -> Any:
    library = ctypes.PyDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"))
    try:
        function = library["_ZN2at17CUDAGeneratorImpl17philox_cuda_stateEm"]
    except AttributeError as error:
        raise missing_hook("CUDAGeneratorImpl::philox_cuda_state") from error
    function.argtypes = (ctypes.c_void_p, ctypes.c_uint64)
    function.restype = _PhiloxCudaState
    return function


_offset_lock = threading.Lock()


def advance_cuda_generator(generator: Any, increment: int) -> PhiloxState:
    """Take ``increment`` words for every subsequence, as ATen's own kernels do."""
    if hasattr(generator, "philox_state"):
        seed, offset, in_graph = generator.philox_state(increment)
        if seed.is_cuda:
            return PhiloxState(seed.data_ptr(), offset.data_ptr(), int(in_graph), True)
        return PhiloxState(int(seed), int(offset), 0, False)
    if torch.cuda.is_current_stream_capturing():
        # Here get_offset() is refused, and Python has no other view of the state that is replayed.
        state = _philox_cuda_state()(generator._cdata, increment)
        return PhiloxState(state.seed, state.offset, state.offset_in_graph, state.captured)
    with _offset_lock:
        offset = generator.get_offset()
        generator.set_offset(offset + increment)
    return PhiloxState(generator.initial_seed(), offset, 0, False)
