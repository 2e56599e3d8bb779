"""On a GPU, sums along a matrix's rows and down its columns share one pass over it."""

import pytest
import torch
from support import FLOATS, Fused, assert_same, h100_launches, sample

from dvm_graph_fusion._compiler.bytecode import KernelRecord
from dvm_graph_fusion._targets.extension import native


def centred(grad, x, weight):
    scaled = grad.float() * weight
    return (scaled - x * scaled.mean(-1, keepdim=True)).to(x.dtype), _down(grad.float() * x)


def with_a_bias_gradient(grad, x, weight):
    """The last sum reads a rounded result, through a view."""
    dx, d_weight = centred(grad, x, weight)
    return dx, d_weight, _down(dx.flatten(0, -2).float())


def with_two_sums_in_turn(grad, x, weight):
    deviations = x.float() - x.float().mean(-1, keepdim=True)
    normal = deviations * deviations.square().mean(-1, keepdim=True).rsqrt()
    return (normal * weight).to(x.dtype), x.flatten(0, -2).amax(0), _down(x.float() * grad)


def over_a_dead_operand(grad, x, weight):
    return centred(grad.cumsum(0), x, weight)


def _down(matrix):
    return matrix.mean(list(range(matrix.dim() - 1)))


def needs_the_columns_first(grad, x, weight):
    shifted = x.float() - _down(x.float())
    return (shifted - shifted.mean(-1, keepdim=True)).to(x.dtype)


def reads_other_rows(grad, x, weight):
    dx, _ = centred(grad, x, weight)
    return dx, _down(dx.flip(0).float() * x)


def keeps_each_rows_sum(grad, x, weight):
    return x.float().mean(-1), _down(x.float())


CROSSED = [centred, with_a_bias_gradient, with_two_sums_in_turn, over_a_dead_operand]
APART = [needs_the_columns_first, reads_other_rows, keeps_each_rows_sum]
SHAPES = [(4, 300, 768), (1111, 4096), (3, 701, 250), (9000, 40), (800, 1001), (800, 7168)]


def arguments(shape, dtype, device):
    return (
        sample(shape, dtype, device),
        sample(shape, dtype, device),
        sample(shape[-1:], dtype, device),
    )


def passes(launches, shape):
    return [launch for launch in launches if launch.geometry.points == torch.Size(shape).numel()]


@pytest.mark.parametrize("function", CROSSED)
def test_the_matrix_is_read_once(function):
    shape = 8, 1024, 768
    args = [torch.empty(size, dtype=torch.bfloat16, device="meta") for size in (shape, shape, 768)]
    (launch,) = passes(h100_launches(Fused(function, *args)), shape)
    assert launch.kernel.sums_across


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        *((function, (8192, 768)) for function in APART),
        (centred, (64, 8192)),
        (centred, (999, 50_000)),
    ],
)
def test_other_work_stays_apart(function, shape):
    args = [
        torch.empty(size, dtype=torch.bfloat16, device="meta") for size in (shape, shape, shape[1])
    ]
    launches = passes(h100_launches(Fused(function, *args)), shape)
    assert len(launches) > 1 and not any(launch.kernel.sums_across for launch in launches)


@pytest.mark.parametrize(
    ("field", "value", "for_cuda"),
    [("tile_lanes", 32, True), ("tile_rows", 1, True), ("elements", 1, False)],
)
def test_the_verifier_wants_whole_rows_in_whole_warps(field, value, for_cuda):
    args = [torch.empty(size, device="meta") for size in ((8192, 768), (8192, 768), 768)]
    kernel = KernelRecord.from_buffer_copy(h100_launches(Fused(centred, *args))[0].bytecode)
    setattr(kernel, field, value)
    with pytest.raises(ValueError, match="a misplaced sum across the lanes"):
        native().verify(bytes(kernel), for_cuda, [2**40] * 200)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("function", "dtype"),
    [(centred, dtype) for dtype in FLOATS] + [(f, torch.float32) for f in CROSSED[1:] + APART],
)
def test_results_and_their_bits(function, dtype, shape):
    args = arguments(shape, dtype, "cuda")
    fused = Fused(function, *args)
    interpreted = fused(*args)
    tolerances = {"atol": 1e-4, "rtol": 1e-5} if function is over_a_dead_operand else {}
    assert_same(interpreted, function(*args), **tolerances)
    if shape[-1] <= 4096:
        assert any(launch.kernel.sums_across for launch in fused.launches) == (function in CROSSED)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # It waits for the specialized builds.
        specialized = fused(*args)
    graph.replay()
    assert_same(specialized, interpreted, atol=0, rtol=0)


@pytest.mark.gpu
def test_a_nan_stays_in_its_row_and_column():
    grad, x, weight = arguments((1001, 770), torch.bfloat16, "cuda")
    grad[1000, 769], x[3, 0] = torch.nan, torch.inf
    fused = Fused(centred, grad, x, weight)
    assert_same(fused(grad, x, weight), centred(grad, x, weight))
    assert fused.launches[0].kernel.sums_across
