"""The options of ``enable()``, and the ledger behind ``report()``."""

from dataclasses import dataclass

from ._shared.reporting import Ledger
from ._shared.switch import check_choice

LEDGER = Ledger()


@dataclass(frozen=True)
class Options:
    stream: str = "eager"

    def __post_init__(self) -> None:
        check_choice("stream", self.stream, ("eager", "portable"))
