"""The dispatch mode, which puts a call's ops on the tape."""

from typing import Any

from .... import _compat
from .. import nodes
from ..errors import UnreplayableError
from ..tape import Tape
from .handlers import may_catch
from .session import Session


class OpWatcher(_compat.DispatchMode):
    def __init__(self, session: Session, tape: Tape) -> None:
        super().__init__()
        self.session, self.tape = session, tape

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.session.untraced(self._dispatch, op, args, kwargs or {})

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        session = self.session
        if not session.is_watching:
            return _compat.run_whole(op, args, kwargs)
        try:
            with _compat.without_torch_functions():
                if _compat.arrives_whole(op, args):  # as under inference_mode
                    return _compat.run_parts(op, self, args, kwargs)
                return self._record(op, args, kwargs)
        except Exception:
            # The code may catch it, and other values may not raise it.
            session.refuse(UnreplayableError(f"{op} raised an error"))
            raise

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        try:
            operands = self.tape.operands(op, args, kwargs)
        except Exception as error:
            self.session.refuse(error)
        result = _compat.run_whole(op, args, kwargs)
        if self.session.is_watching:
            try:
                node = self.tape.add(op, operands, args, kwargs, result)
                if node and nodes.may_fail(node) and may_catch(self.session.users_frames()):
                    node.meta["is_caught"] = True
            except Exception as error:
                self.session.refuse(error)
        return result
