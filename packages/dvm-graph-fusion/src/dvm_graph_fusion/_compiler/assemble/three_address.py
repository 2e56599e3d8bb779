"""Assembles for a machine whose registers each hold a whole tile, as the CPU machine's do."""

from ..bytecode import Register
from ..kernel import Kernel
from ..listing import Step, listing, with_compounds
from .assembler import Assembler


class ThreeAddressAssembler(Assembler):
    def prepared(self, kernel: Kernel) -> Kernel:
        return with_compounds(kernel)

    def listed(self) -> list[Step]:
        return listing(self.kernel, self.style.looped)

    def take_register(self, node: int) -> Register:
        return Register(self.nodes[node].type.dtype, self.wide_file.take())
