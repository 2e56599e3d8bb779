"""The order of the freezing passes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from .. import _compat
from .._graph.frozen_graph import FrozenGraph
from .._ledger import LEDGER
from .attention_scale import fold_attention_scales
from .binary_folding import fold_binary_ops
from .casts import remove_casts
from .constant_folding import align_weights, fold_constants
from .forward_folding import fold_forward
from .layout_reuse import reuse_packed_weights
from .merging import add_summed_layers, merge_layers
from .packing import (
    apply_stock_patterns,
    give_onednn_plain_weights,
    pack_linears_for_onednn,
    protect_added_constants,
)
from .user_patterns import BINARY_FOLDING, PASSES

SPARE_ROUNDS = 100


def prepare_graph(gm: GraphModule, example_inputs: Sequence[Any]) -> None:
    """Check a user's graph, and bring it to the form in which Inductor would hand it over."""
    if not isinstance(gm, GraphModule):
        raise TypeError(f"gm must be a torch.fx.GraphModule, not {type(gm).__name__}")
    expected = len(gm.graph.find_nodes(op="placeholder"))
    if len(example_inputs) != expected:
        raise ValueError(f"the graph takes {expected} inputs, but {len(example_inputs)} were given")
    has_written = False
    for node in gm.graph.nodes:
        if node.op in ("call_module", "call_method"):
            raise ValueError(f"{node.name} is not an ATen operator; trace the model with make_fx")
        writes = _compat.is_mutating(node.target)
        updates_input = node.target is torch.ops.aten.copy_.default and (
            node.args[0].op == "placeholder"
        )
        if (writes or has_written) and not updates_input and node.op != "output":
            raise ValueError(
                f"the graph writes in place at or before {node.name}; functionalize it first"
            )
        has_written = has_written or writes
    _compat.canonicalize(gm)


def run_pipeline(frozen: FrozenGraph) -> None:
    gm = frozen.gm
    _fold_until_stable(frozen)

    stock_passes = _compat.stock_pattern_passes(with_packing=not frozen.is_on_gpu)
    for number in sorted({*range(len(stock_passes)), *PASSES} - {BINARY_FOLDING}):
        matches = _apply_user_patterns(frozen, number)
        if number == 0:
            if matches:
                fold_constants(frozen)
            merge_layers(frozen)
        elif number == 1:
            pack_linears_for_onednn(frozen)
        if number < len(stock_passes):
            apply_stock_patterns(frozen, stock_passes[number])

    reuse_packed_weights(frozen)
    give_onednn_plain_weights(frozen)
    # Equal recipes share one constant, so this also removes duplicate packed weights.
    _compat.stable_topological_sort(gm.graph)
    fold_constants(frozen)
    align_weights(frozen)
    protect_added_constants(frozen)
    gm.graph.eliminate_dead_code()
    frozen.drop_unused_attributes()
    gm.graph.lint()
    gm.recompile()
    frozen.report_declined()


def _fold_until_stable(frozen: FrozenGraph) -> None:
    for _ in range(len(frozen.graph.nodes) + SPARE_ROUNDS):
        if folded := fold_constants(frozen):
            LEDGER.applied("constant folding", count=folded)
        # Each pass waits for those before it to finish: a BatchNorm between two convolutions is
        # better folded backward, and a user's pattern should see the graph before ours changes it.
        if not (
            _apply_user_patterns(frozen, BINARY_FOLDING)
            or fold_attention_scales(frozen)
            or fold_binary_ops(frozen)
            or add_summed_layers(frozen)
            or fold_forward(frozen)
            or remove_casts(frozen)
        ):
            return
    raise RuntimeError("the registered binary folding patterns keep changing the graph")


def _apply_user_patterns(frozen: FrozenGraph, number: int) -> int:
    """Return the number of matches, or 0 if their handlers left the graph as it was."""
    if number not in PASSES:
        return 0
    before = _snapshot(frozen)
    matches = PASSES[number].apply(frozen.graph)
    if matches:
        frozen.reproducible = False
    if _snapshot(frozen) == before:
        return 0
    name = "binary folding" if number == BINARY_FOLDING else f"pass {number}"
    LEDGER.applied("registered pattern", name, matches)
    frozen.after_foreign_edit()
    return matches


def _snapshot(frozen: FrozenGraph) -> list[tuple[Any, ...]]:
    return [(node, node.target, node.args, node.kwargs) for node in frozen.graph.nodes]
