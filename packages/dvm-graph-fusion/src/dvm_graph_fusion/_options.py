"""The options of ``fuse``, of ``enable()`` and of ``torch.compile(backend="dvm", options=...)``."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ._shared.life_cycle import check_choice


@dataclass(frozen=True)
class Options:
    deny: tuple[str, ...] = ()
    """Ops to leave with PyTorch, as ``"exp"``, ``"aten.add.Tensor"`` or ``torch.ops.aten.exp``."""
    max_regions: int | None = None
    """Fuse only the first so many regions of each graph."""
    noncontiguous: str = "fuse"
    """``"fuse"`` reads strided inputs where they are; ``"copy"`` makes them contiguous first."""
    specialize: bool = True
    """Compile hot kernels in the background. They give the same bits as the interpreter."""
    channels_last: bool | None = None
    """Whether images stay channels-last between convolutions. None: where it pays."""
    cuda_graphs: bool = True
    """Whether ``fuse`` puts calls that are bound by the host into CUDA graphs."""

    def __post_init__(self) -> None:
        check_choice("noncontiguous", self.noncontiguous, ("fuse", "copy"))
        check_choice("specialize", self.specialize, (False, True))
        check_choice("channels_last", self.channels_last, (False, True, None))
        check_choice("cuda_graphs", self.cuda_graphs, (False, True))
        limit = self.max_regions
        if limit is not None and (type(limit) is not int or limit < 0):
            raise ValueError(f"max_regions must be None or an int of 0 or more, not {limit!r}")
        denied: Any = self.deny
        if isinstance(denied, str) or callable(denied) or not isinstance(denied, Iterable):
            denied = [denied]
        object.__setattr__(self, "deny", tuple(map(str, denied)))
