"""What test_opinfo.py and test_rules.py need to know of the writing, product and bit ops."""

import torch
from rule_examples import COLUMNS, Operand

OPINFO_NAMES = []
EXCEPTIONS = (
    "a write under a mask",
    "a write whose index is not a list",
    "tensors on different devices",
)
BY_OP = {
    "aten.view.dtype": {"dtype": torch.int32},
    "aten._weight_int8pack_mm.default": {
        "mat2": Operand((COLUMNS, COLUMNS), torch.int8),
        "scales": Operand((COLUMNS,)),
    },
}
