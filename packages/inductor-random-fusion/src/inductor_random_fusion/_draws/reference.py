"""Draws in ordinary torch ops: slow, but they run anywhere and say what a recipe means."""

from dataclasses import dataclass

import torch

from .formulas import FORMULAS, locate
from .intrinsics import Intrinsic
from .recipe import Recipe


@dataclass
class _TensorMachine:
    seed: torch.Tensor
    position: torch.Tensor

    def constant(self, value: float, dtype: torch.dtype) -> torch.Tensor:
        return torch.full((), value, dtype=dtype, device=self.seed.device)

    def where(
        self, condition: torch.Tensor, chosen: torch.Tensor, other: torch.Tensor
    ) -> torch.Tensor:
        return torch.where(condition, chosen, other)

    def call(self, intrinsic: Intrinsic, *operands: torch.Tensor) -> torch.Tensor:
        return intrinsic.plain(*operands)


def values_at(
    recipe: Recipe, seed: torch.Tensor, position: torch.Tensor, index: torch.Tensor
) -> torch.Tensor:
    """The elements of a draw that have the given indices."""
    block = locate(_TensorMachine(seed, position), recipe.spread, index)
    return FORMULAS[recipe.formula](block, recipe).to(recipe.dtype)
