"""Losses, metrics and updates as users write them are wholly fused, by every way in."""

import pytest
import torch
import torch.nn.functional as F
from support import ALL_ROUTES, DEVICES, assert_same, compiled, fused_ops, reasons, sample

pytestmark = [
    pytest.mark.parametrize("route", ALL_ROUTES),
    pytest.mark.parametrize("device", DEVICES),
]

ROWS, CLASSES = 12, 10


def binary_focal_loss(logits, truths, labels):
    chances = logits.sigmoid()
    entropy = F.binary_cross_entropy_with_logits(logits, truths, reduction="none")
    right = chances * truths + (1 - chances) * (1 - truths)
    return ((0.25 * truths + 0.75 * (1 - truths)) * entropy * (1 - right) ** 2).mean()


def focal_loss(logits, truths, labels):
    entropy = F.cross_entropy(logits, labels, reduction="none")
    return ((1 - (-entropy).exp()) ** 2 * entropy).mean()


def gathered_focal_loss(logits, truths, labels):
    picked = logits.log_softmax(1).gather(1, labels[:, None])
    return -((1 - picked.exp()) ** 2 * picked).mean()


def margin(logits, truths, labels):
    return (logits.logsumexp(1) - logits.max(1).values).mean()


def gated_regression(logits, truths, labels):
    hidden = F.glu(F.mish(logits) + F.rrelu(logits) + F.elu(logits * 2, inplace=True))
    return F.huber_loss(hidden, truths[:, :5]) + F.mse_loss(F.hardswish(logits), truths)


def work_left():
    """An allocation is no work."""
    return reasons().keys() - {"aten.empty_like.default"}


def batch(device):
    truths = (sample((ROWS, CLASSES), device=device) > 0).float()
    labels = torch.randint(CLASSES, (ROWS,)).to(device)
    return sample((ROWS, CLASSES), device=device), truths, labels


@pytest.mark.parametrize(
    "loss", [binary_focal_loss, focal_loss, gathered_focal_loss, margin, gated_regression]
)
def test_a_loss_and_its_gradient(loss, route, device):
    logits, *rest = batch(device)
    logits.requires_grad_()
    ours, eager = compiled(loss, route)(logits, *rest), loss(logits, *rest)
    assert_same(ours, eager)
    assert_same(torch.autograd.grad(ours, logits), torch.autograd.grad(eager, logits))
    assert fused_ops()
    assert not work_left()


def test_an_accuracy(route, device):
    def accuracy(logits, labels):
        return (logits.argmax(-1) == labels).float().mean()

    logits, _, labels = batch(device)
    assert_same(compiled(accuracy, route)(logits, labels), accuracy(logits, labels))
    assert "argmax" in fused_ops()
    assert not work_left()


def test_an_update_of_moving_averages(route, device):
    @torch.no_grad()
    def update(first, second, weight):
        first.mul_(0.99).add_(weight, alpha=0.01)
        second.lerp_(weight, 0.01)

    ours = [sample((ROWS, CLASSES), device=device) for _ in range(3)]
    eager = [tensor.clone() for tensor in ours]
    compiled(update, route)(*ours)
    update(*eager)
    assert_same(ours, eager)
    assert {"mul", "add"} <= fused_ops()
    assert work_left() == ({"aten.copy_.default"} if route == "inductor" else set())
