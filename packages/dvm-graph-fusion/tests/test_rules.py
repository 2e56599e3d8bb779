"""Every rule in every dtype, against eager: its values, its rounding, and what it refuses.

``--all-samples`` tries every change to every argument; by default, a slice.
"""

import logging
import operator

import pytest
import torch
from rule_examples import NAMES, Operand, op_named, tensor_for, variations
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from dvm_graph_fusion._frontend.description import describe
from dvm_graph_fusion._frontend.rewrite import fuse_graph
from dvm_graph_fusion._frontend.rules import RULES
from dvm_graph_fusion._options import Options
from dvm_graph_fusion._routes.fuse.nodes import may_fail
from dvm_graph_fusion._routes.graph_function import add_region_call, generate

pytestmark = pytest.mark.slow

# Eager rounds these just once, so they must give its very bits, and its sign of zero.
EXACT = """
add sub rsub mul eq ne lt le gt ge maximum minimum clamp clamp_min clamp_max hardtanh relu
leaky_relu where masked_fill neg abs sign sgn floor ceil trunc round threshold_backward
leaky_relu_backward copy _to_copy full_like fill constant_pad_nd cat floor_divide remainder
arange embedding index_select index gather index_copy index_put nan_to_num frac heaviside
threshold hardshrink hardshrink_backward softshrink_backward hardtanh_backward _prelu_kernel
_prelu_kernel_backward scatter scatter_add copysign fmod
""".split()  # noqa: SIM905
FIRST_RESULT_ONLY = (
    "aten.log_sigmoid_forward.default",
    "aten.max_pool2d_with_indices.default",
    "aten._native_batch_norm_legit_no_training.default",
)
CUDA_ONLY = ("aten._fused_rms_norm_backward.default",)


def call(op, arguments):
    schema = {argument.name: argument for argument in op._schema.arguments}
    args = []
    for name, argument in schema.items():
        if name not in arguments or argument.kwarg_only:
            break
        args.append(arguments[name])
    return args, {name: arguments[name] for name in list(schema)[len(args) :] if name in arguments}


def traced(op, args, kwargs, device, fake_mode):
    """The graph that a tracer would give; or None, where PyTorch's own tracing refuses the call."""
    graph = torch.fx.Graph()

    def placeholder(tensor):
        node = graph.placeholder(f"x{len(graph.nodes)}")
        node.meta["val"] = fake_mode.from_tensor(tensor)
        return node

    # A product or a constant joins a region only through work that follows it.
    anchor = placeholder(torch.ones(1, device=device))
    operands = tree_map_only(torch.Tensor, placeholder, (tuple(args), kwargs))

    def add(target, args, kwargs):
        node = graph.call_function(target, args, kwargs)
        args, kwargs = torch.fx.node.map_arg((args, kwargs), lambda each: each.meta["val"])
        with fake_mode, enable_python_dispatcher():
            node.meta["val"] = target(*args, **kwargs)
        return node

    try:
        results = [add(op, *operands)]
    except Exception:
        return None
    if isinstance(several := results[0].meta["val"], list | tuple):
        wanted = 1 if str(op) in FIRST_RESULT_ONLY else len(several)
        results = [add(operator.getitem, (results[0], n), {}) for n in range(wanted)]
    chosen = add(torch.ops.aten.gt.Scalar, (anchor, 0), {})
    graph.output([add(torch.ops.aten.where.self, (chosen, x, x), {}) for x in results])
    return graph


def may_fail_in_fuse(graph, op):
    """Its recordings hold descriptions in place of fake tensors."""
    recorded = torch.fx.Graph()
    copies = {}
    recorded.graph_copy(graph, copies)
    for node in copies.values():
        node.meta["val"] = describe(node)
    return may_fail(next(node for node in recorded.nodes if node.target is op))


def matches(ours, eager, is_exact, dtypes):
    if not eager.is_floating_point():
        return ours == eager
    if is_exact:
        ours, eager = ours.double(), eager.double()
        return ((ours == eager) & (ours.signbit() == eager.signbit())) | (
            ours.isnan() & eager.isnan()
        )
    # Eager rounds a 16-bit op's inner steps, so its error follows the size of the whole tensor.
    step = max(4 * torch.finfo(d).eps for d in (eager.dtype, *dtypes) if d.is_floating_point)
    step = max(step, 2e-6 if step > 1e-13 else 1e-13)
    typical = eager.double().nan_to_num(0, 0, 0).abs().mean().item()
    return torch.isclose(ours.double(), eager.double(), step, step * typical, equal_nan=True)


def spread_out(tensor):
    """Eager's loop for strided operands does not always agree with its vectorised one."""
    return torch.stack([tensor, tensor], -1)[..., 0]


def outcome(name, dtype, arguments, device, fake_mode):
    op, generator = op_named(name), torch.Generator().manual_seed(0)
    if any(argument.name == "device" for argument in op._schema.arguments):
        arguments = {**arguments, "device": torch.device(device)}
    args, kwargs = tree_map(
        lambda x: tensor_for(x, dtype, device, generator) if isinstance(x, Operand) else x,
        call(op, arguments),
        is_leaf=lambda x: isinstance(x, Operand),
    )
    graph = traced(op, args, kwargs, device, fake_mode)
    if graph is None:
        return "not traced"
    fuse_expects_failure = may_fail_in_fuse(graph, op)
    programs, declined, _ = fuse_graph(graph, Options(), add_region_call, RULES[name].overwrites)
    if name in dict(declined) or not any(name in program.origins for program in programs):
        return "declined"
    can_fail = any(value.may_fail for program in programs for value in program.values)
    if can_fail and not fuse_expects_failure:
        return "WRONG: it can fail for some values, which fuse's may_fail does not know"
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    run = generate(graph, None, inputs_are_guarded=False).load()
    try:
        expected = tree_leaves(op(*args, **kwargs))
    except (RuntimeError, NotImplementedError, IndexError) as error:
        if str(error) != "ZeroDivisionError":
            return f"WRONG: eager refuses it: {str(error).splitlines()[0]}"
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            run([torch.ones(1, device=device), *tensors])
        return "refused"
    is_division = name.split(".")[1] in ("div", "floor_divide", "remainder", "fmod")
    if is_division and not expected[0].is_floating_point() and not torch.as_tensor(args[1]).all():
        return "arbitrary"  # on CUDA, where dividing by zero does not raise
    is_exact = name.split(".")[1] in EXACT and arguments.get("alpha", 1) in (0, 1, 2)
    if device == "cuda" and name == "aten.scatter_add.default":
        is_exact = (
            False  # Eager adds 16-bit values in pairs, which takes a neighbour's -0.0 to 0.0.
        )
    if device == "cuda" and "nll_loss2d_forward" in name and arguments["reduction"] == 0:
        del expected[1]  # Eager leaves the total weight unset.
    if device == "cuda" and "linear" in name and "backward" in name:
        # Eager rounds its total after each of up to 64 atomic additions.
        expected = [op(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)]
    dtypes = [tensor.dtype for tensor in tensors]
    results = run([torch.ones(1, device=device), *tensors])
    for ours, eager in zip(results, expected, strict=False):
        good = matches(ours, eager.to(ours.dtype), is_exact, dtypes)
        if not good.all() and torch.Tag.pointwise in op.tags:
            strided_args, strided_kwargs = tree_map_only(torch.Tensor, spread_out, (args, kwargs))
            good |= matches(ours, op(*strided_args, **strided_kwargs), is_exact, dtypes)
        if not good.all():
            eager = eager.expand_as(ours)
            return f"WRONG: {ours[~good][:2].tolist()} for {eager[~good][:2].tolist()}"
    return "fused"


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in NAMES if name not in CUDA_ONLY]
    + [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in NAMES],
)
def test_a_rule_does_what_eager_does_in_every_dtype(name, device, request, caplog):
    # Tracing logs a traceback for each call that it refuses, which would be most of the time taken.
    caplog.set_level(logging.CRITICAL, "torch._subclasses.fake_tensor")
    fake_mode, everything = FakeTensorMode(), request.config.getoption("--all-samples")
    outcomes = [
        (outcome(name, dtype, arguments, device, fake_mode), dtype, arguments)
        for dtype, arguments in variations(name, device, everything)
    ]
    wrong = [" ".join(map(str, row)) for row in outcomes if row[0].startswith("WRONG")]
    assert not wrong, "\n".join(["", *wrong])
    assert any(row[0] == "fused" for row in outcomes)
