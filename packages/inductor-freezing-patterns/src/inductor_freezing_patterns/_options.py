"""The options of ``enable()``: the rewrites by name."""

from dataclasses import dataclass, fields

from ._ledger import DeclinedError
from ._shared.life_cycle import check_choice


@dataclass(frozen=True)
class Options:
    """``False`` is never, ``True`` wherever it is right, and ``None`` where it also pays."""

    fold_conv: bool | None = None
    fold_linear: bool | None = None
    remove_casts: bool | None = None
    merge_linears: bool | None = None
    merge_convs: bool | None = None
    fold_norm: bool | None = None
    fold_batch_norm_forward: bool | None = None
    fold_attention_scale: bool | None = None
    onednn_linear: bool | None = None
    drop_mask: bool | None = None
    causal_mask: bool | None = None
    grouped_query: bool | None = None
    share_weights: bool | None = None
    """Only ``True`` turns this on, because it moves the model's parameters."""

    def __post_init__(self) -> None:
        for option in fields(self):
            check_choice(option.name, getattr(self, option.name), (True, False, None))

    def check(self, rewrite: str, unprofitable: str | None = None) -> None:
        """Decline a rewrite that is off, or that is left to us and would not pay."""
        setting = getattr(self, rewrite)
        if setting is False:
            raise DeclinedError("switched off")
        if setting is None and unprofitable:
            raise DeclinedError(unprofitable)
