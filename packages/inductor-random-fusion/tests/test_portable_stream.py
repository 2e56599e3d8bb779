"""The portable stream is the format in docs/portable-stream.md, on every device."""

import math
import struct

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_identical, fused_count, our_nodes, reasons, rewritten, seeded
from programs import LARGE_SHAPES, OPS, SMALL_SHAPES, Program
from torch._inductor.cpu_vec_isa import valid_vec_isa_list
from torch._inductor.utils import run_and_get_code

import inductor_random_fusion as fusion
from inductor_random_fusion._draws.intrinsics import PHILOX_WORD
from inductor_random_fusion._draws.recipe import Recipe, Spread
from inductor_random_fusion._draws.reference import values_at
from inductor_random_fusion._runtime.generators import as_int64

# Counter, key and result for philox4x32 with 10 rounds, from kat_vectors in D. E. Shaw Research's
# Random123.
KNOWN_ANSWERS = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((2**32 - 1,) * 4, (2**32 - 1,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]
SEED = 0xFEDC_BA98_7654_3210


@pytest.fixture(autouse=True)
def _enabled():
    fusion.enable(stream="portable")


def philox(counter, key):
    (a, b, c, d), (k0, k1) = counter, key
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(a * 0xD2511F53, 2**32), divmod(c * 0xCD9E8D57, 2**32)
        a, b, c, d = high1 ^ b ^ k0, low1, high0 ^ d ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return a, b, c, d


def word(position, number):
    block, lane = divmod(number, 4)
    counter = (position % 2**32, position >> 32, block % 2**32, block >> 32)
    return philox(counter, (SEED % 2**32, SEED >> 32))[lane]


def double_word(position, number):
    return word(position, 2 * number) << 32 | word(position, 2 * number + 1)


def float32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


def normal(first, second, odd):
    return math.sqrt(-2 * math.log(first)) * (math.cos if odd else math.sin)(math.tau * second)


@pytest.mark.parametrize(("counter", "key", "expected"), KNOWN_ANSWERS)
def test_known_answers(counter, key, expected):
    assert philox(counter, key) == expected
    operands = (key[1] << 32 | key[0], counter[1] << 32 | counter[0], *counter[2:])
    words = PHILOX_WORD.plain(*(torch.tensor(as_int64(n)) for n in operands), torch.arange(4))
    assert tuple(n % 2**32 for n in words.tolist()) == expected


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_documented_format(device, compiled):
    def fn(x):
        return (
            torch.randint(2**32, (37,), device=device),
            torch.rand_like(x),
            torch.rand_like(x, dtype=torch.float64),
            torch.empty_like(x).uniform_(-1.5, 0.1),
            F.dropout(x, 0.3) != 0,
            torch.bernoulli(x * 0.25),
            torch.randint_like(x, -(2**63), 2**62 + 9, dtype=torch.int64),
            torch.randn_like(x),
            torch.randn_like(x, dtype=torch.float64),
        )

    def expected(i):
        even, span = i - i % 2, float32(float32(0.1) + 1.5)
        return (
            word(0, 2 * i),
            (word(1, i) >> 8) / 2**24,
            (double_word(2, i) >> 11) / 2**53,
            float32(float32((word(3, i) >> 8) / 2**24 * span) - 1.5),
            word(4, i) < math.floor((1 - 0.3) * 2**32),
            (word(5, i) >> 8) / 2**24 < 0.25,
            -(2**63) + (double_word(6, i) * (2**63 + 2**62 + 9) >> 64),
            normal(((word(7, even) >> 1) + 0.5) / 2**31, (word(7, even + 1) >> 8) / 2**24, i % 2),
            normal(
                ((double_word(8, even) >> 11) + 0.5) / 2**53,
                (double_word(8, even + 1) >> 11) / 2**53,
                i % 2,
            ),
        )

    x = torch.ones(37, device=device)
    candidate = torch.compile(fn) if compiled else rewritten(fn, x)
    *exact, single, double = (t.tolist() for t in seeded(candidate, x, seed=SEED))
    *wanted, wanted_single, wanted_double = map(list, zip(*map(expected, range(37)), strict=True))
    assert exact == wanted
    assert single == pytest.approx(wanted_single, abs=3e-6)
    assert double == pytest.approx(wanted_double, abs=1e-14)
    assert fused_count() == 9
    # Seed zero at position zero is the first known answer.
    first_words = seeded(candidate, x, seed=0)[0][:2].tolist()
    assert first_words == list(KNOWN_ANSWERS[0][2][::2])


def test_indices_and_positions_have_64_bits():
    recipe = Recipe("portable_uniform", torch.float32, Spread(4), (0.0, 1.0, 1.0))
    indices, position = [5, 2**32 + 5, 2**34 + 5, 2**62 + 6], 2**40 + 3
    state = torch.tensor([as_int64(SEED), position])
    values = values_at(recipe, *state, torch.tensor(indices))
    assert values.tolist() == [(word(position, i) >> 8) / 2**24 for i in indices]


@pytest.mark.gpu
def test_more_than_2_to_the_34_elements():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    count = 2**34 + 64
    mask = seeded(
        torch.compile(lambda: torch.empty(count, dtype=torch.bool, device="cuda").bernoulli_()),
        seed=SEED,
    )
    assert mask[-128:].tolist() == [word(0, i) < 2**31 for i in range(count - 128, count)]
    del mask
    torch.cuda.empty_cache()


def check_against_reference(program, device):
    """The reference runs on the CPU."""
    expected = seeded(
        rewritten(program.function(), program.operands("cpu")), program.operands("cpu")
    )
    operands = program.operands(device)
    actual = seeded(torch.compile(program.function(), fullgraph=True), operands)
    for draw, ours, wanted in zip(program.used(), actual, expected, strict=True):
        ours = ours.cpu()
        if "normal" in draw.op or "randn" in draw.op:
            dtype = torch.float32 if "contiguous" in draw.op else draw.dtype
            assert_identical(ours.to(dtype).to(ours.dtype), ours)
            torch.testing.assert_close(ours.to(dtype), wanted.to(dtype))
        elif "dropout" in draw.op:
            assert_identical(ours == 0, wanted == 0, msg=str(draw))
        else:
            assert_identical(ours, wanted, msg=lambda text, draw=draw: f"{draw}\n{text}")
    assert fused_count() and not reasons()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_random_programs_on_cpu(seed):
    check_against_reference(Program(seed, OPS, SMALL_SHAPES[3:], length=9), "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_gpu_draws_what_the_cpu_draws(seed):
    check_against_reference(Program(seed, OPS, SMALL_SHAPES + LARGE_SHAPES[:1], length=9), "cuda")


@pytest.mark.slow
@pytest.mark.parametrize(("vector_bits", "threads"), [(1, 1), (256, 3), (512, 2)])
def test_values_do_not_depend_on_vectors_or_threads(vector_bits, threads):
    if vector_bits > 1 and vector_bits not in [isa.bit_width() for isa in valid_vec_isa_list()]:
        pytest.skip(f"this CPU has no {vector_bits}-bit vectors")

    def fn(x, row):
        return torch.rand_like(x) + row, torch.randint_like(x, 1000), F.dropout(x.t(), 0.5) + 1

    inputs = torch.ones(203, 101), torch.ones(101)
    options = {"cpp.simdlen": vector_bits, "cpp.threads": threads, "cpp.min_chunk_size": 1}
    actual, (code,) = seeded(run_and_get_code, torch.compile(fn, options=options), *inputs)
    assert_identical(list(actual), list(seeded(rewritten(fn, *inputs), *inputs)))
    assert "draw.default" not in code.partition("def call")[2]
    assert ("Vectorized" in code) == (vector_bits > 1)


@pytest.mark.slow
def test_dynamic_sizes(device):
    def fn(x):
        return torch.rand_like(x), torch.randint(x.shape[0], (2 * x.shape[1],), device=device)

    compiled = torch.compile(fn, dynamic=True)
    for shape in [(5, 19), (40, 3)]:
        x = torch.ones(shape, device=device)
        assert_identical(list(seeded(compiled, x)), list(seeded(rewritten(fn, x), x)))
    assert fused_count() == 2 + 2 * 2  # One compile, and two references.


def test_values_do_not_depend_on_layout_or_on_graph_boundaries():
    def two(x):
        return torch.rand_like(x), torch.rand_like(x)

    x = torch.ones(2, 3, 4, 5)
    last = x.contiguous(memory_format=torch.channels_last)
    one = rewritten(lambda x: torch.rand_like(x), last)
    apart = seeded(lambda: (one(last), one(last)))
    assert apart[0].stride() == last.stride()
    assert_identical(apart, seeded(rewritten(two, x), x))


def test_cpu_position_lives_in_the_generators_state():
    draw = rewritten(lambda: torch.rand(8))
    torch.manual_seed(SEED)
    seen = []
    for step in [draw, draw, lambda: torch.rand(8)] * 50:
        state = torch.get_rng_state()
        seen.append(tuple(step().tolist()))
        torch.set_rng_state(state)
        assert tuple(step().tolist()) == seen[-1]
    assert len(set(seen)) == len(seen)
    assert torch.initial_seed() == SEED


def test_aten_draws_between_portable_ones_stay_uniform():
    draw = rewritten(lambda: torch.rand(1))
    samples = torch.stack([(draw(), torch.rand(8))[1] for _ in range(2000)])
    for column in samples.t():
        assert_follows(column, lambda x: x)


def assert_follows(samples, cdf):
    """Kolmogorov-Smirnov, at a level of 1 in 10,000."""
    levels = cdf(samples.double().sort().values)
    distance = (levels - torch.arange(len(levels)) / len(levels)).abs().max()
    assert distance * math.sqrt(len(levels)) < 2.23


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["rand", "randn"])
def test_continuous_distributions(name, dtype):
    count = 200_000
    draw = rewritten(lambda: getattr(torch, name)(count, dtype=dtype))
    first, second = draw(), draw()
    assert_follows(first, torch.special.ndtr if name == "randn" else lambda x: x)
    for other in (second, *(first.roll(lag) for lag in (1, 2, 3, 4))):
        for power in (1, 2):
            correlation = torch.corrcoef(torch.stack([first, other]) ** power)[0, 1]
            assert abs(correlation) < 4.5 / math.sqrt(count)


def test_discrete_distributions():
    count = 200_000
    x = torch.empty(count)
    integers, ones = rewritten(
        lambda x: (torch.randint(-3, 34, (count,)), torch.bernoulli(x, 0.2)), x
    )(x)
    expected = count / 37
    chi_squared = ((torch.bincount(integers + 3, minlength=37) - expected) ** 2 / expected).sum()
    assert chi_squared < 76.4  # 36 degrees of freedom, at a level of 1 in 10,000.
    assert abs(ones.mean() - 0.2) < 4.5 * math.sqrt(0.2 * 0.8 / count)


def test_ends_of_ranges():
    def fn(x):
        return torch.bernoulli(x, 0.0), torch.bernoulli(x, 1.0), x.clone().uniform_(1, 1 + 2**-6)

    x = torch.zeros(5000, dtype=torch.bfloat16)
    gm = rewritten(fn, x)
    assert [t.unique().tolist() for t in gm(x)] == [[0], [1], [1, 1 + 2**-7]]
    assert len(our_nodes(gm, "draw")) == 3
