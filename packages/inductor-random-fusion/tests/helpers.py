import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import inductor_random_fusion as fusion


def rewritten(fn, *inputs, tracing_mode="fake"):
    """The function as a graph that has been through the pass, and runs without a compiler."""
    gm = make_fx(fn, tracing_mode=tracing_mode)(*inputs)
    fusion.replace_random_passes(gm)
    return gm


def our_nodes(gm, name):
    target = getattr(torch.ops.inductor_random_fusion, name).default
    return [node for node in gm.graph.nodes if node.target is target]


def generator_states():
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_available() else []
    return [torch.get_rng_state(), *on_gpu]


def seeded(fn, *inputs, seed=7):
    torch.manual_seed(seed)
    return fn(*inputs)


def assert_identical(actual, expected, **options):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, **options)


def assert_draws_as_eager(candidate, fn, *inputs, seed=7):
    """The same values, and the generators left in the same state."""
    expected = tree_leaves(seeded(fn, *inputs, seed=seed)), generator_states()
    actual = tree_leaves(seeded(candidate, *inputs, seed=seed)), generator_states()
    assert_identical(actual, expected)


def fused_count():
    return sum(entry.count for entry in fusion.report().applied)


def reasons():
    return " | ".join(entry.detail for entry in fusion.report().declined)
