"""The parts of AOTAutograd that the safeguards patch while a graph is compiled."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from ..._shared.patching import require
from ..thread_patch import in_this_thread

_AOT = "torch._functorch._aot_autograd"


class Hook(NamedTuple):
    module: str
    path: str

    def check(self) -> None:
        require(self.module, self.path)

    def around(self, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
        """Its calls go to ``wrapper(original, ...)``."""
        self.check()
        owner, _, name = self.path.rpartition(".")
        return in_this_thread(require(self.module, owner), name, wrapper)


SAVE_IN_CACHE = Hook(f"{_AOT}.autograd_cache", "AOTAutogradCache.save")
FLOATS_TO_TENSORS = Hook(f"{_AOT}.graph_compile", "tensorify_python_scalars")
MAKE_AUTOGRAD_FUNCTION = Hook(f"{_AOT}.runtime_wrappers", "AOTDispatchAutograd.post_compile")
FINISH_GRAPH = Hook(f"{_AOT}.runtime_wrappers", "RuntimeWrapper.post_compile")
FUNCTIONALIZE = Hook(
    "torch._subclasses.functional_tensor", "FunctionalTensorMode.__torch_dispatch__"
)
ALL = (SAVE_IN_CACHE, FLOATS_TO_TENSORS, MAKE_AUTOGRAD_FUNCTION, FINISH_GRAPH, FUNCTIONALIZE)


@contextlib.contextmanager
def hidden(nodes: Collection[Any]) -> Iterator[None]:
    """A pass that looks up each node's op does not recognise these."""
    for node in nodes:
        node.target = functools.partial(node.target)
    try:
        yield
    finally:
        for node in nodes:
            node.target = node.target.func
