"""A recording guards the settings that choose kernels only if it could depend on them."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from reported import replays, why_not
from support import assert_same
from torch.nn.attention import SDPBackend, sdpa_kernel

import dvm_graph_fusion as dvm

X = torch.linspace(-1, 1, 128).view(1, 2, 8, 8)


@contextlib.contextmanager
def cpu_autocast_dtype(dtype):
    before = torch.get_autocast_dtype("cpu")
    torch.set_autocast_dtype("cpu", dtype)
    try:
        yield
    finally:
        torch.set_autocast_dtype("cpu", before)


def attention(x):
    return F.scaled_dot_product_attention(x, x, x) * 2


def product_under_autocast(x):
    with torch.autocast("cpu"):
        return x @ x


def only_math():
    return sdpa_kernel(SDPBackend.MATH)


def half_for_autocast():
    return cpu_autocast_dtype(torch.float16)


READERS = {
    "autocast's dtype": (lambda x: x.to(torch.get_autocast_dtype("cpu")), half_for_autocast),
    "autocast inside": (product_under_autocast, half_for_autocast),
    "autocast outside": (lambda x: x @ x, lambda: torch.autocast("cpu")),
    "an attention switch": (lambda x: x + torch.backends.cuda.flash_sdp_enabled(), only_math),
    "oneDNN's switch": (
        lambda x: x + torch.backends.mkldnn.enabled,
        lambda: torch.backends.mkldnn.flags(enabled=False),
    ),
}


@pytest.mark.parametrize("name", READERS)
def test_a_setting_that_changes_the_result(name):
    function, changed = READERS[name]
    fused, before = dvm.fuse(function), function(X)
    for _ in range(3):
        assert_same(fused(X), before)
    with changed():
        after = function(X)
        assert after.dtype != before.dtype or not after.equal(before)
        for _ in range(3):
            assert_same(fused(X), after)


def test_the_dtype_of_an_autocast_that_stays_on():
    fused = dvm.fuse(lambda x: x @ x)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert [fused(X).dtype for _ in range(3)] == [dtype] * 3
    assert replays() == 3


def test_attention_follows_its_switches():
    fused = dvm.fuse(attention)
    for _ in range(3):
        fused(X)
    assert replays() == 2
    with only_math():
        assert_same(fused(X), attention(X))
    assert replays() == 2
    assert "sdp_enabled" in why_not()


def test_a_switch_that_the_call_sets_is_set_every_time():
    def function(x):
        torch.backends.cuda.enable_flash_sdp(False)
        return x * 2 + 1

    fused = dvm.fuse(function)
    for _ in range(4):
        with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]):
            fused(X)
            assert not torch.backends.cuda.flash_sdp_enabled()


def test_plain_arithmetic_is_replayed_whatever_the_switches_are():
    fused = dvm.fuse(lambda x: F.linear(x, x[0, 0]).pow(2).mean(-1))
    expected = fused(X)
    with only_math(), half_for_autocast():
        assert_same(fused(X), expected)
    assert replays() == 1
