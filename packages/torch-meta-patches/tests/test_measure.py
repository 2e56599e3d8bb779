import pytest
import torch
import torch.nn.functional as F
from cuda_cases import STEPS
from predict_memory import predicted_peak
from torch import nn

from torch_meta_patches import enable, measure

MIB = 2**20


def ones(*shape, **options):
    return torch.ones(shape, device="meta", **options)


def two_layers(device="meta"):
    layers = nn.Linear(100, 200, bias=False), nn.Linear(200, 50, bias=False)
    return nn.Sequential(*layers).to(device)


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_by_hand(device, mode):
    model, x = two_layers(device), torch.ones(10, 100, device=device)
    with mode(), measure(model) as cost:
        model(x)
    assert cost.flops == 2 * 10 * 30_000
    assert (cost.at_peak.weights, cost.at_peak.activations) == (4 * 30_000, 4 * 10 * 350)
    assert cost.peak_bytes == 4 * 33_500 == cost.by_module[""].at_peak.total
    assert cost.by_module["1"].at_peak.total == 4 * (10_000 + 500)


def test_training_by_kind_and_module():
    model = two_layers()
    with measure(model) as cost:
        model(ones(1, 100)).sum().backward()
        torch.optim.AdamW(model.parameters()).step()
    peak = cost.at_peak
    assert (peak.weights, peak.gradients, peak.optimizer) == (120_000, 120_000, 240_000)
    assert peak.activations == 120_000  # On CUDA, AdamW takes every square root at once.
    flops = {name: module.flops for name, module in cost.by_module.items()}
    assert flops == {"": 140_000, "0": 2 * 40_000, "1": 3 * 20_000}
    assert "gradients" in repr(cost)


def test_tied_weights_and_buffers_count_once():
    model = nn.Sequential(nn.Linear(10, 10, bias=False), nn.Linear(10, 10, bias=False)).to("meta")
    model[1].weight = model[0].weight
    model.register_buffer("table", ones(7))
    with measure(model) as cost:
        pass
    assert (cost.peak_bytes, cost.flops) == (4 * 107, 0)


def test_a_functional_call_under_a_transform():
    model = two_layers()

    def loss(weights):
        return torch.func.functional_call(model, weights, ones(1, 100)).sum()

    with measure(model) as cost:
        torch.func.grad(loss)(dict(model.named_parameters()))
    assert (cost.flops, cost.at_peak.weights) == (140_000, 120_000)


def test_a_lazy_module():
    model = nn.LazyLinear(3, device="meta")
    with measure(model) as cost:
        model(ones(2, 4))
    assert cost.at_peak.weights == 4 * 15


def test_a_compiled_model_is_counted():
    model = two_layers()
    with measure(model) as cost:
        torch.compile(model, backend="aot_eager", fullgraph=True)(ones(10, 100))
    assert cost.flops == 2 * 10 * 30_000


@pytest.mark.parametrize("like", ["cuda", "cpu"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("key_heads", [8, 2])
def test_fused_attention(like, mode, key_heads):
    query = ones(1, 8, 2048, 64, dtype=torch.bfloat16, requires_grad=True)
    key = ones(1, key_heads, 2048, 64, dtype=torch.bfloat16)
    with enable(like=like), mode(), measure(nn.Identity()) as cost:
        F.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True)
    assert cost.flops == 8_589_934_592
    assert 2 * MIB <= cost.peak_bytes - query.nbytes - key.nbytes < 2.07 * MIB


def test_grouped_mm_flops():
    rows, weights = ones(8, 16, requires_grad=True), ones(2, 16, 32, requires_grad=True)
    with measure(nn.Identity()) as cost:
        output = torch._grouped_mm(rows, weights, torch.tensor([4, 8], device="meta").int())
        assert cost.flops == 8192
        output.backward(torch.ones_like(output))
    assert cost.flops == 3 * 8192


@pytest.mark.parametrize(
    "name",
    [
        n if n.startswith("plain inference") else pytest.param(n, marks=pytest.mark.slow)
        for n in STEPS
    ],
)
def test_peaks_are_within_five_percent_of_a_real_gpu(recording, attention_as_recorded, name):
    assert predicted_peak(name) == pytest.approx(recording["peaks"][name], rel=0.05)


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_a_storage_that_is_resized(device):
    with measure(nn.Identity()) as cost:
        first = torch.empty(1000, device=device)
        first.untyped_storage().resize_(0)
        second = torch.empty(500, device=device)
        assert cost.peak_bytes == 4000
        first.untyped_storage().resize_(4000)
        assert cost.peak_bytes == 6000
        del first
        second.resize_(600)
    assert [memory.total for memory in cost.timeline[-2:]] == [6000, 2000 + 2400]
    assert cost.timeline[2].total < 4001 and cost.timeline[3].total == 2000


def test_what_no_op_touches_can_be_included():
    model, average = two_layers(), two_layers()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    model(ones(1, 100)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    with measure(model) as cost:
        cost.include(optimizer, [average, {"cache": [ones(5)]}], model)
        with pytest.raises(TypeError, match="cannot include a str"):
            cost.include("optimizer")
    assert (cost.at_peak.weights, cost.at_peak.optimizer) == (240_000, 240_000)
    assert cost.at_peak.activations == 20
    assert cost.by_module["1"].at_peak.optimizer == 80_000
    with pytest.raises(RuntimeError, match="inside the block"):
        cost.include(optimizer)


@pytest.mark.filterwarnings("ignore::torch_meta_patches.AssumedValueWarning")
@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_scaler_takes_its_steps(fused):
    model, scaler = two_layers(), torch.amp.GradScaler("meta", init_scale=4, growth_interval=2)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    with measure(model) as cost:
        for _ in range(2):
            scaler.scale(model(ones(1, 100)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 8
    assert cost.at_peak.optimizer == pytest.approx(240_000, abs=8)


@pytest.mark.parametrize("groups", [1, 2, 8])
@pytest.mark.parametrize("layer", [nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("gradients", [1, 2])
def test_each_gradient_of_a_convolution_costs_a_forward_pass(layer, groups, gradients):
    model = layer(8, 16, 3, stride=2, groups=groups, device="meta")
    image = ones(2, 8, *[11] * len(model.kernel_size), requires_grad=gradients == 2)
    with measure(model) as cost:
        output = model(image)
        forward = cost.flops
        output.sum().backward()
    assert cost.flops == (1 + gradients) * forward > 0


@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: torch._int_mm(a.char(), b.char()),
        lambda a, b: torch._weight_int8pack_mm(a, b.t().char(), ones(16)),
        lambda a, b: ones(32, 16).addmm_(a, b),
        lambda a, b: torch._addmm_activation(ones(16), a, b),
        lambda a, b: ones(1, 32, 16).baddbmm_(a[None], b[None]),
        lambda a, b: torch.addbmm(ones(32, 16), a[None], b[None]),
    ],
)
def test_every_form_of_product_is_counted(product):
    with measure(nn.Identity()) as cost:
        product(ones(32, 8), ones(8, 16))
    assert cost.flops == 2 * 32 * 8 * 16
