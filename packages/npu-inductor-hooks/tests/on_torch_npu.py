"""The hooks beside the real torch_npu. The tests are the steps of one story, so keep their order.

HOOKS_FIRST=1 switches the hooks on before torch_npu is imported.
"""

import os
import sys
import types

import pytest
import torch
import torch_state
from npu_rigs import cann

import npu_inductor_hooks as hooks

HOOKS_FIRST = os.environ.get("HOOKS_FIRST") == "1"

if HOOKS_FIRST:
    hooks.enable()
import torch_npu  # noqa: E402

if not HOOKS_FIRST:
    import torch_npu._inductor
    import torch_npu.utils._graph_tree

    TORCH_NPUS_OWN = torch_state.functions()
    hooks.enable()

from torch._inductor import config, ir, scheduler, utils  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402


@pytest.fixture(autouse=True)
def _hooks_off():
    """Here the hooks stay as the last test left them."""


def npu(*shape, dtype=torch.float16):
    return torch.randn(shape).to(dtype).npu()


def layout():
    return ir.FixedLayout(torch.device("npu:0"), torch.float16, [4, 4])


def triton_answers():
    return {f() for (_, name), f in torch_state.functions().items() if name == "has_triton"}


def test_torch_npus_matmul_lowering_asks_the_hooks():
    result = torch.compile(lambda a, b: a @ b)(npu(16, 32), npu(32, 8))
    assert (result.shape, result.device.type) == ((16, 8), "npu")
    declined = {entry.subject: entry.detail for entry in hooks.report().declined}
    assert (
        declined["Triton template"] == declined["CATLASS template for mm"] == "max-autotune is off"
    )


def test_npu_is_a_gpu_with_triton_everywhere():
    assert utils.GPU_TYPES.count("npu") == 1
    assert utils.get_gpu_type() == "npu"
    assert triton_answers() == {True}
    assert torch.utils._triton.has_triton(include_cpu=True)


def test_tensor_descriptors_are_those_of_triton_ascend():
    assert torch.utils._triton.has_triton_experimental_host_tma()
    assert torch.utils._triton.has_triton_stable_tma_api()
    assert not torch.utils._triton.has_triton_tensor_descriptor_host_tma()


def test_triton_templates_follow_max_autotune_gemm_too():
    with config.patch(max_autotune_gemm=True, max_autotune_gemm_backends="TRITON"):
        assert sys.modules["torch_npu._inductor.kernel.mm"].use_triton_template(layout())
        assert utils.use_triton_template(layout())


def test_catlass_follows_torch_npus_settings(monkeypatch, caplog):
    from torch_npu._inductor.codegen.catlass.catlass_utils import try_import_catlass
    from torch_npu._inductor.config import catlass

    with config.patch(max_autotune=True, max_autotune_gemm_backends="CATLASS"):
        assert not hooks.use_catlass_template("mm", layout(), 4, 5, 6)
        assert "does not import" in caplog.text
        for name in ("catlass", "catlass_cppgen"):
            monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(__file__=__file__))
        try_import_catlass.cache_clear()
        monkeypatch.setattr(catlass, "catlass_backend_min_gemm_size", 120)
        assert hooks.use_catlass_template("mm", layout(), 4, 5, 6)
        assert not hooks.use_catlass_template("mm", layout(), 4, 5, 5)
        monkeypatch.setattr(catlass, "catlass_enabled_ops", "bmm")
        assert not hooks.use_catlass_template("mm", layout(), 4, 5, 6)


def refuses_a_scalar_read():
    module = make_fx(lambda x: x + 1, tracing_mode="fake")(npu(1))
    (node,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)
    node.target = torch.ops.aten._local_scalar_dense.default
    return torch_npu.utils._graph_tree.get_first_incompatible_cudagraph_node(module) is node


def test_torch_npus_copy_of_the_capture_check():
    assert refuses_a_scalar_read()


def test_the_raw_stream():
    default = hooks.get_current_raw_stream(0)
    assert default == torch_npu._C._npu_getCurrentRawStream(0) != 0
    with torch.npu.stream(torch.npu.Stream()):
        assert hooks.get_current_raw_stream(torch.device("npu:0")) not in (0, default)


def test_ffts(monkeypatch):
    assert hooks.triton_support_ffts()
    monkeypatch.setenv("TRITON_ASCEND_ARCH", "Ascend310B4")
    assert not hooks.triton_support_ffts()
    monkeypatch.setenv("TRITON_ASCEND_ARCH", "Ascend910B1")
    assert hooks.triton_support_ffts()
    monkeypatch.setenv("TRITON_DISABLE_FFTS", "1")
    assert not hooks.triton_support_ffts()


def launches_forward_and_backward(dynamic):
    torch.compiler.reset()
    function = torch.compile(lambda x: x.exp() * x, dynamic=dynamic, options={"npu_backend": "dvm"})
    x, counts = npu(6, 8, dtype=torch.float32).requires_grad_(), [cann.launches()]
    y = function(x)
    counts.append(cann.launches())
    y.backward(npu(6, 8, dtype=torch.float32))
    return counts[0] < counts[1] < cann.launches()


@pytest.mark.parametrize("dynamic", [False, True])
def test_graphs_are_launched_with_the_hooks_on(dynamic):
    assert launches_forward_and_backward(dynamic)


def test_switching_off_leaves_torch_npus_patches_and_none_of_ours():
    assert torch_state.patched()
    hooks.disable()
    assert not torch_state.patched()
    assert HOOKS_FIRST or TORCH_NPUS_OWN.items() <= torch_state.functions().items()
    assert scheduler.has_triton is torch_npu.utils._dynamo.has_triton
    assert utils.GPU_TYPES.count("npu") == 1
    assert not refuses_a_scalar_read()
    assert not torch.utils._triton.has_triton_stable_tma_api()
    assert launches_forward_and_backward(dynamic=False)


def test_the_ascendc_backend_keeps_npu_off_the_list(monkeypatch):
    monkeypatch.setattr(torch_npu.utils._dynamo._InductorNpuRegistry, "_loaded_backend", "ascendc")
    utils.GPU_TYPES.remove("npu")
    with hooks.patch_is_gpu():
        assert not utils.is_gpu("npu")
    assert "ascendc" in repr(hooks.report())
