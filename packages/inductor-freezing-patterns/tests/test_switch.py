from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import Net, applied, assert_matches, declined
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config

import inductor_freezing_patterns as ifp
from inductor_freezing_patterns._compat.lookup import HOOKS


def hooks():
    return [hook.get() for hook in HOOKS if hook.name != "try_get"]


def scaled_linear():
    return Net(lambda m, x: m.a(x) * 2, a=nn.Linear(4, 12)), torch.randn(3, 4)


def test_public_names():
    assert sorted(ifp.__all__) == [name for name in dir(ifp) if not name.startswith("_")]


def test_enabling_nests_and_leaves_pytorch_as_it_was():
    before = hooks()
    with pytest.raises(KeyError), ifp.enable():
        with ifp.enable(merge_convs=False):
            assert hooks() != before
        assert ifp.is_enabled()
        raise KeyError
    assert hooks() == before
    assert not (ifp.is_enabled() or config.freezing)


def test_unknown_options_list_the_valid_ones():
    with pytest.raises(TypeError, match="merge_linears"):
        ifp.enable(merge=True)
    with pytest.raises(ValueError, match="True, False, None"):
        ifp.enable(merge_linears="yes")
    assert not ifp.is_enabled()


def test_a_missing_hook_is_named_and_nothing_is_applied(monkeypatch):
    before = hooks()
    with monkeypatch.context() as patch:
        patch.delattr("torch._inductor.freezing.constant_fold")
        with pytest.raises(RuntimeError, match=r"constant_fold.*2\.11 to 2\.16"):
            ifp.enable()
    assert hooks() == before


def test_other_backends_keep_their_weights_as_inputs():
    net, x = scaled_linear()
    inputs = []
    with ifp.enable(), torch.no_grad():
        torch.compile(net, backend=lambda gm, example: inputs.extend(example) or gm)(x)
    assert len(inputs) == 3


@pytest.mark.slow
def test_freezing_reaches_another_thread_and_the_users_pass_still_runs():
    net, x = scaled_linear()
    graphs = []
    compiled = torch.compile(net, options={"post_grad_custom_pre_pass": graphs.append})
    with ifp.enable(), ThreadPoolExecutor(1) as pool:
        assert_matches(pool.submit(torch.no_grad()(compiled), x).result(), net(x))
    assert applied("fold_linear") == len(graphs) == 1


@pytest.mark.slow
def test_one_compile_can_opt_out():
    net, x = scaled_linear()
    with ifp.enable(), torch.no_grad():
        assert_matches(torch.compile(net, options={"freezing": False})(x), net(x))
    assert not applied("freezing")


@pytest.mark.slow
def test_a_cached_graph_gets_the_new_models_weights(device):
    with ifp.enable(), torch.no_grad(), config.patch({"cpp.weight_prepack": False}):
        for _ in range(2):
            torch.compiler.reset()
            counters.clear()
            net, x = scaled_linear()
            compiled = torch.compile(net)
            assert_matches(compiled(x), net(x))
        net.a.bias.add_(1)
        assert_matches(compiled(x), net(x))
    assert counters["inductor"]["fxgraph_cache_hit"] == applied("weight refresh") == 1


@pytest.mark.slow
def test_fsdp_weights_are_not_frozen():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    net, x = scaled_linear()
    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        fully_shard(net, mesh=init_device_mesh("cpu", (1,)), reshard_after_forward=True)
        with ifp.enable(), torch.no_grad():
            compiled = torch.compile(net)
            first = compiled(x)
            for parameter in net.parameters():
                parameter.mul_(2)
            assert_matches(compiled(x), first * 2)
    finally:
        torch.distributed.destroy_process_group()
    assert not applied("freezing")
    assert "FSDP" in declined("freezing")
