"""Compiled code draws eager's bits, and leaves the generator where eager does."""

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_draws_as_eager,
    assert_identical,
    fused_count,
    generator_states,
    reasons,
    rewritten,
    seeded,
)
from programs import ATEN_OPS, FLOATS, LARGE_SHAPES, OPS, SMALL_SHAPES, Program
from torch._inductor.utils import run_and_get_code

import inductor_random_fusion as fusion
from inductor_random_fusion._capture import alignment

EVERY_OP = OPS | ATEN_OPS


@pytest.fixture(autouse=True)
def _enabled():
    fusion.enable()


def check_program(program, candidate, device):
    for seed in (5, 2**64 - 3):
        expected = seeded(program.function(), program.operands(device), seed=seed)
        states = generator_states()
        actual = seeded(candidate, program.operands(device), seed=seed)
        for draw, ours, eager in zip(program.used(), actual, expected, strict=True):
            assert_identical(ours, eager, msg=lambda text, draw=draw: f"{draw}\n{text}")
            if draw.op != "normal_tensors":  # PyTorch traces this one with other strides.
                assert ours.is_contiguous() == eager.is_contiguous(), draw
        assert_identical(generator_states(), states)
    assert "did not match" not in reasons()


@pytest.mark.parametrize("seed", range(24))
def test_random_programs_as_graphs(seed):
    program = Program(seed, EVERY_OP, SMALL_SHAPES, length=16)
    gm = rewritten(program.function(), program.operands("cpu"))
    check_program(program, gm, "cpu")
    assert "sequential" in reasons()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_programs_compiled_on_cpu(seed):
    program = Program(seed, EVERY_OP, SMALL_SHAPES, length=16)
    check_program(program, torch.compile(program.function(), fullgraph=True), "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(28))
def test_random_programs_compiled_on_gpu(seed):
    program = Program(seed, EVERY_OP, SMALL_SHAPES + LARGE_SHAPES * 2, length=10)
    check_program(program, torch.compile(program.function(), fullgraph=True), "cuda")
    assert fused_count()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_dropout_at_every_alignment(dtype):
    """One compiled function sees them all, so it must notice that the address has changed."""
    memory = torch.randn(2_400_008, device="cuda").to(dtype)
    compiled = torch.compile(lambda x: F.dropout(x, 0.1), dynamic=False)
    for offset in (0, 1, 2, 4, 8):
        x = memory[offset : offset + 2_400_000]
        assert_draws_as_eager(compiled, lambda x: F.dropout(x, 0.1), x)
    assert fused_count() and not reasons()


def test_an_input_of_dropout_is_guarded_on_its_alignment(monkeypatch):
    monkeypatch.setattr(alignment, "DEVICE_TYPE", "cpu")
    guarded = []

    def backend(gm, inputs):
        guarded.append(alignment.guard_alignments(gm, inputs))
        return gm

    compiled = torch.compile(lambda x, y: F.dropout(x.view(2, 4)) + y[0], backend=backend)
    for first, second in [(0, 0), (4, 1), (1, 0), (5, 2), (0, 3)]:
        compiled(torch.ones(first + 8)[first:], torch.ones(second + 8)[second:])
    assert guarded == [((0, 0),), ((0, 4),)]


@pytest.mark.slow
def test_dynamic_sizes(device):
    def fn(x):
        rows = x.shape[0]
        noise = torch.randn(2 * rows + 1, device=device)
        return noise, F.dropout(x, 0.2), torch.randint(rows, (rows - 2, 3), device=device)

    compiled = torch.compile(fn, dynamic=True, fullgraph=True)
    large = (2_500_001, 300_000) if device == "cuda" else ()
    for rows in (*large, 5, 12, 2, 1001):
        assert_draws_as_eager(compiled, fn, torch.ones(rows, 6, device=device))
    assert bool(fused_count()) == (device == "cuda")


@pytest.mark.slow
def test_size_that_depends_on_data(device):
    def fn(x):
        return torch.rand_like(x.nonzero(), dtype=torch.float32), torch.rand(5, device=device)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_draws_as_eager(torch.compile(fn, fullgraph=True), fn, torch.arange(9, device=device))


@pytest.mark.slow
def test_draws_inside_control_flow_keep_their_place(device):
    def fn(flag, x):
        before = torch.rand_like(x)
        chosen = torch.cond(flag, lambda x: torch.randn_like(x), lambda x: x.clone(), (x,))
        return torch.rand_like(x), chosen, before

    def plain(flag, x):
        before, chosen = torch.rand_like(x), torch.randn_like(x) if flag else x
        return torch.rand_like(x), chosen, before

    compiled, x = torch.compile(fn, fullgraph=True), torch.ones(20, device=device)
    for flag in (True, False):
        assert_draws_as_eager(compiled, plain, torch.tensor(flag, device=device), x)


@pytest.mark.slow
def test_draws_under_vmap():
    def fn(x):
        return torch.vmap(lambda row: F.dropout(row, 0.5), randomness="different")(x)

    assert_draws_as_eager(torch.compile(fn, fullgraph=True), fn, torch.ones(3, 20))


@pytest.mark.slow
def test_freezing_folds_no_draw():
    weight = torch.nn.Parameter(torch.ones(9))

    def fn():
        return torch.rand_like(weight), torch.multinomial(weight, 3)

    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        compiled = torch.compile(fn)
        for seed in (1, 2):
            assert_draws_as_eager(compiled, fn, seed=seed)


@pytest.mark.slow
def test_default_device_and_dtype(device):
    def fn():
        return torch.rand(9), torch.randn(3, 3), torch.randint(7, (4,))

    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device(device):
            assert_draws_as_eager(torch.compile(fn), fn)
    finally:
        torch.set_default_dtype(torch.float32)


def test_default_device_reaches_the_graph():
    with torch.device("meta"):
        assert torch.compile(lambda: torch.rand(9))().is_meta


@pytest.mark.slow
def test_fallback_random_fuses_nothing(device, stream):
    def fn(x):
        return (
            F.dropout(x[1:], 0.3),
            torch.randn_like(x),
            torch.bernoulli(x),
            F.rrelu(-x, training=True),
        )

    compiled = torch.compile(fn, options={"fallback_random": True})
    assert_draws_as_eager(compiled, fn, torch.rand(1001, device=device))
    assert not fused_count() and "fallback_random" in reasons()


@pytest.mark.gpu
def test_draws_share_a_kernel_with_their_neighbours(stream):
    def fn(x):
        return F.dropout(x, 0.1) * torch.rand_like(x) + torch.randn_like(x)

    compiled, x = torch.compile(fn), torch.ones(1000, device="cuda")
    _, (code,) = run_and_get_code(compiled, x)
    assert code.count("= torch.ops.inductor_random_fusion.reserve.default(") == 1
    assert code.count(".run(") == 1
    torch.cuda.set_sync_debug_mode("error")
    try:
        compiled(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_normals_match_in_bulk():
    def fn():
        return torch.randn(2**27, device="cuda")

    assert torch.equal(seeded(torch.compile(fn)), seeded(fn))
    assert fused_count() == 1


@pytest.mark.gpu
def test_rewritten_graph_is_exact_without_inductor():
    program = Program(0, OPS, SMALL_SHAPES + LARGE_SHAPES[:2], length=len(OPS))
    check_program(program, rewritten(program.function(), program.operands("cuda")), "cuda")


@pytest.mark.gpu
def test_pinned_result(stream):
    assert torch.compile(lambda: torch.rand(8, pin_memory=True))().is_pinned()
