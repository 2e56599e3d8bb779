"""The real torch_npu over stand-in CANN libraries: everything up to the launch, but no values."""

import ctypes
import functools
import importlib.util
import subprocess
import tempfile
from pathlib import Path

OTHER_LIBRARIES = ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel")

# torch_npu finds these with dlsym, so no binary lists them as undefined.
LOOKED_UP = (
    "aclSetCompileopt",
    "aclrtCtxSetSysParamOpt",
    "aclrtDestroyStreamForce",
    "aclrtGetHardwareSyncAddr",
    "aclrtSetDeviceSatMode",
    "aclrtSetOpExecuteTimeOut",
    "aclrtSetOpWaitTimeout",
    "aclrtSetStreamFailureMode",
    "aclrtSetStreamOverflowSwitch",
    "aclrtSetSysParamOpt",
    "aclrtSynchronizeDevice",
    "aclrtSynchronizeStreamWithTimeout",
)
# On a 950, torch_npu 2.14 asks that these exist before it lets softmax be traced.
OPERATORS = ("aclnnSoftmax", "aclnnSoftmaxGetWorkspaceSize")


def _undefined_symbols():
    package = Path(importlib.util.find_spec("torch_npu").origin).parent
    binaries = [*package.glob("_C*.so"), *package.glob("lib/*.so")]
    command = ["nm", "--dynamic", "--undefined-only", "--format=just-symbols", *binaries]
    listed = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    return {name for name in listed if name.startswith(("acl", "rt", "Msprof"))}


def _for_a_cuda_build():
    torch = Path(importlib.util.find_spec("torch").origin).parent
    if not (torch / "lib" / "libc10_cuda.so").exists():
        return []
    source = Path(__file__).with_name("cuda_keys.cpp")
    libraries = f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-lstdc++"
    return [f"-I{torch}/include", source, *libraries]


@functools.cache
def _built(is_950):
    directory = tempfile.TemporaryDirectory(prefix="stand-in-cann-")

    def link(name, *inputs):
        library = f"lib{name}.so"
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library}", "-o", library, *inputs]
        subprocess.run(command, cwd=directory.name, check=True)

    names = sorted({*_undefined_symbols(), *LOOKED_UP, *OPERATORS})
    defaults = "".join(
        f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in names
    )
    Path(directory.name, "defaults.c").write_text(defaults)
    link("ascendcl", Path(__file__).with_suffix(".c"), "defaults.c", *_for_a_cuda_build())
    for name in (*OTHER_LIBRARIES, "opapi") if is_950 else OTHER_LIBRARIES:
        link(name, "-Wl,--no-as-needed", "-L.", "-lascendcl")
    return directory


def build(is_950=False):
    """The folder of stand-in libraries, to put on LD_LIBRARY_PATH."""
    return _built(is_950).name


def _read(counter, wait=True):
    import torch

    if wait:
        torch.npu.synchronize()
    return ctypes.CDLL("libascendcl.so")[counter]()


def launches(wait=True):
    """How many kernels this process has launched, after those that are queued if it waits."""
    return _read("stand_in_launches", wait)


def longest_bytecode():
    """In bytes, among the kernels launched since the last call."""
    return _read("stand_in_longest_arguments")
