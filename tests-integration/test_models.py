"""A transformer and a CNN against eager, with every installed package on."""

import contextlib

import pytest
import torch
from installed import (
    BACKENDS,
    dvm,
    enabled,
    freezing,
    meta,
    needs,
    random_fusion,
    replays,
    reports,
)
from networks import WARM_CALLS, cnn, inference_step, training_step, transformer
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import FlopCounterMode

ATTENTION_REWRITES = {transformer: ("causal_mask", "grouped_query"), cnn: ()}
FOLDS = {transformer: ("merge_linears",), cnn: ("fold_conv",)}
MATH = torch.nn.attention.SDPBackend.MATH  # The counter has no formula for the fused CPU kernel.

each_network = pytest.mark.parametrize("network", [transformer, cnn])
each_backend = pytest.mark.parametrize(
    "backend",
    [pytest.param(name, marks=[pytest.mark.slow] * (name == "inductor")) for name in BACKENDS],
)


@each_backend
@each_network
def test_training_matches_eager(network, backend):
    model, x = network()
    expected = training_step(model, x)
    model, x = network()
    with (
        enabled(),
        reports(dvm, "cpu: "),
        reports(freezing, *ATTENTION_REWRITES[network]),
        # On the CPU, eager's numbers come from ATen's own kernel, which stock would have replaced.
        reports(random_fusion, "dropout", outcome="declined")
        if backend == "inductor"
        else contextlib.nullcontext(),
    ):
        assert_close(training_step(torch.compile(model, backend=backend), x), expected)


@each_backend
@each_network
def test_inference_matches_eager_before_and_after_new_weights(network, backend):
    model, x = network()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    folds = FOLDS[network] if backend == "inductor" else ()
    with enabled(), reports(dvm, "cpu: "), reports(freezing, *ATTENTION_REWRITES[network], *folds):
        assert_close(inference_step(compiled, x), inference_step(model, x))
        model.load_state_dict(network(seed=1)[0].state_dict())
        assert_close(inference_step(compiled, x), inference_step(model, x))


@needs(dvm)
@each_network
def test_a_fused_model_trains_as_eager_does(network):
    def train(prepare):
        model, x = network()
        prepare(model)
        return [tree_map(torch.clone, training_step(model, x)) for _ in range(WARM_CALLS)]

    expected = train(lambda model: model)
    with enabled(), replays():
        assert_close(train(dvm.fuse), expected)


@needs(dvm)
@each_network
def test_a_fused_model_follows_new_weights_and_packages_that_go_off(network):
    def check():
        with replays():
            for _ in range(WARM_CALLS):
                assert_close(inference_step(fused, x), inference_step(model, x))

    (model, x), fused = network(), dvm.fuse(network()[0])
    with enabled():
        check()
        for each in (model, fused):
            each.load_state_dict(network(seed=1)[0].state_dict())
        check()
    check()


@needs(dvm, meta)
@each_network
def test_a_fused_meta_model_costs_what_it_did(network):
    def cost_of_a_step():
        with meta.measure(model) as cost:
            model(x).sum().backward()
        model.zero_grad()
        return cost.flops, cost.peak_bytes

    with torch.device("meta"):
        model, x = network()
    with enabled():
        expected = cost_of_a_step()
        dvm.fuse(model)
        assert [cost_of_a_step() for _ in range(WARM_CALLS)] == [expected] * WARM_CALLS


@needs(dvm, random_fusion)
@pytest.mark.slow
def test_region_fusion_keeps_the_portable_stream():
    def noisy(x):
        return torch.nn.functional.dropout(x.sin() * 2, 0.5).exp() + torch.rand_like(x)

    def draw(packages):
        torch.compiler.reset()
        torch.manual_seed(0)
        with enabled(packages, {random_fusion: {"stream": "portable"}}):
            return torch.compile(noisy)(torch.linspace(0, 3, 100))

    with reports(dvm, "sin"), reports(random_fusion, "dropout", "rand_like"):
        together = draw([dvm, random_fusion])
    assert_close(together, draw([random_fusion]))


@needs(dvm, random_fusion)
@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_eagers_masks_and_draws_feed_regions(device):
    def noisy(x):
        return (torch.nn.functional.dropout(x.sin(), 0.5).exp() + torch.rand_like(x)).tanh()

    def step(function):
        torch.manual_seed(0)
        x = torch.linspace(0, 3, 100, device=device, requires_grad=True)
        result = function(x)
        return result, torch.autograd.grad(result.sum(), x)

    dvm.report(clear=True)
    with enabled([dvm, random_fusion]):
        assert_close(step(torch.compile(noisy)), step(noisy))
    report = dvm.report()
    regions = [{op.split(".")[-2] for op in region.ops} for region in report.regions]
    assert any({"convert_element_type", "mul", "exp"} <= ops for ops in regions), report
    assert any({"add", "tanh"} <= ops for ops in regions), report
    assert all("inductor_random_fusion" in entry.subject for entry in report.declined), report


@needs(meta)
@each_network
def test_a_meta_model_has_the_real_models_dtype_and_flops(network):
    def step(model, x):
        with torch.autocast(x.device.type, dtype=torch.bfloat16):
            return model(x)

    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(MATH):
        expected = step(*network())
    with torch.device("meta"):
        model, x = network()
    with enabled(options={meta: {"like": "cpu"}}), meta.measure(model) as cost:
        output = step(model, x)
    assert (output.shape, output.dtype) == (expected.shape, expected.dtype)
    assert cost.flops == counter.get_total_flops()


@needs(dvm, meta)
@each_network
def test_a_meta_model_shows_its_regions(network):
    with torch.device("meta"):
        model, x = network()
    with enabled(), reports(dvm, "meta: "):
        output = torch.compile(model, backend="dvm")(x)
        output.sum().backward()
    assert output.is_meta
    assert output.shape == model(x).shape
    assert all(parameter.grad.is_meta for parameter in model.parameters())
