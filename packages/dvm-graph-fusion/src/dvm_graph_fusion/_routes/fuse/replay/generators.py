"""The random generators that some recorded ops draw from."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch.fx import Node

from .. import nodes


class Generators:
    def __init__(self, members: Iterable[Node]) -> None:
        values = [node.meta["val"] for node in members if nodes.is_random(node)]
        firsts = [value[0] if isinstance(value, list) else value for value in values]
        devices = dict.fromkeys(value.device for value in firsts)
        self.devices = [device for device in devices if device.type != "meta"]

    def states(self) -> list[torch.Tensor]:
        return [_generator(device).get_state() for device in self.devices]

    def restore(self, states: Sequence[torch.Tensor]) -> None:
        for device, state in zip(self.devices, states, strict=True):
            _generator(device).set_state(state)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """What is drawn inside does not count."""
        states = self.states()
        try:
            yield
        finally:
            self.restore(states)


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return getattr(torch, device.type).default_generators[device.index]
