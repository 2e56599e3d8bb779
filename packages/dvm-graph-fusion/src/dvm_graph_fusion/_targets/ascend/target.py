from ..._ir.program import Program
from ..target import Candidate, EagerKernels, Runner, Target
from . import support, toolkit
from .runner import AscendRunner


class AscendTarget(Target):
    eager = EagerKernels(has_matmul=True)
    multiplies_in_kernels = True

    def check_available(self) -> None:
        toolkit.load()

    def check(self, candidate: Candidate) -> None:
        support.check_candidate(candidate, toolkit.load().is_950)

    def runner(self, program: Program) -> Runner:
        return AscendRunner(program)
