import collections
import contextlib
import copy
import functools
import gc

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.joint_graph import joint_graph_passes
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import inductor_freezing_patterns as ifp

ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "neg")
decompositions = functools.cache(select_decomp_table)


class Net(nn.Module):
    """An eval-mode module made from a function and named layers or tensors."""

    def __init__(self, fn, **parts):
        super().__init__()
        self.fn = fn
        for name, part in parts.items():
            setattr(self, name, part if isinstance(part, nn.Module) else nn.Parameter(part))
        self.eval()

    def forward(self, *args):
        return self.fn(self, *args)


def randomised(norm):
    for tensor in (*norm.parameters(), *norm.buffers()):
        if tensor.is_floating_point():
            tensor.data.uniform_(0.5, 2.0)
    return norm.eval()


def batch_norm(channels, cls=nn.BatchNorm2d):
    return randomised(cls(channels))


def trace(net, *args):
    with torch.no_grad():
        gm = make_fx(lambda *inputs: net(*inputs), decompositions())(*args)
        if count_ops(gm)["add_"]:  # from inside RMSNorm
            gm = make_fx(torch.func.functionalize(gm), decompositions())(*args)
    return gm


def count_ops(gm):
    """Calls by operator name, with "linear" for mm and addmm and "arithmetic" for ARITHMETIC."""
    targets = (node.target for node in gm.graph.nodes if node.op == "call_function")
    ops = collections.Counter(target.__name__.partition(".")[0] for target in targets)
    ops["linear"] = ops["mm"] + ops["addmm"]
    ops["arithmetic"] = sum(ops[name] for name in ARITHMETIC)
    return ops


def assert_matches(got, want, tolerance=1e-4):
    """The same values, dtypes and strides."""
    torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance, equal_nan=True)
    assert list(map(_strides, tree_leaves(got))) == list(map(_strides, tree_leaves(want)))


def _strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


Frozen = collections.namedtuple("Frozen", "before after gm")


def freeze(net, *args, tolerance=1e-4, pack=False, **options):
    """Run the passes on a traced model, and check its results and that its tensors are intact."""
    state = copy.deepcopy(net.state_dict())
    gm = trace(net, *args)
    before = count_ops(gm)
    with ifp.enable(**options), config.patch({"cpp.weight_prepack": pack}):
        ifp.freezing_passes(gm, args)
    with torch.no_grad():
        assert_matches(gm(*args), net(*args), tolerance)
    torch.testing.assert_close(net.state_dict(), state, atol=0, rtol=0, equal_nan=True)
    return Frozen(before, count_ops(gm), gm)


def applied(subject):
    return sum(entry.count for entry in ifp.report().applied if entry.subject == subject)


def declined(subject):
    return " ".join(entry.detail for entry in ifp.report().declined if entry.subject == subject)


def bytes_in_use(device):
    """What all live tensors take, found without asking the package."""
    gc.collect()
    if device == "cuda":
        return torch.cuda.memory_allocated()
    packed, spans = 0, set()
    for tensor in gc.get_objects():
        if type(tensor) not in (torch.Tensor, nn.Parameter) or not tensor.is_cpu:
            continue
        if tensor.is_mkldnn:
            packed += torch.ops.mkldnn._nbytes(tensor)
        elif tensor.layout == torch.strided and not torch._is_functional_tensor(tensor):
            with contextlib.suppress(RuntimeError):  # a wrapper, without a storage
                start = torch._C._data_address(tensor)  # data_ptr() would count as a write
                spans.add((start, start + tensor.untyped_storage().nbytes()))
    total = end = 0
    for start, stop in sorted(spans):
        total += max(0, stop - max(start, end))
        end = max(end, stop)
    return packed + total


def with_stock_patterns(gm, example_inputs):
    """A backend that runs Inductor's attention patterns, and then the graph without a compiler."""

    def run(graph, inputs):
        return make_boxed_func(graph)

    def partition(joint, inputs, **kwargs):
        return min_cut_rematerialization_partition(joint_graph_passes(joint), inputs, **kwargs)

    return aot_autograd(
        fw_compiler=run,
        inference_compiler=lambda graph, inputs: run(joint_graph_passes(graph), inputs),
        partition_fn=partition,
        decompositions=decompositions(),
    )(gm, example_inputs)
