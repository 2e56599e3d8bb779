"""A second process gets cached graphs, but only those made with its packages and options."""

import pytest
import torch
from installed import BACKENDS, PACKAGES, dvm, enabled, freezing, meta, random_fusion
from networks import DROPOUT, causal_attention, cnn, inference_step
from torch._dynamo.utils import counters
from torch.testing import assert_close

pytestmark = pytest.mark.slow

OTHER_OPTIONS = {
    dvm: {"deny": "tanh"},
    random_fusion: {"stream": "portable"},
    freezing: {"grouped_query": False},
}


def attend(query, key):
    return torch.nn.functional.dropout(causal_attention(query, key, key).tanh() * 2 + 1, DROPOUT)


def seeded(function):
    torch.manual_seed(0)
    return function(torch.randn(1, 2, 4, 8), torch.randn(1, 1, 4, 8))


def compile_with(packages, options=None, backend="inductor"):
    """Whether a graph cache served it, and whether the result is eager's."""
    torch.compiler.reset()
    counters.clear()
    with enabled(packages, options):
        result = seeded(torch.compile(attend, backend=backend))
    hits = counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]
    return "hit" if any(hits) else "miss", torch.allclose(result, seeded(attend), atol=1e-6)


def run_frozen(seed):
    model, x = cnn(seed)
    with enabled():
        assert_close(inference_step(torch.compile(model), x), inference_step(model, x))


def second_process():
    for backend in BACKENDS:
        assert compile_with(PACKAGES[::-1], backend=backend) == ("hit", True), backend
    for package in PACKAGES:
        others = [other for other in PACKAGES if other is not package]
        # The meta patches change nothing on real devices, so the same graph serves.
        outcome = "hit" if package is meta else "miss"
        assert compile_with(others) == (outcome, package is not random_fusion), package
        if package in OTHER_OPTIONS:
            options = {package: OTHER_OPTIONS[package]}
            assert compile_with(PACKAGES, options) == ("miss", package is not random_fusion), (
                package
            )
    if dvm:
        assert compile_with(PACKAGES, {dvm: OTHER_OPTIONS[dvm]}, "dvm") == ("miss", True)
    if freezing:
        run_frozen(seed=3)


def test_a_second_process_hits_only_its_own_graphs(processes):
    for backend in BACKENDS:
        assert compile_with(PACKAGES, backend=backend) == ("miss", True)
    if freezing:
        run_frozen(seed=2)
    processes.submit(second_process).result()
