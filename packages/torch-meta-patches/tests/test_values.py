import warnings

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from torch_meta_patches import (
    AssumedValueWarning,
    UnknownValueError,
    enable,
    report,
    track_known_values,
)


def _write_through_view(x):
    y = x.clone()
    before = y + 0
    y.view(2, 3)[1].mul_(5)
    return torch.stack([before, y])


def _fill_in_pieces(x):
    y = torch.empty(8, dtype=x.dtype, device=x.device)
    y[:6], y[6:] = x, 9
    return y


def _invert_permutation(x):
    order = x.argsort(stable=True)
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(6, device=x.device)
    return inverse


def _assign_by_mask(x):
    y = x.clone()
    y[y == 0] = 7
    return y


PROGRAMS = [
    lambda x: bool(x.any()) and not bool(x.all()),
    lambda x: x.sum().item(),
    lambda x: f"{x[1]} {x.float().mean():.2f}",
    lambda x: x.nonzero(),
    lambda x: torch.where(x.view(2, 3) > 0),
    lambda x: torch.arange(18, device=x.device).view(6, 3)[x > 0],
    lambda x: x.expand(2, 6)[:, x > 0],
    lambda x: x.masked_select((x > 1).expand(2, 6)),
    lambda x: x.bincount(minlength=6),
    lambda x: x.bincount(x.float()),
    lambda x: x.unique(return_inverse=True, return_counts=True),
    lambda x: x.view(3, 2).unique(dim=0),
    lambda x: x.unique_consecutive(return_counts=True),
    lambda x: x.repeat_interleave(x),
    lambda x: x.repeat_interleave(x, output_size=7),
    lambda x: (torch.equal(x, x + 0), torch.equal(x, x + 1), torch.allclose(x * 1.0, x * 1.0)),
    lambda x: (x % 2, x & 1, 2**x, x // 2, 1 - x, x / 4, torch.where(x > 0, 1.5, 0)),
    lambda x: nn.functional.one_hot(x).cumsum(0),
    lambda x: x.topk(2),
    lambda x: x.float().view(torch.int32),
    lambda x: torch.add(x, x, out=torch.empty_like(x)),
    lambda x: torch.zeros_like(torch.randn(3, device=x.device)) + torch.tensor(2),
    lambda x: torch.tensor([x[1], 4], device=x.device),
    lambda x: (torch.as_tensor([1.5], device=x.device), x.new_tensor([[1, 2]]), x[:0].sum()),
    lambda x: torch.arange(x.max(), device=x.device),
    lambda x: torch.zeros(6).copy_(x),
    _write_through_view,
    _fill_in_pieces,
    _invert_permutation,
    _assign_by_mask,
]


def _plain(value):
    if isinstance(value, tuple):
        return [_plain(member) for member in value]
    return (value.dtype, value.shape, value.tolist()) if torch.is_tensor(value) else value


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_known_values_equal_the_cpus(strict, mode):
    data = torch.tensor([0, 3, 0, 1, 1, 2])
    with mode():
        assert [_plain(run(data.to("meta"))) for run in PROGRAMS] == [
            _plain(run(data)) for run in PROGRAMS
        ]


def test_a_known_mask_selects_from_unknown_rows(strict):
    mask = torch.tensor([0, 1, 0, 1], device="meta")
    assert mask.nonzero().shape == (2, 1)
    assert torch.randn(4, 3, device="meta")[mask.bool()].shape == (2, 3)
    with pytest.raises(IndexError, match="shape of the mask"):
        torch.randn(5, device="meta")[mask.bool()]


def test_an_integer_histogram_as_on_cuda(strict):
    assert torch.tensor([0, 2, 2], device="meta").histc(3, 0, 2).tolist() == [1, 0, 2]


def test_ctc_loss(strict):
    scores = torch.randn(5, 2, 4, device="meta", requires_grad=True)
    targets, frames, lengths = (torch.tensor(x).to("meta") for x in ([1, 2, 3], [5, 5], [2, 1]))
    loss = nn.functional.ctc_loss(scores, targets, frames, lengths, reduction="none")
    loss.sum().backward()
    assert (loss.shape, scores.grad.shape) == ((2,), (5, 2, 4))


def test_literals_under_a_default_device(strict):
    with torch.device("meta"):
        literal = torch.tensor([1, 2]) * 2
        assert literal.is_meta and literal.tolist() == [2, 4]


def test_a_later_change_to_the_source_is_not_seen(strict):
    source = torch.ones(2)
    moved = source.to("meta")
    source.zero_()
    assert moved.tolist() == [1, 1]


def test_a_long_chain_of_writes(strict):
    counter = torch.zeros((), device="meta")
    for _ in range(2500):
        counter += 1
    assert counter.item() == 2500


@torch.library.custom_op("meta_patches_test::overwrite", mutates_args=("x",))
def _overwrite(x: torch.Tensor) -> torch.Tensor:
    return x.fill_(5).clone()


_overwrite.register_fake(torch.zeros_like)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x.normal_(),
        lambda x: x + torch.empty_like(x),
        lambda x: (x[:1].copy_(torch.randn(1, device="meta")), x)[1],
        lambda x: (y := torch.empty_like(x), y[:1].fill_(1))[0],
        lambda x: x * nn.Parameter(torch.ones(3, device="meta")),
        lambda x: nn.functional.dropout(x, 0.5),
        lambda x: _overwrite(x),
        lambda x: (_overwrite(x), x)[1],
    ],
)
def test_values_that_cannot_be_known_are_not_claimed(strict, spoil):
    spoiled = spoil(torch.ones(3, device="meta"))
    with pytest.raises(UnknownValueError, match=r"item\(\).*test_values.py:\d+"):
        spoiled.sum().item()


def test_values_do_not_outlive_the_patch():
    with track_known_values():
        x = torch.ones(2, device="meta")
    x.zero_()
    with track_known_values(), pytest.raises(UnknownValueError):
        x.tolist()


def test_the_size_limit():
    with enable(max_known_elements=10, strict=True):
        assert torch.ones(10, device="meta").sum().item() == 10
        with pytest.raises(UnknownValueError, match="max_known_elements"):
            torch.ones(11, device="meta").sum().item()


def test_working_out_values_is_not_counted():
    with FlopCounterMode(display=False) as counter, enable():
        x = torch.ones(2, 2, device="meta")
        assert (x @ x).sum().item() == 8
    assert counter.get_total_flops() == 16


def test_an_assumption_warns_once_and_is_listed(patched):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        shapes = [torch.randn(4, 3, device="meta").nonzero().shape for _ in range(3)]
    assert shapes == [(12, 2)] * 3
    assert [(w.category, w.filename) for w in caught] == [(AssumedValueWarning, __file__)]
    (entry,) = report().applied
    assert entry.subject.startswith("aten.nonzero at test_values.py:")
    assert (entry.count, "nonzero" in entry.detail) == (3, True)


@pytest.mark.parametrize(
    ("assume", "choose", "load"),
    [
        ("balanced", lambda scores: scores.topk(2).indices, 4),
        ("balanced", lambda scores: scores.argsort()[:, :2], 4),
        ("balanced", lambda scores: scores.argmax(-1, keepdim=True), 2),
        ("balanced", lambda scores: scores.max(-1, keepdim=True).indices, 2),
        ("nonzero", lambda scores: scores.topk(2).indices, 16),
    ],
)
def test_routing(assume, choose, load):
    with enable(assume=assume):
        chosen = choose(torch.randn(16, 8, device="meta"))
        assert not report().applied  # Nothing depends on it yet.
        with pytest.warns(AssumedValueWarning):
            loads = [len((chosen == expert).any(-1).nonzero()) for expert in range(8)]
    assert loads == [load] * 8


def test_strict_mode_refuses_assumed_routing(strict):
    chosen = torch.randn(16, 8, device="meta").topk(2).indices
    with pytest.raises(UnknownValueError, match=r"aten.bincount at .*test_values.py"):
        chosen.flatten().bincount()


def test_unknown_numbers_are_assumed_finite(patched):
    with pytest.warns(AssumedValueWarning, match="NaN"):
        assert not torch.randn(8, device="meta").isnan().any()


def test_weights_are_never_invented(patched):
    with pytest.raises(NotImplementedError, match="meta"):
        nn.Linear(2, 2, device="meta").to("cpu")


def test_a_health_check_passes_however_it_is_written(patched):
    gradient = torch.randn(8, device="meta")
    with pytest.warns(AssumedValueWarning, match="NaN or infinite"):
        assert gradient.isfinite().all() and not (~gradient.isfinite()).any()
    assert torch.tensor([1, float("inf")], device="meta").isfinite().tolist() == [True, False]


def test_masked_fill_takes_a_cpu_scalar(strict):
    values = torch.arange(3, device="meta")
    assert values.masked_fill(values > 1, torch.tensor(7)).tolist() == [0, 1, 7]
