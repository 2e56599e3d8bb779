import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from torch_meta_patches import measure, patch_dtype_abbrs, patch_dtype_to_type


@pytest.mark.parametrize("sign", ["", "u"])
@pytest.mark.parametrize("bits", range(1, 8))
def test_cat_trace_and_print(sign, bits):
    dtype = getattr(torch, f"{sign}int{bits}")
    x = torch.empty(2, 4, dtype=dtype, device="meta")
    with patch_dtype_abbrs(), patch_dtype_to_type():
        joined = torch.cat([x, x])
        graph = make_fx(lambda a: torch.cat([a, a]), tracing_mode="fake")(x)
        text = graph.print_readable(print_output=False)
    assert (joined.shape, joined.dtype) == ((4, 4), dtype)
    assert f"{sign or 'i'}{bits}[4, 4]" in text


def test_compiled_cat(patched):
    x = torch.empty(2, 4, dtype=torch.uint4, device="meta")
    joined = torch.compile(lambda a: torch.cat([a, a]), backend="aot_eager", fullgraph=True)(x)
    assert (joined.shape, joined.dtype) == ((4, 4), torch.uint4)


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.int4, 500), (torch.uint2, 250), (torch.int3, 375)]
)
def test_counted_at_the_packed_size(dtype, size):
    model = torch.nn.Module()
    model.register_buffer("packed", torch.empty(1000, dtype=dtype, device="meta"))
    with measure(model) as measurement:
        torch.cat([model.packed, model.packed])
    assert (measurement.at_peak.weights, measurement.peak_bytes) == (size, 3 * size)
