"""A small call of every op that has a rule, and the same call with other dtypes and numbers."""

import collections
import importlib
import itertools
import operator
import random
from typing import NamedTuple

import torch
from support import DTYPES

from dvm_graph_fusion._frontend.rules import RULES

# 1.3 is in no float dtype, 70000 is beyond float16, 2^40 beyond int32 and 1e39 beyond float32.
NUMBERS = (True, 0, -0.0, 2, -3, 1.3, 70000, 2**40, 1e39)
ROWS, COLUMNS = 4, 64
QUICK_CHANGES = 16


class Operand(NamedTuple):
    """A tensor. One with no dtype takes the dtype that is being tried."""

    shape: tuple[int, ...] = (ROWS, COLUMNS)
    dtype: torch.dtype | None = None
    is_positive: bool = False
    is_probability: bool = False


MATRIX, ROW, SINGLE = Operand(), Operand((COLUMNS,)), Operand(())
COLUMN = Operand((ROWS, 1), is_positive=True)
POSITIVE_ROW = Operand((COLUMNS,), is_positive=True)
MASK = Operand(dtype=torch.bool)
LABELS = Operand((ROWS,), torch.int64, is_positive=True)
CHANCES = Operand(is_probability=True)
ROW_LABELS = LABELS._replace(shape=(ROWS, 1))
ONE_LABEL = LABELS._replace(shape=(1,))

BY_NAME = {
    "condition": MASK,
    "mask": MASK,
    "tensors": [MATRIX, MATRIX],
    "mat2": Operand((COLUMNS, COLUMNS)),
    "dim": 1,
    "dims": [1],
    "dim0": 0,
    "dim1": 1,
    "index": 1,
    "size": [ROWS, COLUMNS],
    "shape": [ROWS, COLUMNS],
    "input_sizes": [ROWS, COLUMNS],
    "normalized_shape": [COLUMNS],
    "weight": ROW,
    "bias": ROW,
    "mean": COLUMN,
    "rstd": COLUMN,
    "running_mean": ROW,
    "running_var": POSITIVE_ROW,
    "save_mean": ROW,
    "save_invstd": POSITIVE_ROW,
    "output_mask": [True, True, True],
    "training": True,
    "train": True,
    "momentum": 0.25,
    "eps": 0.125,
    "half_to_float": False,
    "self_is_result": False,
    "reduction": 1,
    "ignore_index": -100,
    "total_weight": Operand((), is_positive=True),
    "start": 0,
    "end": COLUMNS,
    "step": 1,
    "split_size": 16,
    "split_sizes": [24, 40],
    "pad": [1, 2],
    "kernel_size": [2, 2],
    "rounding_mode": "floor",
    "decimals": 1,
    "keepdim": False,
    "is_result": False,
    "input_dtype": torch.float32,
}
PIXEL_SCORES = {"self": Operand((2, COLUMNS, 2, 3)), "target": LABELS._replace(shape=(2, 2, 3))}
GROUPS = {"N": ROWS, "C": COLUMNS, "HxW": 1, "group": 2}
PER_GROUP = Operand((ROWS, 2), is_positive=True)
BY_OP = {
    "aten.bmm.default": {"self": Operand((2, ROWS, 8)), "mat2": Operand((2, 8, COLUMNS))},
    "aten.addmm.default": {"self": ROW},
    "aten.arange.default": {"dtype": torch.int64},
    "aten.arange.start": {"start": -3, "dtype": torch.int64},
    "aten.arange.start_step": {"start": 70, "step": -2, "dtype": torch.int64},
    "aten.embedding.default": {"weight": Operand((COLUMNS, ROWS)), "indices": LABELS},
    "aten.index_select.default": {"index": LABELS},
    "aten.index.Tensor": {"indices": [None, LABELS]},
    "aten.gather.default": {"index": LABELS._replace(shape=(ROWS, 5))},
    "aten.index_copy.default": {"index": ONE_LABEL, "source": COLUMN},
    "aten.index_put.default": {"indices": [None, ONE_LABEL], "values": COLUMN},
    "aten.permute.default": {"dims": [1, 0]},
    "aten.select_scatter.default": {"src": Operand((ROWS,))},
    "aten.select_backward.default": {"grad_output": Operand((ROWS,))},
    "aten.masked_fill.Tensor": {"value": SINGLE},
    "aten.lerp.Scalar": {"end": MATRIX, "weight": 2},
    "aten.lerp.Tensor": {"end": MATRIX},
    "aten.clamp.Tensor": {"min": MATRIX, "max": MATRIX},
    "aten.max_pool2d_with_indices.default": {"self": Operand((2, ROWS, COLUMNS))},
    "aten.nll_loss_forward.default": {"target": LABELS},
    "aten.nll_loss_backward.default": {"grad_output": SINGLE, "target": LABELS},
    "aten.nll_loss2d_forward.default": PIXEL_SCORES,
    "aten.nll_loss2d_backward.default": {"grad_output": SINGLE, **PIXEL_SCORES},
    "aten.binary_cross_entropy.default": {"self": CHANCES, "target": CHANCES},
    "aten.binary_cross_entropy_backward.default": {
        "grad_output": SINGLE,
        "self": CHANCES,
        "target": CHANCES,
    },
    "aten.binary_cross_entropy_with_logits.default": {"target": CHANCES, "pos_weight": ROW},
    "aten.soft_margin_loss.default": {"target": CHANCES},
    "aten.soft_margin_loss_backward.default": {"target": CHANCES},
    "aten.logit.default": {"self": CHANCES},
    "aten.logit_backward.default": {"self": CHANCES},
    "aten.log_sigmoid_backward.default": {"buffer": CHANCES},
    "aten.glu_backward.default": {"grad_output": Operand((ROWS, COLUMNS // 2))},
    "aten.hardtanh_backward.default": {"min_val": -1},
    "aten.rrelu_with_noise_functional.default": {"training": False},
    "aten.rrelu_with_noise_backward.default": {"lower": 0.125, "training": False},
    "aten.prod.default": {"self": Operand((2, 2))},
    "aten.prod.dim_int": {"dim": 0},
    "aten.scatter.src": {"index": ROW_LABELS, "src": COLUMN},
    "aten.scatter.value": {"index": ROW_LABELS},
    "aten.scatter_add.default": {"index": ROW_LABELS, "src": COLUMN},
    "aten._fused_rms_norm_backward.default": {"output_mask": [True, True]},
    "aten.native_group_norm.default": GROUPS,
    "aten.native_group_norm_backward.default": {"mean": PER_GROUP, "rstd": PER_GROUP, **GROUPS},
    "aten._to_copy.default": {"dtype": torch.float16},
    "prims.convert_element_type.default": {"dtype": torch.float16},
    "prims.prepare_softmax_online.default": {"a": MATRIX},
}
# A norm's forward gives these to its backward, in a float dtype that tracing may not know.
SAVED = ("mean", "rstd", "save_mean", "save_invstd")
# These are torch_npu's, and are tested on its rigs.
ON_ASCEND = [name for name in RULES if name.startswith("npu.") or name == "aten.matmul.default"]
# Attention is taken only with a mask that other ops make. test_decoding.py tries it.
NAMES = [name for name in RULES if name not in ON_ASCEND and "attention" not in name]


def op_named(name):
    if name.startswith("prims."):
        importlib.import_module("torch._inductor.inductor_prims")

    return operator.attrgetter(name)(torch.ops)


def _given_for(name):
    # These files build their examples from this one's operands, so they are imported late.
    others = map(importlib.import_module, ("shape_op_examples", "write_op_examples"))
    return collections.ChainMap(*(other.BY_OP for other in others), BY_OP).get(name, {})


def example(name):
    """The arguments by name. Those that are left out have their defaults."""
    arguments, given = {}, _given_for(name)
    for argument in op_named(name)._schema.arguments:
        kind = str(argument.type)
        if argument.name in given:
            arguments[argument.name] = given[argument.name]
        elif argument.name in BY_NAME:
            value = BY_NAME[argument.name]
            arguments[argument.name] = [value] if "List[int]" in kind and value == 1 else value
        elif kind == "Tensor":
            arguments[argument.name] = MATRIX
        elif kind in ("number", "float", "Optional[number]"):
            arguments[argument.name] = argument.default_value or 1
    return arguments


def variations(name, device, everything):
    """Each dtype throughout; and from there, one argument changed in each way that it can be.

    Short of everything, it is each dtype, and a few of the changes, which differ from op to op.
    """
    schema, plain = op_named(name)._schema, example(name)
    takes_numbers = torch._C._should_allow_numbers_as_tensors(name.split(".")[1])
    changes = []
    for argument in schema.arguments:
        value, kind = plain.get(argument.name), str(argument.type)
        choices = []
        if argument.name in SAVED:
            choices += [value._replace(dtype=dtype) for dtype in (torch.bool, torch.int64)]
        elif isinstance(value, Operand):
            choices += [value._replace(dtype=dtype) for dtype in DTYPES]
            if torch.Tag.pointwise in op_named(name).tags:
                choices += [Operand((), dtype) for dtype in (torch.float32, torch.int64)]
            if takes_numbers and argument.name == "other":
                choices += NUMBERS
        elif argument.name == "tensors":
            choices += [[MATRIX, Operand(dtype=dtype)] for dtype in DTYPES]
        elif "number" in kind:
            choices += NUMBERS
        elif argument.name in ("dtype", "input_dtype"):
            choices += DTYPES
        elif argument.name == "reduction":
            choices += [0, 2]
        elif kind == "bool" and argument.name != "train":  # the saved statistics would not fit
            choices += [True, False]
        changes += [{argument.name: choice} for choice in choices]
    changed = list(itertools.product(DTYPES, changes))
    if not everything:
        changed = random.Random(name).sample(changed, min(len(changed), QUICK_CHANGES))
    for dtype, change in [*((dtype, {}) for dtype in DTYPES), *changed]:
        yield dtype, plain | _saved_on(device, name, plain | change, dtype) | change


def _saved_on(device, name, arguments, dtype):
    """GroupNorm's statistics have its weight's dtype. Other norms' are never 16-bit on CUDA."""
    if "group_norm" in name:
        dtype = arguments["weight"].dtype
    elif device == "cuda" and dtype != torch.float64:
        dtype = torch.float32
    return {key: arguments[key]._replace(dtype=dtype) for key in SAVED if key in arguments}


def tensor_for(operand, dtype, device, generator):
    """Floats that no narrower dtype holds, with zeros of both signs; or integers, but no zero."""
    dtype = operand.dtype or dtype
    values = torch.randn(operand.shape, generator=generator, dtype=torch.float64) * 2
    if dtype == torch.bool:
        return (values > 0).to(device)
    if operand.is_probability:
        values = (values / 8 + 0.5).clamp(0, 1)
    elif operand.is_positive:
        values = values.abs() + 1
    elif not dtype.is_floating_point:
        values += values.sign()
    elif operand.shape:
        special = values.new_tensor([0.0, -0.0, 1.3, -1.3])
        picks = torch.randint(8, operand.shape, generator=generator)
        values = torch.where(picks < 4, special[picks % 4], values)
    return values.to(dtype).to(device)
