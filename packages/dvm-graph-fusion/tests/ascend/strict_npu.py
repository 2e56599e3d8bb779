"""The rig for values: npu tensors in host memory, and kernels run by the strict interpreter."""

import pytest
import strict_dvm
import torch
from npu_rigs import cpu_device
from support import Fused, assert_same, reasons

from dvm_graph_fusion._ir.dtypes import dtype_named
from dvm_graph_fusion._ir.program import Output, Program, Value
from dvm_graph_fusion._targets.ascend import toolkit

cpu_device.install()
HALF = torch.float16
load_from_torch_npu = toolkit.load


@pytest.fixture(autouse=True)
def chip(monkeypatch):
    chip = strict_dvm.chip
    chip.is_950 = chip.is_capturing = False
    chip.has_plain_formats = True
    strict_dvm.launched.clear()

    def load():
        return toolkit.Toolkit(
            strict_dvm,
            chip.is_950,
            is_capturing=lambda: chip.is_capturing,
            has_plain_format=lambda _: chip.has_plain_formats,
            drain_queue=strict_dvm.queued.clear,
        )

    monkeypatch.setattr(toolkit, "load", load)
    return chip


def npu(*shape, dtype=torch.float32):
    return (torch.randn(shape) * 2).to(dtype).to("npu")


def calls():
    return [call for kernel in strict_dvm.launched for call in kernel.calls]


def fell_back():
    return [detail for detail in reasons().values() if detail.startswith("ran op by op")]


def same(function, *args, dynamic=False, left=(), launches=1, **tolerances):
    fused = Fused(function, *args, dynamic=dynamic)
    assert_same(fused(*args), function(*args), **tolerances)
    assert [name.split(".")[1] for name in fused.left] == list(left), fused.declined
    assert len(strict_dvm.launched) == launches
    assert not fell_back()
    return fused


def one_op_program(op, dtype, shape=(4,), result_shape=None):
    result_shape = shape if result_shape is None else result_shape
    dtype, attr = dtype_named(dtype), (0,) if op == "sum" else ()
    values = (Value("tensor", (), shape, dtype, (0,)), Value(op, (0,), result_shape, dtype, attr))
    return Program("npu:0", values, (Output(1, torch.empty(result_shape).stride()),))
