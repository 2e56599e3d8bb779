"""Where the package meets Dynamo and Inductor."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from . import _compat
from ._attention import rewrite_attention
from ._graph.aliasing import weights_alone_behind
from ._options import LEDGER, Options
from ._passes.pipeline import run_pipeline
from ._shared.patching import wrapped
from ._shared.switch import Switch
from ._weights.recipes import Recipe, Source
from ._weights.watch import OPTIMIZER_HOOK, WeightWatch, can_watch

# A frozen graph serves one set of tensors, so the last of Dynamo's slots get graphs that serve any.
UNFROZEN_SLOTS = 2

Constants = dict[str, Recipe] | None
_finished: weakref.WeakKeyDictionary[GraphModule, tuple[list[Source], Constants]] = (
    weakref.WeakKeyDictionary()
)


def _install(patches: contextlib.ExitStack) -> None:
    _compat.check_hooks()
    patches.callback(OPTIMIZER_HOOK.remove_if_unused)
    for hook, around in (
        (_compat.IS_PARAMETER_FREEZING, _is_parameter_freezing),
        (_compat.CALL_BACKEND, _call_backend),
        (_compat.COMPILE_FROZEN, _compile_frozen),
        (_compat.REPLACE_PARAMETERS, _replace_parameters),
        (_compat.FREEZING_PASSES, _freezing_passes),
        (_compat.CONSTANT_FOLD, _constant_fold),
    ):
        patches.enter_context(wrapped(hook.owner(), hook.name, around))


SWITCH: Switch[Options] = Switch(_install)


def _options() -> Options:
    # Another thread may call disable() in the middle of a compile.
    return SWITCH.options or Options()


def _is_parameter_freezing(original: Callable[[], bool]) -> bool:
    """While Dynamo traces: whether weights become attributes of the graph, rather than inputs."""
    if original():
        return True
    trace = _compat.current_trace()
    return (
        trace is not None
        and not torch.is_grad_enabled()
        and _compat.is_inductor_inference(trace)
        and _compat.cache_slots_left(trace) > UNFROZEN_SLOTS
    )


def _call_backend(original: Callable[..., Any], trace: Any, gm: GraphModule, *args: Any) -> Any:
    """Every backend is called from here, so this is before AOTAutograd and its cache key."""
    if not trace.export:
        rewrite_attention(gm, _options())
    if not _compat.is_inductor_inference(trace):
        return original(trace, gm, *args)
    weights = _weights(gm)
    if obstacle := _obstacle_to_freezing(trace, weights):
        LEDGER.declined("freezing", obstacle)
        settings = {"freezing": False} if _compat.has_sharded_weights(trace) else {}
    else:
        # Freezing turns the AOTAutograd cache off, which a graph without weights need not pay.
        settings = {"freezing": True} if weights else {}
    with _compat.inductor_config().patch(settings):
        return original(trace, gm, *args)


def _weights(gm: GraphModule) -> list[torch.Tensor]:
    return [*gm.parameters(), *gm.buffers()]


def _obstacle_to_freezing(trace: Any, weights: Sequence[torch.Tensor]) -> str | None:
    if _compat.has_sharded_weights(trace):
        return "FSDP refills its weights without a trace"
    if _compat.inductor_config().freezing:
        return None
    if _compat.cache_slots_left(trace) <= UNFROZEN_SLOTS:
        return "the function is close to Dynamo's recompile limit"
    if any(w.device.type not in ("cpu", "cuda") or _compat.is_fake(w) for w in weights):
        return "the weights are not on the CPU or CUDA"
    return None


def _replace_parameters(
    original: Callable[..., list[int]], gm: GraphModule, weights: list[Any], metadata: Any
) -> list[int]:
    """Leave as inputs the weights that cannot safely be constants."""
    nodes = gm.graph.find_nodes(op="placeholder")[: len(weights)]
    # A caller might write to a returned constant, and Inductor cannot size a tensor from one.
    exposed = weights_alone_behind(gm.graph, nodes)
    kept = set()
    for index, (node, weight) in enumerate(zip(nodes, weights, strict=False)):
        if not isinstance(weight, torch.Tensor):
            continue
        if node in exposed:
            LEDGER.declined("freezing a weight", "an output or a size is made from weights alone")
            kept.add(index)
        elif not can_watch(weight):
            LEDGER.declined("freezing a weight", "sparse, or made under inference_mode")
            kept.add(index)
    with _compat.treated_as_mutated(metadata, kept) as stand_in:
        return original(gm, weights, stand_in)


def _freezing_passes(original: Any, gm: GraphModule, example_inputs: Sequence[Any]) -> None:
    frozen = run_pipeline(gm, example_inputs, _options())
    stored = gm.graph.find_nodes(op="get_attr")
    constants = {node.target: frozen.recipes[node] for node in stored if node in frozen.recipes}
    _finished[gm] = frozen.sources, constants if frozen.reproducible else None
    LEDGER.applied("freezing")


def _constant_fold(original: Callable[..., None], gm: GraphModule, *args: Any, **kw: Any) -> None:
    """PyTorch folds once more after the passes, which would make constants without a recipe."""
    if gm not in _finished:
        original(gm, *args, **kw)


def _compile_frozen(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    inner = functools.partial(_compile_and_watch, kwargs["inner_compile"], kwargs["dynamo_model"])
    return original(*args, **{**kwargs, "inner_compile": inner})


def _compile_and_watch(
    compile_graph: Callable[..., Any], traced: GraphModule, gm: GraphModule, *args: Any, **kw: Any
) -> Any:
    config = _compat.inductor_config()
    finished = _finished.pop(gm, None)
    if finished is None or _compat.is_ahead_of_time():
        return compile_graph(gm, *args, **kw)
    sources, recipes = finished
    # Inductor would write small constants into its kernels, where no refresh can reach them.
    with config.patch(always_keep_tensor_constants=True):
        compiled = compile_graph(gm, *args, **kw)
    if config.freezing_discard_parameters:  # Nothing is left to change, or may be held on to.
        return compiled
    constants = None
    if recipes is not None and not _compat.has_derived_constants(compiled):
        constants = {
            recipe: getattr(gm, name)
            for name, recipe in recipes.items()
            if not isinstance(recipe, Source)
        }
    watch = WeightWatch(sources, constants, _witnesses(traced))
    _compat.add_guard(watch, "the frozen weights have changed")
    return compiled


def _witnesses(traced: GraphModule) -> Iterator[tuple[torch.Tensor, Sequence[torch.Tensor]]]:
    # BatchNorm's kernels update its statistics without moving their versions.
    for module in _compat.traced_modules():
        counter = getattr(module, "num_batches_tracked", None)
        if isinstance(counter, torch.Tensor):
            yield counter, [b for b in module.buffers(recurse=False) if b is not counter]
    # A write to a tensor subclass moves its own version, not those of the tensors inside it.
    for weight in _weights(traced):
        if inner := _compat.inner_tensors(weight):
            yield weight, inner
