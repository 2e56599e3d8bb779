"""What the pass leaves in a graph, what it reports, and the errors that bad input gets."""

import re

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_draws_as_eager, our_nodes, reasons, rewritten

import inductor_random_fusion as fusion


def mixed(x):
    return (
        torch.rand(4),
        torch.multinomial(x, 2),
        torch.randperm(5),
        torch.randn(6),
        torch.poisson(x),
    )


def test_order_survives_any_schedule():
    x = torch.ones(8)
    gm = rewritten(mixed, x)
    # Of the nodes that are ready, always run the one that comes last.
    output = gm.graph.output_node()
    waiting = [node for node in gm.graph.nodes if node.op == "call_function"]
    while waiting:
        node = next(n for n in reversed(waiting) if not set(n.all_input_nodes) & set(waiting))
        waiting.remove(node)
        output.prepend(node)
    gm.graph.eliminate_dead_code()
    gm.recompile()
    assert_draws_as_eager(gm, mixed, x)


def test_portable_draws_share_one_reservation():
    with fusion.enable(stream="portable"):
        gm = rewritten(mixed, torch.ones(8))
    (reservation,) = our_nodes(gm, "reserve")
    assert reservation.args[1] == 2
    assert [draw.args[:2] for draw in our_nodes(gm, "draw")] == [(reservation, 0), (reservation, 1)]


@pytest.mark.parametrize("tracing_mode", ["real", "fake", "symbolic"])
def test_replace_random_passes_counts_and_is_idempotent(tracing_mode):
    def fn(x):
        return torch.native_dropout(x.t(), 0.3, True), torch.multinomial(x, 1), torch.rand_like(x)

    x = torch.rand(3, 5)
    gm = torch.fx.experimental.proxy_tensor.make_fx(fn, tracing_mode=tracing_mode)(x)
    assert [fusion.replace_random_passes(gm) for _ in range(2)] == [3, 0]
    assert len(our_nodes(gm, "aten_draw")) == 2
    assert_draws_as_eager(gm, fn, x)


def test_a_graph_without_example_values_is_refused():
    graph = torch.fx.Graph()
    graph.output(graph.call_function(torch.ops.aten.rand.default, ([3],)))
    with pytest.raises(ValueError, match="make_fx"):
        fusion.replace_random_passes(torch.fx.GraphModule({}, graph))


def test_ops_that_draw_nothing_are_left_alone():
    def fn(q):
        return F.scaled_dot_product_attention(q, q, q), F.rrelu(q), F.dropout(q, training=False)

    gm = rewritten(fn, torch.ones(1, 2, 4, 8))
    assert "inductor_random_fusion" not in gm.code


def test_an_explicit_generator_is_left_to_aten(stream):
    generator = torch.Generator()

    def fn():
        generator.manual_seed(3)
        return torch.rand(4, generator=generator)

    assert_draws_as_eager(torch.compile(fn), fn)


def test_report_names_what_was_fused_and_why_the_rest_was_not():
    with fusion.enable(stream="portable"):
        rewritten(lambda: (torch.rand(2), torch.rand(3), torch.randn(2, dtype=torch.complex64)))
    report = fusion.report()
    assert [(entry.subject, entry.count) for entry in report.applied] == [("aten.rand.default", 2)]
    assert reasons() == "there is no fused form for torch.complex64"
    assert "portable stream on cpu" in str(report)


BAD_INPUT = {
    "bernoulli_p": lambda x: x.clone().bernoulli_(1.5),
    "bernoulli_tensor": lambda x: torch.bernoulli(x + 1),
    "bernoulli_nan": lambda x: torch.bernoulli(x * torch.nan),
    "dropout_p": lambda x: torch.dropout(x, 1.5, True),
    "dropout_integers": lambda x: torch.dropout(x.long(), 0.5, True),
    "std": lambda x: x.clone().normal_(0, -1),
    "std_tensor": lambda x: torch.normal(x, -x),
    "uniform_reversed": lambda x: x.clone().uniform_(2, 1),
    "uniform_too_wide": lambda x: x.half().uniform_(-60000, 60000),
    "empty_range": lambda x: torch.randint_like(x, 5, 5),
    "range_too_wide": lambda x: torch.randint(0, 1000, (3,), dtype=torch.int8),
    "negative_unsigned": lambda x: torch.randint(-1, 5, (3,), dtype=torch.uint8),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BAD_INPUT)
def test_bad_input_gets_eagers_error(stream, name):
    fn, x = BAD_INPUT[name], torch.full((4,), 0.5)
    with pytest.raises(RuntimeError) as eager:
        fn(x)
    with pytest.raises(RuntimeError, match=re.escape(str(eager.value).partition("  (")[0])):
        torch.compile(fn)(x)
