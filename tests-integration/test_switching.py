"""Switching packages on and off leaves PyTorch as it was, and the user's passes running."""

import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from installed import PACKAGES, dvm, enabled, npu_hooks, random_fusion, reports
from torch._inductor import compile_fx, config, utils
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch_state import changes_since, snapshot

PASS_OPTIONS = (
    "joint_custom_pre_pass",
    "joint_custom_post_pass",
    "post_grad_custom_pre_pass",
    "post_grad_custom_post_pass",
)


@pytest.fixture
def stock():
    with enabled():  # Imports what the packages import late.
        pass
    return snapshot()


def shuffled(seed):
    return random.Random(seed).sample(PACKAGES, len(PACKAGES))


def test_each_package_changes_something_and_undoes_it(stock):
    for package in PACKAGES:
        with package.enable():
            assert changes_since(stock)
        assert not changes_since(stock)


def test_any_order_restores_torch(stock):
    for seed in range(2 * len(PACKAGES)):
        for package in shuffled(seed):
            package.enable()
        still_on = set(PACKAGES)
        for package in shuffled(seed + 100):
            package.disable()
            still_on.remove(package)
            assert {other for other in PACKAGES if other.is_enabled()} == still_on
        assert not changes_since(stock)


def test_a_failed_compile_restores_torch(stock):
    def refuse(graph):
        raise ZeroDivisionError("from the user's pass")

    with pytest.raises(Exception, match="from the user's pass"), enabled():
        torch.compile(torch.sin, options={"joint_custom_post_pass": refuse})(torch.ones(3))
    assert not any(package.is_enabled() for package in PACKAGES)
    # PyTorch patches some of its own functions at a first compile.
    assert not [name for name, now in changes_since(stock).items() if not is_torchs(now)]


def is_torchs(function):
    return "/torch/" in getattr(getattr(function, "__code__", None), "co_filename", "")


def wrappers_of_compile_fx():
    function, count = compile_fx.compile_fx, 0
    while function := getattr(function, "__wrapped__", None):
        count += 1
    return count


def test_two_threads_lose_no_patch_and_leave_none(stock):
    with enabled():
        expected = wrappers_of_compile_fx()
    together = threading.Barrier(2, timeout=60)

    def switch(packages):
        seen = set()
        for _ in range(5):
            together.wait()
            with enabled(packages):
                together.wait()
                seen.add(wrappers_of_compile_fx())
                together.wait()
        return seen

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            seen = list(pool.map(switch, (PACKAGES, PACKAGES[::-1])))
    finally:
        sys.setswitchinterval(interval)
    assert seen == [{expected}] * 2
    assert not changes_since(stock)


class Spy(CustomGraphPass):
    def __init__(self, name):
        self.name, self.calls = name, []

    def __call__(self, graph):
        ops = {node.target for node in graph.nodes}
        self.calls.append((torch.ops.aten.sin.default in ops, utils.is_gpu("npu")))

    def uuid(self):
        return self.name


@pytest.mark.parametrize("given_by", ["config", "options"])
def test_the_users_passes_run_first_in_another_thread(given_by):
    spies = {option: Spy(given_by + option) for option in PASS_OPTIONS}

    def noisy(x):
        return x.sin() * x + (torch.rand_like(x) if random_fusion else 1)

    def run(function):
        torch.manual_seed(0)
        with config.patch(spies if given_by == "config" else {}):
            return function(torch.arange(8.0))

    compiled = torch.compile(noisy, options=spies if given_by == "options" else None)
    with enabled(), reports(dvm, "sin"), ThreadPoolExecutor(1) as pool:
        torch.testing.assert_close(pool.submit(run, compiled).result(), run(noisy))
    for spy in spies.values():
        assert spy.calls == [(True, bool(npu_hooks))]
