"""Finds the parts of a model by their form, whatever the architecture."""

import collections
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from ..._compat import Convolution


def is_diffusers(model: Any) -> bool:
    return isinstance(model.config, Mapping)


def accepted_by(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def configs_in(config: Any) -> Iterator[Any]:
    """A transformers config, and those nested in it."""
    yield config
    for value in vars(config).values():
        if hasattr(value, "sub_configs"):
            yield from configs_in(value)


def text_config(config: Any) -> Any:
    """That of the language model; of several, the decoder's."""
    try:
        return config.get_text_config()
    except ValueError:
        return config.get_text_config(decoder=True)


def setting(config: Any, *names: str) -> Any:
    """The first of these settings that a config, or one nested in it, has."""
    values = (getattr(part, name, None) for part in configs_in(config) for name in names)
    return next((value for value in values if value is not None), None)


def modules_under(model: nn.Module, config: Any) -> set[nn.Module]:
    """The parts of a model that were built from one of its nested configs."""
    roots = [module for module in model.modules() if getattr(module, "config", None) is config]
    return {module for root in roots for module in root.modules()}


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The repeated layers: those that the model says not to split, or else any in a list."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    members = [member for each in lists for member in each if _is_block(member)]
    named = {
        n for module in model.modules() for n in getattr(module, "_no_split_modules", ()) or ()
    }
    blocks = [member for member in members if type(member).__name__ in named] or members
    inner = {module for block in blocks for module in block.modules() if module is not block}
    return [block for block in dict.fromkeys(blocks) if block not in inner]


def _is_block(module: nn.Module | None) -> bool:
    if module is None or isinstance(module, nn.ModuleList | nn.ModuleDict):
        return False
    return any(True for child in module.children() for _ in child.parameters())


def shared_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Those that several modules hold, such as tied embeddings."""
    held = (p for module in model.modules() for p in module.parameters(recurse=False))
    return {parameter for parameter, count in collections.Counter(held).items() if count > 1}


def parameters_named(model: nn.Module, names: Iterable[str] | None) -> set[nn.Parameter]:
    """Those that have one of the names as a run of the parts of their own."""
    runs = [f".{name}." for name in names or ()]
    return {p for key, p in model.named_parameters() if any(run in f".{key}." for run in runs)}


def is_transposed_linear(module: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer that stores its inputs first."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def expert_matrices(module: nn.Module) -> dict[str, nn.Parameter]:
    """Of a module that stacks its experts' matrices in three dimensions, those stacks."""
    stacks = {name: p for name, p in module.named_parameters(recurse=False) if p.dim() == 3}
    is_convolution = isinstance(module, Convolution)
    return stacks if "expert" in type(module).__name__.lower() and not is_convolution else {}


def experts_are_transposed(module: Any) -> bool:
    """Whether each expert's matrix has its inputs first, unlike a linear layer's."""
    if hasattr(module, "is_transposed"):
        return module.is_transposed
    first, *others = expert_matrices(module).values()
    return bool(others) and first.shape[2] == 2 * others[-1].shape[1]
