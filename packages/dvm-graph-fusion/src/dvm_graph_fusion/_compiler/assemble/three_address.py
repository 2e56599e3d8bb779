"""Assembles for a machine whose registers each hold a whole tile, as the CPU machine's do."""

from ..bytecode import Register
from ..kernel import Kernel
from ..node_order import Step, listing, with_compounds
from .assembler import Assembler


class ThreeAddressAssembler(Assembler):
    def prepared(self, kernel: Kernel) -> Kernel:
        return with_compounds(kernel)

    def listed(self) -> list[Step]:
        """Folds that follow each other are finished together, so that they can share a loop."""
        steps: list[Step] = []
        finishes: list[Step] = []
        for step in listing(self.kernel, self.style.looped):
            if step.action == "finish":
                finishes.append(step)
                continue
            unfinished = {finish.subject for finish in finishes}
            if step.action != "fold" or not unfinished.isdisjoint(self.sources(step)):
                steps += finishes
                finishes = []
            steps.append(step)
        return steps + finishes

    def take_register(self, node: int) -> Register:
        return Register(self.nodes[node].type.dtype, self.wide_file.take())
