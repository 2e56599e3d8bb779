"""Adds graph passes to Inductor's custom-pass options, after the user's own."""

import contextvars
import enum
import functools
import hashlib
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.fx
from torch._inductor.custom_graph_pass import CustomGraphPass

from .patching import require, wrapped

GraphPass = Callable[[torch.fx.Graph], object]


class Stage(enum.IntEnum):
    """The order of passes that share an option. Other copies compare the numbers: keep them."""

    USER = 0
    BEFORE_AUTOGRAD = 10
    RANDOM = 20
    FREEZING = 30
    REGION_FUSION = 40


@functools.cache
def package_digest() -> str:
    """A hash of the source of the package that carries this copy."""
    root = Path(__file__).parent.parent
    digest = hashlib.sha256()
    # rglob does not follow the link that _shared is in a checkout.
    for path in sorted({*root.rglob("*.py"), *Path(__file__).parent.glob("*.py")}):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class PackagePass(CustomGraphPass):
    """Calls ``run(graph, options)``. The options' repr must be the same in every process."""

    stage: Stage
    run: Callable[[torch.fx.Graph, Any], object]
    options: Any

    def __call__(self, graph: torch.fx.Graph) -> None:
        self.run(graph, self.options)

    def uuid(self) -> str:
        name = f"{self.run.__module__}.{self.run.__qualname__}"
        return f"{package_digest()}:{name}:{self.options!r}"


class PassChain(CustomGraphPass):
    """Several passes as the single pass that torch 2.11 expects, ordered by stage."""

    def __init__(self, existing: Any, added: PackagePass) -> None:
        staged = _staged_passes(existing)
        staged.append((int(added.stage), added))
        self.staged_passes: list[tuple[int, GraphPass]] = sorted(staged, key=lambda pair: pair[0])

    def __call__(self, graph: torch.fx.Graph) -> None:
        for _, graph_pass in self.staged_passes:
            graph_pass(graph)

    def uuid(self) -> tuple[Any, ...] | None:
        uuids = tuple(
            graph_pass.uuid() if isinstance(graph_pass, CustomGraphPass) else None
            for _, graph_pass in self.staged_passes
        )
        # As in stock PyTorch, one pass that cannot be identified turns the caches off.
        return uuids if all(uuids) else None


def _staged_passes(value: Any) -> list[tuple[int, GraphPass]]:
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return [entry for member in value for entry in _staged_passes(member)]
    return list(getattr(value, "staged_passes", [(int(Stage.USER), value)]))


def inductor_settings(
    get_settings: Callable[[], Mapping[str, Any]],
) -> AbstractContextManager[None]:
    """Apply ``get_settings()`` to each later Inductor compile, in any thread.

    The keys are Inductor options. A ``PackagePass`` is chained after what its option holds; any
    other value replaces it. They travel as ``config_patches``, so a backward graph gets them too.
    """
    compile_fx_module = require("torch._inductor.compile_fx")
    config = require("torch._inductor.config")
    signature = inspect.signature(require("torch._inductor.compile_fx", "compile_fx"))
    applied = contextvars.ContextVar("applied", default=False)

    def compile_with_settings(compile_fx: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if applied.get():  # compile_fx calls itself
            return compile_fx(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        patches = dict(call.arguments.get("config_patches") or {})
        for option, value in get_settings().items():
            if isinstance(value, PackagePass):
                existing = patches[option] if option in patches else getattr(config, option)
                patches[option] = PassChain(existing, value)
            else:
                patches[option] = value
        call.arguments["config_patches"] = patches
        token = applied.set(True)
        try:
            return compile_fx(*call.args, **call.kwargs)
        finally:
            applied.reset(token)

    return wrapped(compile_fx_module, "compile_fx", compile_with_settings)
