"""Finds the weights that a scheme quantises, and swaps them for packed ones."""

import contextlib
import functools
import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..._compat import own_parameters
from ..._measure.recorder import stored
from ..._measure.stand_ins import make_stand_in
from ..errors import UsageError, some_of
from ..model import structure
from .formats import Format
from .schemes import Scheme


@dataclass(frozen=True)
class Weight:
    module: nn.Module
    name: str
    is_transposed: bool


def choose_formats(
    model: Any, scheme: Scheme, path: tuple[str, ...], notes: list[str]
) -> dict[Weight, Format]:
    """``path`` leads to the nested config that the scheme is for."""
    matcher = _Matcher(model)
    scope = set(model.modules())
    if path:
        config = functools.reduce(lambda outer, key: getattr(outer, key, None), path, model.config)
        scope = structure.modules_under(model, config) if config is not None else set()
    chosen: dict[Weight, Format | None] = {}
    for rule in scheme.rules:
        for pattern in rule.patterns:
            for weight in matcher.weights_for(pattern):
                chosen.setdefault(weight, rule.format)
    found = {w: format for w, format in chosen.items() if format and w.module in scope}
    notes += scheme.notes
    if matcher.unmatched:
        notes.append(f"the quantisation names no module by {some_of(matcher.unmatched, 3)}")
    if not found:
        notes.append(f"{scheme.name} applies to none of the model's weights")
    elif "bitsandbytes" in scheme.name and any(weight.name != "weight" for weight in found):
        notes.append("the experts count as quantised, which transformers' own loader does not do")
    return found


def pack(weight: Weight, format: Format) -> None:
    """The packed bytes become the parameter, which FSDP shards, beside a weightless stand-in."""
    dense = own_parameters(weight.module).pop(weight.name)
    assert dense is not None
    (local,) = stored(dense.detach())  # Under tensor parallelism, this rank's part.
    *stack, outputs, inputs = local.shape
    if weight.is_transposed:
        outputs, inputs = inputs, outputs
    size = math.prod(stack) * format.bytes_for(outputs, inputs)
    # As bitsandbytes does for FSDP, keep the bytes in the dtype of the other weights.
    packed = torch.empty(-(-size // dense.itemsize), dtype=dense.dtype, device="meta")
    weight.module.register_parameter(f"packed_{weight.name}", nn.Parameter(packed, False))
    make_stand_in(local)
    # Stacked experts compute on plain tensors; a linear layer's hooks expect its DTensor.
    stand_in = dense.detach() if weight.name == "weight" else local
    setattr(weight.module, weight.name, nn.parameter.Buffer(stand_in, persistent=False))


class _Matcher:
    """Matches patterns against modules' names, both the model's and its checkpoint's."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.unmatched: list[str] = []
        tied = structure.shared_parameters(model)
        self.weights = {
            f"{prefix}.{weight.name}": weight
            for prefix, module in model.named_modules()
            for weight in _matrices_of(module)
            if getattr(module, weight.name) not in tied
        }

    def weights_for(self, pattern: str) -> list[Weight]:
        everything = list(self.weights.values())
        linears = [w for w in everything if not isinstance(w.module, nn.Embedding)]
        if pattern == "Linear":
            return linears
        if pattern.startswith("<"):
            return self._of_kind(pattern, linears)
        classes = self._classes.get(pattern)
        if classes is not None:
            return [weight for weight in everything if weight.module in classes]
        if pattern.startswith("re:"):
            expression = f"^(?:{pattern.removeprefix('re:')})"
        else:
            globbed = re.sub(r"(?<![.\])])\*", ".*", pattern).removesuffix(".")
            expression = rf"(?<![^.\n])(?:{globbed.removesuffix('.weight')})(?![^.\n])"
        try:
            names = re.findall(rf"(?m)^(?=.*?{expression})(?P<name>.*)$", self._lines)
        except re.error as error:
            raise UsageError(
                f"the quantisation's pattern {pattern!r} is invalid: {error}"
            ) from error
        if not names:
            self.unmatched.append(pattern)
        keys = [self._keys[name if isinstance(name, str) else name[-1]] for name in names]
        return [self.weights[key] for group in keys for key in group if key in self.weights]

    def _of_kind(self, kind: str, linears: list[Weight]) -> list[Weight]:
        model = self.model
        experts = [
            weight
            for key, weight in self.weights.items()
            if ("experts." in key or structure.expert_matrices(weight.module))
            and "shared" not in key
        ]
        if kind == "<kept in fp32>":
            kept = structure.parameters_named(model, getattr(model, "_keep_in_fp32_modules", None))
            return [weight for weight in linears if getattr(weight.module, weight.name) in kept]
        if kind == "<head>":
            last = [
                m for m in model.modules() if next(m.parameters(recurse=False), None) is not None
            ]
            head = (
                None if structure.is_diffusers(model) else model.get_output_embeddings() or last[-1]
            )
            return [weight for weight in linears if weight.module is head]
        if kind == "<experts>":
            return experts
        if kind == "<experts, or else linears>":
            return experts or linears
        inside = {module for block in structure.blocks_of(model) for module in block.modules()}
        if not structure.is_diffusers(model) and hasattr(model.config, "text_config"):
            inside &= structure.modules_under(model, model.config.text_config)
        return [weight for weight in linears if weight.module not in inside]

    @functools.cached_property
    def _classes(self) -> dict[str, set[nn.Module]]:
        classes: dict[str, set[nn.Module]] = {}
        for module in self.model.modules():
            for owner in type(module).__mro__:
                classes.setdefault(owner.__name__, set()).update(module.modules())
        return classes

    @functools.cached_property
    def _keys(self) -> dict[str, list[str]]:
        """For each name that a config could use, the parameters that it stands for."""
        renamings = _checkpoint_renamings(self.model)
        keys: dict[str, list[str]] = {}
        for key, _ in self.model.named_parameters(remove_duplicate=False):
            saved = key
            for renaming in renamings:
                saved = renaming.rename_source_key(saved)[0]
            # Checkpoints keep each expert apart, and the first speaks for them all.
            one_expert = re.sub(r"experts\.(?:gate_)?(\w+_proj)$", r"experts.0.\1", key)
            for name in {key, saved.replace("*", "0"), one_expert}:
                keys.setdefault(name.removesuffix(".weight"), []).append(key)
        return keys

    @functools.cached_property
    def _lines(self) -> str:
        return "\n".join(self._keys)


def _matrices_of(module: nn.Module) -> list[Weight]:
    is_transposed = structure.is_transposed_linear(module)
    if is_transposed or isinstance(module, nn.Linear | nn.Embedding):
        return (
            [Weight(module, "weight", is_transposed)] if "weight" in own_parameters(module) else []
        )
    stacks = structure.expert_matrices(module)
    return [Weight(module, name, structure.experts_are_transposed(module)) for name in stacks]


def _checkpoint_renamings(model: Any) -> list[Any]:
    """transformers renames many modules as it loads them, and configs use the saved names."""
    if structure.is_diffusers(model):
        return []
    from transformers.conversion_mapping import get_model_conversion_mapping

    renamings = []
    for conversion in reversed(get_model_conversion_mapping(model, add_legacy=False)):
        with contextlib.suppress(NotImplementedError):  # It cannot be undone.
            renamings.append(conversion.reverse_transform())
    return renamings
