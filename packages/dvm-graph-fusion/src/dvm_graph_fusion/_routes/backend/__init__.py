"""``torch.compile(backend="dvm")``: AOTAutograd, then regions, and nothing of Inductor's."""

from .entry import backend

__all__ = ["backend"]
