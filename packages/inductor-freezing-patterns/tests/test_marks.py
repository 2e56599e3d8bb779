"""Every operator's write takes the mark from a storage, if need be through our kernel."""

import contextlib
import ctypes
import gc
import itertools
import re

import pytest
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import inductor_freezing_patterns as ifp
from inductor_freezing_patterns._weights import list_writes
from inductor_freezing_patterns._weights.memory import Memory

SHARDS = 8


@pytest.fixture(autouse=True)
def _on_the_cpu_too(monkeypatch):
    monkeypatch.setattr(list_writes, "DEVICES", {"cpu", "cuda"})
    ifp.enable()


def marked(tensor):
    memory = Memory(tensor)
    assert memory.mark()
    return memory


def has_our_kernel():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::_foreach_zero_", "BackendSelect")


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_kernel_that_writes_through_a_read_only_pointer(mode):
    def as_cuda_does(tensors):
        for tensor in tensors:
            ctypes.memset(torch._C._data_address(tensor), 0, tensor.nbytes)

    tensor = torch.ones(4)
    memory = marked(tensor)
    with torch.library._scoped_library("aten", "IMPL") as library, mode():
        library.impl("_foreach_zero_", as_cuda_does, "CPU")
        torch._foreach_zero_([tensor.data])
    assert not tensor.any()
    assert not memory.is_marked()


def list_operations(a, b):
    scalar, steps = a[0].new_full((), 2), [a[0].new_ones(()) for _ in a]
    torch._foreach_add_(a, b, alpha=0.5)
    torch._foreach_mul_(a, [2, 3.5])
    torch._foreach_div_(a, scalar)
    torch._foreach_addcmul_(a, b, b, torch.tensor([1.0, 2.0], device="cpu"))
    torch._foreach_lerp_(a, b, 0.25)
    moments = [[torch.ones_like(tensor) for tensor in a] for _ in range(3)]
    settings = {"beta1": 0.9, "beta2": 0.99, "weight_decay": 0.0, "eps": 1e-8}
    torch._fused_adam_(a, *moments, [], steps, lr=0.1, amsgrad=False, maximize=False, **settings)
    torch._amp_foreach_non_finite_check_and_unscale_(a, scalar * 0, scalar)
    torch.split_with_sizes_copy(torch.cat(a) + 1, [len(tensor) for tensor in a], out=a)
    return a


def test_the_operators_compute_what_they_did_and_readers_keep_their_marks(device):
    def operands():
        torch.manual_seed(0)
        return [[torch.randn(3), torch.randn(5)] for _ in range(2)]

    want = list_operations(*operands())
    written, read = operands()
    memories = [marked(written[0]), marked(read[0])]
    assert has_our_kernel()
    torch.testing.assert_close(list_operations(written, read), want, atol=0, rtol=0)
    assert [memory.is_marked() for memory in memories] == [False, True]
    with pytest.raises(RuntimeError, match="same number of tensors"):
        torch._foreach_add_(written, read[:1])


def test_other_kinds_of_tensor_pass_through(device):
    _memory = marked(torch.ones(1))
    leaf = torch.ones(2, requires_grad=True)
    tracked, sparse = leaf * 1, torch.ones(2).to_sparse()
    torch._foreach_mul_([tracked, sparse], 3)
    assert torch.autograd.grad(tracked.sum(), leaf)[0].tolist() == sparse.to_dense().tolist()
    torch._foreach_mul_([torch.ones(2, device="meta")], 3)
    with FakeTensorMode(), enable_python_dispatcher():
        torch._foreach_mul_([torch.ones(2)], 3)
    with enable_python_dispatcher():
        torch._foreach_mul_([tracked], 2)
    assert tracked.tolist() == [6, 6]


def test_the_kernels_stay_until_nothing_is_watched_and_the_package_is_off():
    memory = marked(torch.ones(1))
    ifp.disable()
    assert has_our_kernel()
    del memory
    gc.collect()
    ifp.enable()
    ifp.disable()
    assert not has_our_kernel()


class UnseenWrites(TorchDispatchMode):
    """Marks every argument of every operator, and notes those that change under their mark."""

    def __init__(self):
        super().__init__()
        self.seen, self.unseen = set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        watched = []
        for tensor in tree_leaves((args, kwargs)):
            is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
            # Resizing a marked storage is an error in some releases.
            if is_plain and tensor.numel() and not tensor.is_meta and "resize" not in str(op):
                memory = Memory(tensor)
                before = memory._whole.clone()
                if memory.mark():
                    watched.append((memory, before))
        result = op(*args, **(kwargs or {}))
        for memory, before, is_marked in [(m, b, m.is_marked()) for m, b in watched]:
            if not torch.equal(memory._whole, before):
                (self.unseen if is_marked else self.seen).add(str(op))
        return result


def run_variants(info, sample):
    def call(function, **extra):
        args, kwargs = (sample.input, *sample.args), sample.kwargs
        return function(*args, **kwargs, **extra)

    with contextlib.suppress(Exception):  # Not every sample suits every variant.
        result = call(info.op)
        if info.supports_out:
            call(info.op, out=tree_map_only(torch.Tensor, torch.ones_like, result))
    with contextlib.suppress(Exception):
        call(info.inplace_variant)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_no_cuda_kernel_writes_and_leaves_the_mark(shard):
    pytest.importorskip("expecttest")  # The database needs it.
    from torch.testing._internal import common_methods_invocations as databases

    names = [name for name in vars(databases) if re.fullmatch(r"(foreach_\w+_)?op_db", name)]
    infos = [info for name in names for info in getattr(databases, name)]
    with UnseenWrites() as writes:
        for info in infos[shard::SHARDS]:
            if torch.float32 in info.supported_dtypes("cuda") and "jiterator" not in info.name:
                for sample in itertools.islice(info.sample_inputs("cuda", torch.float32), 6):
                    run_variants(info, sample)
    assert len(writes.seen) > 20
    assert not writes.unseen
