"""The options of ``enable()``."""

from dataclasses import dataclass

from ._shared.life_cycle import check_choice


@dataclass(frozen=True)
class Options:
    stream: str = "eager"

    def __post_init__(self) -> None:
        check_choice("stream", self.stream, ("eager", "portable"))
