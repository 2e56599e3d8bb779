"""The options of ``enable()``."""

from dataclasses import dataclass

from ._device.imitation import DEVICES
from ._shared.life_cycle import check_choice
from ._values.assumptions import Policy
from ._values.tracking import DEFAULT_MAX_KNOWN_ELEMENTS, check_limit


@dataclass(frozen=True)
class Options(Policy):
    like: str = "cuda"
    max_known_elements: int = DEFAULT_MAX_KNOWN_ELEMENTS

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("like", self.like, DEVICES)
        check_limit(self.max_known_elements)
