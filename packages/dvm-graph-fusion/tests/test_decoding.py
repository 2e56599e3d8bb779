"""A step that writes one token: products with a vector, its attention, and its cache's writes."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import DEVICES, FLOATS, Fused, assert_same, check, fused_ops, reasons, sample
from torch.nn.attention import SDPBackend, sdpa_kernel

import dvm_graph_fusion as dvm
from dvm_graph_fusion._ir.dtypes import READINGS

pytestmark = [pytest.mark.usefixtures("decoding"), pytest.mark.parametrize("device", DEVICES)]


def assert_as_near_as_eager(actual, function, *args):
    """To float64's result. One more rounding of the result is allowed."""
    eager = function(*args)
    truth = function(*(x.double() if x.is_floating_point() else x for x in args))
    assert (actual.dtype, actual.shape) == (eager.dtype, eager.shape)
    step = torch.finfo(eager.dtype).eps * truth.norm()
    assert (actual.double() - truth).norm() <= (eager.double() - truth).norm() + step


def multiplies_by_blas(fused):
    return any(value.op == "matmul" for program in fused.programs for value in program.values)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("inner", "outer"), [(2, 3), (20, 700), (5001, 3), (576, 300), (2048, 2048), (9000, 2050)]
)
def test_products_with_a_vector(device, dtype, inner, outer):
    x, bias = sample((1, inner), dtype, device), sample((outer,), dtype, device)
    weight = sample((outer, inner), dtype, device)
    cases = [
        (F.linear, x, weight, bias),
        (lambda x, w, b: b.addmm(x, w, beta=0.5, alpha=2), x, weight.t().contiguous(), bias),
        (lambda x, w: w @ x.t(), x, weight),
        (lambda x, w: x.expand(2, 1, -1).bmm(w.t().expand(2, -1, -1)), x, weight),
    ]
    for function, *args in cases:
        fused = Fused(function, *args)
        assert_as_near_as_eager(fused(*args), function, *args)
        assert not (fused.left or multiplies_by_blas(fused))


def bytewise(x, packed, scales):
    return F.linear(x, packed.char().to(x.dtype)) * scales[:, 0]


def nibbles_side_by_side(x, packed, scales):
    weight = torch.stack([packed & 15, packed >> 4], -1).flatten(1).to(x.dtype) - 8
    groups = weight.view(*scales.shape, -1) * scales[..., None]
    return F.linear(torch.cat([x, -x], 1), groups.flatten(1))


def nibbles_in_halves(x, packed, scales):
    weight = torch.cat([packed & 15, packed >> 4], 1).to(torch.int8) - 8
    return F.linear(torch.cat([x, -x], 1), weight.to(x.dtype) * scales[:, :1])


def int8_op(x, packed, scales):
    return torch._weight_int8pack_mm(x, packed.view(torch.int8), scales[:, 0].contiguous())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("function", [bytewise, nibbles_side_by_side, nibbles_in_halves, int8_op])
def test_quantized_weights_are_never_widened(device, dtype, rows, function):
    x, scales = sample((rows, 512), dtype, device), sample((304, 8), dtype, device)
    packed = torch.randint(256, (304, 512), device=device).byte()
    fused = Fused(function, x, packed, scales)
    exact = bytewise if function is int8_op else function
    assert_as_near_as_eager(fused(x, packed, scales), exact, x, packed, scales)
    assert not (fused.left or multiplies_by_blas(fused))
    made = [a for r in fused.regions for a in r._machine.last_plan.allocations]
    assert max(math.prod(allocation.shape) for allocation in made) < packed.numel() // 8
    assert any(a.kind in READINGS for launch in fused.launches for a in launch.kernel.accesses)


def test_more_rows_go_to_blas(device):
    args = sample((2, 40), device=device), sample((30, 40), device=device)
    assert multiplies_by_blas(check(lambda x, w: F.linear(x, w).relu(), *args))


@pytest.mark.parametrize("heights", [(512, 512), (512, 128, 128)], ids=str)
def test_products_of_one_vector_share_a_kernel(device, heights):
    def function(x, *weights):
        products = [F.linear(x, weight) for weight in weights]
        return F.silu(products[0]) * products[1] if len(weights) == 2 else torch.cat(products, -1)

    args = [sample(shape, device=device) / 4 for shape in [(1, 1, 64), *((n, 64) for n in heights)]]
    reducing = [launch for launch in check(function, *args).launches if launch.kernel.reduced]
    assert len(reducing) == 1


def attend(query, key, value, mask):
    repeats = query.shape[1] // key.shape[1]
    key, value = (x[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) for x in (key, value))
    return F.scaled_dot_product_attention(query, key, value, mask, scale=0.2)


def attention_arguments(device, dtype, queries=1, keys=70, groups=2):
    shapes = (3, 4, queries, 64), (3, groups, keys, 64), (3, groups, keys, 64)
    mask = torch.rand(3, 1, queries, keys, device=device) < 0.7
    mask[..., 0] = True
    return *(sample(shape, dtype, device) for shape in shapes), mask


def replayed(function, *args):
    fused = dvm.fuse(function)
    return [fused(*args) for _ in range(4)][-1]


def is_attention_fused():
    return any("attention" in name for name in fused_ops())


def backends(device, dtype):
    if device == "cpu":
        return [SDPBackend.FLASH_ATTENTION]
    has_cudnn = dtype != torch.float32 and torch.cuda.get_device_capability() >= (8, 0)
    return [SDPBackend.EFFICIENT_ATTENTION, *[SDPBackend.CUDNN_ATTENTION] * has_cudnn]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("sizes", [(1, 70, 2), (1, 3000, 4), (3, 64, 1)], ids=str)
def test_masked_attention(device, dtype, sizes):
    args = attention_arguments(device, dtype, *sizes)
    for backend in backends(device, dtype):
        dvm.report(clear=True)
        with sdpa_kernel([backend, SDPBackend.MATH], set_priority=True):
            assert_as_near_as_eager(replayed(attend, *args), attend, *args)
        assert is_attention_fused(), reasons()


def test_attention_to_nothing_and_to_nan(device):
    query, key, value, mask = attention_arguments(device, torch.bfloat16)
    mask[0], mask[1, ..., 5], key[1, 0, 5] = False, False, math.nan
    for backend in backends(device, query.dtype):
        with sdpa_kernel(backend):
            results = replayed(attend, query, key, value, mask), attend(query, key, value, mask)
        assert_same(*results, atol=1e-2, rtol=1.6e-2)
    assert is_attention_fused()


@pytest.mark.parametrize("kind", ["floats", "none", "many queries", "gradients"])
def test_other_attention_stays_with_pytorch(device, kind):
    *tensors, mask = attention_arguments(device, torch.bfloat16, 9 if "queries" in kind else 1)
    if kind == "floats":
        mask = torch.full_like(mask, torch.finfo(torch.bfloat16).min, dtype=torch.bfloat16)
    tensors[0].requires_grad_(kind == "gradients")
    args = *tensors, None if kind == "none" else mask
    assert_same(replayed(attend, *args), attend(*args))
    assert "clone" in fused_ops() and not is_attention_fused()


def test_masks_of_both_kinds_in_one_call(device):
    def function(query, key, value, mask, numbers):
        return attend(attend(query, key, value, mask), key, value, numbers)

    args = attention_arguments(device, torch.float32, keys=64)
    args = *args, sample(args[-1].shape, device=device)
    assert_same(replayed(function, *args), function(*args))
    assert is_attention_fused() and "without a mask of bools" in str(reasons())


def kernels_over(points):
    plans = [region._machine.last_plan for region in dvm.report().regions]
    launches = [launch for plan in plans for launch in plan.launches if not launch.kernel.reduced]
    return [launch for launch in launches if launch.geometry.points > points]


def counted(cache, count, x):
    at = torch.arange(len(x), device=x.device) + count
    count.add_(len(x))
    cache.index_copy_(0, at, x.exp())
    return cache[:40].sum(0) * count


def reads_before(cache, count, x):
    old = cache[:40].sum(0)
    return counted(cache, count, x) - old


def reads_a_view_made_before(cache, count, x):
    view = cache[:40]
    return counted(cache, count, x) - view.amax(0)


def writes_twice(cache, count, x):
    return counted(cache, count, x) + counted(cache, count, -x)


def returns_a_view(cache, count, x):
    return counted(cache, count, x), cache[:40]


def changes_its_source_later(cache, count, x):
    source = x + 1
    cache.index_copy_(0, torch.arange(len(x), device=x.device) + count, source)
    source[:, ::2].mul_(3)
    count.add_(1)
    return source


def assigns(cache, count, x):
    cache[torch.arange(len(x), device=x.device) - count] = x * 2
    count.add_(1)
    return cache[-40:].sum(0)


WRITES = [counted, assigns, changes_its_source_later, reads_a_view_made_before, returns_a_view]
KEPT_IN_PLACE = [reads_before, writes_twice]


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("function", WRITES + KEPT_IN_PLACE)
def test_writes_to_a_cache_touch_only_their_rows(device, function, rows):
    ours = sample((100, 16), device=device), torch.tensor(0, device=device)
    eagers, fused = copy.deepcopy(ours), dvm.fuse(function)
    for _ in range(6):
        x, versions = sample((rows, 16), device=device), [one._version for one in ours]
        assert_same((fused(*ours, x), ours), (function(*eagers, x), eagers), atol=1e-4, rtol=1e-5)
        assert all(one._version > old for one, old in zip(ours, versions, strict=True))
    assert dvm.report().callables[0].replayed == 5
    assert bool({"index_copy", "index_put"} & fused_ops()) == (function in WRITES)
    assert not kernels_over(rows * 16)


def test_a_write_does_not_pass_an_op_that_can_raise(device):
    def function(cache, count, x, matrix):
        return torch.linalg.cholesky(matrix), counted(cache, count, x)

    args = [sample((100, 16), device=device), torch.tensor(0, device=device)]
    args += [sample((1, 16), device=device), torch.eye(3, device=device)]
    replayed(function, *args)
    before = copy.deepcopy(args)
    with pytest.raises(torch.linalg.LinAlgError):
        replayed(function, *args[:3], -args[3])
    assert_same(args, before)
    assert "index_copy" not in fused_ops()


def test_a_llama_step_is_only_machine_kernels(device):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 300}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=3, eos_token_id=None)
    eager = transformers.LlamaForCausalLM(config).to(device).eval()
    fused, prompt = dvm.fuse(copy.deepcopy(eager)), torch.randint(300, (1, 9), device=device)
    options = {"cache_implementation": "static", "disable_compile": True, "max_new_tokens": 24}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    logits = [model.generate(prompt, **options).logits for model in (fused, eager)]
    assert_same(*logits, atol=1e-4, rtol=1e-4)
    assert not reasons()
    assert not kernels_over(512)
