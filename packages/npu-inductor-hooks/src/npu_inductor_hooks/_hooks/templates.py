"""Whether a matrix product on the NPU may use a Triton or a CATLASS template."""

import functools
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

from .. import _compat
from .._compat import Target
from .._ledger import LEDGER
from .._shared.life_cycle import Handle
from .base import Around, Hook

log = logging.getLogger("npu_inductor_hooks")

_FLOATS = ("torch.float16", "torch.bfloat16", "torch.float32")
_FLOAT8S = ("torch.float8_e4m3fn", "torch.float8_e5m2")


def use_triton_template(
    layout: Any,
    *,
    enable_int32: bool = False,
    enable_float8: bool = False,
    check_max_autotune: bool = True,
) -> bool:
    """Whether a result with this Inductor layout may come from a Triton template.

    For another device, the answer is Inductor's.
    """
    if layout.device.type != "npu":
        return _compat.USE_TRITON_TEMPLATE.resolve()(
            layout,
            enable_int32=enable_int32,
            enable_float8=enable_float8,
            check_max_autotune=check_max_autotune,
        )
    dtypes = _FLOATS + ("torch.int32",) * enable_int32 + _FLOAT8S * enable_float8
    obstacle = _autotune_obstacle("TRITON", layout, dtypes, check_max_autotune)
    if obstacle is None and not _compat.has_triton_templates(layout.device):
        obstacle = "the device's Inductor backend has no Triton templates"
    return _recorded("Triton template", obstacle)


def use_catlass_template(op_name: str, layout: Any, m: Any, n: Any, k: Any) -> bool:
    """Whether an ``m`` by ``k`` by ``n`` product, such as ``"mm"``, may use a CATLASS template."""
    if layout.device.type != "npu":
        return False
    obstacle = _catlass_obstacle(op_name, layout, (m, n, k))
    if obstacle is None and not _compat.catlass_imports():
        _warn_once_about_catlass()
        obstacle = "the CATLASS library does not import"
    return _recorded(f"CATLASS template for {op_name}", obstacle)


def _catlass_obstacle(op_name: str, layout: Any, sizes: tuple[Any, ...]) -> str | None:
    import torch

    settings = _compat.catlass_settings()
    enabled = {op.strip() for op in settings.enabled_ops.upper().split(",")}
    if enabled.isdisjoint(("ALL", op_name.upper())):
        return "the op is not in catlass_enabled_ops"
    hints = [_compat.size_hint(size) or 0 for size in sizes]
    if min(hints) <= 0:
        return "a size is zero or not known"
    if math.prod(hints) < settings.min_gemm_size:
        return "the product is smaller than catlass_backend_min_gemm_size"
    if torch.version.hip:
        return "this is a ROCm build of torch"
    return _autotune_obstacle("CATLASS", layout, _FLOATS, check_max_autotune=True)


def _autotune_obstacle(
    backend: str, layout: Any, dtypes: tuple[str, ...], check_max_autotune: bool
) -> str | None:
    if str(layout.dtype) not in dtypes:
        return f"the dtype is {layout.dtype}"
    if check_max_autotune and not _compat.is_autotuning():
        return "max-autotune is off"
    if not _compat.uses_autotune_backend(backend):
        return f"{backend} is not in max_autotune_gemm_backends"
    return None


def _recorded(subject: str, obstacle: str | None) -> bool:
    if obstacle is None:
        LEDGER.applied(subject, "allowed")
    else:
        LEDGER.declined(subject, obstacle)
    return obstacle is None


@functools.cache
def _warn_once_about_catlass() -> None:
    log.warning(
        "CATLASS templates are skipped because the library does not import. Install "
        "catlass_cppgen, or set TORCHINDUCTOR_NPU_CATLASS_DIR to a CATLASS checkout."
    )


def _ask_about_triton(original: Callable[..., bool], layout: Any, **options: Any) -> bool:
    return (use_triton_template if layout.device.type == "npu" else original)(layout, **options)


def _ask_about_catlass(
    original: Callable[..., bool], op_name: str, layout: Any, m: Any, n: Any, k: Any
) -> bool:
    answer = use_catlass_template if layout.device.type == "npu" else original
    return answer(op_name, layout, m, n, k)


class _TritonTemplate(Hook):
    name = "use_triton_template"

    def wraps(self) -> Mapping[Target, Around]:
        return {_compat.USE_TRITON_TEMPLATE: _ask_about_triton}


class _CatlassTemplate(Hook):
    name = "use_catlass_template"

    def wraps(self) -> Mapping[Target, Around]:
        # Only torch_npu's lowerings ask, and they may load later or never.
        target = _compat.USE_CATLASS_TEMPLATE
        return {target: _ask_about_catlass} if _compat.is_loaded(target) else {}


_TRITON, _CATLASS = _TritonTemplate(), _CatlassTemplate()


def patch_use_triton_template() -> Handle:
    """Make the matmul lowerings of Inductor and of torch_npu ask ``use_triton_template``."""
    return _TRITON.enable()


def patch_use_catlass_template() -> Handle:
    """Make torch_npu's matmul lowerings ask ``use_catlass_template``."""
    return _CATLASS.enable()
