import functools

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_draws_as_eager, assert_identical, fused_count, generator_states, seeded
from torch.utils.checkpoint import checkpoint

import inductor_random_fusion as fusion

pytestmark = pytest.mark.slow


def value_and_gradient(fn, x):
    x = x.detach().requires_grad_()
    y = fn(x)
    return y.detach(), torch.autograd.grad(y.sum(), x)[0]


def three_masks(x):
    torch.rand(3, device=x.device)
    x = F.dropout(x, 0.5)
    x = x * torch.poisson(torch.full_like(x, 3.0))
    return F.dropout(x, 0.75)


def checkpointed(x):
    x = checkpoint(three_masks, x, use_reentrant=False)
    return checkpoint(F.dropout, x, use_reentrant=False)


@pytest.mark.parametrize(
    ("fn", "budget"),
    [(three_masks, 0.0), (three_masks, 0.01), (checkpointed, 1.0), (checkpointed, 0.0)],
)
def test_backward_uses_the_forward_draws(device, stream, fn, budget):
    x = torch.ones(4096, device=device)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        compiled = torch.compile(fn, fullgraph=True)
        y = compiled(x.requires_grad_())
        states = generator_states()
        y.sum().backward()
    assert 0 < y.count_nonzero() < 2048
    assert_identical(x.grad, y.detach())
    assert_identical(generator_states(), states)
    if stream == "eager":
        steps = (functools.partial(value_and_gradient, f) for f in (compiled, fn))
        assert_draws_as_eager(*steps, x)


def test_backward_draws_the_mask_again(device, stream):
    saved = []
    if (device, stream) == ("cpu", "eager"):  # ATen's draws are repeated only in a checkpoint.
        compiled = torch.compile(lambda x: checkpoint(F.dropout, x, use_reentrant=False))
    else:
        compiled = torch.compile(lambda x: F.dropout(x))
    x = torch.ones(4096, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = compiled(x)
    fusion.disable()  # The backward graph is compiled after this.
    y.sum().backward()
    assert_identical(x.grad, y.detach())
    assert saved and not any(t.shape == x.shape for t in saved)


def test_draws_made_by_backward_stay_there(device):
    class NoisyGradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + torch.rand_like(x)

        @staticmethod
        def backward(ctx, grad):
            return grad * torch.rand(grad.shape, device=grad.device)

    def step(fn, x):
        y = fn(x)
        between = torch.rand(3, device=device)
        return y, between, torch.autograd.grad(y.sum(), x)

    def fn(x):
        return NoisyGradient.apply(x)

    x = torch.ones(40, device=device, requires_grad=True)
    with fusion.enable():
        compiled = torch.compile(fn, fullgraph=True)
        assert_draws_as_eager(functools.partial(step, compiled), functools.partial(step, fn), x)


def test_dropout_gradient_is_eagers_in_bfloat16(device):
    def fn(x):
        return F.dropout(x, 0.1) * weight

    weight = torch.randn(512, device=device).bfloat16()
    x = torch.ones_like(weight)
    with fusion.enable():
        gradients = [seeded(value_and_gradient, f, x)[1] for f in (torch.compile(fn), fn)]
    assert_identical(*gradients)


def test_restoring_the_state_resumes_the_run(device, stream):
    compiled, x = torch.compile(lambda x: F.dropout(x, 0.5)), torch.ones(4096, device=device)
    module = torch.cuda if device == "cuda" else torch
    compiled(x)
    state = module.get_rng_state()
    steps = [compiled(x) for _ in range(2)]
    torch.manual_seed(99)
    module.set_rng_state(state)
    assert_identical([compiled(x) for _ in range(2)], steps)
    assert not torch.equal(*steps)


def noisy(x):
    return F.dropout(x, 0.5) + torch.rand_like(x)


@pytest.mark.gpu
def test_inductors_cuda_graphs_draw_anew(stream):
    x = torch.ones(2**21, device="cuda")
    graphed = torch.compile(lambda x: noisy(x), mode="reduce-overhead")
    plain = noisy if stream == "eager" else torch.compile(noisy)

    def step(fn):
        torch.compiler.cudagraph_mark_step_begin()
        return [result.clone() for result in value_and_gradient(fn, x)]

    def five_steps(fn):
        return [step(fn) for _ in range(5)]

    counters = torch._dynamo.utils.counters["inductor"]
    skips = counters["cudagraph_skips"]
    for seed in (1, 2):
        assert_draws_as_eager(lambda: five_steps(graphed), lambda: five_steps(plain), seed=seed)
    assert counters["cudagraph_skips"] == skips
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


@pytest.mark.gpu
def test_a_captured_call_draws_anew(stream):
    compiled, x = torch.compile(noisy), torch.ones(5000, device="cuda")
    compiled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = torch.rand_like(x), compiled(x)

    def replays():
        return [(graph.replay(), [output.clone() for output in outputs])[1] for _ in range(3)]

    assert_draws_as_eager(replays, lambda: [[torch.rand_like(x), compiled(x)] for _ in range(3)])


@pytest.mark.gpu
@pytest.mark.parametrize("in_checkpoint", [False, True])
def test_fused_attention_keeps_its_place_in_the_order(in_checkpoint):
    def block(x):
        q = F.dropout(x, 0.5)
        return F.dropout(F.scaled_dot_product_attention(q, q, q, dropout_p=0.3), 0.5)

    def fn(x):
        return checkpoint(block, x, use_reentrant=False) if in_checkpoint else block(x)

    x = torch.randn(2, 4, 128, 64, device="cuda") * 0.3
    expected, states = seeded(value_and_gradient, fn, x), generator_states()
    with fusion.enable():
        torch.testing.assert_close(seeded(value_and_gradient, torch.compile(fn), x), expected)
    assert_identical(generator_states(), states)
    assert fused_count() == 2


def gpt2_losses(device, prepare):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        n_layer=1, n_embd=64, n_head=2, n_positions=32, vocab_size=96, use_cache=False
    )
    torch.compiler.reset()
    torch.manual_seed(3)
    model = transformers.GPT2LMHeadModel(config).to(device).train()
    tokens = torch.randint(96, (4, 32), device=device)
    forward, optimizer = prepare(model), torch.optim.SGD(model.parameters(), lr=0.3)
    history = []
    for _ in range(5):
        logits = forward(tokens).logits
        history.append(F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()))
        optimizer.zero_grad()
        history[-1].backward()
        optimizer.step()
    return torch.stack(history).detach()


@pytest.mark.parametrize("enabled", [True, False], ids=["ours", "stock"])
def test_gpt2_follows_eagers_loss_where_stock_does_not(device, enabled):
    if enabled:
        fusion.enable()
    losses = gpt2_losses(device, torch.compile)
    gap = float((losses - gpt2_losses(device, lambda model: model)).abs().max())
    print(f"largest gap to eager's loss: {gap:.1e}")
    assert gap < 5e-6 if enabled else gap > 1e-3
