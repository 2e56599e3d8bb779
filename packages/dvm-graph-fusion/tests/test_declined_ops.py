"""The docs' list of the core ATen ops that stay with PyTorch is the true list."""

import re
from pathlib import Path

import torch

from dvm_graph_fusion import _compat
from dvm_graph_fusion._frontend.effects import writes
from dvm_graph_fusion._frontend.rules import RULES

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
HEADING = "## Core ATen ops that stay with PyTorch"


def core_ops():
    """Those that can be in a graph, so neither a composite nor the ``out=`` form of another."""
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            is_out = writes(op) and any(argument.is_out for argument in op._schema.arguments)
            if torch.Tag.core in op.tags and not is_out and not _compat.is_composite(op):
                yield op


def test_the_listed_ops_are_those_that_have_no_rule():
    section = PAGE.read_text().split(HEADING)[1].split("\n## ")[0]
    rows = [line for line in section.splitlines() if line.startswith("|")]
    listed = set(re.findall(r"`(\w+)`", "\n".join(rows)))
    core = list(core_ops())
    declined = {op._opname for op in core if str(op) not in RULES}
    assert declined <= listed
    # Another version of torch may tag more ops as core.
    assert listed & {op._opname for op in core} <= declined
    assert all(hasattr(torch.ops.aten, name) for name in listed)
