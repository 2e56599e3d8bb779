"""Splits each block's layers over GPUs with DTensor, by the plan in the model's config."""

import fnmatch
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from ..._compat import FAKE_TENSOR_LOGGER, aten, own_parameters
from ..errors import UsageError, explained, some_of
from .structure import blocks_of, expert_matrices, experts_are_transposed, is_transposed_linear

# transformers' names. The gathered forms leave the activations around the layer whole.
_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "unit_colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "unit_rowwise": RowwiseParallel,
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split_input": lambda: RowwiseParallel(input_layouts=Replicate()),
}
_GATHERED = "colwise_gather_output"


class IndivisibleError(UsageError):
    """The model cannot be split over this number of GPUs, though it may over another."""


def replace_transposed_linears(model: nn.Module) -> None:
    """PyTorch splits only ``nn.Linear``, which costs the same."""
    for name, module in list(model.named_modules()):
        if is_transposed_linear(module):
            weight: Any = module.weight
            inputs, outputs = weight.shape
            linear = nn.Linear(inputs, outputs, device=weight.device, dtype=weight.dtype)
            model.set_submodule(name, linear)


def _indivisibles(model: nn.Module) -> dict[str, int]:
    """The counts that the number of GPUs must divide. A GPU takes whole heads."""
    counts = {}
    for module in model.modules():
        config = getattr(module, "config", None)
        plan = getattr(config, "base_model_tp_plan", None) or {}
        if any("att" in key and style.endswith("colwise") for key, style in plan.items()):
            for key in ("num_attention_heads", "num_key_value_heads"):
                if isinstance(count := getattr(config, key, None), int):
                    counts[f"{key} of {count}"] = count
    return counts


def possible_sizes(model: nn.Module, most: int) -> list[int]:
    counts = _indivisibles(model).values()
    if not counts:
        return [2**power for power in range(1, most.bit_length())]
    return [size for size in range(2, most + 1) if all(count % size == 0 for count in counts)]


def split(model: nn.Module, mesh: Any, notes: list[str]) -> None:
    # DTensor logs a traceback for an error that it goes on to raise.
    logging.getLogger(FAKE_TENSOR_LOGGER).setLevel(logging.CRITICAL)
    for description, count in _indivisibles(model).items():
        _must_divide(mesh, count, description)
    blocks = blocks_of(model)
    plan = _planned_styles(model, {module for block in blocks for module in block.modules()})
    names = {module: name.rpartition(".")[2] for name, module in model.named_modules()}
    for layer, style in plan.items():
        if style.endswith("rowwise"):  # It takes every GPU's input to be as wide as its own.
            _must_divide(mesh, layer.in_features, f"{layer.in_features} inputs of {names[layer]}")
    if gathered := sorted({names[layer] for layer, style in plan.items() if style == _GATHERED}):
        notes.append(
            f"the config's tensor-parallel plan gathers the output of {some_of(gathered)}, so the "
            "activations and any KV cache that come from there are whole on every GPU"
        )
    if not plan:
        plan = {layer: _GATHERED for block in blocks for layer in _linears(block)}
        notes.append(
            "the config has no tensor-parallel plan for its blocks, so each linear layer is split "
            "by column and its output gathered: the weights shrink, but not the activations or "
            "the KV cache"
        )
    experts = [module for block in blocks for module in block.modules() if _is_splittable(module)]
    if not plan and not experts:
        raise UsageError(f"{type(model).__name__} has no linear layers to split; try --fsdp")
    with explained(f"cannot split {type(model).__name__} over {mesh.size()} GPUs"):
        for layer, style in plan.items():
            _split_linear(layer, style, mesh)
        for module in model.modules():
            if any(plan.get(child, "").endswith("colwise") for child in module.children()):
                _split_per_head_parameters(module, mesh)
        for module in experts:
            _split_experts(module, mesh)
    sizes = [(isinstance(p, DTensor), p.numel()) for p in model.parameters()]
    whole = sum(size for is_split, size in sizes if not is_split) / sum(size for _, size in sizes)
    notes.append(f"tensor parallelism leaves {whole:.1%} of the parameters whole on every GPU")


def _must_divide(mesh: Any, count: int, description: str) -> None:
    if count % mesh.size():
        raise IndivisibleError(f"--tensor-parallel {mesh.size()} does not divide the {description}")


def _is_linear(module: nn.Module) -> bool:
    return isinstance(getattr(module, "base_layer", module), nn.Linear)


def _linears(module: nn.Module) -> list[nn.Module]:
    """A layer with adapters counts as one."""
    if _is_linear(module):
        return [module]
    return [layer for child in module.children() for layer in _linears(child)]


def _planned_styles(model: nn.Module, in_blocks: set[nn.Module]) -> dict[Any, str]:
    styles = {}
    for owner in model.modules():
        if getattr(owner, "base_model", None) is not owner:
            continue
        plan = getattr(owner.config, "base_model_tp_plan", None) or {}
        for name, module in owner.named_modules():
            if module in in_blocks and _is_linear(module):
                for pattern, style in plan.items():
                    if style in _STYLES and fnmatch.fnmatchcase(name, pattern):
                        styles[module] = style
    return styles


def _split_linear(layer: Any, style: str, mesh: Any) -> None:
    """Of an adapter's two matrices, the one on the side that is split goes with its layer."""
    parts = [layer]
    if hasattr(layer, "base_layer"):
        adapters = layer.lora_B if "colwise" in style else layer.lora_A
        parts = [layer.base_layer, *adapters.values()]
    for part in parts:
        parallelize_module(part, mesh, _STYLES[style](), src_data_rank=None)
        part.register_forward_hook(_allow_writes)


def _allow_writes(_: nn.Module, __: Any, output: torch.Tensor) -> torch.Tensor:
    """Autograd refuses ``+=`` on the view that DTensor returns. This alias is no view to it."""
    return aten._unsafe_view(output, output.shape) if output.requires_grad else output


def _split_per_head_parameters(attention: nn.Module, mesh: Any) -> None:
    """One number for each head, such as a sink, goes with its head."""
    heads = getattr(getattr(attention, "config", None), "num_attention_heads", 0)
    for name, parameter in list(attention.named_parameters(recurse=False)):
        if parameter.numel() == heads and heads in parameter.shape:
            local = parameter.detach().chunk(mesh.size(), parameter.shape.index(heads))[0].clone()
            setattr(attention, name, nn.Parameter(local, parameter.requires_grad))


def _is_splittable(module: nn.Module) -> bool:
    return "down_proj" in expert_matrices(module)


def _split_experts(module: nn.Module, mesh: Any) -> None:
    """Each GPU has a slice of every expert's inner width, and the outputs are summed."""
    inputs, outputs = (1, 2) if experts_are_transposed(module) else (2, 1)
    matrices = expert_matrices(module)
    width = matrices["down_proj"].shape[inputs]
    _must_divide(mesh, width, f"experts' inner width of {width}")
    dims = {name: inputs if name == "down_proj" else outputs for name in matrices}
    dims |= {f"{name}_bias": 1 for name in matrices if name != "down_proj"}
    names = []
    for name, parameter in list(module.named_parameters(recurse=False)):
        if name in dims:
            shards = distribute_tensor(parameter, mesh, [Shard(dims[name])], src_data_rank=None)
            setattr(module, name, nn.Parameter(shards, parameter.requires_grad))
            names.append(name)

    def enter(value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and value.requires_grad):
            return value
        return DTensor.from_local(value, mesh).to_local(grad_placements=[Partial()])

    def before(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        # Instance attributes hide the parameters, so the module's own code gets plain tensors.
        parameters = own_parameters(module)
        vars(module).update({n: parameters[n].to_local() for n in names if n in parameters})
        return tuple(map(enter, args))

    def after(_: nn.Module, __: Any, output: torch.Tensor) -> torch.Tensor:
        for name in own_parameters(module).keys() & names:
            del vars(module)[name]
        return DTensor.from_local(output, mesh, [Partial()]).full_tensor()

    module.register_forward_pre_hook(before)
    module.register_forward_hook(after)
