"""Checks the plans for CUDA without a GPU, against a model of ATen's grid-stride loops."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_draws_as_eager, assert_identical
from test_portable_stream import philox
from torch._dynamo.utils import counters

import inductor_random_fusion as fusion
from inductor_random_fusion._draws.intrinsics import UNSIGNED_REMAINDER
from inductor_random_fusion._draws.reference import values_at
from inductor_random_fusion._planning import eager
from inductor_random_fusion._planning.common import Declined
from inductor_random_fusion._planning.requests import Request
from inductor_random_fusion._runtime import operators

CACHES = {"inductor": "fxgraph", "aot_autograd": "autograd"}
THREADS = 16
SEED, POSITION = 2**40 + 11, 2**32 - 2


def grid_stride(count, run, words_used, seed=SEED, position=POSITION):
    """The word that each element gets, when threads take ``run`` elements at a time."""
    words = [None] * count
    for thread in range(THREADS):
        blocks = (divmod(step, 2**32) for step in itertools.count(position))
        key = seed % 2**32, seed >> 32
        supply = itertools.chain.from_iterable(
            philox((low, high, thread, 0), key)[:words_used] for high, low in blocks
        )
        for start in range(thread * run, count, THREADS * run):
            words[start : start + run] = itertools.islice(supply, run)
    return torch.tensor(words)


def request(method, count, dtype, **fields):
    return Request(method, (count,), (1,), dtype, torch.device("cuda", 0), **fields)


@pytest.fixture(autouse=True)
def _small_gpu(monkeypatch):
    monkeypatch.setattr(eager, "resident_threads", lambda device: THREADS)
    eager._matching_candidate.cache_clear()
    yield
    eager._matching_candidate.cache_clear()


def use_dropout_kernel(monkeypatch, run, words_used, words_per_step):
    def kernel(sample, seed, position):
        steps = -(-sample.numel // (THREADS * words_per_step))
        words = grid_stride(sample.numel, run, words_used, seed, position)
        return (words.float() + 0.5) * 2**-32 < 1 - sample.reals[0], steps * words_per_step // 4

    monkeypatch.setattr(eager, "run_aten", kernel)
    return kernel


@pytest.mark.parametrize(
    ("dtype", "count", "offset", "run", "words_used", "words_per_step"),
    [
        (torch.bfloat16, 648, 0, 8, 4, 4),
        (torch.bfloat16, 648, 16, 8, 4, 8),
        (torch.bfloat16, 648, 4, 4, 4, 4),
        (torch.float32, 400, 0, 4, 4, 4),
        (torch.float32, 202, 0, 2, 2, 4),
        (torch.float64, 200, 0, 2, 4, 4),
        (torch.float16, 200, 1, 1, 4, 4),
        (torch.float32, 201, 0, 1, 4, 4),
    ],
)
def test_dropout_follows_the_kernel_that_it_finds(
    monkeypatch, dtype, count, offset, run, words_used, words_per_step
):
    kernel = use_dropout_kernel(monkeypatch, run, words_used, words_per_step)
    dropout = request("dropout", count, dtype, reals=(0.3,), integers=(offset,))
    plan = eager.plan_eager(dropout)
    mask, positions = kernel(dropout, SEED, POSITION)
    assert_identical(
        values_at(plan.recipe, *torch.tensor([SEED, POSITION]), torch.arange(count)), mask
    )
    assert plan.positions == positions


def test_an_unknown_kernel_is_left_to_aten(monkeypatch):
    use_dropout_kernel(monkeypatch, run=2, words_used=4, words_per_step=4)
    with pytest.raises(Declined, match="did not match"):
        eager.plan_eager(request("dropout", 200, torch.float32, reals=(0.3,), integers=(0,)))


@pytest.mark.parametrize("limit", [0.0, 2.0**-33, 0.1, 0.5, 0.9, 1.0])
def test_threshold_is_where_the_float_comparison_turns(limit):
    limit = torch.tensor(limit).item()
    threshold = eager._words_below(limit)
    words = torch.tensor([max(threshold - 1, 0), threshold])
    assert (words.float() * 2**-32 + 2**-33 < limit).tolist() == [threshold > 0, False]


def test_unsigned_remainder():
    numbers = [0, 1, 12345, 2**28, 2**63 - 1, 2**63, 2**63 + 2**62, 2**64 - 1]
    pairs = list(itertools.product(numbers, numbers[1:]))
    signed = torch.tensor(pairs, dtype=torch.uint64).view(torch.int64)
    remainders = UNSIGNED_REMAINDER.plain(*signed.t()).view(torch.uint64)
    assert remainders.tolist() == [bits % span for bits, span in pairs]


@pytest.mark.slow
def test_staged_and_direct_lowerings_agree_with_the_model():
    (plan,) = eager._candidates(request("random_", 1, torch.int32, integers=(-4, 999)))
    counts = [41, 50 * THREADS + 1]

    def fn(reservation):
        recipe = plan.recipe.as_arguments()
        return [operators.draw(reservation, 0, [count], [1], *recipe) + 4 for count in counts]

    with fusion.enable():
        actual = torch.compile(fn, fullgraph=True)(torch.tensor([SEED, POSITION]))
    assert_identical(actual, [(grid_stride(count, 1, 4) % 1003).int() for count in counts])


def pretend_gpus(monkeypatch, *changes):
    """Only the package sees these; Inductor would try to use them."""
    usual = {"name": "A", "major": 9, "minor": 0, "multi_processor_count": 132}
    gpus = [SimpleNamespace(max_threads_per_multi_processor=2048, **usual | c) for c in changes]
    cuda = SimpleNamespace(
        device_count=lambda: len(gpus), get_device_properties=lambda device: gpus[device.index]
    )
    monkeypatch.setattr(eager, "torch", SimpleNamespace(cuda=cuda, device=torch.device))


@pytest.mark.slow
def test_a_cached_graph_is_served_only_on_the_same_gpus(monkeypatch, tmp_path):
    monkeypatch.undo()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def is_served(*changes):
        pretend_gpus(monkeypatch, *changes)
        torch.compiler.reset()
        counters.clear()
        torch.compile(lambda: torch.rand(5))()
        return any(counters[cache][f"{kind}_cache_hit"] for cache, kind in CACHES.items())

    fewer = {"multi_processor_count": 114}
    with (
        fusion.enable(),
        torch._inductor.config.patch(fx_graph_cache=True),
        torch._functorch.config.patch(enable_autograd_cache=True),
    ):
        assert [is_served({}, {}), is_served({}, {})] == [False, True]
        assert not is_served(fewer, {})
        assert not is_served({}, fewer)
        assert not is_served({"major": 10}, {})


@pytest.mark.gpu
def test_a_graph_cached_for_another_grid_is_not_served(monkeypatch, tmp_path):
    monkeypatch.undo()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def draw():
        return torch.rand(1 << 20, device="cuda") + 1

    with fusion.enable(), torch._inductor.config.patch(fx_graph_cache=True):
        with monkeypatch.context() as smaller:
            smaller.setattr(eager, "resident_threads", lambda device: 1024)
            smaller.setattr(eager, "_matching_candidate", lambda sample: 0)
            torch.compile(draw)()
        torch.compiler.reset()
        counters.clear()
        assert_draws_as_eager(torch.compile(draw), draw)
    assert not counters["inductor"]["fxgraph_cache_hit"]
