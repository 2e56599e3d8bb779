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
        self._gone = 0

    def push(self) -> None:
        for stack, mode in self._modes:
            stack.push(mode)

    def leave(self, keeps_function_mode: bool) -> bool:
        """Returns whether both are gone. One is not on its stack while torch is calling it.

        The dispatch mode must go before the refused line runs. That may enter a guard, such as
        ``inference_mode``, whose exit would turn on dispatch keys for a mode that is not there.
        """
        for stack, mode in self._modes[keeps_function_mode:]:
            if stack.top() is mode:
                stack.pop()
                self._gone += 1
        return self._gone == len(self._modes)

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
