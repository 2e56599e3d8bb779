import sys
import types

import pytest
import sympy
import torch
from torch._inductor import config
from torch._inductor.sizevars import SizeVarAllocator
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import npu_inductor_hooks as hooks
from npu_inductor_hooks._hooks import templates


def allowed(op="mm", dtype=torch.float16, device="npu", sizes=(4, 5, 6)):
    layout = types.SimpleNamespace(device=types.SimpleNamespace(type=device), dtype=dtype)
    return hooks.use_catlass_template(op, layout, *sizes)


@pytest.fixture(autouse=True)
def _everything_in_favour(monkeypatch):
    monkeypatch.setitem(sys.modules, "catlass_cppgen", types.ModuleType("catlass_cppgen"))
    monkeypatch.delenv("TORCHINDUCTOR_CATLASS_ENABLED_OPS", raising=False)
    templates._warn_once_about_catlass.cache_clear()
    with config.patch(max_autotune=True, max_autotune_gemm_backends="ATEN, catlass"):
        yield


def test_the_enabled_ops(monkeypatch):
    assert [allowed(op) for op in ("mm", "ADDMM", "bmm", "grouped_mm")] == [True, True, True, False]
    monkeypatch.setenv("TORCHINDUCTOR_CATLASS_ENABLED_OPS", "addmm, bmm")
    assert [allowed(op) for op in ("mm", "bmm")] == [False, True]
    monkeypatch.setenv("TORCHINDUCTOR_CATLASS_ENABLED_OPS", "all")
    assert allowed("grouped_mm")


def test_the_device_the_dtype_and_rocm(monkeypatch):
    assert all(allowed(dtype=dtype) for dtype in (torch.float16, torch.bfloat16, torch.float32))
    assert not any(allowed(dtype=dtype) for dtype in (torch.int32, torch.float64))
    assert not allowed(device="cuda")
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert not allowed()


def test_the_autotune_settings():
    with config.patch(max_autotune=False):
        assert not allowed()
    with config.patch(max_autotune=False, max_autotune_gemm=True):
        assert allowed()
    with config.patch(max_autotune_gemm_backends="ATEN,TRITON"):
        assert not allowed()


def test_sizes_must_be_known():
    shapes = ShapeEnv()
    rows = FakeTensorMode(shape_env=shapes).from_tensor(torch.ones(7), static_shapes=False).shape[0]
    backed, unbacked = rows.node.expr, shapes.create_unbacked_symint().node.expr
    assert allowed(sizes=(sympy.Integer(4), 5, 6))
    assert not allowed(sizes=(0, 5, 6))
    assert not allowed(sizes=(backed, 5, 6))
    with V.set_graph_handler(types.SimpleNamespace(sizevars=SizeVarAllocator(shapes))):
        assert allowed(sizes=(backed, 5, 6))
        assert not allowed(sizes=(unbacked, 5, 6))
    assert not shapes.guards


def test_one_warning_and_only_if_the_import_is_all_that_failed(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "catlass_cppgen", None)
    assert not allowed(dtype=torch.int32)
    assert not caplog.records
    assert [allowed(), allowed("bmm")] == [False, False]
    (record,) = caplog.records
    assert "CATLASS" in record.message
