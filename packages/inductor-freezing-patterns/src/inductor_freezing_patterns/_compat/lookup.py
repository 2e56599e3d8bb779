"""Finds a private name when it is first used, and lets ``enable()`` check them all."""

from typing import Any, NamedTuple

from .._shared.patching import require


class Hook(NamedTuple):
    module: str
    name: str
    owning_class: str = ""

    def owner(self) -> Any:
        return require(self.module, self.owning_class)

    def get(self) -> Any:
        return require(self.module, f"{self.owning_class}.{self.name}".lstrip("."))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.get()(*args, **kwargs)


HOOKS: list[Hook] = []


def hook(module: str, name: str, owning_class: str = "") -> Hook:
    HOOKS.append(Hook(f"torch.{module}", name, owning_class))
    return HOOKS[-1]


def check_hooks() -> None:
    for each in HOOKS:
        each.get()
