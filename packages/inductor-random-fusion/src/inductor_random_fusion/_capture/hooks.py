"""Ties the pass into Inductor's compiles."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .. import _compat
from .._codegen import lowering  # noqa: F401 (registers the lowering)
from .._codegen.cpp import CPP_INTRINSICS
from .._ledger import LEDGER
from .._options import Options
from .._planning.eager import describe_gpus
from .._planning.requests import uses_generator
from .._rewriting.graph_pass import CHAINED, replace_random_ops
from .._rewriting.partitioning import save_pinned_values
from .._shared.passes import PackagePass, Stage, inductor_settings
from .._shared.patching import require, wrapped
from .alignment import guard_alignments
from .decompositions import WithoutRandomOps


@dataclass(frozen=True)
class _Compile:
    """What one compile depends on. Its repr is part of the key in PyTorch's caches."""

    options: Options
    alignments: tuple[tuple[int, int], ...]
    gpus: tuple[tuple[str, int, int, int], ...]


_current: contextvars.ContextVar[_Compile | None] = contextvars.ContextVar("compile", default=None)


def install(patches: ExitStack, get_options: Callable[[], Options]) -> None:
    module = _compat.compile_fx_module
    require(_compat.partitioners.__name__, "choose_saved_values_set")
    compile_fx = functools.partial(_compile_fx, inspect.signature(module.compile_fx), get_options)
    _respect_default_device(patches)
    patches.enter_context(inductor_settings(_pass_setting))
    patches.enter_context(wrapped(module, "compile_fx", compile_fx))
    patches.enter_context(wrapped(Node, "is_impure", _is_impure))
    patches.enter_context(
        wrapped(_compat.partitioners, "choose_saved_values_set", save_pinned_values)
    )


def _respect_default_device(patches: ExitStack) -> None:
    """Dynamo in torch 2.11 does not show the random factories to the default device's mode."""
    module, factories = _compat.dynamo_torch_variables, {torch.rand, torch.randn, torch.randint}
    overridable = require(module.__name__, "get_overridable_functions")()
    if not factories <= overridable:
        complete = {*overridable, *factories, torch.randperm}
        patches.enter_context(wrapped(module, "get_overridable_functions", lambda _: complete))


def _run_pass(graph: Graph, settings: _Compile) -> None:
    replace_random_ops(graph, settings.options)


def _pass_setting() -> dict[str, Any]:
    settings = _current.get()
    if settings is None:
        return {}
    return {"joint_custom_pre_pass": PackagePass(Stage.RANDOM, _run_pass, settings)}


def _is_impure(original: Callable[..., bool], node: Node, *args: Any, **kwargs: Any) -> bool:
    """An unused draw still moves the generator, so it must live until the pass has seen it."""
    if original(node, *args, **kwargs):
        return True
    waiting = _current.get() is not None and not node.users and not node.meta.get(CHAINED)
    return waiting and uses_generator(node)


def _compile_fx(
    signature: inspect.Signature,
    get_options: Callable[[], Options],
    compile_fx: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    call = signature.bind(*args, **kwargs)
    call.apply_defaults()
    settings = _current.get()
    if settings is not None:  # compile_fx calls itself once its config patches are in force.
        if not call.arguments["config_patches"]:
            _adapt(call.arguments, settings.options)
        return compile_fx(*call.args, **call.kwargs)
    if _compat.V.aot_compilation is True:
        LEDGER.declined("AOTInductor compile", "its output must run without Python")
        return compile_fx(*args, **kwargs)
    options, (gm, inputs, *_) = get_options(), call.args
    exact = options.stream == "eager"
    guarded = exact and isinstance(gm, GraphModule)
    alignments = guard_alignments(gm, inputs) if guarded else ()
    token = _current.set(_Compile(options, alignments, describe_gpus() if exact else ()))
    # The graph-safe way to replay a checkpointed ATen draw takes it from another generator.
    patch = _compat.functorch_config.patch
    try:
        with patch(graphsafe_rng_functionalization=False) if exact else nullcontext():
            return compile_fx(*args, **kwargs)
    finally:
        _current.reset(token)


def _adapt(arguments: dict[str, Any], options: Options) -> None:
    arguments["decompositions"] = WithoutRandomOps(
        arguments["decompositions"],
        keep_derived=options.stream == "portable" and not _compat.inductor_config.fallback_random,
    )
    arguments["inner_compile"] = functools.partial(_lower_graph, arguments["inner_compile"])


def _lower_graph(inner_compile: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with CPP_INTRINSICS.enable(None):
        return inner_compile(*args, **_compat.with_picklable_table(kwargs))
