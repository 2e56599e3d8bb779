"""Writes a kernel's bytecode out as LLVM's vector code, with the interpreter's arithmetic."""

from .form import Form
from .kernel import Source, source_for

__all__ = ["Form", "Source", "source_for"]
