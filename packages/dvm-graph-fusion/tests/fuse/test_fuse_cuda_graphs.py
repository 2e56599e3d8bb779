import copy
import gc

import pytest
import torch
import transformers
from support import assert_same, reasons, sample
from torch import nn

import dvm_graph_fusion as dvm
from dvm_graph_fusion._routes.fuse.replay import cuda_graphs
from dvm_graph_fusion._targets import target_for

pytestmark = pytest.mark.gpu


def twins(dropout=0.0, **options):
    layers = [(nn.Linear(16, 16), nn.LayerNorm(16), nn.Dropout(dropout)) for _ in range(12)]
    model = nn.Sequential(*(layer for block in layers for layer in block)).cuda()
    return dvm.fuse(copy.deepcopy(model), **options), model


def batch(rows=4):
    return sample((rows, 16), device="cuda")


def captures():
    assert "CUDA graph" not in reasons()
    return sum(entry.count for entry in dvm.report().applied if entry.subject == "CUDA graph")


def close(actual, expected):
    assert_same(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_results_are_never_overwritten_and_draws_are_eagers(mode):
    (fused, eager), inputs = twins(0.1), [batch(4 + n % 2) for n in range(16)]
    outcomes = []
    for model in (fused, eager):
        torch.manual_seed(0)
        with mode():
            outcomes.append(([model(x) for x in inputs], torch.rand(3, device="cuda")))
    close(*outcomes)
    assert captures() >= 2


def test_an_unused_draw_on_the_cpu_still_happens():
    _, model = twins()

    def function(x):
        torch.rand(())
        return model(x)

    outcomes = []
    for one in (dvm.fuse(function), function):
        torch.manual_seed(0)
        with torch.no_grad():
            outcomes.append(
                ([one(torch.ones(4, 16, device="cuda")) for _ in range(8)], torch.rand(3))
            )
    close(*outcomes)


def test_autograd_sees_a_captured_write():
    _, model = twins()
    update, state = dvm.fuse(lambda state: state.copy_(model(state))), batch()
    with torch.no_grad():
        for _ in range(6):
            version = state._version
            update(state)
            assert state._version > version
    assert captures()


def test_the_option_turns_them_off_and_large_work_needs_none():
    fused, _ = twins(cuda_graphs=False)
    large = dvm.fuse(lambda x: (x @ x).relu() @ x)
    with torch.no_grad():
        for _ in range(6):
            fused(batch()), large(torch.ones(4096, 4096, device="cuda"))
    assert captures() == 0


def test_weights_may_change_or_move():
    fused, eager = twins()
    with torch.no_grad():
        for number in range(24):
            for model in (fused, eager):
                model[0].weight.mul_(-1)
                if number % 6 == 5:
                    model[3].weight = nn.Parameter(model[3].weight * 2)
            close(fused(x := batch()), eager(x))
    assert captures() >= 2


def test_training_with_several_forwards_before_a_backward():
    fused, eager = twins(0.1)
    for seed in range(8):
        outcomes = []
        for model in (fused, eager):
            torch.manual_seed(seed)
            loss = model(batch()).sin().sum() + model(batch()).cos().sum()
            outcomes.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
        assert_same(*outcomes, rtol=1e-2, atol=1e-3)


def test_a_capture_does_not_wait_and_is_made_again_with_the_builds(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def function(x):
        for _ in range(12):
            x = (x @ x.t() @ x).tanh().erf().sin() * 0.37
        return x

    fused, x = dvm.fuse(function), batch()
    first = [fused(x) for _ in range(3)][-1]
    (capture,) = [one for one in cuda_graphs._captures if one.pending]
    assert captures() == 1 and not all(build.done() for build in capture.pending)
    for build in capture.pending:
        build.result()
    assert torch.equal(fused(x), first) and captures() == 2
    assert any(target_for(x.device).machines.builds.values())


def test_other_streams_and_the_users_own_graph():
    (fused, eager), x = twins(), batch()
    with torch.no_grad():
        for _ in range(4):
            fused(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(4):
                close(fused(x), eager(x))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = fused(x)
        x.neg_()
        graph.replay()
        close(y, eager(x))


def test_their_memory_is_bounded_and_goes_with_the_model(monkeypatch):
    fused, eager = twins()
    with torch.no_grad():
        for _ in range(4):
            fused(batch())
        assert captures() == 1
        monkeypatch.setattr(cuda_graphs, "MEMORY_SHARE", 0)
        for _ in range(6):
            close(fused(x := batch(7)), eager(x))
    assert "too much" in reasons()["CUDA graph"]
    references = cuda_graphs._captures.copy()
    count = len(references)
    del fused
    gc.collect()
    assert len(references) < count


def test_generate_with_a_static_cache_is_captured_and_not_compiled():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=4, vocab_size=99, eos_token_id=None
    )
    eager = transformers.LlamaForCausalLM(config).cuda().eval()
    fused = dvm.fuse(copy.deepcopy(eager))
    for _ in range(3):
        ids = torch.randint(99, (1, 6), device="cuda")
        actual = fused.generate(ids, max_new_tokens=20, cache_implementation="static")
        assert torch.equal(actual, eager.generate(ids, max_new_tokens=20))
    assert captures() >= 1 and not hasattr(fused, "_compiled_call")
