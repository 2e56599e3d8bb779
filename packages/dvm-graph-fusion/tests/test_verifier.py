"""Programs that break the IR's rules are refused, above all those that come from a script."""

import json
import random

import pytest
import torch
import torch.nn.functional as F
from support import Fused

from dvm_graph_fusion._ir.errors import MalformedProgramError
from dvm_graph_fusion._ir.program import Program
from dvm_graph_fusion._ir.verify import verify
from dvm_graph_fusion.testing import check_region

TENSOR = ["tensor", [], [4, 6], "float32", [0]]
SYMBOLIC = {"terms": [[[["arg", 0]], 1]]}


def program(*steps, output=None, rest=()):
    values = [TENSOR, *steps]
    output = output or [len(steps), list(torch.empty(4, 6).stride()), None]
    return json.dumps([1, "cpu", values, [output], *rest])


def test_a_sound_program_runs():
    check_region(program(["exp", [0], [4, 6], "float32", []]), [None])


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("[1, ", "cannot read the program"),
        ('[2, "cpu", [], []]', "program format 2; this release reads 1"),
        (program(["exp", [0], [4, 6], "float99", []]), "unknown dtype float99"),
        (program(["expp", [0], [4, 6], "float32", []]), "%1 = expp: unknown op"),
        (program(["mul_add", [0, 0, 0], [4, 6], "float32", []]), "unknown op"),
        (program(["exp", [1], [4, 6], "float32", []]), "an operand is not earlier"),
        (program(["exp", [-1], [4, 6], "float32", []]), "an operand is not earlier"),
        (program(["add", [0], [4, 6], "float32", []]), "takes 2 operand"),
        (program(["exp", [0], [4, 7], "float32", []]), r"its shape must be \[4, 6\]"),
        (program(["exp", [0], [4, 6], "int64", []]), "its dtype must be float32"),
        (program(["where", [0, 0, 0], [4, 6], "float32", []]), "condition is not bool"),
        (
            program(["cast", [0], [4, 6], "float16", []], ["exp", [1], [4, 6], "float16", []]),
            "it cannot take float16",
        ),
        (
            program(["cast", [0], [4, 6], "int64", []], ["add", [0, 1], [4, 6], "float32", []]),
            "differ in dtype",
        ),
        (program(["sum", [0], [4, 6], "float32", [2]]), "bad dims"),
        (program(["slice", [0], [4, 6], "float32", [1, 1, 1]]), "out of range"),
        (program(["reshape", [0], [4, 5], "float32", []]), "number of elements"),
        (program(["permute", [0], [4, 6], "float32", [1, 1]]), "bad dims"),
        (program(["cat", [0, 0], [4, 6], "float32", [0]]), r"its shape must be \[8, 6\]"),
        (program(["constant", [], [4, 6], "float32", ["import os"]]), "%1 = constant"),
        (program(["constant", [], [4, 6], "int32", ["4294967296"]]), "outside int32"),
        (program(["expand", [0], [SYMBOLIC, 4, 6], "float32", []]), "a size has no symbol"),
        (program(["tensor", [], [4, 6], "float32", [5]]), "arguments are out of order"),
        (program(output=[3, [6, 1], None]), "output 0: no such value"),
        (program(output=[0, [1], None]), "a stride for each dim"),
        (program(output=[0, [6, -1], None]), "a size of -1"),
        (program(output=[0, [6, 1], 1]), "its target is not a tensor"),
        (program(rest=[[], [2]]), "a donated argument"),
    ],
)
def test_a_malformed_script_is_a_clear_error(text, problem):
    with pytest.raises(MalformedProgramError, match=problem):
        check_region(text, [None])


def test_an_example_of_the_wrong_length():
    with pytest.raises(ValueError, match="the example has 2 arguments, not 1"):
        check_region(program(), [None, None])


def leaves(data):
    for key, member in data.items() if isinstance(data, dict) else enumerate(data):
        yield data, key
        if isinstance(member, list | dict):
            yield from leaves(member)


def test_random_damage_raises_no_other_error():
    def function(x, weight, labels):
        hidden = torch.cat([(x @ weight).t()[1:], x.t() * 2])
        return F.cross_entropy(hidden.t()[:, :5], labels) + x.std(0)

    args = torch.randn(7, 3), torch.randn(3, 5), torch.zeros(7, dtype=torch.int64)
    (sound, *_) = Fused(function, *args, dynamic=True).programs
    generator, refused = random.Random(0), 0
    for _ in range(2000):
        data = json.loads(sound.to_json())
        holder, key = generator.choice(list(leaves(data)))
        holder[key] = generator.choice([0, 1, 9, -1, 0.5, None, "add", "int64", [], [0], [[]], {}])
        try:
            verify(Program.from_json(json.dumps(data)))
        except MalformedProgramError:
            refused += 1
    assert 1500 < refused < 2000
