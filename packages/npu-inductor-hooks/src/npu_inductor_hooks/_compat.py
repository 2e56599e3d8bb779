"""Every private name of torch and torch_npu that the package uses."""

import importlib
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from ._shared.patching import require

INDUCTOR_UTILS = "torch._inductor.utils"
TRITON_UTILS = "torch.utils._triton"
INTERFACES = "torch._dynamo.device_interface"


class Target(NamedTuple):
    """A function to wrap. torch_npu may have put another of that name in its place."""

    module: str
    name: str

    def resolve(self) -> Any:
        return require(self.module, self.name)


GET_GPU_TYPE = Target(INDUCTOR_UTILS, "get_gpu_type")
TENSOR_IS_ALIGNED = Target(INDUCTOR_UTILS, "tensor_is_aligned")
ADDMM_PATTERNS_INIT = Target("torch._inductor.fx_passes.freezing_patterns", "addmm_patterns_init")
IS_UNSAFE_TO_CAPTURE = Target(INDUCTOR_UTILS, "is_cudagraph_unsafe_fx_node")
USE_TRITON_TEMPLATE = Target(INDUCTOR_UTILS, "use_triton_template")
USE_CATLASS_TEMPLATE = Target("torch_npu._inductor.utils", "use_catlass_template")
HAS_TRITON = Target(TRITON_UTILS, "has_triton")
HAS_TRITON_TMA_DEVICE = Target(TRITON_UTILS, "has_triton_tma_device")
HAS_TRITON_STABLE_TMA_API = Target(TRITON_UTILS, "has_triton_stable_tma_api")


def load_inductor() -> None:
    require("torch._inductor.compile_fx")


def load_torch_npu_inductor() -> ModuleType:
    return importlib.import_module("torch_npu._inductor")


def is_loaded(target: Target) -> bool:
    return hasattr(sys.modules.get(target.module), target.name)


def device_supports_tma() -> Target:
    renamed = "_device_supports_tensor_descriptor"
    name = renamed if hasattr(require(TRITON_UTILS), renamed) else "_device_supports_tma"
    return Target(TRITON_UTILS, name)


def holders(*names: str) -> Iterator[tuple[ModuleType, Any]]:
    """Each function with one of these names in a module of torch or torch_npu, and the module."""
    for module_name, module in list(sys.modules.items()):
        is_torchs = module_name.startswith(("torch.", "torch_npu."))
        if is_torchs and issubclass(type(module), ModuleType):
            # Going round getattr keeps lazy modules from importing anything.
            contents = object.__getattribute__(module, "__dict__")
            for name in contents.keys() & names:
                if callable(contents[name]):
                    yield module, contents[name]


def memoised_answers() -> Iterator[Any]:
    """The cached functions whose answers the hooks change, directly or not."""
    prefixes = ("has_triton", "_device_supports")
    names = {name for name in vars(require(TRITON_UTILS)) if name.startswith(prefixes)}
    return (function for _, function in holders("get_gpu_type", *names - {"has_triton_package"}))


def has_triton_package() -> bool:
    return require(TRITON_UTILS, "has_triton_package")()


def triton_detection_is_disabled() -> bool:
    return require("torch._inductor.config", "triton_disable_device_detection")


def gpu_types() -> list[str]:
    return require(INDUCTOR_UTILS, "GPU_TYPES")


def interfaces_declare_gpus() -> bool:
    """Whether Inductor asks each ``DeviceInterface`` if it is a GPU and if it has Triton."""
    return hasattr(require(INTERFACES, "DeviceInterface"), "is_gpu")


def registered_interfaces() -> dict[str, Any]:
    return dict(require(INTERFACES, "get_registered_device_interfaces")())


def register_interface(device: str, interface: Any) -> None:
    require(INTERFACES, "register_interface_for_device")(device, interface)


def is_autotuning() -> bool:
    config = require("torch._inductor.config")
    return bool(config.max_autotune or config.max_autotune_gemm)


def uses_autotune_backend(backend: str) -> bool:
    return require(INDUCTOR_UTILS, "_use_autotune_backend")(backend)


def has_triton_templates(device: Any) -> bool:
    common = require("torch._inductor.codegen.common")
    common.init_backend_registration()
    if common.get_scheduling_for_device(device.type) is None:
        return False
    return common.has_backend_feature(device, common.BackendFeature.TRITON_TEMPLATES)


def size_hint(size: Any) -> int | None:
    """A size's value in the example that is being compiled, or None if there is none."""
    if isinstance(size, int) or size.is_number:
        return int(size)
    sizevars = getattr(require("torch._inductor.virtualized", "V").graph, "sizevars", None)
    unbacked = require("torch.fx.experimental.symbolic_shapes", "free_unbacked_symbols")
    return None if sizevars is None or unbacked(size) else sizevars.optimization_hint(size)


def statically_known_true(condition: Any) -> bool:
    return require("torch.fx.experimental.symbolic_shapes", "statically_known_true")(condition)


def tree_leaves(tree: Any) -> list[Any]:
    return require("torch.utils._pytree", "tree_leaves")(tree)


def torch_npu_backend() -> str | None:
    """The Inductor backend that torch_npu has loaded, which it does at the first compile."""
    if "torch_npu._inductor" not in sys.modules:
        return None
    registry = getattr(sys.modules.get("torch_npu.utils._dynamo"), "_InductorNpuRegistry", None)
    loaded = getattr(registry, "_loaded_backend", None)
    return loaded or os.environ.get("TORCHINDUCTOR_NPU_BACKEND", "default")


class CatlassSettings(NamedTuple):
    enabled_ops: str
    min_gemm_size: int


def catlass_settings() -> CatlassSettings:
    if (config := _catlass_config()) is not None:
        return CatlassSettings(config.catlass_enabled_ops, config.catlass_backend_min_gemm_size)
    return CatlassSettings(os.environ.get("TORCHINDUCTOR_CATLASS_ENABLED_OPS", "mm,addmm,bmm"), 1)


def catlass_imports() -> bool:
    try:
        if _catlass_config() is None:
            importlib.import_module("catlass_cppgen")
            return True
        # torch_npu also looks in its catlass_dir.
        utils = importlib.import_module("torch_npu._inductor.codegen.catlass.catlass_utils")
        return bool(utils.try_import_catlass())
    except ImportError:
        return False


def _catlass_config() -> Any:
    # Importing it would load torch_npu's Inductor patches, which a question must not do.
    return getattr(sys.modules.get("torch_npu._inductor.config"), "catlass", None)
