"""The step that the user asks about."""

from dataclasses import dataclass

import torch

DEFAULT_TOKENS = 512
MAX_TOTAL_TOKENS = 2**26
MAX_GPUS = 2**14


@dataclass(frozen=True)
class Job:
    mode: str = "inference"
    batch: int = 1
    tokens: int | None = None
    """None leaves it to the model's limits."""
    new_tokens: int = 16
    images: int = 0
    image_size: int | None = None
    frames: int | None = None
    dtype: torch.dtype | None = None
    autocast: torch.dtype | None = None
    attention: str | None = None
    optimizer: str = "adamw"
    checkpointing: bool = False
    fsdp: int = 1
    tensor_parallel: int = 1
    lora: int | None = None
    quantize: str | None = None
    like: str = "cuda"
    strict: bool = False

    @property
    def gpus(self) -> int:
        return self.fsdp * self.tensor_parallel
