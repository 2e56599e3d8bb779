"""Inductor's freezing and its pattern matcher."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.fx import GraphModule

from .._shared.patching import require
from .lookup import hook

COMPILE_FROZEN = hook("_inductor.compile_fx", "fw_compiler_freezing")
COMPILE_AHEAD_OF_TIME = hook("_inductor.compile_fx", "compile_fx_aot")
APPLY_PATTERNS = hook("_inductor.pattern_matcher", "apply", "PatternMatcherPass")
REPLACE_PARAMETERS = hook("_inductor.freezing", "replace_params_with_constants")
FREEZING_PASSES = hook("_inductor.freezing", "freezing_passes")
CONSTANT_FOLD = hook("_inductor.freezing", "constant_fold")
inductor_config = hook("_inductor.config", "").get
pattern_matcher = hook("_inductor.pattern_matcher", "").get
new_pattern_pass = hook("_inductor.pattern_matcher", "PatternMatcherPass")

_joint_patterns = hook("_inductor.fx_passes.joint_graph", "patterns")
_mutation_type = hook("_functorch.aot_autograd", "MutationType")
_stock_passes = hook("_inductor.fx_passes.freezing_patterns", "pass_patterns")
_tracing_context = hook("_guards", "try_get", "TracingContext")
_virtualized = hook("_inductor.virtualized", "V")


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
