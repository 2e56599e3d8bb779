"""Puts the recorder's two modes on torch's stacks, and takes them off as soon as they are idle."""

from typing import Any

from .... import _compat


class Modes:
    def __init__(self, function_mode: Any, dispatch_mode: Any) -> None:
        self._modes = (
            (_compat.FUNCTION_MODES, function_mode),
            (_compat.DISPATCH_MODES, dispatch_mode),
        )
        self.is_hidden = False

    def push(self) -> None:
        for stack, mode in self._modes:
            stack.push(mode)

    def pop_if_on_top(self) -> bool:
        """They are not, while torch is calling one of them."""
        if not all(stack.top() is mode for stack, mode in self._modes):
            return False
        for stack, _ in self._modes:
            stack.pop()
        return True

    def remove(self) -> None:
        """The call may have left modes of its own above them."""
        for stack, mode in self._modes:
            for other in reversed([stack.pop() for _ in range(stack.size())]):
                if other is not mode:
                    stack.push(other)

    def hide(self) -> None:
        """Some of torch's modules leave their fast paths if they see a function mode."""
        stack, mode = self._modes[0]
        if stack.top() is mode:
            stack.pop()
            self.is_hidden = True

    def show(self) -> None:
        stack, mode = self._modes[0]
        stack.push(mode)
        self.is_hidden = False
