"""The options of ``enable()``, and the ledger behind ``report()``."""

from dataclasses import dataclass

from ._shared.life_cycle import check_choice
from ._shared.reporting import Ledger

LEDGER = Ledger()


@dataclass(frozen=True)
class Options:
    stream: str = "eager"

    def __post_init__(self) -> None:
        check_choice("stream", self.stream, ("eager", "portable"))
