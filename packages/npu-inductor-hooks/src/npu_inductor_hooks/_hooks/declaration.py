"""Declares a fact about the NPU on its ``DeviceInterface``, where torch looks for it there."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from .. import _compat


class Declaration:
    """Registers a subclass of the NPU's interface that has ``methods``, while it is in force."""

    def __init__(self, **methods: Callable[..., Any]) -> None:
        self._methods: Mapping[str, Callable[..., Any]] = methods
        self._subclasses: list[type] = []

    def apply(self, patches: ExitStack) -> None:
        if not _compat.interfaces_declare_gpus():
            return
        base = _compat.registered_interfaces().get("npu")
        if base is None or issubclass(base, tuple(self._subclasses)):
            return
        methods = {name: staticmethod(method) for name, method in self._methods.items()}
        subclass = type(base.__name__, (base,), {"__module__": __name__, **methods})
        self._subclasses.append(subclass)
        _compat.register_interface("npu", subclass)
        patches.callback(self._withdraw, subclass)

    def _withdraw(self, subclass: type) -> None:
        # Emptied, the class is a pass-through for anyone who has subclassed it since.
        for name in self._methods:
            delattr(subclass, name)
        self._subclasses.remove(subclass)
        subclass._is_withdrawn = True  # type: ignore[attr-defined]
        interface = _compat.registered_interfaces()["npu"]
        while vars(interface).get("_is_withdrawn"):
            interface = interface.__base__
        _compat.register_interface("npu", interface)
