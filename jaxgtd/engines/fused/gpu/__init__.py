"""The GPU target: a run in each thread, with the loop over steps inside the kernel.

`kernels` writes the IR, `layout` places a block's arrays, and `engine` runs the one on the other.
`launch` hands the PTX to XLA, which owns the memory and the devices. Only `launch` needs a GPU.
"""
