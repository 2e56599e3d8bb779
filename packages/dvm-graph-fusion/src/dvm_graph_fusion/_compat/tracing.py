"""What Dynamo knows of the frame that it is compiling, and its guards."""

import traceback
from collections.abc import Callable
from typing import Any

import torch

from .._shared.patching import require
from .tensors import is_fake


def statically_true(condition: Any) -> bool:
    """Whether a condition on sizes always holds. Adds no guard."""
    if isinstance(condition, bool):
        return condition
    return require("torch.fx.experimental.symbolic_shapes", "statically_known_true")(condition)


def size_hint(size: Any, unknown: int = 1024) -> int:
    """A size's value in the example that is being compiled, or a stand-in."""
    if isinstance(size, int):
        return size
    return size.node.hint if size.node.hint is not None else unknown


def _tracing_context() -> Any:
    """None outside a compile."""
    return require("torch._guards", "TracingContext").try_get()


def _shape_env() -> Any:
    context = _tracing_context()
    return context and context.fake_mode and context.fake_mode.shape_env


def belongs_to_compiled_graph(value: Any) -> bool:
    """Whether it is a fake tensor of the graph that is being compiled."""
    context = _tracing_context()
    return is_fake(value) and context is not None and value.fake_mode is context.fake_mode


def float_inputs() -> set[Any]:
    """The symbols of the Python floats that are inputs of the graph that is being compiled."""
    if not (shape_env := _shape_env()):
        return set()
    symbols = require("torch.utils._sympy.symbol")
    is_constant = require("torch._dynamo.symbolic_convert", "TensorifyState.should_specialize")
    return {
        symbol
        for symbol in shape_env.var_to_range
        if symbols.symbol_is_type(symbol, symbols.SymT.FLOAT) and not is_constant(str(symbol))
    }


def tensor_numbers() -> dict[Any, Any]:
    """The symbols that stand for the values of zero-dimensional inputs, and their sources."""
    item = require("torch._dynamo.source", "CallMethodItemSource")
    known = _shape_env().var_to_sources if _shape_env() else {}
    return {symbol: found[0] for symbol, found in known.items() if isinstance(found[0], item)}


def guard_input(symbol: Any, source: Any) -> None:
    """Have Dynamo check at each call what tracing assumed of this number."""
    shape_env = _shape_env()
    make = shape_env.create_symintnode if symbol.is_integer else shape_env.create_symfloatnode
    tracked = require("torch._dynamo.variables.builder", "TrackedFake")
    shape_env.tracked_fakes.append(tracked(make(symbol, hint=None), source, None))


def _trace() -> Any:
    """Dynamo's record of the frame that is being compiled, if there is one."""
    tracer = getattr(require("torch._dynamo.symbolic_convert", "tls"), "current_tx", None)
    if tracer is not None:
        return tracer.output
    # aot_compile calls a backend after the trace has ended, and before it builds the guards.
    code = require("torch._dynamo.aot_compile", "aot_compile_fullgraph").__code__
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is code:
            return frame.f_locals["graph_capture_output"].output_graph
    return None


def source_reader() -> Callable[[Any], Any] | None:
    """Gives a source's value in the frame that Dynamo is compiling, if there is one."""
    trace = _trace()
    if trace is None or _tracing_context() is None:
        return None
    scope = {"L": trace.local_scope, "G": trace.global_scope}
    helpers = dict(require("torch._dynamo.guards", "_get_closure_vars")())
    known: dict[Any, Any] = {}
    return lambda source: source.get_value(scope, helpers, known)


def guarded_constants() -> list[Any]:
    """The sources of the values that Dynamo compares with ``==`` at each call."""
    builder = require("torch._dynamo.guards", "GuardBuilder")
    guards = _trace().guards
    kinds = builder.CONSTANT_MATCH, builder.EQUALS_MATCH
    return [guard.originating_source for guard in guards if guard.inner_create_fn() in kinds]


def guarded_float_sources() -> list[Any]:
    """Those of the floats that were traced as symbols, and whose values tracing has looked at."""
    if not (shape_env := _shape_env()):
        return []
    guarded = {symbol for symbol in guarded_symbols() if not symbol.is_integer}
    return [found[0] for symbol, found in shape_env.var_to_sources.items() if symbol in guarded]


def guard_equality(source: Any) -> None:
    equals = require("torch._dynamo.guards", "GuardBuilder").EQUALS_MATCH
    _trace().guards.add(source.make_guard(equals))


def guarded_symbols() -> set[Any]:
    """Those whose values tracing has looked at."""
    shape_env = _shape_env()
    guarded = {symbol for guard in shape_env.guards for symbol in guard.expr.free_symbols}
    return guarded | shape_env.replacements.keys()


def takes_list(module: torch.nn.Module) -> bool:
    """Whether it wraps a graph whose inputs were nested. Compiled, it takes them in one list."""
    return isinstance(module, require("torch._dynamo.utils", "GmWrapper"))


def item_source(source: Any, index: int) -> Any:
    return require("torch._dynamo.source", "GetItemSource")(source, index)


def method_result_source(source: Any, method: str) -> Any:
    sources = require("torch._dynamo.source")
    return sources.CallFunctionNoArgsSource(sources.AttrSource(source, method))


def frame_skip(reason: str) -> Exception:
    """Raised from a backend, it has Dynamo run the frame eagerly."""
    return require("torch._dynamo.exc", "SkipFrame")(reason)


def static_input_indices() -> list[int]:
    return _tracing_context().fw_metadata.static_input_indices
