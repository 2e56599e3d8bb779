"""What a package could change in PyTorch, to compare before and after."""

import importlib
import operator
import sys

import torch
import torch._inductor.compile_fx
from torch._inductor.utils import GPU_TYPES

CONFIGS = (torch._dynamo.config, torch._functorch.config, torch._inductor.config)


def _settings():
    state = {
        "GPU types": repr(GPU_TYPES),
        "function modes": repr(torch._C._len_torch_function_stack()),
        "dispatch modes": repr(torch._C._len_torch_dispatch_stack()),
    }
    for config in CONFIGS:
        for name, value in config.get_config_copy().items():
            state[f"{config.__name__}.{name}"] = repr(
                sorted(value) if type(value) is set else value
            )
    return state


def _functions(owner):
    return {
        name: value
        for name, value in list(vars(owner).items())
        if callable(value) or isinstance(value, staticmethod | classmethod | property)
    }


def _owners():
    """torch's modules, and the classes that they define."""
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == "torch" and type(module) is type(sys):
            yield module_name, module
            for name, value in _functions(module).items():
                if issubclass(type(value), type) and value.__module__ == module_name:
                    yield f"{module_name}.{name}", value


def snapshot():
    return _settings(), [(name, owner, _functions(owner)) for name, owner in _owners()]


def changes_since(before):
    """The new values, by name."""
    (settings, owners), now = before, _settings()
    changes = {name: now.get(name) for name, old in settings.items() if now.get(name) != old}
    for prefix, owner, functions in owners:
        current = vars(owner).get
        if not all(map(operator.is_, map(current, functions), functions.values())):
            names = (name for name, old in functions.items() if current(name) is not old)
            changes.update({f"{prefix}.{name}": current(name) for name in names})
    return changes


def changes_by_importing(modules):
    assert not sys.modules.keys() & modules
    before = snapshot()
    for module in modules:
        importlib.import_module(module)
    return changes_since(before)
