"""The mixtures of dtypes that real devices refuse and stock meta kernels let through."""

import torch

from .._compat import Op, short_name
from .._dispatch.interception import Arguments, Keywords, arguments_by_name

_HALF = (torch.float16, torch.bfloat16)
_ARITHMETIC_IN_PLACE = ("add_", "sub_", "mul_", "div_", "pow_", "remainder_")
# The arguments that must share one dtype.
_SAME_DTYPE = {
    name: arguments.split()
    for names, arguments in {
        "mm bmm _grouped_mm": "self mat2",
        "addmm _addmm_activation": "self mat1 mat2",
        "baddbmm addbmm": "self batch1 batch2",
        "mv": "self vec",
        "addmv": "self mat vec",
        "dot": "self tensor",
        "vdot linalg_cross": "self other",
        "convolution": "input weight bias",
        "_prelu_kernel": "self weight",
        "index_put _index_put_impl": "self values",
        "index_add index_copy index_reduce put": "self source",
        "scatter scatter_add scatter_reduce": "self src",
        "lerp": "self end",
        "grid_sampler_2d grid_sampler_3d": "input grid",
        "binary_cross_entropy": "self target",
        "nll_loss_forward nll_loss2d_forward": "self weight",
    }.items()
    for name in names.split()
}
# Norms that take fp32 weights with half-precision input, and the devices on which they do.
_MIXED_NORMS = {
    "native_layer_norm": ("cpu",),
    "native_group_norm": ("cpu",),
    "native_batch_norm": ("cpu", "cuda"),
}


def _check_result_fits(op: Op, args: Arguments) -> None:
    if short_name(op) in _ARITHMETIC_IN_PLACE and not args[0].is_floating_point():
        result = torch.result_type(args[0], args[1])
        if not torch.can_cast(result, args[0].dtype):
            raise RuntimeError(
                f"result type {result} can't be cast to the output's {args[0].dtype}"
            )


def check_dtypes(like: str, op: Op, args: Arguments, kwargs: Keywords) -> None:
    _check_result_fits(op, args)
    name = short_name(op).removesuffix("_")
    if name == "embedding" and args[1].dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"embedding expects int32 or int64 indices, not {args[1].dtype}")
    if name not in _SAME_DTYPE and name not in _MIXED_NORMS:
        return
    named = arguments_by_name(op, args, kwargs)
    dtypes = {
        argument: named[argument].dtype
        for argument in _SAME_DTYPE.get(name, ("input", "weight", "bias"))
        if isinstance(named.get(argument), torch.Tensor)
    }
    if named.get("out_dtype") is not None and name in ("addmm", "baddbmm"):
        del dtypes["self"]  # It may have the result's dtype.
    if len(set(dtypes.values())) <= 1:
        return
    if like in _MIXED_NORMS.get(name, ()):
        data, *weights = dtypes.values()
        if data in _HALF and set(weights) == {torch.float32}:
            return
    found = ", ".join(f"{argument} is {dtype}" for argument, dtype in dtypes.items())
    raise RuntimeError(f"{name} on {like} expects its inputs to have the same dtype, but {found}")
