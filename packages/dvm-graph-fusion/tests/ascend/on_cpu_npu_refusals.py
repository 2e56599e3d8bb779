"""What the NPU target leaves to PyTorch, or refuses."""

import sys

import pytest
import strict_dvm
import torch
from strict_npu import HALF, fell_back, load_from_torch_npu, npu, one_op_program, same
from support import Fused, assert_same

import dvm_graph_fusion as dvm
from dvm_graph_fusion._targets.ascend import runner, toolkit
from dvm_graph_fusion._targets.ascend.runner import AscendRunner

pytest_plugins = ["strict_npu"]


@pytest.mark.parametrize(
    ("function", "args", "reason"),
    [
        (torch.sin, [((4,), torch.float32)], "no sin"),
        (torch.mul, [((4,), torch.int64)] * 2, "no mul in int64"),
        (torch.maximum, [((4,), torch.int32)] * 2, "no maximum in int32"),
        (torch.sum, [((4,), torch.int32)], "no sum in int64"),
        (torch.bitwise_and, [((4,), torch.int32)] * 2, "no and in int32"),
        (torch.eq, [((4,), torch.bool)] * 2, "no eq in bool"),
        (torch.exp, [((4,), torch.float64)], "float64"),
        (torch.mm, [((4, 4), torch.float32)] * 2, "only float16 and bfloat16"),
        (torch.mm, [((2, 65281), HALF), ((65281, 2), HALF)], "over 65280"),
        (torch.addmm, [((1,), HALF), ((4, 4), HALF), ((4, 4), HALF)], "bias"),
        (torch.exp, [((1,) * 8 + (2,), torch.float32)], "more than 8 dims"),
        (torch.exp, [((0, 3), torch.float32)], "empty"),
    ],
)
def test_what_is_outside_the_rules_stays_with_pytorch(function, args, reason):
    tensors = [npu(*shape, dtype=dtype) for shape, dtype in args]
    fused = Fused(lambda *tensors: function(*tensors), *tensors)
    assert not fused.programs
    assert reason in fused.declined[0][1]


def test_the_rules_follow_the_chip(chip):
    def function(a, b, counts):
        return (a @ b).relu(), counts + 1

    args = npu(4, 8, dtype=HALF), npu(8, 6, dtype=HALF), npu(4, dtype=torch.int64)
    same(function, *args, dynamic=True, left=["mm"], launches=2)
    strict_dvm.launched.clear()
    chip.is_950 = True
    same(function, *args, dynamic=True, left=["add"])


@pytest.mark.parametrize(
    ("program", "function", "reason"),
    [
        (one_op_program("sum", "float16", (4,), (1,)), lambda x: x.sum(0, True), "sum in float16"),
        (one_op_program("exp", "bfloat16"), torch.exp, "exp in bfloat16"),
        (one_op_program("exp", "float32", (1,) * 12), torch.exp, "more than 8 dims"),
        (one_op_program("sin", "float32"), torch.sin, "no sin"),
    ],
)
def test_a_whole_program_is_checked_again_before_the_builder(program, function, reason):
    x = npu(*program.values[0].shape, dtype=getattr(torch, program.values[0].dtype.name))
    assert_same(AscendRunner(program).callable()(x), [function(x)])
    assert not strict_dvm.launched
    assert reason in fell_back()[0]


@pytest.mark.parametrize("wrong", [npu(3), npu(4, dtype=HALF), torch.ones(4)])
def test_a_tensor_that_the_kernel_would_misread_is_an_error(wrong):
    with pytest.raises(ValueError, match=r"argument 0 .* must have"):
        AscendRunner(one_op_program("exp", "float32")).callable()(wrong)


def test_what_only_a_call_can_show_goes_op_by_op(chip):
    def function(x):
        return (x[2:] + 1).sum(1)

    def assert_op_by_op(x, reason):
        assert_same(fused(x), function(x))
        assert not strict_dvm.launched
        assert any(reason in entry.detail for entry in dvm.report().declined)

    fused = Fused(function, npu(6, 3), dynamic=True)
    assert_op_by_op(npu(2, 3), "empty")
    torch.use_deterministic_algorithms(True)
    try:
        assert_op_by_op(npu(6, 3), "not deterministic")
    finally:
        torch.use_deterministic_algorithms(False)
    chip.has_plain_formats = False
    assert_op_by_op(npu(6, 3), "Ascend-only format")


def test_without_torch_npus_builder_nothing_is_fused(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    monkeypatch.setattr(toolkit, "load", load_from_torch_npu)
    fused = Fused(lambda x: x + 1, npu(4))
    assert "DVM builder cannot be imported" in fused.declined[0][1]


def test_a_regions_kernels_are_bounded_in_number(monkeypatch):
    monkeypatch.setattr(runner, "MAX_KERNELS", 2)
    ascend = AscendRunner(one_op_program("exp", "float32", (3, 4)))
    for width in range(5, 10):
        ascend.callable()(npu(3, width)[:, :4])
    assert [kernel.launch for kernel in ascend._kernels.values()] == strict_dvm.launched[-2:]
