"""LoRA adapters, as peft adds them."""

from typing import Any

import torch

from ..errors import explained, require_extra


def add_adapters(model: Any, rank: int, spare_experts: bool) -> None:
    """peft changes the model in place. Its wrapper is dropped, so that modules keep their names."""
    require_extra("peft", "lora")
    import peft

    targets = _linear_names(model) if spare_experts else "all-linear"
    with explained(f"peft cannot add LoRA to {type(model).__name__}"), torch.device("meta"):
        peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=targets))


def _linear_names(model: Any) -> list[str]:
    head = model.get_output_embeddings()
    modules = model.named_modules()
    return [name for name, m in modules if type(m) is torch.nn.Linear and m is not head]
