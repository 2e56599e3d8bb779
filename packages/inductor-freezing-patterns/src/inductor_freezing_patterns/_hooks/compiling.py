"""Takes over the steps of Inductor's freezing, and gives each frozen graph its watch."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule

from .. import _compat
from .._graph.aliasing import weights_alone_behind
from .._graph.frozen_graph import FrozenGraph
from .._ledger import LEDGER
from .._options import Options
from .._passes.pipeline import run_pipeline
from .._weights.constant import Constant
from .._weights.lending import pieces_of
from .._weights.model_tensor import is_plain
from .._weights.store import STORE
from .._weights.watch import WATCHES, WeightWatch, fingerprints

# With any of these, the user means to give a package its weights after compiling it.
LATE_WEIGHTS = {
    "aot_inductor.package_constants_in_so": False,
    "aot_inductor.use_runtime_constant_folding": True,
}


@dataclass
class _Compile:
    """One frozen compile, as it goes from hook to hook."""

    options: Options
    is_watched: bool
    tensors: list[torch.Tensor] = field(default_factory=list)
    """The model's tensors that became constants."""
    views: list[Constant] = field(default_factory=list)
    constants: list[Constant] = field(default_factory=list)
    finished: GraphModule | None = None
    reproducible: bool = True


_current: contextvars.ContextVar[_Compile | None] = contextvars.ContextVar("frozen", default=None)


def compile_ahead_of_time(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    patches = call.arguments.get("config_patches") or {}
    if "freezing" not in patches:
        settings = {**_compat.inductor_config().get_config_copy(), **patches}
        if any(settings[name] is value for name, value in LATE_WEIGHTS.items()):
            LEDGER.declined("freezing", "the package is to be given its weights later")
            return original(*args, **kwargs)
        patches = call.arguments["config_patches"] = {**patches, "freezing": True}
    with torch.no_grad() if patches["freezing"] else contextlib.nullcontext():
        return original(*call.args, **call.kwargs)


def compile_frozen(
    get_options: Callable[[], Options],
    original: Callable[..., Any],
    gm: GraphModule,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # Discarding leaves nothing that could change, or that may be held on to.
    discards = _compat.inductor_config().freezing_discard_parameters
    state = _Compile(get_options(), is_watched=not (discards or _compat.is_ahead_of_time()))
    traced = kwargs["dynamo_model"]
    inner = functools.partial(_compile_and_watch, kwargs["inner_compile"], traced)
    with contextlib.ExitStack() as stack:
        stack.callback(_current.reset, _current.set(state))
        if _compat.has_merged_inputs(gm):
            LEDGER.declined("freezing a weight", "the graph writes to inputs that overlap")
            stack.enter_context(_compat.weights_hidden())
        return original(gm, *args, **{**kwargs, "inner_compile": inner})


def replace_parameters(
    original: Callable[..., list[int]], gm: GraphModule, weights: list[Any], metadata: Any
) -> list[int]:
    """Leave as inputs the weights that cannot safely be constants."""
    nodes = gm.graph.find_nodes(op="placeholder")[: len(weights)]
    # A caller might write to a returned constant, and Inductor cannot size a tensor from one.
    exposed = weights_alone_behind(gm.graph, nodes)
    spared = _compat.written_or_returned(metadata)
    reasons, candidates = {}, {}
    for index, (node, weight) in enumerate(zip(nodes, weights, strict=False)):
        if weight is None or index in spared:
            continue
        if not isinstance(weight, torch.Tensor):
            reasons[index] = "a part of a subclass that is no tensor, such as a device mesh"
        elif node in exposed:
            reasons[index] = "an output or a size is made from weights alone"
        elif not is_plain(weight):
            reasons[index] = "sparse, quantised, or made under inference_mode"
        else:
            candidates[index] = weight

    values, state = list(weights), _current.get()
    if state and state.is_watched:
        for index, view in zip(candidates, STORE.adopt(candidates.values()), strict=True):
            if isinstance(view, str):
                reasons[index] = view
            else:
                values[index] = view.tensor
                state.views.append(view)
                state.tensors.append(weights[index])
    for reason in reasons.values():
        LEDGER.declined("freezing a weight", reason)
    with _compat.treated_as_mutated(metadata, reasons) as stand_in:
        return original(gm, values, stand_in)


def freezing_passes(
    get_options: Callable[[], Options], original: Any, gm: GraphModule, inputs: Sequence[Any]
) -> None:
    state = _current.get() or _Compile(get_options(), is_watched=False)
    frozen = FrozenGraph(gm, inputs, state.options, state.views if state.is_watched else None)
    run_pipeline(frozen)
    state.finished, state.reproducible = gm, frozen.reproducible
    state.constants = frozen.take_constants()
    LEDGER.applied("freezing")


def constant_fold(original: Callable[..., None], gm: GraphModule, *args: Any, **kw: Any) -> None:
    """PyTorch folds once more after the passes, which would make constants without a recipe."""
    state = _current.get()
    if state is None or state.finished is not gm:
        original(gm, *args, **kw)


def _compile_and_watch(
    compile_graph: Callable[..., Any], traced: GraphModule, gm: GraphModule, *args: Any, **kw: Any
) -> Any:
    state = _current.get()
    if state is None or state.finished is None or not state.is_watched:
        return compile_graph(gm, *args, **kw)
    config = _compat.inductor_config()
    # Inductor would write small constants into its kernels, where no refresh can reach them.
    with config.patch(always_keep_tensor_constants=True):
        compiled = compile_graph(gm, *args, **kw)

    is_opaque = not state.reproducible or _compat.has_derived_constants(compiled)
    constants = [*state.views, *state.constants]
    weights = {weight for view in state.views for weight in view.weights}
    with STORE.lock:
        if is_opaque:
            constants += fingerprints(weights)
        elif state.options.share_weights:
            _share_merged_weights(state.constants)
        has_changed = STORE.catch_up(weights)
        STORE.rest(weights)
        kept = _release_weights(traced, state.tensors)
        recorded = state.constants if kw["cudagraphs"] else []
        watch = WeightWatch(constants, kept, fixed=constants if is_opaque else recorded)
        if is_opaque and has_changed:
            watch.expire("a weight was written while its values were being built in")
    if _compat.current_trace():
        _compat.add_guard(watch, "the frozen weights have changed")
        WATCHES.add(watch)
    return watch.around(compiled)


def _share_merged_weights(constants: Sequence[Constant]) -> None:
    for constant in constants:
        if pieces_of(constant.recipe):
            STORE.lend(constant)


def _release_weights(traced: GraphModule, frozen: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Take the model's tensors out of Dynamo's graph. Return those that the model may not hold."""
    others = {id(tensor): tensor for tensor in frozen}
    trace = _compat.current_trace()
    for name, (tensor, _) in _compat.weights_by_name(trace, traced).items() if trace else ():
        for part in _compat.inner_tensors(tensor) or [tensor]:
            if others.pop(id(part), None) is not None:
                setattr(traced, name, None)
    return list(others.values())
