"""A CPU-backed device named npu: real values and autograd, but nothing of Ascend's."""

import contextlib
import hashlib
import os
import subprocess
import tempfile
import types
from pathlib import Path

import torch

SOURCE = Path(__file__).with_suffix(".cpp")
RAW_STREAM = 0x5EED

guarded_devices = []
"""The index of each device guard that compiled code has entered."""


def build():
    """The library. It is kept between runs, since it takes a quarter of a minute to compile."""
    key = hashlib.sha256(SOURCE.read_bytes() + f"{torch.__version__}{torch.__file__}".encode())
    folder = Path(tempfile.gettempdir(), f"npu-test-rigs-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    library = folder / f"cpu_device-{key.hexdigest()[:16]}.so"
    if not library.exists():
        root, unfinished = Path(torch.__file__).parent, library.with_suffix(f".{os.getpid()}")
        command = ["c++", "-std=c++20", "-shared", "-fPIC", SOURCE, "-o", unfinished]
        command += [f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(command, check=True)
        unfinished.rename(library)
    return library


@contextlib.contextmanager
def _guard(index):
    guarded_devices.append(index)
    yield


def _device_module():
    module = types.ModuleType("torch.npu")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        synchronize=lambda device=None: None,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: None,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        current_stream=lambda device=None: types.SimpleNamespace(npu_stream=RAW_STREAM),
        device=lambda device: contextlib.nullcontext(),
        guard=_guard,
    )
    return module


def _register_with_inductor():
    from torch._dynamo.device_interface import CpuInterface, register_interface_for_device
    from torch._inductor.codegen import common
    from torch._inductor.codegen.cpp import CppScheduling
    from torch._inductor.codegen.cpu_device_op_overrides import CpuDeviceOpOverrides
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    class Interface(CpuInterface):
        Stream = torch.Stream
        is_triton_capable = staticmethod(lambda device=None: False)
        raise_if_triton_unavailable = staticmethod(lambda device=None: None)

    class Overrides(CpuDeviceOpOverrides):
        def device_guard(self, device_idx):
            return f"torch.npu.guard({device_idx})"

    class Wrapper(PythonWrapperCodegen):
        @staticmethod
        def create(is_subgraph, *args, **kwargs):
            if is_subgraph:
                return PythonWrapperCodegen.create(is_subgraph, *args, **kwargs)
            return Wrapper()

        def _generate_kernel_call_helper(self, *args, device=None, **kwargs):
            super()._generate_kernel_call_helper(*args, device=torch.device("cpu"), **kwargs)

    register_interface_for_device("npu", Interface)
    common.register_device_op_overrides("npu", Overrides())
    common.register_backend_for_device("npu", CppScheduling, Wrapper)


_libraries = []


def _register_convolution():
    """On a device of its own torch sends convolutions to two ops that have no CPU kernel."""

    def on_cpu(op):
        def run(*args):
            results = op(*(arg.cpu() if isinstance(arg, torch.Tensor) else arg for arg in args))
            return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to("npu"), results)

        return run

    def backward(grad, x, weight, *settings):
        return torch.ops.aten.convolution_backward(grad, x, weight, weight.shape[:1], *settings)

    library = torch.library.Library("aten", "IMPL", "PrivateUse1")
    library.impl("convolution_overrideable", on_cpu(torch.convolution))
    library.impl("convolution_backward_overrideable", on_cpu(backward))
    _libraries.append(library)


def install():
    """For the rest of the process."""
    torch.ops.load_library(build())
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", _device_module())
    _register_convolution()
    _register_with_inductor()
