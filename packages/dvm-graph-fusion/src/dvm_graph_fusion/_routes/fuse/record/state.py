"""Guards every Python object that a call can reach, before the call can have changed it.

It starts from the callable and its arguments, and takes in what each line names before that line
first runs.
"""

import importlib.util
import sys
import types
from collections.abc import Collection
from typing import Any

import torch

from ...._targets import TARGETS
from ..errors import UnreplayableError
from . import purity
from .definitions import Definitions
from .guards import Path, Read, Source, Test
from .line_names import Chain, Line
from .objects import MODULE_HOOKS


class State(Definitions):
    def __init__(self, root: tuple[Any, tuple[Any, ...], dict[str, Any]]) -> None:
        super().__init__(root)
        self._varying: dict[int | str, Source] = {}

    def begin(self, varying: Collection[int | str]) -> None:
        """``varying`` arguments are guarded by their type alone."""
        writer = self.writer
        function, args, kwargs = writer.loaded[0]
        writer.read(Read.SEQUENCE, 0, 3, "the call", "", ())
        self._test(function, "self" if isinstance(function, torch.nn.Module) else "the function")
        positional = writer.load(Test.TYPED, args, "args")
        named = writer.load(Test.TYPED, kwargs, "kwargs")
        writer.read(Read.SEQUENCE, positional, len(args), "args", "[{}]", range(len(args)))
        for key, value in enumerate(args):
            self._test_argument(key, value, varying, ("args", "[{}]", key))
        writer.read(Read.DICT, named, len(kwargs), "kwargs", "[{!r}]", list(kwargs))
        for name, value in kwargs.items():
            writer.test(Test.EQUALS, name)
            self._test_argument(name, value, varying, ("kwargs", "[{!r}]", name))
        writer.end_arguments()
        self._queue.append((self._class, torch.nn.Parameter))
        self._drain()

    def before_line(self, line: Line, frame: types.FrameType) -> None:
        for chain in line.chains:
            self._follow(chain, frame)
        # Module.__getattr__ takes only three known items of its `__dict__`.
        is_modules = frame.f_globals is vars(torch.nn.modules.module)
        # It only fills a new module, as for a slice of a list, but names every table of hooks.
        unread = MODULE_HOOKS if is_module_init(frame) else ()
        for name in line.attributes:
            if not (is_modules and name == "__dict__") and name not in unread:
                self._name(name)
        self._drain()

    def finish(self, varying: Collection[int | str]) -> None:
        """``varying`` are the arguments whose values still do not matter."""
        for key, source in self._varying.items():
            if key not in varying:
                value, path = self.writer.loaded[source], self.writer.loaded_paths[source]
                self._call(source, value, type(value), path)
        # A computed name in one of torch's modules is taken to be a string that was reached.
        for namespace, path in self._modules if self._computes_names else ():
            package = str(namespace.get("__name__")).partition(".")[0]
            if namespace is not sys.modules and package not in ("torch", "math", "operator"):
                raise UnreplayableError(f"it may read any attribute of the module {package}")
            for name in self._strings & namespace.keys():
                if not isinstance(namespace[name], types.ModuleType) or name in TARGETS:
                    self._module_member(namespace, name, path)
        self._drain()

    def _test_argument(self, key: Any, value: Any, varying: Collection[Any], path: Path) -> None:
        if key in varying:
            self._varying[key] = self.writer.load(Test.TYPED, value, path)
        else:
            self._test(value, path)

    def _follow(self, chain: Chain, frame: types.FrameType) -> None:
        name, path = chain.root, chain.root
        if chain.import_level is not None:
            relative = "." * chain.import_level + name
            name = importlib.util.resolve_name(relative, frame.f_globals.get("__package__"))
            namespace: dict[str, Any] = sys.modules
        elif name in frame.f_globals:
            namespace = frame.f_globals
        else:
            self._item(frame.f_globals, name, path)
            namespace = frame.f_builtins
        if name in purity.COMPUTED_ACCESS and name != "format":
            self._compute_names()
        self._walk(namespace, name, chain.attributes, path)


def is_module_init(frame: types.FrameType) -> bool:
    """By its name, since ``torch.compile`` puts another function in its place."""
    is_named = frame.f_code.co_qualname == "Module.__init__"
    return is_named and frame.f_globals is vars(torch.nn.modules.module)
