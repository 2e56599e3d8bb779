import concurrent.futures
import contextlib

import pytest
import torch
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor import codecache, pattern_matcher
from torch.utils._dtype_abbrs import dtype_abbrs

import torch_meta_patches as patches
from torch_meta_patches._shared.patching import MissingHookError

CONTEXTS = [
    "assume_unknown_values", "behave_like_device", "enable", "patch_dtype_abbrs",
    "patch_dtype_to_type", "patch_fallback_node_due_to_unsupported_type", "patch_torch",
    "prepare_freezing", "specialize_float", "support_autocast_for_meta", "track_known_values",
]  # fmt: skip


def torch_state():
    owners = [
        torch, torch._C, torch.Tensor, torch.autocast, torch._prims_common, pattern_matcher,
        codecache.FxGraphHashDetails, torch._dynamo.trace_rules, torch.utils._foreach_utils,
    ]  # fmt: skip
    ops = ["add.Tensor", "mm", "nonzero", "dropout", "scaled_dot_product_attention"]
    tables = [torch._C._dispatch_dump(f"aten::{op}") for op in ops]
    config = torch._dynamo.config
    return (
        [
            {name: id(value) for name, value in vars(owner).items() if callable(value)}
            for owner in owners
        ],
        tables,
        dict(dtype_abbrs),
        (config.specialize_float, config.prepare_freezing, torch.get_autocast_dtype("ipu")),
        str(torch._C._dispatch_tls_local_include_set()),
    )


def meta_product_dtype():
    with torch.autocast("meta", torch.bfloat16):
        x = torch.ones(2, 2, device="meta")
        assert x.sum().item() == 4
        return (x @ x).softmax(0).dtype


@pytest.mark.parametrize("name", CONTEXTS)
def test_each_patch_nests_and_is_undone_after_an_exception(name):
    before, patch = torch_state(), getattr(patches, name)
    with contextlib.suppress(ZeroDivisionError), patch():
        during = torch_state()
        with patch():
            pass
        assert before != during == torch_state()
        raise ZeroDivisionError
    assert torch_state() == before


def test_overlapping_threads_keep_their_own_options():
    before = torch_state()
    with (
        concurrent.futures.ThreadPoolExecutor(1) as first,
        concurrent.futures.ThreadPoolExecutor(1) as second,
    ):
        first_handle = first.submit(patches.enable, like="cpu").result()
        second_handle = second.submit(patches.enable, like="cuda").result()
        assert first.submit(meta_product_dtype).result() == torch.bfloat16
        first.submit(first_handle.disable).result()
        assert second.submit(meta_product_dtype).result() == torch.float32
        assert meta_product_dtype() == torch.float32  # This thread never enabled anything.
        second_handle.disable()
    assert torch_state() == before


def test_disable_undoes_every_enable():
    before = torch_state()
    patches.enable()
    patches.enable(like="cpu")
    assert patches.is_enabled()
    patches.disable()
    assert not patches.is_enabled() and torch_state() == before
    with pytest.raises(RuntimeError, match="meta"):
        torch.ones(1, device="meta").item()


def test_the_python_dispatcher_forgets_our_kernels():
    with enable_python_dispatcher():
        with patches.enable():
            torch.rand_like(torch.empty(2, device="meta"))
        assert torch.rand_like(torch.empty(2, device="meta")).shape == (2,)


def test_a_missing_hook_leaves_nothing_half_applied(monkeypatch):
    monkeypatch.delattr(pattern_matcher, "fallback_node_due_to_unsupported_type")
    before = torch_state()
    with pytest.raises(MissingHookError, match=r"fallback_node_due.*2\.11"):
        patches.enable()
    assert torch_state() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cpu"}, "valid options.*like"),
        ({"like": "tpu"}, "'cuda', 'cpu'"),
        ({"assume": "zero"}, "'balanced', 'nonzero'"),
        ({"max_known_elements": -1}, "whole number"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        patches.enable(**options)


def test_real_devices_give_the_same_bits():
    def results():
        torch.manual_seed(0)
        layer, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), torch.randn(1, 3, 8)
        with torch.autocast("cpu"):
            layer(x).square().sum().backward()
        with torch.no_grad():
            return layer.eval()(x), layer.linear1.weight.grad, torch.tensor([0, 1, 0, 1]).nonzero()

    expected = results()
    with patches.patch_torch():
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_still_compiles(patched):
    def scripted(x: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", enabled=False):
            return x if torch.is_autocast_enabled() else x + torch.tensor([1.0])

    assert torch.jit.script(scripted)(torch.ones(1)).item() == 2
