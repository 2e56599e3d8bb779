"""The Triton answers, with made-up devices and a made-up Triton."""

import sys
import types

import pytest
import torch
import torch_state
from torch._inductor import compile_fx, config, scheduler
from torch.utils import _triton

import npu_inductor_hooks as hooks
from npu_inductor_hooks._hooks.base import refresh

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the answers would be CUDA's")

TMA_QUESTIONS = (
    *("has_triton_tma", "has_triton_tensor_descriptor_host_tma"),
    *("has_triton_tma_device", "has_triton_stable_tma_api"),
)


@pytest.fixture
def machine(monkeypatch):
    """Has an NPU, and a Triton with tensor descriptors."""
    modules = {
        "triton.backends": {"backends": {}},
        "triton.language": {"make_tensor_descriptor": None},
        "triton.language.extra.cuda": {},
        "triton.tools.tensor_descriptor": {"TensorDescriptor": None},
        "triton.tools.experimental_descriptor": {},
    }
    modules["triton"] = {"backends": types.SimpleNamespace(backends={})}
    with monkeypatch.context() as patch:
        for name, contents in modules.items():
            patch.setitem(sys.modules, name, types.SimpleNamespace(**contents))
        patch.setattr(_triton, "has_triton_package", lambda: True)
        patch.setattr(torch, "npu", types.SimpleNamespace(is_available=lambda: True), raising=False)
        refresh()
        yield patch
        hooks.disable()
    refresh()


def tma_answers():
    return {getattr(_triton, question)() for question in TMA_QUESTIONS}


def test_has_triton_in_every_module_that_imported_it(machine):
    def answers():
        functions = torch_state.functions()
        assert {(scheduler.__name__, "has_triton"), (compile_fx.__name__, "has_triton")} < {
            *functions
        }
        return {function() for (_, name), function in functions.items() if name == "has_triton"}

    assert answers() == {False}
    with hooks.patch_has_triton():
        assert answers() == {True}
    assert answers() == {False}


def test_has_triton_needs_triton_a_card_and_device_detection(machine):
    hooks.patch_has_triton()
    with config.patch(triton_disable_device_detection=True):
        assert not _triton.has_triton()
    machine.setattr(torch.npu, "is_available", lambda: False)
    assert not _triton.has_triton()
    machine.setattr(torch.npu, "is_available", lambda: True)
    machine.setattr(_triton, "has_triton_package", lambda: False)
    assert not _triton.has_triton()


def test_has_triton_passes_its_arguments_on(machine):
    machine.setattr(_triton, "has_triton", lambda *, include_cpu=False: include_cpu)
    machine.setattr(torch.npu, "is_available", lambda: False)
    with hooks.patch_has_triton():
        assert _triton.has_triton(include_cpu=True)


def test_tensor_descriptors_and_their_memoised_answers(machine):
    assert tma_answers() == {False}
    with hooks.patch_has_triton_tma():
        assert tma_answers() == {True}
    assert tma_answers() == {False}


def test_a_triton_without_descriptors_has_none_on_the_npu_either(machine):
    del sys.modules["triton.language"].make_tensor_descriptor
    del sys.modules["triton.tools.tensor_descriptor"].TensorDescriptor
    with hooks.patch_has_triton_tma():
        assert tma_answers() == {False}


@pytest.mark.parametrize(
    ("major", "triton", "tma"), [(6, False, False), (8, True, False), (9, True, True)]
)
@pytest.mark.parametrize("has_npu", [False, True])
def test_cudas_answers_do_not_change(machine, major, triton, tma, has_npu):
    from torch._dynamo.device_interface import CudaInterface

    properties = types.SimpleNamespace(major=major, minor=0)
    machine.setattr(torch.npu, "is_available", lambda: has_npu)
    machine.setattr(torch.cuda, "is_available", lambda: True)
    machine.setattr(torch.cuda, "get_device_capability", lambda device=None: (major, 0))
    machine.setattr(torch.cuda, "get_device_properties", lambda device=None: properties)
    machine.setattr(CudaInterface.Worker, "get_device_properties", lambda device=None: properties)
    machine.setattr(CudaInterface, "raise_if_triton_unavailable", lambda device=None: None)
    with hooks.enable():
        assert (_triton.has_triton(), tma_answers()) == (triton, {tma})
        assert torch._inductor.utils.get_gpu_type() == "cuda"


def test_there_is_no_ffts_without_triton_ascend(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.backends.ascend.utils", None)
    assert hooks.triton_support_ffts() is False
