"""What a package could change in PyTorch, to compare before and after."""

import importlib
import sys

import torch
import torch._inductor.compile_fx
from torch._inductor.utils import GPU_TYPES

CONFIGS = (torch._dynamo.config, torch._functorch.config, torch._inductor.config)


def _functions(owner_name, owner):
    for name, value in list(vars(owner).items()):
        if callable(value) or isinstance(value, staticmethod | classmethod | property):
            yield f"{owner_name}.{name}", value


def snapshot():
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
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == "torch" and type(module) is type(sys):
            for name, value in _functions(module_name, module):
                state[name] = value
                if issubclass(type(value), type) and value.__module__ == module_name:
                    state.update(_functions(name, value))
    return state


def changes_since(before):
    now = snapshot()
    return [
        name
        for name, old in before.items()
        if (now.get(name) != old if type(old) is str else now.get(name) is not old)
    ]


def changes_by_importing(modules):
    assert not sys.modules.keys() & modules
    before = snapshot()
    for module in modules:
        importlib.import_module(module)
    return changes_since(before)
