"""Every private PyTorch name that the package uses."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from ._shared.patching import require


class Hook(NamedTuple):
    module: str
    name: str
    owning_class: str = ""

    def owner(self) -> Any:
        return require(self.module, self.owning_class)

    def get(self) -> Any:
        return require(self.module, f"{self.owning_class}.{self.name}".lstrip("."))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.get()(*args, **kwargs)


_HOOKS: list[Hook] = []


def _hook(module: str, name: str, owning_class: str = "") -> Hook:
    _HOOKS.append(Hook(f"torch.{module}", name, owning_class))
    return _HOOKS[-1]


def check_hooks() -> None:
    for hook in _HOOKS:
        hook.get()


IS_PARAMETER_FREEZING = _hook("_dynamo.utils", "is_parameter_freezing")
CALL_BACKEND = _hook("_dynamo.output_graph", "_call_user_compiler", "OutputGraph")
RESET = _hook("_dynamo", "reset")
COMPILE_FROZEN = _hook("_inductor.compile_fx", "fw_compiler_freezing")
COMPILE_AHEAD_OF_TIME = _hook("_inductor.compile_fx", "compile_fx_aot")
APPLY_PATTERNS = _hook("_inductor.pattern_matcher", "apply", "PatternMatcherPass")
REPLACE_PARAMETERS = _hook("_inductor.freezing", "replace_params_with_constants")
FREEZING_PASSES = _hook("_inductor.freezing", "freezing_passes")
CONSTANT_FOLD = _hook("_inductor.freezing", "constant_fold")

inductor_config = _hook("_inductor.config", "").get
pattern_matcher = _hook("_inductor.pattern_matcher", "").get
new_pattern_pass = _hook("_inductor.pattern_matcher", "PatternMatcherPass")
stable_topological_sort = _hook("_inductor.pattern_matcher", "stable_topological_sort")
python_dispatcher = _hook("_dispatch.python", "enable_python_dispatcher")
no_tracing = _hook("utils._python_dispatch", "_disable_current_modes")
no_autocast = _hook("_C", "_DisableAutocast")
is_fake = _hook("_subclasses.fake_tensor", "is_fake")
suggest_memory_format = _hook("_prims_common", "suggest_memory_format")
tree_leaves = _hook("utils._pytree", "tree_leaves")
lazy_clone = _hook("_C", "_VariableFunctions._lazy_clone")
negated_view = _hook("_C", "_VariableFunctions._neg_view")
is_transformed = _hook("_C._functorch", "is_functorch_wrapped_tensor")
bound_expression = _hook("utils._sympy.value_ranges", "bound_sympy")
value_range = _hook("utils._sympy.value_ranges", "ValueRanges")
trace_forward = _hook("_inductor.pattern_matcher", "fwd_only")
new_fake_mode = _hook("_subclasses.fake_tensor", "FakeTensorMode")
thread_frames = sys._current_frames
is_copy_on_write = _hook("_C", "_is_cow_tensor")
storage_address = _hook("_C", "_data_address")
DispatchMode: Any = require("torch.utils._python_dispatch", "TorchDispatchMode")

_add_epilogue_guard = _hook("_dynamo.guards", "add_epilogue_lambda_guard", "RootGuardManager")
_all_schemas = _hook("_C", "_jit_get_all_schemas")
_constant_folder = _hook("_inductor.constant_folding", "ConstantFolder")
_cse = _hook("_functorch.compile_utils", "fx_graph_cse")
_current_translator = _hook("_dynamo.symbolic_convert", "current_tx", "InstructionTranslator")
_detect_fake_mode = _hook("_guards", "detect_fake_mode")
_fake_tensor_prop = _hook("_inductor.compile_fx", "fake_tensor_prop")
_global_state_source = _hook("_dynamo.source", "GlobalStateSource")
_guard_builder = _hook("_dynamo.guards", "GuardBuilder")
_has_kernel = _hook("_C", "_dispatch_has_kernel")
_is_constant_source = _hook("_dynamo.source", "is_constant_source")
_storage_use_count = _hook("_C", "_storage_Use_Count")
_weak_tensor = _hook("_C", "_WeakTensorRef")
_install_guard = _hook("_dynamo.guards", "install_guard")
_joint_patterns = _hook("_inductor.fx_passes.joint_graph", "patterns")
_mutation_type = _hook("_functorch.aot_autograd", "MutationType")
_replace_with_constant = _hook("_inductor.constant_folding", "replace_node_with_constant")
_stock_passes = _hook("_inductor.fx_passes.freezing_patterns", "pass_patterns")
_tracing_context = _hook("_guards", "try_get", "TracingContext")
_view_to_reshape = _hook("_inductor.fx_passes.post_grad", "view_to_reshape")
_virtualized = _hook("_inductor.virtualized", "V")


# Operators and graphs


def library_of(target: Any) -> str | None:
    """The namespace of an operator, such as "aten". Other callables have none."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return target._qualified_op_name.partition("::")[0]
    return target.namespace if isinstance(target, torch._ops.OpOverload) else None


def is_mutating(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def is_random(target: Any) -> bool:
    is_overload = isinstance(target, torch._ops.OpOverload)
    return is_overload and torch.Tag.nondeterministic_seeded in target.tags


def returns_tensors(target: Any) -> bool:
    results = target._schema.returns if isinstance(target, torch._ops.OpOverload) else ()
    return all("Tensor" in str(result.type) for result in results)


def is_erased(node: Node) -> bool:
    return node._erased


def storage_key(tensor: torch.Tensor) -> int:
    """Tells storages apart, fake ones too."""
    return tensor.untyped_storage()._cdata


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """The plain tensors inside a traceable subclass."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return []
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    tensors = (part for part in parts if isinstance(part, torch.Tensor))
    return [plain for part in tensors for plain in inner_tensors(part) or [part]]


def canonicalize(gm: GraphModule) -> None:
    _view_to_reshape(gm)
    gm.graph.eliminate_dead_code()
    gm.graph = _cse(gm.graph)


def current_fake_mode(values: Any) -> Any:
    return _detect_fake_mode(values) or _virtualized.get().fake_mode


def propagate_fakes(gm: GraphModule, example_inputs: Sequence[Any]) -> Any:
    """Give every node a fake value, and return their mode."""
    with torch.no_grad():
        return _fake_tensor_prop(gm, example_inputs, True)


def add_frozen_constant(gm: GraphModule, tensor: torch.Tensor) -> Node:
    """A ``get_attr`` node at the insertion point, named and marked as Inductor's caches expect."""
    graph: Graph = gm.graph
    stand_in = graph.create_node("call_function", torch.empty, name="folded")
    following = stand_in.next
    _replace_with_constant(gm, stand_in, tensor)
    return following.prev


def kept_for_quantized_kernels(gm: GraphModule) -> Callable[[Node], bool]:
    """Tells the dequantisations that Inductor wants to see unfolded."""
    return _constant_folder(gm).is_impure


def hint(size: Any) -> Any:
    """A size in the call that is being compiled, or None if it depends on data. Adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def fixed_value(number: Any) -> Any:
    """A symbolic float as a number, if the graph has been specialised to it."""
    is_fixed = isinstance(number, torch.SymFloat) and number.node.expr.is_number
    return float(number.node.expr) if is_fixed else number


def is_literal(node: Node) -> bool:
    """Whether a ``get_attr`` node holds a tensor that the traced code wrote out."""
    return str(node.target).startswith("_tensor_constant")


# Memory


def storage_use_count(storage: torch.UntypedStorage) -> int:
    return _storage_use_count(storage._cdata)


def tensor_use_count(tensor: Any) -> int:
    return tensor._use_count()


def has_private_base(tensor: torch.Tensor, storage: int) -> bool:
    """Whether the tensor is a view of one, in this storage, that nothing else can reach."""
    if tensor._base is None or storage_key(tensor._base) != storage:
        return False
    with torch.inference_mode(False):
        return _holders_of_base(tensor) == _holders_of_base(torch.empty(1, device="cpu")[:1])


def _holders_of_base(view: Any) -> tuple[int, int]:
    return view._base._use_count(), sys.getrefcount(view._base)


def packed_bytes(tensor: torch.Tensor) -> int:
    return torch.ops.mkldnn._nbytes(tensor)


def tensor_key(tensor: torch.Tensor) -> int:
    """The address of the tensor's C++ object, as ``storage_key`` is of the storage's."""
    return tensor._cdata


def weak_headers(tensors: Iterable[torch.Tensor], storages: Iterable[Any]) -> list[Any]:
    """References that keep those C++ objects allocated, though not alive."""
    return [*map(_weak_tensor.get(), tensors), *map(StorageWeakRef, storages)]


@functools.cache
def resizing_breaks_marks() -> bool:
    """Some releases cannot write to a storage that was resized while it was copy-on-write."""
    tensor = torch.zeros(1, device="cpu")
    lazy_clone(tensor)
    tensor.untyped_storage().resize_(64)
    try:
        tensor.data_ptr()
    except RuntimeError:
        return True
    return False


_native_mark_test = functools.cache(is_copy_on_write.get)


def copy_on_write_among(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    return filter(_native_mark_test(), tensors)


# The dispatcher


def writers_of_lists() -> dict[Any, list[int | str]]:
    """ATen's operators that write to lists of tensors, with those lists' positions or keywords."""
    found = {}
    for schema in _all_schemas():
        library, _, name = schema.name.partition("::")
        if library != "aten" or not schema.is_mutable:
            continue
        written = [
            argument.name if argument.kwarg_only else position
            for position, argument in enumerate(schema.arguments)
            if argument.is_write and str(argument.type) == "List[Tensor]"
        ]
        # The others belong to TorchScript, and change the list itself.
        if written and _has_kernel(f"{schema.name}.{schema.overload_name}".rstrip(".")):
            op = getattr(getattr(torch.ops.aten, name), schema.overload_name or "default")
            if torch.Tag.generated not in op.tags:  # Those write with copy_.
                found[op] = written
    return found


def device_keys(keys: Any) -> Any:
    """Those of a call's dispatch keys that come after BackendSelect."""
    return keys & torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)


def is_for_plain_tensors(keys: Any) -> bool:
    return keys.highestPriorityTypeId() in (torch.DispatchKey.CUDA, torch.DispatchKey.CPU)


def unregister(library: torch.library.Library) -> None:
    library._destroy()


# Inductor's freezing


def packing_is_on() -> bool:
    onednn: Any = torch.backends.mkldnn
    return onednn.is_available() and onednn.enabled and inductor_config().cpp.weight_prepack


def stock_pattern_passes(*, with_packing: bool) -> list[Any]:
    if with_packing and packing_is_on():
        _packing_registration()()
    return _stock_passes.get()


@functools.cache
def _packing_registration() -> Callable[[], None]:
    register = require("torch._inductor.fx_passes.mkldnn_fusion", "_mkldnn_weight_pack_init")
    return pattern_matcher().init_once_fakemode(lambda *_: register())


def pattern_origin(entry: Any) -> str:
    """Whether an entry in a stock pass is a stock "fold", stock "packing", or "foreign"."""
    function = getattr(entry, "handler", None) or _pattern_source(entry.extra_check)
    return {
        "torch._inductor.fx_passes.freezing_patterns": "fold",
        "torch._inductor.fx_passes.mkldnn_fusion": "packing",
    }.get(getattr(function, "__module__", ""), "foreign")


def _pattern_source(extra_check: Any) -> Any:
    """The function that ``register_replacement`` was given to search for."""
    if not inspect.isfunction(extra_check):
        return None
    cells = dict(zip(extra_check.__code__.co_freevars, extra_check.__closure__ or (), strict=True))
    return cells["search_fn"].cell_contents if "search_fn" in cells else None


def is_attention_pass(patterns: Any) -> bool:
    return patterns is _joint_patterns.get()


def attention_pattern_source(extra_check: Any) -> Callable[..., Any] | None:
    source = _pattern_source(extra_check)
    return source if getattr(source, "__name__", "").startswith("_sfdp_pattern") else None


@contextlib.contextmanager
def treated_as_mutated(metadata: Any, indices: Collection[int]) -> Iterator[Any]:
    """AOTAutograd's metadata, for the code that spares mutated weights from freezing."""
    mutated = SimpleNamespace(mutation_type=_mutation_type.get().MUTATED_IN_GRAPH)
    inputs = [mutated if i in indices else info for i, info in enumerate(metadata.input_info)]
    stand_in = SimpleNamespace(**{**vars(metadata), "input_info": inputs})
    yield stand_in
    metadata.static_input_indices = stand_in.static_input_indices


def written_or_returned(metadata: Any) -> set[int]:
    """The inputs that PyTorch itself spares from freezing."""
    unchanged = _mutation_type.get().NOT_MUTATED
    written = {i for i, info in enumerate(metadata.input_info) if info.mutation_type != unchanged}
    return written | {info.base_idx for info in metadata.output_info if info.base_idx is not None}


def has_merged_inputs(gm: GraphModule) -> bool:
    """Whether AOTAutograd has put one base in place of inputs that overlap, and reordered all."""
    origins = (node.meta.get("desc") for node in gm.graph.find_nodes(op="placeholder"))
    return any("Base" in type(origin).__name__ for origin in origins)


@contextlib.contextmanager
def weights_hidden() -> Iterator[None]:
    """Have Inductor's freezing find no weights among the graph's inputs."""
    names = ("params_flat", "params_flat_unwrap_subclasses", "params_unwrapped_to_flat_index")
    empty: dict[str, Any] = {name: [] for name in names}
    with mock.patch.multiple(_tracing_context(), **empty):
        yield


def is_ahead_of_time() -> bool:
    return _virtualized.get().aot_compilation is True


def has_derived_constants(compiled: Any) -> bool:
    """Whether lowering made tensors from the weights, as autotuned and quantised kernels do."""
    constants = getattr(compiled, "constants", None)
    return constants is None or any(not name.startswith("_tensor_constant") for name in constants)


@functools.cache
def is_amd_with_avx512() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return "AMD" in capabilities.get("cpu_name", "") and bool(capabilities.get("avx512_f"))


# Dynamo. A trace is its OutputGraph.


@functools.cache
def untraced(function: Callable[..., Any]) -> Any:
    """For finalizers, which the collector may call while Dynamo is watching for frames."""
    return torch.compiler.disable(function)


def current_trace() -> Any:
    try:
        return _current_translator().output
    except AttributeError:
        return None


def is_inductor_inference(trace: Any) -> bool:
    """Whether the frame was entered without gradients, and goes to an Inductor that may freeze."""
    backend = trace.compiler_fn
    if trace.export or trace.package or getattr(backend, "_compiler_name", None) != "inductor":
        return False
    user_options = getattr(backend._torchdynamo_orig_backend, "config", {})
    _, had_gradients = trace.tracing_context.global_context.global_state["grad_enabled"]
    return not had_gradients and user_options.get("freezing", True)


def cache_slots_left(trace: Any) -> int:
    """How many more graphs the frame may have, counting this one."""
    earlier = getattr(trace.dynamo_compile_id, "frame_compile_id", None) or 0
    # The first compile is frozen however low the limit is.
    return torch._dynamo.config.recompile_limit - earlier if earlier else 1 << 30


def has_sharded_weights(trace: Any) -> bool:
    sources = (trace.param_name_to_source or {}).values()
    return any(source.guard_source.is_fsdp_module() for source in sources)


def weights_by_name(trace: Any, gm: GraphModule) -> dict[str, tuple[torch.Tensor, Any]]:
    """The graph's tensor attributes that each call finds in the model, with their sources."""
    tensors = dict([*gm.named_parameters(), *gm.named_buffers()])
    return {
        name: (tensors[name], source)
        for name, source in (trace.param_name_to_source or {}).items()
        if name in tensors and not _is_constant_source(source)
    }


def guard_identities(trace: Any, gm: GraphModule) -> None:
    """Dynamo checks only the shape of a tensor that an unfrozen compile has seen before."""
    for tensor, source in weights_by_name(trace, gm).values():
        if getattr(tensor, "_dynamo_static_input_type", None) == "unguarded":
            _install_guard(source.make_guard(_guard_builder.get().ID_MATCH))


def add_guard(check: Callable[[Any], bool], failure: str) -> None:
    """Run ``check`` before each call of the graph being compiled, once its other guards pass."""

    def frozen_weights(builder: Any, guard: Any) -> None:
        # On the root, where Dynamo's shortcuts for unchanged modules cannot skip it.
        _add_epilogue_guard(builder.guard_manager.root, check, [failure], None)

    _install_guard(_global_state_source().make_guard(frozen_weights))


def example_of(node: Any) -> Any:
    """The fake value that Dynamo recorded for a node."""
    return node.meta.get("example_value")


def is_checkpoint(node: Node) -> bool:
    return getattr(node.target, "__name__", "") == "tag_activation_checkpoint"


def pins_attention_kernels(node: Node) -> bool:
    return getattr(node.target, "__name__", "") == "_sdpa_kernel"
