"""Finds products of one vector with matrices of different heights, as attention's projections are.

Cut into bands of one height, they fit one kernel.
"""

import math
from collections import defaultdict

from .._ir.program import Program
from .._ir.sizes import product

# Each band takes three of a kernel's operands.
MOST_BANDS = 6
# A kernel of fewer rows leaves some of a GPU's processors idle.
FEWEST_ROWS = 128


def band_heights(program: Program) -> dict[int, int]:
    """For each such sum. Its rows are along its last dim but one."""
    values = program.values
    heights: dict[int, dict[int, int]] = defaultdict(dict)
    for position, value in enumerate(values):
        is_row_sum = value.op == "sum" and value.attr == (len(value.shape) - 1,)
        if not is_row_sum or (terms := values[value.args[0]]).op != "mul":
            continue
        vector, rows = terms.args[0], product(value.shape)
        is_vector = product(values[vector].shape) == terms.shape[-1]
        if is_vector and type(rows) is int and value.shape[-2:] == (rows, 1):
            heights[vector][position] = rows
    bands: dict[int, int] = {}
    for siblings in heights.values():
        height = math.gcd(*siblings.values())
        if height >= FEWEST_ROWS and sum(siblings.values()) <= MOST_BANDS * height:
            bands.update(dict.fromkeys(siblings, height))
    return bands
