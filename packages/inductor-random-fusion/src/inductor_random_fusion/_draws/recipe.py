"""A counter-based draw as plain data: which Philox words an element gets, and its formula."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

Int = Any
"""An int, or the symbolic form of one at that stage of compilation."""


class Spread(NamedTuple):
    """How the elements are dealt to Philox's subsequences.

    Runs of ``run`` elements go to ``threads`` subsequences in turn, as in a grid-stride CUDA
    kernel, and each block serves ``per_block`` elements. With no threads, every block is a
    subsequence of its own.
    """

    per_block: int
    run: int = 1
    threads: int = 0


@dataclass(frozen=True)
class Recipe:
    formula: str
    dtype: torch.dtype
    spread: Spread
    reals: tuple[float, ...] = ()
    integers: tuple[Int, ...] = ()

    def as_arguments(self) -> tuple[Any, ...]:
        """The last arguments of the draw operator."""
        return self.formula, self.dtype, list(self.spread), list(self.reals), list(self.integers)

    @classmethod
    def from_arguments(
        cls,
        formula: str,
        dtype: torch.dtype,
        spread: list[int],
        reals: list[float],
        integers: list[Int],
    ) -> "Recipe":
        return cls(formula, dtype, Spread(*spread), tuple(reals), tuple(integers))
