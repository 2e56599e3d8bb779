"""Autograd's own checks hold through every way in."""

import pytest
import torch
import torch.nn.functional as F
from support import ALL_ROUTES, DEVICES, assert_same, compiled, fused_ops, sample

pytestmark = [
    pytest.mark.parametrize("route", ALL_ROUTES),
    pytest.mark.parametrize("device", DEVICES),
]

SAVING = {
    "a transposed weight": lambda x, w: F.linear(x, w).sin(),
    "a slice": lambda x, w: (x[:, :2] @ w[1:3]).sin(),
    "a view with no rule": lambda x, w: (x @ w.t().diagonal()).sin(),
    "the tensor itself": lambda x, w: (x * w[0]).sin() @ w,
}


@pytest.mark.parametrize("name", SAVING)
def test_changing_a_saved_tensor_raises(name, route, device):
    x, weight = (sample(shape, device=device).requires_grad_() for shape in ((3, 4), (4, 4)))
    for function in (SAVING[name], compiled(SAVING[name], route)):
        loss = function(x, weight).sum()
        weight.detach().mul_(2)
        with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
            loss.backward()
    assert "sin" in fused_ops()


def test_writing_to_a_result_that_is_a_view_of_a_saved_one(route, device):
    """Either the gradient is made again from the input, or autograd raises."""

    def function(x, w):
        product = x @ w
        return product.sin(), product.detach().t()

    x, weight = (sample((4, 4), device=device).requires_grad_() for _ in range(2))
    (expected,) = torch.autograd.grad(function(x, weight)[0].sum(), x)
    result, view = compiled(function, route)(x, weight)
    view.zero_()
    try:
        (gradient,) = torch.autograd.grad(result.sum(), x)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
    else:
        assert_same(gradient, expected)


@pytest.mark.parametrize("view", [torch.t, torch.flatten], ids=["transposed", "flat"])
def test_writing_to_the_only_result_when_it_is_a_view_of_a_saved_one(view, route, device):
    def function(x, w):
        return view((x @ w).softmax(1))

    x, weight = (sample((4, 4), device=device).requires_grad_() for _ in range(2))
    (expected,) = torch.autograd.grad(function(x, weight)[1].sum(), x)
    for _ in ("traced", "cached"):
        torch.compiler.reset()
        result = compiled(function, route)(x, weight)
        loss = result[1].sum()
        assert_same(torch.autograd.grad(loss, x, retain_graph=True)[0], expected)
        result.mul_(2)
        try:
            (gradient,) = torch.autograd.grad(loss, x)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
        else:  # It was made again from the product.
            assert_same(gradient, expected)
    assert fused_ops()


def test_a_result_that_is_a_view_can_be_written_to(route, device):
    def function(x, w):
        return F.linear(x.sin(), w)

    x, weight = (sample(shape, device=device).requires_grad_() for shape in ((2, 3, 4), (4, 4)))
    runs = compiled(function, route), function
    assert_same(*(torch.autograd.grad(run(x, weight).relu_().sum(), weight) for run in runs))
    assert "sin" in fused_ops()


def test_a_frozen_layers_result_can_be_added_to_in_place(route, device):
    def function(x, w):
        return F.linear(x.sin(), w)

    x, weight = (sample(shape, device=device) for shape in ((2, 3, 4), (4, 4)))
    adapter = sample((4,), device=device).requires_grad_()
    compiled(function, route)(x, weight).add_(adapter).sum().backward()
    assert_same(adapter.grad, torch.full_like(adapter, 6))
    assert "sin" in fused_ops()


@pytest.mark.parametrize("dynamic", [False, True])
def test_writing_to_a_result_that_the_backward_reads(dynamic, route, device):
    def function(x, w):
        product = F.linear(x, w)
        return product, (product * 2).sin().mean()

    def gradient(run):
        product, loss = run(x, weight)
        return torch.autograd.grad(product.relu_().sum() + loss, weight)

    x, weight = (sample(shape, device=device).requires_grad_() for shape in ((2, 3, 4), (4, 4)))
    try:
        assert_same(gradient(compiled(function, route, dynamic=dynamic)), gradient(function))
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
    assert "sin" in fused_ops()


READING_A_BUFFER = {
    "a statistic": lambda x, buffer: x * (buffer.square() + 1).rsqrt(),
    "a view of it": lambda x, buffer: x * (buffer.t()[0] * 2),
    "a clone": lambda x, buffer: x @ buffer.clone().detach(),
}


@pytest.mark.parametrize("name", READING_A_BUFFER)
def test_the_backward_sees_a_buffer_as_it_was_before_the_graph_wrote_to_it(name, route, device):
    def function(x, buffer):
        result = READING_A_BUFFER[name](x, buffer).sin()
        buffer.lerp_(x.detach(), 0.5)
        return result

    def outcome(run, buffer):
        return torch.autograd.grad((run(x, buffer) + run(x, buffer)).sum(), x), buffer

    x, start = sample((4, 4), device=device).requires_grad_(), sample((4, 4), device=device)
    assert_same(*(outcome(run, start.clone()) for run in (compiled(function, route), function)))
    assert route == "fuse" or "sin" in fused_ops()


@pytest.mark.parametrize("use", [torch.mul, torch.mm], ids=["mul", "mm"])
def test_an_input_that_was_cloned_may_change_before_the_backward(use, route, device):
    def function(x, queue):
        return use(x, queue.clone()).sin()

    def gradient(run, queue):
        loss = run(x, queue).sum()
        queue.zero_()
        return torch.autograd.grad(loss, x)

    x, start = sample((4, 4), device=device).requires_grad_(), sample((4, 4), device=device)
    assert_same(*(gradient(run, start.clone()) for run in (compiled(function, route), function)))
    assert "sin" in fused_ops()


def test_a_fused_write_is_seen_by_a_graph_that_saved_the_tensor(route, device):
    def step(weight, gradient):
        weight.view(-1).sub_(gradient * 0.1)

    x, weight = sample((2, 3), device=device).requires_grad_(), sample((2, 3), device=device)
    loss = (x * weight).sum()
    compiled(step, route)(weight, sample((6,), device=device))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert "mul" in fused_ops()


def test_retain_graph(route, device):
    layers = torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8), torch.nn.Linear(8, 2)
    model, x = torch.nn.Sequential(*layers).to(device), sample((4, 8), device=device)

    def gradients(function, retains):
        y, parameters = function(x), list(model.parameters())
        columns = (0, 1, 0) if retains else (0,)
        return [
            torch.autograd.grad(y[:, column].sum(), parameters, retain_graph=retains)
            for column in columns
        ]

    run = compiled(lambda x: model(x), route)
    # A backward that was first compiled for a single use must also serve.
    for retains in (False, True):
        assert_same(gradients(run, retains), gradients(model, retains))
    assert fused_ops()


def test_a_lazily_negated_gradient(route, device):
    x = sample((5,), device=device).requires_grad_()
    gradient = sample((5,), device=device)
    compiled(lambda x: x.sin() * 2, route)(x).backward(torch._neg_view(gradient))
    assert_same(x.grad, -2 * gradient * x.detach().cos())
    assert "cos" in fused_ops()
