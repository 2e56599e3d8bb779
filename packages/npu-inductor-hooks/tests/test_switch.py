import itertools
import subprocess
import sys
import threading

import npu_rigs
import pytest
import torch
import torch._inductor.compile_fx
import torch._inductor.fx_passes.freezing_patterns
import torch_state
from torch._inductor import config, utils
from torch.utils import _triton

import npu_inductor_hooks as hooks
from npu_inductor_hooks._shared.patching import MissingHookError

SINGLE_HOOKS = [getattr(hooks, name) for name in hooks.__all__ if name.startswith("patch_")]


def state():
    return torch_state.functions(), list(utils.GPU_TYPES)


def test_the_import_needs_neither_torch_nor_torch_npu():
    code = "import sys; sys.modules['torch'] = sys.modules['torch_npu'] = None\n"
    code += "import npu_inductor_hooks as hooks; print(hooks.NPU_ALIGN_BYTES, hooks.is_enabled())"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout == "32 False\n"


@pytest.mark.parametrize("patch", [*SINGLE_HOOKS, hooks.enable], ids=lambda patch: patch.__name__)
def test_each_hook_is_idempotent_nests_and_is_undone(patch):
    before = state()
    with patch():
        once = state()
        assert once != before
        with patch():
            assert state() == once
        assert hooks.is_enabled()
        assert state() == once
    assert not hooks.is_enabled()
    assert state() == before


def test_hooks_come_off_in_any_order():
    before = state()
    for order in itertools.permutations(range(3)):
        handles = [hooks.patch_is_gpu(), hooks.enable(), hooks.patch_has_triton()]
        for number in order:
            assert hooks.is_enabled()
            handles[number].disable()
        assert state() == before


def test_disable_undoes_single_hooks_and_an_old_handle_undoes_nothing_later():
    old, _ = hooks.enable(), hooks.patch_is_gpu()
    hooks.disable()
    assert not torch_state.patched()
    hooks.patch_is_gpu()
    old.disable()
    assert utils.is_gpu("npu")


def test_two_threads():
    def toggle():
        for _ in range(3):
            with hooks.enable():
                counts.append(utils.GPU_TYPES.count("npu"))

    before, counts = state(), []
    threads = [threading.Thread(target=toggle) for _ in range(2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert counts == [1] * 6
    assert state() == before


def test_a_missing_target_is_named_and_nothing_stays_applied(monkeypatch):
    monkeypatch.delattr(_triton, "has_triton_stable_tma_api")
    before = state()
    with pytest.raises(MissingHookError, match=r"has_triton_stable_tma_api.*2\.11 to 2\.16"):
        hooks.enable()
    assert state() == before
    assert not hooks.is_enabled()


def test_an_unknown_option_is_an_error():
    with pytest.raises(TypeError, match="unknown option 'fast'"):
        hooks.enable(fast=True)


def test_npu_is_listed_once_in_the_list_that_other_modules_hold():
    with hooks.patch_is_gpu(), hooks.patch_is_gpu():
        assert torch._inductor.fx_passes.freezing_patterns.GPU_TYPES.count("npu") == 1
        assert utils.is_gpu("npu")
        assert utils.get_gpu_type() == "cuda"
    assert not utils.is_gpu("npu")


def test_an_entry_that_was_there_before_is_left():
    utils.GPU_TYPES.append("npu")
    try:
        with hooks.patch_is_gpu():
            assert utils.GPU_TYPES.count("npu") == 1
        assert utils.is_gpu("npu")
    finally:
        utils.GPU_TYPES.remove("npu")


def test_there_is_no_stream_without_an_npu():
    with pytest.raises(RuntimeError, match="install torch_npu"):
        hooks.get_current_raw_stream(0)


@pytest.mark.slow
def test_has_triton_works_before_inductor_is_imported_and_with_no_npu():
    code = """
import npu_inductor_hooks as hooks, torch
from torch.utils import _triton
with hooks.patch_has_triton():
    print(_triton.has_triton() == torch.cuda.is_available())
"""
    done = subprocess.run(
        [sys.executable, "-c", code], env=npu_rigs.environment(), capture_output=True, text=True
    )
    assert done.stdout == "True\n", done.stderr


@pytest.mark.slow
def test_a_frozen_cpu_model_compiles_with_the_hooks_on_and_is_cached_apart():
    from torch._dynamo.utils import counters

    def hits():
        torch.compiler.reset()
        counters.clear()
        torch.testing.assert_close(torch.compile(model)(x), model(x))
        return counters["inductor"]["fxgraph_cache_hit"]

    model, x, seen = torch.nn.Linear(5, 3, bias=False).eval(), torch.randn(2, 5), []
    with torch.no_grad():
        with hooks.enable(), config.patch(freezing=True, post_grad_custom_pre_pass=seen.append):
            hits()
        assert seen
        hits()
        with hooks.enable():
            assert [hits(), hits()] == [0, 1]
        with hooks.patch_is_gpu():
            assert hits() == 0
