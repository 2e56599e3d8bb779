import pytest
import torch
import torch.nn.functional as F
from cuda_cases import attention_calls, dtype_calls, outcome
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_meta_patches import behave_like_device, enable, patch_masked_scatter, report
from torch_meta_patches._device.attention import Attention, choose_kernel

pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype")


def ones(*shape, **options):
    return torch.ones(shape, device="meta", **options)


def _real_choices(device):
    return [torch._fused_sdp_choice(*qkv, **kw) for qkv, kw in attention_calls(device).values()]


def _our_choices(like):
    calls = attention_calls("meta").values()
    kernels = [choose_kernel(like, Attention(*qkv, **options)) for qkv, options in calls]
    return [(kernel.backend if kernel else SDPBackend.MATH).value for kernel in kernels]


def test_attention_kernels_are_the_cpus():
    assert _our_choices("cpu") == _real_choices("cpu")


def test_attention_kernels_are_those_recorded_on_a_gpu(recording, attention_as_recorded):
    assert "".join(map(str, _our_choices("cuda"))) == recording["attention"]


@pytest.mark.parametrize("like", ["cpu", "cuda"])
def test_attention_gives_the_right_shapes_and_gradients(like):
    with behave_like_device(like):
        for (query, key, value), options in list(attention_calls("meta").values())[1::14]:
            output = F.scaled_dot_product_attention(query, key, value, **options)
            assert output.shape == (*query.shape[:3], value.shape[3])
            grads = torch.autograd.grad(output.sum(), (query, key, value))
            assert [g.shape for g in grads] == [query.shape, key.shape, value.shape]


@pytest.mark.parametrize(
    "shapes",
    [
        [(4, 16, 8)] * 3,
        [(4, 16, 8), (1, 16, 8), (1, 16, 8)],
        [(2, 4, 16, 8), (2, 1, 16, 8), (2, 1, 16, 8)],
        [(2, 4, 16, 8), (2, 1, 16, 8), (2, 4, 16, 8)],
    ],
)
@pytest.mark.parametrize("mask", [None, (16, 16), (1, 16, 16)])
def test_attention_follows_the_installed_torch(shapes, mask):
    def arguments(device):
        inputs = [torch.ones(shape, device=device, requires_grad=True) for shape in shapes]
        return [*inputs, mask and torch.ones(mask, device=device)]

    is_fused = torch._fused_sdp_choice(*arguments("cpu")) != SDPBackend.MATH.value
    assert (choose_kernel("cpu", Attention(*arguments("meta"))) is not None) == is_fused
    for like in ("cpu", "cuda"):
        with behave_like_device(like):
            output = F.scaled_dot_product_attention(*(inputs := arguments("meta")))
            gradients = torch.autograd.grad(output.sum(), inputs[:3])
        assert [each.shape for each in (output, *gradients)] == [shapes[0], *shapes]


def test_the_efficient_kernel_takes_grouped_heads_from_torch_2_14():
    key = ones(1, 2, 16, 8)
    kernel = choose_kernel("cuda", Attention(ones(1, 4, 16, 8), key, key, enable_gqa=True))
    assert (kernel is not None) == (torch.__version__ >= "2.14")


CONVOLUTIONS = [
    *[{}, {"groups": 2, "weight": (6, 2, 3, 3)}, {"groups": 2}, {"groups": 0}],
    *[{"groups": 4, "weight": (6, 1, 3, 3)}, {"weight": (6, 3, 3, 3)}, {"weight": (6, 4, 9, 9)}],
    *[{"bias": (6,)}, {"bias": (5,)}, {"stride": 0}, {"padding": -1}, {"dilation": 0}],
    *[{"dilation": 4}, {"image": (0, 4, 8, 8)}, {"image": (2, 4, 0, 8)}],
    *[{"weight": (4, 6, 3, 3), "output_padding": n, "stride": 2} for n in (1, 2)],
    *[{"weight": (5, 6, 3, 3), "output_padding": 0}],
]


@pytest.mark.parametrize("case", CONVOLUTIONS, ids=str)
def test_convolutions_are_accepted_and_refused_as_on_the_cpu(patched, case):
    def result(device):
        options = {"image": (2, 4, 8, 8), "weight": (6, 4, 3, 3)} | case
        shapes = [options.pop(name) for name in ("image", "weight", "bias") if name in options]
        convolve = F.conv_transpose2d if "output_padding" in case else F.conv2d
        try:
            return convolve(
                *(torch.ones(shape, device=device) for shape in shapes), **options
            ).shape
        except RuntimeError:
            return "refused"

    assert result("meta") == result("cpu")


def test_the_users_choice_of_kernel_holds(patched):
    x = ones(1, 2, 8, 8, dtype=torch.bfloat16, requires_grad=True)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert "Flash" in F.scaled_dot_product_attention(x, x, x).grad_fn.name()
        with pytest.raises(RuntimeError, match="No available kernel"):
            F.scaled_dot_product_attention(x.float(), x.float(), x.float())
    with sdpa_kernel(SDPBackend.MATH):
        F.scaled_dot_product_attention(x, x, x)
    assert [entry.subject for entry in report().declined] == ["attention"]


def test_dtypes_are_accepted_and_refused_as_on_the_cpu():
    calls = dtype_calls("cpu")
    del calls["autocast LSTM"]  # oneDNN takes bf16 only on some processors.
    expected = {name: outcome(call) for name, call in calls.items()}
    assert (expected["mm"], expected["grouped_mm fp32"]) == ("refused", "torch.float32")
    with enable(like="cpu"):
        assert {name: outcome(dtype_calls("meta")[name]) for name in calls} == expected


def test_dtypes_are_accepted_and_refused_as_recorded_on_a_gpu(patched, recording):
    assert {n: outcome(call) for n, call in dtype_calls("meta").items()} == recording["dtypes"]


def test_grouped_mm_in_fp32_has_gradients(patched):
    rows, weights = ones(8, 16, requires_grad=True), ones(2, 16, 32, requires_grad=True)
    output = torch._grouped_mm(rows, weights, torch.tensor([4, 8], device="meta").int())
    output.backward(torch.ones_like(output))
    assert (output.shape, rows.grad.shape, weights.grad.shape) == ((8, 32), (8, 16), (2, 16, 32))


def test_patch_masked_scatter_changes_nothing():
    def state():
        table = torch._C._dispatch_dump_table("aten::masked_scatter")
        return table, torch.masked_scatter, torch.Tensor.masked_scatter

    before = state()
    with patch_masked_scatter():
        assert state() == before


@pytest.mark.parametrize("context", [patch_masked_scatter, enable])
def test_masked_scatter_is_right(context):
    mask, source = ones(2, 3, dtype=torch.bool), ones(6, requires_grad=True)
    graphs = []
    with context():
        result = ones(3).masked_scatter(mask, source)
        result.sum().backward()
        assert (result.shape, source.grad.shape) == ((2, 3), (6,))
        assert ones(2, 3).t().masked_scatter(mask.t(), source).stride() == (2, 1)
        with pytest.raises(RuntimeError):
            ones(3).masked_scatter(mask, source.bfloat16())
        with pytest.raises(RuntimeError):
            ones(3).masked_scatter(ones(4, dtype=torch.bool), source)
        compiled = torch.compile(
            lambda x: x.masked_scatter(mask, source), backend=lambda gm, _: graphs.append(gm) or gm
        )
        compiled(ones(3))
    assert "masked_scatter" in graphs[0].code
