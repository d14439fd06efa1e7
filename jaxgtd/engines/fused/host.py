"""Compiles LLVM IR for the processor at hand. The only importer of llvmlite."""

import ctypes
import functools
from typing import NamedTuple

import llvmlite.binding as llvm

from jaxgtd.engines.fused.loops import BUFFERS

_SIGNATURE = ctypes.CFUNCTYPE(
    None, *[ctypes.c_void_p] * len(BUFFERS), ctypes.c_int64, ctypes.c_int64
)


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]

    @property
    def lanes(self) -> int:
        # Narrower processors run two vectors side by side, which hides their latency.
        return 16 if "+avx512f" in self.features.split(",") else 8

    def machine(self) -> llvm.TargetMachine:
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=2, jit=True)


@functools.cache
def host() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


class Compiled:
    """Machine code, which lasts as long as this object. A call releases the GIL."""

    def __init__(self, text: str, target: Target) -> None:
        # The graph is already simplified and ordered, so LLVM's optimiser is left out: it would
        # take most of the time, and undo the order.
        module = llvm.parse_assembly(text)
        module.triple = target.triple
        module.verify()
        self._engine = llvm.create_mcjit_compiler(module, target.machine())
        self._engine.finalize_object()
        self.advance = _SIGNATURE(self._engine.get_function_address("advance"))
