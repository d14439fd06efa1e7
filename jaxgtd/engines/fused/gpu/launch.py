"""Launches a PTX kernel through XLA. This is all of the GPU target that only a GPU can exercise.

The call's target is internal to XLA, so each fact below names the file of XLA's that states it.
"""

from collections.abc import Mapping, Sequence

import jax
from jax import Array

from jaxgtd.engines.fused.gpu.kernels import THREADS
from jaxgtd.engines.fused.llvm import to_ptx

_TARGET = "__gpu$xla.gpu.ptx"  # IsCustomCallToPtxKernel, in ir_emission_utils.cc


def _quoted(text: str) -> str:
    """Return an MLIR string, in which a backslash and two hexadecimal digits stand for a byte."""
    for special in '\\"\n\t':
        text = text.replace(special, f"\\{ord(special):02X}")
    return f'"{text}"'


class Kernel:
    """The kernel of this name, in a module of LLVM IR."""

    def __init__(self, name: str, module: str) -> None:
        self.name, self.ptx = name, to_ptx(module)

    def launch(
        self,
        threads: int,
        operands: Sequence[Array],
        results: Sequence[jax.ShapeDtypeStruct],
        in_place: Mapping[int, int],
    ) -> Sequence[Array]:
        """Run the kernel on at least `threads` threads, within `jax.jit`.

        The kernel gets a pointer to each operand and then to each result. `in_place` maps an
        operand's index to the result that is the same buffer.
        """
        # kernel_call.cc parses this as an MLIR dictionary, and requires all but the last key.
        # kernel_arguments.cc puts the results at `output_indices`, and passes a shared buffer
        # twice.
        config = {
            "name": _quoted(self.name),
            "kernel_type": _quoted("ptx"),
            "kernel_data": _quoted(self.ptx),
            "grid_x": -(-threads // THREADS),
            "grid_y": 1,
            "grid_z": 1,
            "block_x": THREADS,
            "block_y": 1,
            "block_z": 1,
            "shared_mem_bytes": 0,
            "output_indices": list(range(len(operands), len(operands) + len(results))),
        }
        entries = ", ".join(f"{key} = {value}" for key, value in config.items())
        # Version 2 hands the text over as it is, where the default would want typed attributes.
        return jax.ffi.ffi_call(
            _TARGET,
            results,
            input_output_aliases=dict(in_place),
            custom_call_api_version=2,
            legacy_backend_config=f"{{{entries}}}",
        )(*operands)
