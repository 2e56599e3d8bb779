import pytest
import torch
from helpers import Net, applied, batch_norm, declined, freeze, randomised, trace
from torch import nn

import inductor_freezing_patterns as ifp

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(("norm", "removed"), [(nn.LayerNorm, 2), (nn.RMSNorm, 1)])
def test_norm_weights_go_into_every_linear(norm, removed):
    net = Net(
        lambda m, x: (m.a(y := m.norm(x)), m.b(y)),
        norm=randomised(norm(6)),
        a=nn.Linear(6, 4),
        b=nn.Linear(6, 5, bias=False),
    )
    before, after, _ = freeze(net, torch.randn(2, 3, 6), fold_norm=True)
    assert before["arithmetic"] - after["arithmetic"] == removed
    assert (applied("fold_norm"), after["linear"]) == (1, 1)


def test_norm_written_out_in_bfloat16():
    def forward(m, x):
        wide = x.float()
        return m.a(m.gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, True) + 1e-6)).to(x.dtype))

    net = Net(forward, gain=torch.rand(8) + 0.5, a=nn.Linear(8, 4)).bfloat16()
    before, after, _ = freeze(net, torch.randn(3, 8).bfloat16(), tolerance=2e-2, fold_norm=True)
    assert (before["mul"], after["mul"]) == (2, 1)


@pytest.mark.parametrize(
    ("function", "shape", "reason"),
    [
        (lambda m, x: m.a(y := m.norm(x)) + y, 4, "users other than"),
        (lambda m, x: m.a(m.norm(x).transpose(0, 1)), 4, "input channels"),
        (lambda m, x: m.a(m.norm(x).relu()), 4, ""),
        (lambda m, x: m.a(m.norm(x)), (4, 4), ""),
    ],
    ids=["residual", "transposed", "activation between", "over two axes"],
)
def test_norm_near_misses(function, shape, reason):
    net = Net(function, norm=randomised(nn.LayerNorm(shape)), a=nn.Linear(4, 4))
    before, after, _ = freeze(net, torch.randn(4, 4), fold_norm=True)
    assert before["arithmetic"] == after["arithmetic"]
    assert reason in declined("fold_norm")


def test_a_large_weight_is_copied_only_on_request():
    net = nn.Sequential(randomised(nn.RMSNorm(512)), nn.Linear(512, 520))
    freeze(net, torch.randn(2, 512))
    assert not applied("fold_norm")
    assert "second copy" in declined("fold_norm")
    freeze(net, torch.randn(2, 512), fold_norm=True)
    assert applied("fold_norm") == 1


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_batch_norm_goes_into_the_next_conv(groups):
    net = nn.Sequential(batch_norm(4), nn.Conv2d(4, 8, 3, stride=2, groups=groups, bias=False))
    assert freeze(net, torch.randn(2, 4, 7, 7)).after["arithmetic"] == 0
    assert applied("fold_batch_norm_forward") == 1


def test_batch_norm_goes_into_the_next_linear():
    net = nn.Sequential(batch_norm(4, nn.BatchNorm1d), nn.Linear(4, 3))
    assert freeze(net, torch.randn(5, 4)).after["arithmetic"] == 0


def test_batch_norm_between_convs_goes_backward():
    net = nn.Sequential(nn.Conv2d(4, 4, 1), batch_norm(4), nn.Conv2d(4, 4, 1))
    freeze(net, torch.randn(2, 4, 3, 3))
    assert (applied("fold_conv"), applied("fold_batch_norm_forward")) == (1, 0)


@pytest.mark.parametrize(
    "make", [lambda: nn.Conv2d(4, 4, 3, padding=(0, 1)), lambda: nn.ConvTranspose2d(4, 4, 3)]
)
def test_padding_keeps_batch_norm_out(make):
    freeze(nn.Sequential(batch_norm(4), make()), torch.randn(2, 4, 5, 5))
    assert not applied("fold_batch_norm_forward")
    assert "padding" in declined("fold_batch_norm_forward")


def test_a_large_mean_is_subtracted_first():
    net = nn.Sequential(batch_norm(4), nn.Conv2d(4, 4, 3))
    net[0].running_mean += 1e5
    x = torch.randn(2, 4, 5, 5) + 1e5
    gm = trace(net, x)
    ifp.freezing_passes(gm, [x])
    got = gm(x)
    # Eager's own float32 kernel cancels here, so the judge is eager in float64.
    torch.testing.assert_close(got, net.double()(x.double()).float(), atol=1e-4, rtol=1e-4)
    assert "mean is too large" in declined("fold_batch_norm_forward")


def heads(x):
    return x.view(2, 5, 2, 4).transpose(1, 2)


def separate(m, x):
    return heads(m.q(x)), heads(m.k(x))


def chunked(m, x):
    return [heads(part) for part in m.qk(x).chunk(2, dim=-1)]


def unbound(m, x):
    return m.qk(x).reshape(2, 5, 2, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)


def interleaved(m, x):
    return m.qk(x).reshape(2, 5, 2, 2, 4).permute(3, 0, 2, 1, 4).unbind(0)


def attention(project, scores):
    parts = {"q": nn.Linear(8, 8), "k": nn.Linear(8, 8), "qk": nn.Linear(8, 16)}
    return Net(lambda m, x: scores(*project(m, x)), **parts), torch.randn(2, 5, 8)


@pytest.mark.parametrize("project", [separate, chunked, unbound])
@pytest.mark.parametrize(
    "scores", [lambda q, k: (q * 0.3) @ k.mT, lambda q, k: q @ k.mT / 3], ids=["before", "after"]
)
def test_attention_scale_goes_into_the_projection(project, scores):
    before, after, _ = freeze(*attention(project, scores))
    assert (before["arithmetic"], after["arithmetic"]) == (1, 0)
    assert applied("fold_attention_scale") == 1


@pytest.mark.parametrize(
    ("project", "scores"),
    [
        (separate, lambda q, k: ((q * 0.3) @ k.mT, q.sin(), k.sin())),
        (separate, lambda q, k: (q.relu() @ k.relu().mT) * 0.3),
        (separate, lambda q, k: q @ q.mT * 0.3),
        (separate, lambda q, k: q @ k.mT + 0.3),
        (interleaved, lambda q, k: (q * 0.3) @ k.mT),
    ],
    ids=["second user", "activation", "squared", "shift", "interleaved columns"],
)
def test_attention_scale_near_misses(project, scores):
    assert freeze(*attention(project, scores)).after["arithmetic"] == 1
