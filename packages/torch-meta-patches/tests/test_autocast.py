import contextlib

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from torch_meta_patches import enable, support_autocast_for_meta
from torch_meta_patches._compat import find_op
from torch_meta_patches._device.autocast_rules import RECURRENT, rules

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def ones(*shape, **options):
    return torch.ones(shape, device="meta", **options)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_linear_casts_its_output_and_saved_tensors_but_not_its_gradient(dtype):
    layer, saved = nn.Linear(4, 3, device="meta"), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with support_autocast_for_meta():
        with torch.autocast("meta", dtype), hooks:
            assert torch.get_autocast_dtype("meta") == dtype
            output = layer(ones(2, 4))
        output.sum().backward()
        assert layer(ones(2, 4)).dtype == FP32
    assert {output.dtype, *(tensor.dtype for tensor in saved)} == {dtype}
    assert layer.weight.grad.dtype == FP32


@pytest.mark.parametrize(
    ("like", "default", "softmax"), [("cuda", FP16, FP32), ("cpu", BF16, BF16)]
)
def test_like_chooses_the_default_dtype_and_the_rules(like, default, softmax):
    with support_autocast_for_meta(like), torch.autocast("meta"):
        product = ones(2, 2) @ ones(2, 2)
        assert (product.dtype, product.softmax(0).dtype) == (default, softmax)


class _StopError(Exception):
    pass


class _FirstOp(TorchDispatchMode):
    """In inference mode an op arrives whole, just as autocast passed it on."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("to", "_to_copy", "device"):
            return op(*args, **kwargs or {})
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        dtypes = [
            getattr(x, "dtype", x) for x in leaves if isinstance(x, torch.Tensor | torch.dtype)
        ]
        raise _StopError(str(op), dtypes)


def _what_autocast_passes_on(op, device, dtypes):
    samples = {"int": 1, "float": 1.0, "bool": False, "number": 2, "str": "fro", "List[int]": [1]}
    dtypes = iter(dtypes * 8)

    def sample(kind):
        if kind.startswith("Optional"):
            return None
        if "Tensor" not in kind:
            return samples[kind]
        tensor = torch.empty(2, 2, dtype=next(dtypes), device=device)
        return {"Tensor": tensor, "List[Tensor]": [tensor, tensor]}.get(kind, [])

    required = [arg for arg in op._schema.arguments if not arg.has_default_value()]
    args = [sample(str(arg.type)) for arg in required if not arg.kwarg_only]
    kwargs = {arg.name: sample(str(arg.type)) for arg in required if arg.kwarg_only}
    dtype_before = torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, True)  # torch.autocast("cuda") would want a GPU.
    torch.set_autocast_dtype(device, BF16)
    try:
        with _FirstOp():
            op(*args, **kwargs)
    except _StopError as seen:
        return seen.args
    except RuntimeError as error:
        assert "unsafe" in str(error)
        return "refused"
    finally:
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, dtype_before)


@pytest.mark.parametrize("like", ["cpu", "cuda"])
def test_every_covered_op_is_cast_as_torch_casts_it(like):
    names = [name for name in rules(like) if name.removeprefix("aten::") not in RECURRENT[like]]
    ops = [
        op
        for op in map(find_op, names)
        if "Dimname" not in str(op._schema) and "name" not in str(op).lower()
    ]
    assert len(ops) > 100
    cases = [
        (op, dtypes) for op in ops for dtypes in ([FP32], [BF16], [BF16, FP32], [torch.float64])
    ]
    with torch.inference_mode():
        with FakeTensorMode() if like == "cuda" else contextlib.nullcontext():
            expected = {f"{op}{d}": _what_autocast_passes_on(op, like, d) for op, d in cases}
        with support_autocast_for_meta(like):
            found = {f"{op}{d}": _what_autocast_passes_on(op, "meta", d) for op, d in cases}
    assert found == expected


def test_every_call_form_of_the_state_functions(patched):
    assert torch.is_autocast_enabled() is False
    assert torch.is_autocast_enabled(device_type="cpu") is False
    assert torch.set_autocast_enabled(False) is None
    assert torch.amp.is_autocast_available("meta")
    torch.set_autocast_dtype(device_type="meta", dtype=BF16)
    torch.set_autocast_enabled(device_type="meta", enabled=True)
    assert torch.is_autocast_enabled(device_type="meta") and not torch.is_autocast_enabled("cpu")
    assert (ones(2, 2) @ ones(2, 2)).dtype == torch.get_autocast_dtype(device_type="meta") == BF16
    torch.set_autocast_enabled("meta", False)
    assert (ones(2, 2) @ ones(2, 2)).dtype == FP32


def test_each_device_obeys_only_its_own_autocast(patched):
    real = torch.ones(2, 2)
    with torch.autocast("meta", BF16):
        assert (real @ real).dtype == FP32
        with torch.autocast("cpu", FP16):
            assert ((real @ real).dtype, (ones(2, 2) @ ones(2, 2)).dtype) == (FP16, BF16)


@pytest.mark.parametrize("device", ["meta", "cuda"])
def test_regions_kept_in_fp32(patched, device):
    with torch.autocast("meta", BF16):
        with torch.autocast(device, enabled=False):
            assert (ones(2, 2) @ ones(2, 2)).dtype == FP32
        assert (ones(2, 2) @ ones(2, 2)).dtype == BF16


def test_regions_that_transformers_keeps_in_fp32(patched):
    generic = pytest.importorskip("transformers.utils.generic")
    with torch.autocast("meta", BF16), generic.maybe_autocast("meta", enabled=False):
        assert (ones(2, 2) @ ones(2, 2)).dtype == FP32


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_under_autocast(patched, reentrant):
    layer, seen = nn.Linear(4, 4, device="meta"), []

    def block(x):
        seen.append((hidden := layer(x)).dtype)
        return hidden.sin()

    with torch.autocast("meta", BF16):
        output = checkpoint(block, ones(2, 4, requires_grad=True), use_reentrant=reentrant)
    output.sum().backward()
    assert (seen, layer.weight.grad.dtype) == ([BF16, BF16], FP32)


def test_multihead_attention_matches_the_cpu():
    def dtypes(device):
        x = torch.ones(3, 2, 8, device=device)
        with torch.autocast(device, BF16):
            return [out.dtype for out in nn.MultiheadAttention(8, 2, device=device)(x, x, x)]

    with enable(like="cpu"):
        assert dtypes("meta") == dtypes("cpu")
