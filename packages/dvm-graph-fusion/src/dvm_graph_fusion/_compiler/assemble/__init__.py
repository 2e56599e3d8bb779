"""Turns a kernel into instructions, for either design of machine. Needs no real shapes."""

from .accumulator import PLANE_BYTES, AccumulatorAssembler
from .assembler import Style
from .code import Code
from .three_address import ThreeAddressAssembler

__all__ = ["PLANE_BYTES", "AccumulatorAssembler", "Code", "Style", "ThreeAddressAssembler"]
