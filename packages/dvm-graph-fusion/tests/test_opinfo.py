"""PyTorch's own op samples against eager, forward and backward.

``--all-samples`` runs them all; by default, a slice.
"""

import collections
import contextlib
import itertools
import math
import random
import re

import pytest
import torch
from opinfo_entries import (
    EXCEPTIONS,
    EXCEPTIONS_IN_BACKWARDS,
    NAMES,
    OTHER_VARIANTS,
    TRACED_AS,
    UNREACHED,
)
from support import DEVICES, DTYPES, Fused
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import dvm_graph_fusion as dvm
from dvm_graph_fusion._frontend.effects import writes
from dvm_graph_fusion._frontend.rules import RULES
from dvm_graph_fusion._routes.backend.whole_ops import keeping_ops_whole

pytest.importorskip("expecttest")  # the database needs it
from torch.testing._internal.common_methods_invocations import op_db

pytestmark = pytest.mark.slow

OPS = [op for op in op_db if op.name in NAMES and op.variant_test_name not in OTHER_VARIANTS]
# Given an infinity, eager's running mean and folded weights give NaN where the formula does not.
INFINITY_FOR_NAN = (
    "var_mean",
    "std_mean",
    "native_layer_norm",
    "nn.functional.group_norm",
    "nn.functional.batch_norm",
)
# Given NaN or -0.0, the vector and scalar loops of these CPU kernels disagree.
TWO_LOOPS = [
    f"{name}_backward"
    for name in ("elu", "hardswish", "hardtanh", "hardshrink", "softshrink", "logit")
]
SAVED_RESULTS = {"linalg_vector_norm"}
NO_WORK = ("aten.new_empty", "aten._local_scalar_dense")
REFUSALS = (RuntimeError, ValueError, ZeroDivisionError)


def test_every_name_is_in_the_database():
    assert {op.name for op in OPS} == NAMES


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


def samples_of(op, device, dtype, requires_grad):
    """``op.sample_inputs`` walks the stack for each sample, which takes longer than making it."""
    return op.sample_inputs_func(op, device, dtype, requires_grad)


def variant_of(sample, variant):
    """The call as it is, with strided tensors, or with extreme values."""
    changed = sample.noncontiguous() if variant == 1 else sample
    call = ((changed.input, *changed.args), changed.kwargs)
    return tree_map_only(torch.Tensor, with_extremes, call) if variant == 2 else call


def every_call(op, device, dtypes, requires_grad=False):
    for dtype in dtypes:
        samples = samples_of(op, device, dtype, requires_grad)
        yield from itertools.starmap(variant_of, itertools.product(samples, range(3)))


def some_calls(op, device, dtypes, requires_grad=False):
    """One of each variant. The dtypes and samples differ from op to op, but not between runs."""
    picker = random.Random(op.full_name)
    for variant in (0, 2) if requires_grad else range(3):
        dtype = picker.choice(dtypes) if variant == 1 else dtypes[0]
        samples = samples_of(op, device, dtype, requires_grad)
        if samples := list(itertools.islice(samples, 100)):
            yield variant_of(picker.choice(samples), variant)


@pytest.fixture
def calls(request):
    return every_call if request.config.getoption("--all-samples") else some_calls


def forward_dtypes(op, device):
    return [dtype for dtype in DTYPES if op.supports_dtype(dtype, device)]


def backward_dtypes(op, device):
    supported = op.supported_backward_dtypes(device) if op.supports_autograd else ()
    return [dtype for dtype in DTYPES if dtype in supported and dtype.is_floating_point]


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
def test_samples(op, device, calls, tally):
    dtypes = forward_dtypes(op, device)
    outcomes = [run_sample(op, call) for call in calls(op, device, dtypes)]
    tally.update(f"on {device}: {outcome}" for outcome in outcomes)
    # The slice may have held only samples that stay with ATen.
    every_outcome = (run_sample(op, call) for call in every_call(op, device, dtypes))
    assert "fused" in outcomes or "fused" in itertools.islice(every_outcome, 300)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "op", [op for op in OPS if backward_dtypes(op, "cpu")], ids=lambda op: op.full_name
)
def test_backwards(op, device, calls, tally):
    for call in calls(op, device, backward_dtypes(op, device), requires_grad=True):
        tally[f"on {device}, backward: {run_backward(op, call)}"] += 1


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.add(op)
        return op(*args, **(kwargs or {}))


def test_every_rule_is_reached_by_an_entry():
    """Overloads that share a function are one rule. An op in place reaches the functional one's."""
    watch = Watch()
    for op in OPS:
        dtype, has_backward = forward_dtypes(op, "cpu")[0], bool(backward_dtypes(op, "cpu"))
        samples = samples_of(op, "cpu", dtype, has_backward)
        for sample in itertools.islice(samples, 12):
            function, tensors = as_function(op, ((sample.input, *sample.args), sample.kwargs))
            with contextlib.suppress(*REFUSALS), watch:
                results = [result for result in tensors_in(function(*tensors)) if result.grad_fn]
                torch.autograd.backward(results, [result.detach() for result in results])
    seen = {str(op) for op in watch.seen}
    seen |= {traced for name in seen for traced in TRACED_AS.get(name, [name.replace("_.", ".")])}
    reached = {RULES[name].lower for name in seen if name in RULES}
    unreached = {name for name, rule in RULES.items() if rule.lower not in reached}
    missing = sorted(name for name in unreached if not name.startswith(tuple(UNREACHED)))
    assert not missing, " ".join(missing)
    assert all(any(name.startswith(start) for name in RULES) for start in UNREACHED)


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
        if op.name in ("nn.functional.batch_norm", "nn.functional.embedding"):  # They may write.
            given = [tensor.clone() for tensor in given]
        values = dict(enumerate(leaves)) | dict(zip(places, given, strict=True))
        args, kwargs = tree_unflatten(values.values(), structure)
        result = op(*args, **kwargs)
        # A product is fused only with what follows it.
        return -result if op.name in ("mm", "bmm", "addmm") else result

    return function, tensors


def tensors_in(results):
    return [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]


def would_abort(op, tensors):
    """Eager's CUDA kernel asserts, which ends all work on the device."""
    if op.name != "nn.functional.binary_cross_entropy" or not tensors[0].is_cuda:
        return False
    return not all(((x >= 0) & (x <= 1)).all() for x in tensors[:2])


def run_sample(op, call):
    function, tensors = as_function(op, call)
    if would_abort(op, tensors):
        return "refused by eager"
    try:
        function(*tensors)
    except REFUSALS:
        assert_refused(function, tensors)
        return "refused by eager"
    outcome = run(op, call, function, tensors, EXCEPTIONS)
    if outcome != "nothing to compute":
        return outcome

    def followed(anchor, *tensors):
        """A view or a constant joins a region only through work that follows it."""
        return [result.where(anchor, result) for result in tensors_in(function(*tensors))]

    device = tensors_in(function(*tensors))[0].device
    return run(op, call, followed, [torch.tensor(True, device=device), *tensors], EXCEPTIONS)


def run_backward(op, call):
    forward, given = as_function(op, call)
    if would_abort(op, given):
        return "refused by eager"
    try:
        flowing = [result for result in tensors_in(forward(*given)) if result.requires_grad]
    except REFUSALS:
        return "refused by eager"
    if not flowing:
        return "nothing to compute"

    def both_ways(*tensors):
        """Takes the call's tensors, and then a gradient for each result that has one."""
        pairs = zip(tensors, given, strict=False)
        operands = [new.detach().requires_grad_(old.requires_grad) for new, old in pairs]
        results = [result for result in tensors_in(forward(*operands)) if result.requires_grad]
        leaves = [operand for operand in operands if operand.requires_grad]
        gradients = torch.autograd.grad(results, leaves, tensors[len(given) :], allow_unused=True)
        return [tensor.detach() for tensor in tensors_in((results, gradients))]

    # The terms of a broadcast power's gradient are so large that, cancelled, only rounding is left.
    gradient_like = torch.rand_like if op.name == "pow" else torch.randn_like
    tensors = [*(tensor.detach() for tensor in given), *map(gradient_like, flowing)]
    return run(op, call, both_ways, tensors, EXCEPTIONS + EXCEPTIONS_IN_BACKWARDS)


def run(op, call, function, tensors, exceptions):
    if op.name == "nn.functional.rrelu" and call[1].get("training"):
        return "left to ATen: a random draw"
    with Watch() as watch:
        function(*tensors)
    try:
        traceable = function
        if any(map(writes, watch.seen)):  # Many composite ops work in place on a temporary.
            with enable_python_dispatcher(), keeping_ops_whole():
                module = make_fx(function, tracing_mode="fake")(*tensors)
            traceable = torch.func.functionalize(module)
        fused = Fused(traceable, *tensors, functional=False)
    except (DataDependentOutputException, GuardOnDataDependentSymNode):
        return "Python reads a value"
    results = tree_leaves(fused(*tensors))
    if not adds_by_atomics(fused, results):
        compare(op, call, function, tensors, results, fused.left)
    return outcome_of(fused, exceptions, call)


def adds_by_atomics(fused, results):
    """Then ATen's own 16-bit sums differ from run to run by more than any tolerance."""
    is_left = any(re.search(r"(pad|upsample|adaptive).*backward", name) for name in fused.left)
    return is_left and results[-1].is_cuda and results[-1].element_size() == 2


class OneLoop(TorchDispatchMode):
    """Eager takes its scalar loop for strided operands, and its vector loop for all but a tail."""

    def __init__(self, is_scalar):
        super().__init__()
        self.is_scalar = is_scalar

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op._opname not in TWO_LOOPS:
            return op(*args, **(kwargs or {}))
        if self.is_scalar:
            return op(*tree_map_only(torch.Tensor, lambda x: torch.stack([x, x], -1)[..., 0], args))
        return op(*tree_map_only(torch.Tensor, lambda x: torch.stack([x] * 128), args))[0]


class WithItsOperandsDtype(TorchFunctionMode):
    """The last argument of softmax's backward must match its tensors."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._softmax_backward_data:
            args = (*args[:3], args[0].dtype)
        return function(*args, **(kwargs or {}))


class RoundingOnly(TorchDispatchMode):
    """In a float64 run, these ops work in 16 bits."""

    def __init__(self, names, dtype):
        super().__init__()
        self.names, self.dtype = names, dtype

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op._opname not in self.names:
            return op(*args, **(kwargs or {}))
        return floats_as(torch.float64, op(*floats_as(self.dtype, args), **(kwargs or {})))


def floats_as(dtype, tree):
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tree)


def is_within_eagers_error(ours, eager, truth):
    """A 16-bit gradient is a sum of several rounded steps, which we round at fewer places.

    Where its terms cancel, either may be nearer by chance. So eager's worst element is the bound.
    """
    worst = (eager.double() - truth).abs().nan_to_num(0, 0, 0).max()
    return (ours.double() - truth).abs() <= worst


def compare(op, call, function, tensors, actual, left):
    is_backward = any(tensor.requires_grad for tensor in tensors_in(call))
    expected = tree_leaves(function(*tensors))
    for number, (ours, eager) in enumerate(zip(actual, expected, strict=True)):

        def precise(number=number):
            with WithItsOperandsDtype():
                return tree_leaves(function(*floats_as(torch.float64, tensors)))[number].double()

        assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype), call
        good = is_acceptable(ours, eager, precise)
        for is_scalar in () if good.all() else (True, False):
            with OneLoop(is_scalar):
                good |= is_acceptable(ours, tree_leaves(function(*tensors))[number], precise)
        if is_backward and eager.element_size() == 2 and not good.all():
            good |= is_within_eagers_error(ours, eager, precise())
        if is_backward and eager.element_size() == 2 and not good.all():
            # A formula may magnify the rounding of a saved norm, or of an op that is left to ATen.
            rounded = {name.split(".")[1] for name in left} | SAVED_RESULTS
            with RoundingOnly(rounded, eager.dtype):
                from_rounded = precise()
            good |= is_acceptable(ours, from_rounded.to(eager.dtype), from_rounded.clone)
        if op.name in INFINITY_FOR_NAN:
            good |= eager.isnan() & ours.isinf()
        if op.name == "nn.functional.rms_norm" and eager.is_cuda:
            # Given an infinity, eager's kernel for unaligned rows gives NaN, and its others zero.
            on_cpu = tree_leaves(function(*(tensor.cpu() for tensor in tensors)))[number]
            good |= eager.isnan() & (ours == on_cpu.to(eager.device))
        assert good.all(), (
            f"{ours[~good][:5]} for {eager[~good][:5]}, and {precise()[~good][:5]} in float64, "
            f"from {call}"
        )


def outcome_of(fused, exceptions, call):
    excuses = {}
    for name, reason in fused.declined:
        for exception in exceptions:
            if reason.startswith(exception) or name.startswith(exception):
                excuses[name] = exception.strip()
    if "an empty tensor" not in excuses.values():
        for name in fused.left:
            functional = name.replace("_.", ".")  # A declined write may since be done in place.
            is_excused = name in excuses or functional in excuses
            assert is_excused or name.startswith(NO_WORK), (name, fused.declined, call)
    if excuses:
        return f"left to ATen: {next(iter(excuses.values()))}"
    assert not dvm.report().declined, "a region ran on the reference interpreter"
    return "fused" if fused.launches else "nothing to compute"
