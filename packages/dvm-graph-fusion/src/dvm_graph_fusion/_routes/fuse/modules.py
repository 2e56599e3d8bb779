"""Puts ``fuse`` into a module and its parts, where ``Module.compile`` puts its own call."""

import functools
import re
import sys
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from ... import _compat
from .callable import THREAD, Fused, location_of
from .errors import Reason
from .policy import FirstShapes, Policy, Signature
from .record.objects import Transparent
from .record.watching import Root

# With a static cache, transformers' generate() asks a model for this, and gets torch.compile's.
_COMPILED_CALL_GETTER = "get_compiled_call"
# One layer may be unlike the rest.
LAYERS_TO_LEARN = 2
# Off the CPU, to record a model of so many modules takes as long as tens of its steps.
MANY_MODULES = 64
# If its shapes go on changing, just to pass through its parts would cost a twentieth of each step.
CALLS_TO_WITHDRAW = 4


class FusedModule(Fused):
    def __init__(
        self, module: Module, name: str, options: Mapping[str, Any], is_root: bool
    ) -> None:
        super().__init__(name, location_of(type(module).forward), options, is_root)
        self.name, self.module = name, weakref.ref(module)
        self.is_idle = False
        self.layers_before: Sequence[Policy] = ()
        """The policies of the nearest like layers in its stack."""
        is_large = is_root and len(list(module.modules())) > MANY_MODULES
        self._first_shapes = FirstShapes() if is_large else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return _compat.uncompiled_call(self.module())(*args, **kwargs)
        # DataParallel's replicas share their original's attributes, so ask which module is calling.
        module: Any = sys._getframe(1).f_locals.get("self")
        if getattr(module, _compat.COMPILED_CALL, None) is not self:
            module = self.module()
        if self.is_idle or THREAD.is_quiet:
            return _compat.uncompiled_call(module)(*args, **kwargs)
        if self.to_skip > 0 and (failure := self.policy.last_failure):
            self.to_skip -= 1
            self.tally.calls += 1
            self.tally.note(*failure.reason)
            return _compat.uncompiled_call(module)(*args, **kwargs)
        return self.call(module, _compat.uncompiled_call(module), args, kwargs)

    def is_too_soon(self, root: Root) -> bool:
        if (first := self._first_shapes) is None:
            return False
        if first.are_all_new(root[1], root[2]):
            if first.calls == CALLS_TO_WITHDRAW:
                _uninstall_unused(root[0])
            return True
        self._first_shapes = None
        _install_in_parts(root[0], self.name, self.options)
        return False

    def foreseen_failure(self, signature: Signature) -> Reason | None:
        """To learn it anew for each layer would be a third of the wait. A retry is its own."""
        if self.recordings or self.policy.failures or len(self.layers_before) < LAYERS_TO_LEARN:
            return None
        failures = [policy.last_failure for policy in self.layers_before]
        places = {failure and failure.reason.location for failure in failures}
        if len(places) > 1 or not all(places):
            return None
        return Reason("the layers before it cannot be replayed, for this line", str(places.pop()))

    def leave_to_parts(self, owner: Module, may_pay: bool) -> None:
        self.is_idle = not (may_pay or _compat.submodules(owner))
        _install_in_parts(owner, self.name, self.options)  # Some may be new.

    def __reduce__(self) -> Any:
        """For a module that has a ``__getstate__`` of its own."""
        return type(None), ()


class _OwnCall(Transparent):
    """Gives the fused call, unless the user has asked for a compiled one."""

    def __init__(self, module: Module) -> None:
        self.module: Any = weakref.ref(module)

    def __call__(self, compile_config: Any = None) -> Any:
        module = self.module()
        if compile_config is None:
            return module.__call__
        return getattr(type(module), _COMPILED_CALL_GETTER)(module, compile_config)

    def __reduce__(self) -> Any:
        module = self.module()
        return functools.partial, (getattr(type(module), _COMPILED_CALL_GETTER), module)


def fused_of(module: Module) -> FusedModule | None:
    call = vars(module).get(_compat.COMPILED_CALL)
    return call if isinstance(call, FusedModule) else None


def install(model: Module, options: Mapping[str, Any]) -> None:
    if vars(model).get(_compat.COMPILED_CALL) is not None and not fused_of(model):
        raise ValueError(f"this {type(model).__name__} has been compiled with Module.compile()")
    uninstall(model)
    _install(model, type(model).__name__, options, is_root=True)
    _install_in_parts(model, type(model).__name__, options)


def uninstall(model: Module) -> None:
    for module in model.modules():
        if fused_of(module):
            del vars(module)[_compat.COMPILED_CALL]
        if isinstance(vars(module).get(_COMPILED_CALL_GETTER), _OwnCall):
            del vars(module)[_COMPILED_CALL_GETTER]


def _uninstall_unused(model: Module) -> None:
    for module in model.modules():
        if (fused := fused_of(module)) and not (fused.is_root or fused.tally.calls):
            del vars(module)[_compat.COMPILED_CALL]


def _install_in_parts(model: Module, name: str, options: Mapping[str, Any]) -> None:
    stacks: dict[tuple[str, type], list[Policy]] = defaultdict(list)
    for path, module in model.named_modules():
        is_one_op = not _compat.submodules(module) and type(module).__module__.startswith("torch.")
        if path and not is_one_op and vars(module).get(_compat.COMPILED_CALL) is None:
            # The layers of a stack are reported together.
            shared_path = re.sub(r"\.\d+\b", ".*", f".{path}")
            fused = _install(module, name + shared_path, options, is_root=False)
            stack = stacks[shared_path, type(module)]
            fused.layers_before = stack[-LAYERS_TO_LEARN:]
            stack.append(fused.policy)


def _install(module: Module, name: str, options: Mapping[str, Any], is_root: bool) -> FusedModule:
    fused = vars(module)[_compat.COMPILED_CALL] = FusedModule(module, name, options, is_root)
    if hasattr(type(module), _COMPILED_CALL_GETTER):
        vars(module)[_COMPILED_CALL_GETTER] = _OwnCall(module)
    return fused
