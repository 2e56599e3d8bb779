"""Takes Dynamo's graph through AOTAutograd, and runs it eagerly where that would be wrong."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ... import _compat
from ..._ledger import LEDGER
from .. import overlap
from ..thread_patch import in_this_thread
from .lost_writes import MustRunEagerlyError, checked_writes
from .saved_functions import check_overlaps_when_loaded
from .stale_numbers import current_numbers
from .version_checks import tracked_results
from .zeros import guard_signs_of_zeros


def compile_safely(
    compile_graph: Callable[[], Any], module: torch.nn.Module, inputs: Sequence[Any]
) -> Any:
    """``compile_graph`` takes Dynamo's ``module`` through AOTAutograd."""
    try:
        compiled = _compile(compile_graph, module, inputs)
    except MustRunEagerlyError as error:
        compiled = _eagerly(module, error.reason)
    guard_signs_of_zeros()
    return compiled


def _compile(
    compile_graph: Callable[[], Any], module: torch.nn.Module, inputs: Sequence[Any]
) -> Any:
    # Where Dynamo left weights in the module, they are AOTAutograd's first inputs.
    members = module.named_parameters, module.named_buffers
    weights = [weight for named in members for _, weight in named(remove_duplicate=False)]
    example = [*weights, *inputs]
    tag = f"{torch.compiler.config.cache_key_tag}{_shared_storages(example)}"
    with (
        # A backward that may overwrite its saved tensors refuses ``retain_graph=True``.
        _compat.AOT_CONFIG.get().patch(donated_buffer=False),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        current_numbers(),
        tracked_results(),
        checked_writes(),
        _runtime_metadata() as metadata,
    ):
        compiled = compile_graph()

    for each in metadata:
        # A backward reads the setting again when it runs, and takes None for "some".
        each.bw_donated_idxs = []

    # The outermost graph finishes last.
    writes = [each.mutates_data for each in metadata[-1].input_info] if metadata else []
    if not any(writes):
        return compiled
    if len(writes) != len(example):
        # AOTAutograd merged inputs that overlap, and its graph holds just where they did.
        return _eagerly(module, overlap.REASON)
    written = {n for n, is_written in enumerate(writes) if is_written}
    overlaps = overlap.overlap_check(example, written)
    takes_list = _compat.takes_list(module)

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        given = args[0] if takes_list else args
        if overlaps((*weights, *given) if weights else given):
            return _eagerly(module, overlap.REASON)(*args)
        return compiled(*args)

    check_overlaps_when_loaded(run, written)
    return run


def _eagerly(module: torch.nn.Module, reason: str) -> Callable[..., Any]:
    """Dynamo's graph as it is, to be called as AOTAutograd's result would be."""
    LEDGER.declined("graph", f"ran eagerly: {reason}")
    if _compat.takes_list(module):
        return lambda inputs: module(*inputs)
    return module.forward


def check_hooks() -> None:
    """Raises ``MissingHookError`` now, and not in the middle of a compile."""
    for hook in _compat.AOT_HOOKS:
        hook.get()


def _shared_storages(inputs: Sequence[Any]) -> str:
    """For the cache's key, since what is traced depends on it. It is empty where none is shared."""
    users: dict[int, list[tuple[int, Any]]] = {}
    for position, value in enumerate(inputs):
        for part in overlap.memory_of(value) if isinstance(value, torch.Tensor) else ():
            storage = _compat.storage_identity(part)
            users.setdefault(storage, []).append((position, part.storage_offset()))
    return "".join(f":{sharing}" for sharing in users.values() if len(sharing) > 1)


@contextlib.contextmanager
def _runtime_metadata() -> Iterator[list[Any]]:
    """What AOTAutograd knows of each graph that it finishes, whether traced or from its cache."""
    found: list[Any] = []

    def note(post_compile: Callable[..., Any], *args: Any, runtime_metadata: Any) -> Any:
        found.append(runtime_metadata)
        return post_compile(*args, runtime_metadata=runtime_metadata)

    with in_this_thread(*_compat.FINISH_GRAPH.place(), note):
        yield found
