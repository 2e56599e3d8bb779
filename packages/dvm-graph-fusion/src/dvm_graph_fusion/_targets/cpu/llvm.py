"""Turns LLVM's assembly language into machine code. Only this file imports llvmlite."""

import importlib
from typing import Any

from .codegen import Source

# LLVM 14 aborts the process on some of our code.
OLDEST_LLVM = 15


class Llvm:
    """It has its own contexts and engines and sets no option, so numba can share llvmlite."""

    def __init__(self) -> None:
        self._binding = importlib.import_module("llvmlite.binding")
        if self._binding.llvm_version_info[0] < OLDEST_LLVM:
            raise ImportError("it is older than 0.44")
        self._binding.initialize_native_target()
        self._binding.initialize_native_asmprinter()
        self._engines: dict[str, Any] = {}

    def compile(self, source: Source) -> int:
        """The function's address, which stays valid until the process ends."""
        engine = self._engine(source.features)
        # A context keeps every constant that it has seen, so each build has its own.
        with (
            self._binding.create_context() as context,
            self._binding.parse_assembly(source.text, context) as module,
        ):
            module.verify()  # The code generator would abort.
            engine.add_module(module)
            try:
                engine.finalize_object()
                return engine.get_function_address(source.name)
            finally:
                engine.remove_module(module)

    def _engine(self, features: str) -> Any:
        if features not in self._engines:
            binding = self._binding
            target = binding.Target.from_triple(binding.get_process_triple())
            machine = target.create_target_machine(features=features, opt=2, jit=True)
            context = binding.create_context()
            engine = binding.create_mcjit_compiler(binding.parse_assembly("", context), machine)
            # Other threads may still run its code while Python exits, so it is never freed.
            engine._owned = context._owned = True
            self._engines[features] = engine
        return self._engines[features]
