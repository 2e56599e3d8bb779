import pytest
import torch
import torch.nn.functional as F
from helpers import applied, assert_matches, declined
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import inductor_freezing_patterns as ifp
from inductor_freezing_patterns._attention.elements import ElementTracer

pytestmark = pytest.mark.usefixtures("device")

sdpa = F.scaled_dot_product_attention


def qkv(queries=5, keys=None, heads=4, kv_heads=None, **kwargs):
    key_shape = (2, kv_heads or heads, keys or queries, 8)
    return [torch.randn(shape, **kwargs) for shape in [(2, heads, queries, 8), *[key_shape] * 2]]


def run(function, *calls, dynamic=False, tolerance=1e-4, **options):
    """Check each call against eager, and return the attention nodes that the backend was given."""
    seen = []

    def backend(gm, example_inputs):
        graphs = (module.graph for module in gm.modules() if hasattr(module, "graph"))
        seen.extend(node for graph in graphs for node in graph.nodes if node.target is sdpa)
        return gm

    with ifp.enable(**options):
        compiled = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)
        for args in calls:
            assert_matches(compiled(*args), function(*args), tolerance)
    assert "analysis failed" not in repr(ifp.report())
    return seen


def kind(node):
    if node.kwargs.get("attn_mask") is not None or len(node.args) > 3:
        return "masked"
    return "causal" if node.kwargs["is_causal"] else "unmasked"


def masked_by(make):
    # Dynamo does not put every factory's result on the default device.
    return lambda q, k, v: sdpa(q, k, v, make(q.shape[2], k.shape[2]).to(q.device))


def rows(n):
    return torch.arange(n)[:, None]


def filled_in_place(n, m):
    mask = torch.zeros(n, m)
    mask.masked_fill_(torch.ones(n, m, dtype=torch.bool).triu_(1), -torch.inf)
    return mask


def packed_sequences(n, m):
    """As transformers builds it."""
    positions = torch.arange(n)[None].expand(2, -1)
    sequence = (torch.diff(positions, prepend=positions[:, :1] - 1, dim=-1) != 1).cumsum(-1)
    batch, row, column = torch.arange(2)[:, None, None, None], rows(n), torch.arange(m)
    return (column <= row) & (sequence[batch, row] == sequence[batch, column])


def written_through_a_view(n, m):
    mask = torch.ones(n, m, dtype=torch.bool)
    mask[1:].t()[1].zero_()
    return mask


def assigned(n, m):
    mask = torch.ones(n, m, dtype=torch.bool).tril()
    mask[0, -1] = True
    return mask


MASKS = {
    "ones": (lambda n, m: torch.ones(n, m, dtype=torch.bool), "unmasked"),
    "zeros": (lambda n, m: torch.zeros(1, 1, n, m), "unmasked"),
    "row >= 0": (lambda n, m: (rows(n) >= 0).expand(2, 1, n, m).contiguous(), "unmasked"),
    "arange": (lambda n, m: torch.arange(m) <= rows(n), "causal"),
    "tril": (lambda n, m: torch.ones(n, m).tril().bool(), "causal"),
    "triu": (lambda n, m: torch.full((n, m), -torch.inf).triu(1), "causal"),
    "transposed": (lambda n, m: (~torch.ones(m, n, dtype=torch.bool).tril(-1)).t(), "causal"),
    "where": (lambda n, m: torch.where(rows(n) < torch.arange(m), -1e30, 0.0), "causal"),
    "in place": (filled_in_place, "causal"),
    "packed sequences": (packed_sequences, "causal"),
    "off by one": (lambda n, m: torch.arange(m) <= rows(n) + 1, "masked"),
    "anticausal": (lambda n, m: torch.arange(m) >= rows(n), "masked"),
    "float tril": (lambda n, m: torch.ones(n, m).tril(), "masked"),
    "soft": (lambda n, m: torch.full((n, m), -5.0).triu(1), "masked"),
    "-1e9": (lambda n, m: torch.full((n, m), -1e9).triu(1), "masked"),
    "int32 wraps": (
        lambda n, m: (rows(n).int() + (2**31 - 3) > 0) | (torch.arange(m) < 1),
        "masked",
    ),
    "int64 wraps": (lambda n, m: (torch.arange(m) * 2**62 >= 0).expand(n, m), "masked"),
    "cast wraps": (lambda n, m: ((torch.arange(m) * 2**30).int() >= 0).expand(n, m), "masked"),
    "by head": (lambda n, m: torch.arange(m) <= rows(n) + torch.arange(4)[:, None, None], "masked"),
    "written through a view": (written_through_a_view, "masked"),
    "assigned": (assigned, "masked"),
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_masks_from_shapes(name, dynamic):
    make, expected = MASKS[name]
    calls = [qkv(5), qkv(7)] if dynamic else [qkv(5)]
    (node,) = run(masked_by(make), *calls, dynamic=dynamic)
    assert kind(node) == expected


def window(n, m):
    distance = rows(n) - torch.arange(m)
    return (distance >= 0) & (distance < 6)


def test_a_wide_window_is_causal_only_at_a_fixed_size():
    nodes = run(masked_by(window), qkv(6), qkv(7))
    assert list(map(kind, nodes)) == ["causal", "masked"]
    torch.compiler.reset()
    assert list(map(kind, run(masked_by(window), qkv(5), qkv(9), dynamic=True))) == ["masked"]
    assert "at every size" in declined("attention mask")


def test_a_fixed_mask_without_a_rule_is_computed():
    (node,) = run(masked_by(lambda n, m: torch.eye(n).cumsum(0) > 0), qkv())
    assert kind(node) == "causal"


@pytest.mark.parametrize(("queries", "expected"), [(1, "unmasked"), (3, "masked")])
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_queries_after_a_cache(queries, expected, dynamic):
    function = masked_by(lambda n, m: torch.arange(m) <= rows(n) + (m - n))
    nodes = run(function, qkv(queries, 7), qkv(queries, 9), dynamic=dynamic)
    assert set(map(kind, nodes)) == {expected}


def test_a_mask_from_the_caller_stays():
    causal = torch.ones(5, 5, dtype=torch.bool).tril()
    function = lambda q, k, v, mask: sdpa(q, k, v, mask)  # noqa: E731
    (node,) = run(function, [*qkv(), causal], [*qkv(), causal.t().contiguous()])
    assert kind(node) == "masked"
    assert "depends on data" in declined("attention mask")


@pytest.mark.parametrize(
    "write",
    [
        lambda mask, pad: mask.logical_and_(pad),
        lambda mask, pad: mask.expand_as(pad)[:, 1:].copy_(pad[:, 1:]),
        lambda mask, pad: torch.logical_and(pad, pad, out=mask),
        lambda mask, pad: mask.__iand__(pad),
        lambda mask, pad: torch.clamp_max_(max=pad, input=mask),
        lambda mask, pad: torch._foreach_copy_([pad.clone(), mask], [pad, pad]),
    ],
    ids=["method", "view", "out", "operator", "keyword", "list"],
)
def test_a_mask_that_data_is_written_into_stays(write):
    def function(q, k, v, pad):
        mask = q.new_ones((5, 5), dtype=torch.bool)
        first = sdpa(q, k, v, mask)
        write(mask, pad)
        return first, sdpa(q, k, v, mask)

    nodes = run(function, [*qkv(), torch.ones(5, 5, dtype=torch.bool).tril()])
    assert list(map(kind, nodes)) == ["unmasked", "masked"]


def test_a_mask_that_batch_norm_writes_into_stays():
    def function(q, k, v):
        mask = q.new_zeros(5)
        F.batch_norm(q[0, 0].t() * 50, mask, q.new_ones(5), training=True)
        return sdpa(q, k, v, mask.expand(5, 5))

    assert list(map(kind, run(function, qkv()))) == ["masked"]


def test_a_tensor_that_is_reshaped_in_place_stops_the_rewrites():
    def function(q, k, v):
        k = k.clone()
        result = sdpa(q, expanded(k), expanded(v))
        return result, k.transpose_(1, 2)

    (node,) = run(function, qkv(kv_heads=2))
    assert "enable_gqa" not in node.kwargs
    assert "in place" in declined("attention")


@pytest.mark.parametrize("scale", [0.0, -1.0, 1e-60])
def test_a_scale_that_is_not_positive_keeps_the_mask(scale):
    def function(q, k, v):
        return sdpa(q, k, v, q.new_ones((5, 5), dtype=torch.bool).tril(), scale=scale)

    assert list(map(kind, run(function, qkv()))) == ["masked"]
    assert "scale" in declined("attention mask")


def global_tokens(count):
    def make(n, m):
        column = torch.arange(m)
        mask = rows(n) >= column + 3
        for token in range(count):
            mask = mask | (column == 2 * token)
        return mask

    return make


def test_the_analysis_is_linear_in_the_mask_and_declines_a_huge_one(monkeypatch):
    steps = []
    monkeypatch.setattr(ElementTracer, "_take_step", lambda self: steps.append(None))
    counts = []
    for terms in (14, 28):
        run(masked_by(global_tokens(terms)), qkv(64))
        counts.append(len(steps))
        steps.clear()
    assert 14 < counts[0] < counts[1] <= 2.2 * counts[0]
    run(masked_by(global_tokens(250)), qkv(64))
    assert not steps
    assert "over 400 operations" in declined("attention mask")


def test_a_mask_read_at_ever_more_positions_is_given_up():
    def make(n, m):
        mask = torch.arange(m + 2**20) % 2 >= 0
        for power in range(20):
            mask = mask[2**power :] | mask[: -(2**power)]
        return mask[:m].expand(n, m)

    assert list(map(kind, run(masked_by(make), qkv(), dynamic=True))) == ["masked"]


def attend_to_itself(q):
    mask = q.new_ones((5, 5), dtype=torch.bool).tril()
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(q, q, q, mask).sum()


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap])
def test_torch_func_is_left_alone(transform):
    function, q = transform(attend_to_itself), qkv()[0]
    with ifp.enable():
        torch.testing.assert_close(torch.compile(function, backend="aot_eager")(q), function(q))
    assert "torch.func" in declined("attention")


def test_a_random_mask_stays():
    (node,) = run(masked_by(lambda n, m: torch.rand(n, m) < 2), qkv())
    assert kind(node) == "masked"


def test_a_view_after_the_call_still_works():
    def function(q, k, v):
        q, k, v = (t.transpose(1, 2).contiguous().transpose(1, 2) for t in (q, k, v))
        # On CUDA, a mask without a unit stride sends eager to the unfused kernel.
        result = sdpa(q, k, v, (torch.arange(5, device=q.device)[:, None] >= 0).expand(5, 5))
        return result.view(8, 5, 8) if result.is_contiguous() else result

    assert list(map(kind, run(function, qkv()))) == ["unmasked"]


def expanded(x):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, 2, length, width).reshape(batch, -1, length, width)


def before_the_transpose(x):
    return x.transpose(1, 2).unsqueeze(3).expand(-1, -1, -1, 2, -1).flatten(2, 3).transpose(1, 2)


def tiled(x):
    return x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)


def interleaved(x):
    return x.repeat_interleave(2, dim=1)


def half_on_gpu(device):
    """CUDA has no fused float32 kernel for grouped heads."""
    return (torch.float16, 4e-3) if device == "cuda" else (torch.float32, 1e-4)


@pytest.mark.parametrize(
    ("repeat_keys", "repeat_values", "kv_heads", "grouped"),
    [
        (expanded, expanded, 2, True),
        (before_the_transpose, interleaved, 2, True),
        (lambda x: x.expand(-1, 4, -1, -1), lambda x: x.repeat_interleave(4, 1), 1, True),
        (tiled, tiled, 2, False),
        (expanded, lambda x: x.repeat(1, 2, 1, 1), 2, False),
        (lambda x: expanded(x).mul_(2), expanded, 2, False),
        (lambda x: x.repeat_interleave(2, 2), lambda x: x.repeat_interleave(2, 2), 4, False),
    ],
    ids=["expand", "mixed", "one head", "tiled", "keys only", "written to", "along the sequence"],
)
def test_repeated_heads(repeat_keys, repeat_values, kv_heads, grouped, device):
    def function(q, k, v):
        return sdpa(q, repeat_keys(k), repeat_values(v))

    dtype, tolerance = half_on_gpu(device)
    (node,) = run(function, qkv(kv_heads=kv_heads, dtype=dtype), tolerance=tolerance)
    assert node.kwargs.get("enable_gqa", False) == grouped
    if grouped:
        assert [arg.meta["example_value"].shape[1] for arg in node.args] == [4, kv_heads, kv_heads]


def test_heads_overwritten_after_the_repetition_stay_repeated():
    def function(q, k, v):
        k = k.clone()
        keys = expanded(k)
        k[0].zero_()
        return sdpa(q, keys, expanded(v))

    (node,) = run(function, qkv(kv_heads=2))
    assert "enable_gqa" not in node.kwargs
    assert "written to" in declined("grouped_query")


@pytest.mark.parametrize("repeat", [interleaved, lambda x: x[:, :1].expand(-1, 4, -1, -1)])
def test_heads_repeated_without_gradients_get_none(repeat):
    def function(q, k):
        with torch.no_grad():
            repeated = repeat(k)
        return sdpa(q, repeated, repeated).sum() + k.sum()

    q, k, _ = qkv(kv_heads=2, requires_grad=True)
    with ifp.enable():
        torch.compile(function, backend="eager")(q, k).backward()
    assert torch.equal(k.grad, torch.ones_like(k))
    assert "grad mode" in declined("grouped_query")


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_cache_may_be_written_before_backward(backend, device):
    def function(q, cache):
        repeated = interleaved(cache)
        return sdpa(q, repeated, repeated)

    dtype, tolerance = half_on_gpu(device)
    q, cache, _ = qkv(kv_heads=2, dtype=dtype)
    q.requires_grad_()
    with ifp.enable():
        results = torch.compile(function, backend=backend)(q, cache), function(q, cache)
    cache.add_(1)
    got, want = (torch.autograd.grad(result.sum(), q) for result in results)
    torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance)
    assert applied("grouped_query") == 1


def test_inputs_that_overlap_only_in_a_later_call():
    def function(q, k, other):
        repeated = interleaved(k)
        other.add_(1)
        return sdpa(q, repeated, repeated)

    q, k, other = qkv(kv_heads=2)
    with ifp.enable():
        compiled = torch.compile(function, backend="eager")
        compiled(q, k, other)
        ours, eagers = k.clone(), k.clone()
        assert_matches(compiled(q, ours, ours.detach()), function(q, eagers, eagers.detach()))


def test_a_kernel_chosen_in_the_graph_keeps_its_arguments():
    def function(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):
            return sdpa(q, expanded(k), expanded(v))

    run(function, qkv(kv_heads=2))
    assert "chooses its own" in declined("grouped_query")


def decoder(q, k, v):
    return masked_by(MASKS["arange"][0])(q, expanded(k), expanded(v))


def checkpointed_decoder(q, k, v):
    mask = MASKS["arange"][0](q.shape[2], k.shape[2]).to(q.device)
    return checkpoint(lambda: sdpa(q, expanded(k), expanded(v), mask), use_reentrant=False)


@pytest.mark.parametrize("function", [decoder, checkpointed_decoder])
def test_training_under_any_aot_backend(function, device):
    dtype, tolerance = half_on_gpu(device)
    with ifp.enable():
        compiled = torch.compile(function, backend="aot_eager", dynamic=True, fullgraph=True)
        for length in (5, 7):
            args = qkv(length, kv_heads=2, dtype=dtype, requires_grad=True)
            got, want = compiled(*args), function(*args)
            assert_matches(got, want, tolerance)
            got, want = (torch.autograd.grad(y.sin().sum(), args) for y in (got, want))
            torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance)
    assert applied("causal_mask") == applied("grouped_query") == 1


@pytest.mark.parametrize(
    ("option", "name"), [("drop_mask", "ones"), ("causal_mask", "arange")], ids=["drop", "causal"]
)
def test_switching_mask_rewrites_off(option, name):
    (node,) = run(masked_by(MASKS[name][0]), qkv(), **{option: False})
    assert kind(node) == "masked"


def test_switching_grouping_off():
    (node,) = run(decoder, qkv(kv_heads=2), grouped_query=False)
    assert kind(node) == "causal"
    assert "enable_gqa" not in node.kwargs


@pytest.mark.slow
def test_the_autograd_cache_tells_rewritten_graphs_apart(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    args = qkv(kv_heads=2, dtype=half_on_gpu(device)[0])

    def hits():
        torch.compiler.reset()
        counters.clear()
        torch.compile(decoder)(*args)
        return counters["aot_autograd"]["autograd_cache_hit"]

    with ifp.enable():
        assert [hits(), hits()] == [0, 1]
    assert hits() == 0
