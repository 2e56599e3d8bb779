"""The hooks' effect on Inductor, with a CPU-backed device named npu."""

import pytest
import torch
from npu_rigs import cpu_device
from torch._dynamo import device_interface
from torch._inductor import config, ir, scheduler, utils
from torch._inductor.codegen.common import BackendFeature
from torch._inductor.codegen.cpp import CppScheduling
from torch.fx.experimental.proxy_tensor import make_fx

import npu_inductor_hooks as hooks
from npu_inductor_hooks import _compat

with hooks.enable():  # The device arrives after the hooks, and after a memoised answer.
    GPU_TYPE_BEFORE = utils.get_gpu_type()
    cpu_device.install()
NPU = torch.device("npu:0")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    cpu_device.guarded_devices.clear()


@pytest.fixture
def triton(monkeypatch):
    """The scheduler wants Triton for a GPU, though this one's kernels are C++ and never use it."""
    ask = scheduler.Scheduler.create_backend

    def create_backend(*args):
        with monkeypatch.context() as patch:
            patch.setattr(_compat, "has_triton_package", lambda: True)
            return ask(*args)

    monkeypatch.setattr(scheduler.Scheduler, "create_backend", create_backend)
    # For a GPU, Inductor would merge loops later than its C++ generator expects.
    with config.patch(loop_ordering_after_fusion=False):
        yield


@pytest.fixture
def templates(monkeypatch):
    features = classmethod(lambda cls, device: {BackendFeature.TRITON_TEMPLATES})
    monkeypatch.setattr(CppScheduling, "get_backend_features", features)
    with config.patch(max_autotune=True, max_autotune_gemm_backends="ATEN,TRITON"):
        yield


def train():
    def function(x):
        return (x.sin() @ x.T).relu()

    x = torch.randn(4, 8).to(NPU).requires_grad_()
    results = [run(x) for run in (torch.compile(function), function)]
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), x)] for y in results))


def test_the_gpu_type_is_worked_out_again_on_entry_and_exit():
    assert GPU_TYPE_BEFORE == utils.get_gpu_type() == "cuda"
    with hooks.patch_is_gpu():
        assert utils.get_gpu_type() == "npu"
        assert utils.device_need_guard("npu")
    assert utils.get_gpu_type() == "cuda"
    assert not utils.device_need_guard("npu")


def test_a_second_entry_as_torch_npu_2_11_adds_is_dropped():
    with hooks.patch_is_gpu():
        utils.GPU_TYPES.append("npu")
        assert utils.get_gpu_type() == "npu"
        assert utils.GPU_TYPES.count("npu") == 1


def test_a_gpu_needs_triton():
    with hooks.patch_is_gpu(), pytest.raises(Exception, match="working triton installation"):
        train()


def test_compiled_code_guards_the_device_only_while_the_hooks_are_on(triton):
    with hooks.enable():
        train()
    assert cpu_device.guarded_devices == [0, 0]
    torch.compiler.reset()
    train()
    assert cpu_device.guarded_devices == [0, 0]


@pytest.mark.skipif(not _compat.interfaces_declare_gpus(), reason="needs torch 2.16")
@pytest.mark.parametrize("first", [0, 1])
def test_the_device_interface_declares_the_facts(first, monkeypatch):
    def declared():
        interface = device_interface.get_interface_for_device("npu")
        return [interface.is_gpu(), interface.is_triton_capable()]

    monkeypatch.setattr(_compat, "has_triton_package", lambda: True)
    original = device_interface.get_interface_for_device("npu")
    handles = [hooks.patch_is_gpu(), hooks.patch_has_triton()]
    assert declared() == [True, True]
    handles.pop(first).disable()
    assert declared() == [first != 0, first != 1]
    handles.pop().disable()
    assert device_interface.get_interface_for_device("npu") is original


def test_inputs_count_as_aligned_at_32_bytes_on_the_npu_alone():
    on_npu, on_cpu = torch.empty(64, device=NPU), torch.empty(64)
    with hooks.patch_is_gpu():
        assert [utils.should_assume_input_aligned(on_npu[n:]) for n in (0, 4, 8)] == [
            True,
            False,
            True,
        ]
        assert utils.tensor_is_aligned(on_cpu[4:])
    assert utils.tensor_is_aligned(on_npu[4:])


def test_the_raw_stream():
    assert hooks.get_current_raw_stream(0) == cpu_device.RAW_STREAM


def test_a_traced_graph_that_cannot_be_captured():
    def function(x, index):
        return x.abs().scatter_add(0, index, x)

    args = torch.ones(4).to(NPU), torch.arange(4).to(NPU)
    module = make_fx(function, tracing_mode="fake")(*args)
    torch.use_deterministic_algorithms(True)
    try:
        assert utils.get_first_incompatible_cudagraph_node(module) is None
        with hooks.patch_get_first_incompatible_cudagraph_node():
            assert utils.get_first_incompatible_cudagraph_node(module).name == "scatter_add"
    finally:
        torch.use_deterministic_algorithms(False)


def allowed(dtype=torch.float16, device=NPU, **options):
    return hooks.use_triton_template(ir.FixedLayout(device, dtype, [4, 4]), **options)


def test_the_dtypes_of_triton_templates(templates):
    assert all(map(allowed, (torch.float16, torch.bfloat16, torch.float32)))
    assert not any(map(allowed, (torch.int32, torch.float8_e5m2, torch.float64)))
    assert allowed(torch.int32, enable_int32=True)
    assert allowed(torch.float8_e4m3fn, enable_float8=True)
    assert allowed(torch.float8_e5m2, enable_float8=True)
    assert not allowed(torch.int32, enable_float8=True)


def test_the_settings_that_triton_templates_need(templates):
    with config.patch(max_autotune=False):
        assert not allowed()
        assert allowed(check_max_autotune=False)
    with config.patch(max_autotune=False, max_autotune_gemm=True):
        assert allowed()
    with config.patch(max_autotune_gemm_backends="ATEN"):
        assert not allowed()


def test_triton_templates_need_the_backends_feature():
    with config.patch(max_autotune=True):
        assert not allowed()
    assert "has no Triton templates" in hooks.report().declined[0].detail


def test_other_devices_get_inductors_answer(templates):
    with hooks.patch_use_triton_template():
        assert allowed(device=torch.device("cpu"))
        assert not allowed(torch.int32, torch.device("cpu"))
    assert not hooks.report().declined


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (torch.mm, [(4, 8), (8, 4)]),
        (torch.bmm, [(2, 4, 8), (2, 8, 4)]),
        (torch.addmm, [(4, 4)] * 3),
    ],
)
def test_inductors_matmul_lowerings_act_on_the_answer(op, shapes, templates, monkeypatch):
    from torch._inductor.choices import InductorChoices
    from torch._inductor.select_algorithm import TritonTemplate

    offered, choose = [], InductorChoices.get_template_configs

    def without_triton(self, inputs, candidates, *args, **kwargs):
        offered.extend(one for one in candidates if isinstance(one, TritonTemplate))
        return choose(
            self, inputs, [one for one in candidates if one not in offered], *args, **kwargs
        )

    monkeypatch.setattr(InductorChoices, "get_template_configs", without_triton)
    args = [torch.randn(shape).to(NPU) for shape in shapes]
    with config.patch(force_disable_caches=True), hooks.patch_use_triton_template():
        torch.testing.assert_close(torch.compile(lambda *args: op(*args))(*args), op(*args))
    assert offered
    assert "Triton template" in [entry.subject for entry in hooks.report().applied]
