"""PyTorch's own op samples against eager. ``--all-samples`` runs them all; by default, a slice."""

import collections
import itertools
import math

import pytest
import shape_op_examples
import torch
import write_op_examples
from support import DEVICES, DTYPES, Fused
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import dvm_graph_fusion as dvm

pytest.importorskip("expecttest")  # the database needs it
from torch.testing._internal.common_methods_invocations import op_db

pytestmark = pytest.mark.slow

NAMES = """
add sub rsub mul div true_divide floor_divide remainder pow __rpow__ square eq ne lt le gt ge
maximum minimum clamp clamp_min clamp_max where masked_fill neg abs sign sgn sqrt rsqrt reciprocal
exp expm1 log log1p isfinite isinf isnan tanh sigmoid erf sin cos floor ceil trunc round lerp
addcmul addcdiv logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor
bitwise_not float half bfloat16 int long bool clone sum mean amax amin max min any all var
var_mean std linalg.vector_norm softmax log_softmax _softmax_backward_data
torch.ops.aten._safe_softmax.default native_layer_norm native_dropout_backward cat stack
constant_pad_nd slice_scatter mm bmm addmm nn.functional.relu nn.functional.gelu
nn.functional.silu nn.functional.leaky_relu nn.functional.hardtanh nn.functional.layer_norm
nn.functional.rms_norm nn.functional.group_norm nn.functional.nll_loss
nn.functional.max_pool2d nn.functional.embedding index_select gather index_copy index_put
""".split()  # noqa: SIM905
NAMES += [*shape_op_examples.OPINFO_NAMES, *write_op_examples.OPINFO_NAMES]
OTHER_VARIANTS = (
    "reduction_with_dim",
    "with_dtype",
    "decimals_0",
    "decimals_3",
    "decimals_neg_3",
    "complex",
)
OPS = [op for op in op_db if op.name in NAMES and op.variant_test_name not in OTHER_VARIANTS]

# Why a sample may stay with ATen. docs/testing.md explains each.
EXCEPTIONS = (
    "an empty tensor",
    "dtype ",
    "a number outside the range",
    "eager rounds the steps of a 16-bit rounded division",
    "an integer power",
    "arithmetic on a bool",
    "an operand that is not a float",
    "a norm other than 1 or 2",
    "a loss with class weights",
    "padding that is negative",
    "a step other than 1",
    "a result that is not dense",
    "an alpha of zero",
    "a scaled 16-bit product",
    "its indices are used",
    "a window ",
    "an index into a single number",
    "several indices at once",
    "a write that adds",
    "its region would have no tensor input",
    *shape_op_examples.EXCEPTIONS,
    *write_op_examples.EXCEPTIONS,
)
# Given an infinity, eager's running mean and folded weights give NaN where the formula does not.
INFINITY_FOR_NAN = ("var_mean", "native_layer_norm", "nn.functional.group_norm")
QUICK_SAMPLES = 3


def test_every_name_is_in_the_database():
    assert {op.name for op in OPS} == set(NAMES)


@pytest.fixture(scope="module")
def tally(request):
    counts = collections.Counter()
    yield counts
    reporter = request.config.pluginmanager.get_plugin("terminalreporter")
    with request.config.pluginmanager.get_plugin("capturemanager").global_and_fixture_disabled():
        for outcome, count in counts.most_common():
            reporter.write_line(f"OpInfo samples: {count} {outcome}")


def with_extremes(tensor):
    if not tensor.is_floating_point() or not tensor.numel():
        return tensor
    extremes = torch.tensor([math.inf, -math.inf, math.nan, 0.0, -0.0]).to(tensor)
    chosen = extremes[torch.randint(len(extremes), tensor.shape)]
    return torch.where((torch.rand(tensor.shape) < 0.2).to(tensor.device), chosen, tensor)


def cases(op, device, dtype, everything):
    samples = list(op.sample_inputs(device, dtype))
    if not everything:
        samples = samples[:: -max(1, len(samples) // QUICK_SAMPLES)][:QUICK_SAMPLES]
    variants = (lambda s: s, lambda s: s.noncontiguous(), lambda s: s)
    for (number, sample), variant in itertools.product(enumerate(samples), range(3)):
        if everything or number % 3 == variant:
            changed = variants[variant](sample)
            call = ((changed.input, *changed.args), changed.kwargs)
            yield tree_map_only(torch.Tensor, with_extremes, call) if variant == 2 else call


def is_acceptable(ours, eager, precise):
    """Each element matches eager; or is at least as near as eager to the float64 result."""
    if not eager.is_floating_point():
        return ours == eager
    rtol, atol = torch.testing._comparison.default_tolerances(eager)
    matches = torch.isclose(ours, eager, rtol, atol, equal_nan=True)
    if matches.all():
        return matches
    truth = precise()
    nearer = (ours.double() - truth).abs() <= (eager.double() - truth).abs()
    return matches | nearer | torch.isclose(ours, truth.to(ours.dtype), rtol, atol, equal_nan=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_samples(op, device, request, tally):
    everything = request.config.getoption("--all-samples")
    dtypes = [dtype for dtype in DTYPES if op.supports_dtype(dtype, device)]
    fused_count = 0
    for dtype in dtypes if everything else dtypes[::2]:
        for call in cases(op, device, dtype, everything):
            outcome = run_sample(op, call)
            tally[f"on {device}: {outcome}"] += 1
            fused_count += outcome == "fused"
    # The slice may have held only samples that stay with ATen.
    every_outcome = (run_sample(op, call) for call in cases(op, device, dtypes[0], True))
    assert fused_count or "fused" in every_outcome


def assert_refused(function, tensors):
    """While tracing, or at the call."""
    with pytest.raises(Exception) as refusal:
        Fused(function, *tensors, functional=False)(*tensors)
    assert "a rule of dvm" not in str(refusal.value)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "op", [op for op in OPS if op.error_inputs_func], ids=lambda op: op.full_name
)
def test_error_inputs(op, device, tally):
    for error in op.error_inputs(device):
        sample = error.sample_input
        function, tensors = as_function(op, ((sample.input, *sample.args), sample.kwargs))
        try:
            function(*tensors)
        except error.error_type:
            assert_refused(function, tensors)
            tally[f"on {device}: an error input, refused"] += 1
        else:
            tally[f"on {device}: an error input that eager takes"] += 1


def as_function(op, call):
    """A function of the call's tensors alone, and those."""
    leaves, structure = tree_flatten(call)
    places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    tensors = [leaves[n] for n in places]

    def function(*given):
        values = dict(enumerate(leaves)) | dict(zip(places, given, strict=True))
        args, kwargs = tree_unflatten(values.values(), structure)
        result = op(*args, **kwargs)
        # A product is fused only with what follows it.
        return -result if op.name in ("mm", "bmm", "addmm") else result

    return function, tensors


def run_sample(op, call):
    function, tensors = as_function(op, call)
    try:
        expected = tree_leaves(function(*tensors))
    except (RuntimeError, ZeroDivisionError):
        assert_refused(function, tensors)
        return "refused by eager"
    fused = Fused(function, *tensors)
    actual = tree_leaves(fused(*tensors))
    for number, (ours, eager) in enumerate(zip(actual, expected, strict=True)):

        def precise(number=number):
            doubles = [t.double() if t.is_floating_point() else t for t in tensors]
            if op.name == "_softmax_backward_data":  # its last argument must match them
                return op(*doubles, call[0][2], torch.float64)
            return tree_leaves(function(*doubles))[number].double()

        assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype), call
        good = is_acceptable(ours, eager, precise)
        if op.name in INFINITY_FOR_NAN:
            good |= eager.isnan() & ours.isinf()
        if op.name == "nn.functional.rms_norm" and eager.is_cuda:
            # Given an infinity, eager's kernel for unaligned rows gives NaN, and its others zero.
            on_cpu = function(*(tensor.cpu() for tensor in tensors)).to(eager.device)
            good |= eager.isnan() & (ours == on_cpu)
        assert good.all(), f"{ours[~good][:5]} for {eager[~good][:5]} from {call}"

    for name, reason in fused.declined:
        if name == "aten.nll_loss2d_forward.default":
            return "left to ATen: a loss over more than two dims"
        if name == "aten.embedding_renorm.default":
            return "left to ATen: an embedding's max_norm"
        for exception in EXCEPTIONS:
            if reason.startswith(exception):
                return f"left to ATen: {exception.strip()}"
    assert not fused.left, (fused.declined, call)
    assert not dvm.report().declined, "a region ran on the reference interpreter"
    return "fused" if fused.launches else "nothing to compute"
