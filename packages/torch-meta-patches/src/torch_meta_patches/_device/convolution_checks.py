"""The convolutions that real devices refuse and the stock meta kernel lets through."""

import torch

from .._compat import select_convolution_backend, unobserved
from .._dispatch.interception import Arguments


def check_convolution(like: str, args: Arguments) -> None:
    image, weight, bias, stride, _, dilation, transposed, output_padding, _ = args

    def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)

    # Every device checks the shapes while it chooses a kernel, and that reads no element.
    with unobserved():
        tensors = on_cpu(image), on_cpu(weight), None if bias is None else on_cpu(bias)
        select_convolution_backend(*tensors, *args[3:])
    if min(dilation) < 1:
        raise RuntimeError(f"dilation should be greater than zero, but got {dilation}")
    if like == "cuda" and not (image.is_floating_point() or image.is_complex()):
        raise RuntimeError(f"convolution on cuda does not take {image.dtype}")
    if transposed:
        sides = image.dim() - 2
        settings = [
            list(each) * (sides // len(each)) for each in (output_padding, stride, dilation)
        ]
        if any(extra >= max(step, gap) for extra, step, gap in zip(*settings, strict=True)):
            raise RuntimeError(
                f"output padding must be smaller than either stride or dilation, but got "
                f"output_padding={output_padding}, stride={stride} and dilation={dilation}"
            )
