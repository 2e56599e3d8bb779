"""The ``_foreach`` ops and optimizers, under the backend."""

import copy

import pytest
import torch
from support import DEVICES, assert_same, fused_ops, reasons, sample

from dvm_graph_fusion._targets import target_for

pytestmark = pytest.mark.parametrize("device", DEVICES)

SHAPES = [(33, 20), (20,), (), (33, 20), (20,), (33, 20)]


def tensors(device, dtype=torch.float32):
    return [sample(shape, dtype, device) for shape in SHAPES]


def every_form(a, b, c, single):
    numbers = [0.5 * n + 1 for n in range(len(a))]
    positive = torch._foreach_add(torch._foreach_abs(a), 0.5)
    results = [
        getattr(torch, f"_foreach_{name}")(a, other)
        for name in ("add", "sub", "mul", "div", "maximum", "minimum", "clamp_min", "clamp_max")
        for other in (b, 0.75, numbers)
    ]
    results += [torch._foreach_pow(positive, other) for other in (b, 2, numbers)]
    results += [torch._foreach_lerp(a, b, weight) for weight in (c, 0.25, numbers)]
    for function in (torch._foreach_addcmul, torch._foreach_addcdiv):
        results += [function(a, b, positive, value) for value in (-0.5, numbers)]
    for name in ("sqrt", "rsqrt", "log", "exp", "neg", "sign", "reciprocal", "tanh", "floor"):
        results.append(getattr(torch, f"_foreach_{name}")(positive))
    results += [torch._foreach_mul(a, single), torch._foreach_add(a, b, alpha=3)]
    results += [torch._foreach_pow(1.5, a), torch._foreach_norm(a), torch._foreach_norm(a, 1)]
    results.append(torch._foreach_norm(a, 2, torch.float64))
    torch._foreach_copy_(c, positive)
    return results


@pytest.mark.slow
def test_every_form(device):
    ours = [tensors(device)[1:4] for _ in range(3)] + [sample((), device=device)]
    eagers = copy.deepcopy(ours)
    run = torch.compile(every_form, backend="dvm", fullgraph=True)
    assert_same((run(*ours), ours), (every_form(*eagers), eagers))
    assert not [op for op in reasons() if "foreach" in op]


def test_a_list_with_a_member_that_cannot_be_fused_stays_whole(device):
    def function(a):
        return torch._foreach_mul(a, 2), torch._foreach_lgamma(a[:2])

    args = [*tensors(device), torch.randn(3, dtype=torch.complex64, device=device)]
    assert_same(torch.compile(function, backend="dvm")(args), function(args))
    assert set(reasons()) == {"aten._foreach_mul.Scalar", "aten._foreach_lgamma.default"}


def test_a_batch_does_not_overwrite_what_another_call_reads(device):
    def function(a, b):
        sums = torch._foreach_add(a, b[1:] + b[:1])
        torch._foreach_mul_(b, 3)
        torch._foreach_add_(a, sums[::-1])

    ours = [[sample((50,), device=device) for _ in range(4)] for _ in range(2)]
    eagers, run = copy.deepcopy(ours), torch.compile(function, backend="dvm")
    for _ in range(3):
        run(*ours), function(*eagers)
    assert_same(ours, eagers)
    assert {"add", "mul"} <= fused_ops()


@pytest.mark.parametrize(
    "write",
    [
        lambda x, y: torch._foreach_add_([x, x], 1),
        lambda x, y: torch._foreach_add_([x, y], [y, x]),
        lambda x, y: torch._foreach_mul_([x[0], y], x[0]),
    ],
)
def test_members_that_depend_on_each_other_run_in_turn(device, write):
    if device == "cuda":
        pytest.skip("eager's kernel runs the members at once, so it has no one result")
    ours = sample((2, 50), device=device).sum(1), sample((2,), device=device)
    eagers = copy.deepcopy(ours)
    torch.compile(write, backend="dvm")(*ours), write(*eagers)
    assert_same(ours, eagers)
    assert "another of its members" in str(reasons())


@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_clipping_and_a_step_take_a_few_calls_and_no_copies(device, kind):
    def make():
        torch.manual_seed(0)
        parameters = [torch.nn.Parameter(x) for _ in range(4) for x in tensors(device) if x.dim()]
        parameters[0].data = parameters[0].data.t().contiguous().t()
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        options = {"momentum": 0.9} if kind == "SGD" else {}
        optimizer = getattr(torch.optim, kind)(parameters, 0.01, foreach=True, **options)

        def step():
            norm = torch.nn.utils.clip_grad_norm_(parameters, 0.5, foreach=True)
            optimizer.step()
            return norm

        return parameters, step

    (ours, step), (eagers, eager_step) = make(), make()
    run = torch.compile(step, backend="dvm")
    for number in range(14):
        versions = [parameter._version for parameter in ours]
        assert_same((run(), ours), (eager_step(), eagers))
        assert all(p._version > old for p, old in zip(ours, versions, strict=True))
        if device == "cuda" and number == 10:
            for build in list(target_for(ours[0].device).machines.builds.values()):
                getattr(build, "result", int)()

    with torch.profiler.profile() as profile:
        run()
    names = [event.name for event in profile.events()]
    assert 0 < sum(name.startswith("dvm_") and name != "dvm_machine" for name in names) <= 10
    assert names.count("dvm_machine") < len(ours)
    assert not [name for name in names if name.startswith(("aten::copy_", "aten::_foreach"))]
