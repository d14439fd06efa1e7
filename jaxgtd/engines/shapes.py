"""How a grid of runs is cut into blocks."""

import jax

# A CPU's grid is cut into this many blocks, for the cores to share, within a range of sizes.
_CPU_BLOCKS = {"xla": (8, 8), "fused": (8, 256)}
# Measuring a block costs about 40 ms whatever its size, so further blocks each get about a second.
_BLOCK_UPDATES = 2**27
_CPU_RUNS = {"xla": (512, 2048), "fused": (128, 2048)}
# The settings of a vector of streams take turns at each step, so all should fit the first cache.
_FUSED_SETTINGS = 16
# A block of large states is worth a core though it has few runs.
_CPU_BLOCK_BYTES, _WORTHWHILE_BYTES = 2**28, 2**19
_VECTOR = 16
# A GPU runs one block at a time, and a step takes about as long for any number of runs up to the
# first of these. The second fills an H100 more than twice, and leaves blocks to measure meanwhile.
GPU_FEW_RUNS, _GPU_RUNS = 2**14, 2**17
# Several blocks are in flight, and XLA keeps temporary copies of the state.
_GPU_MEMORY_SHARE = 1 / 16
# The host holds a block too while it is saved, and may have far less memory than the card.
_GPU_BLOCK_BYTES = 2**30


def _share(total: int, most: int, multiple: int = 1) -> int:
    """Return the size, at most `most`, of equal parts that are few and need little padding."""
    if total <= most:
        return total
    multiple = multiple if most >= multiple else 1
    fewest = -(-total // most)
    counts = range(fewest, 2 * fewest + 1)[:64]
    sizes = (-(-total // (parts * multiple)) * multiple for parts in counts)
    fitting = [size for size in sizes if size <= most] + [most - most % multiple]
    return min(fitting, key=lambda size: -(-total // size) * (size + most / 8))


def _within(number: int, least: int, most: int) -> int:
    return min(max(number, least), most)


def _cpu_shape(name: str, settings: int, streams: int, steps: int, size: int) -> tuple[int, int]:
    blocks = _within(settings * streams * steps // _BLOCK_UPDATES, *_CPU_BLOCKS[name])
    least, most = _CPU_RUNS[name]
    least = _within(_WORTHWHILE_BYTES // size, _VECTOR * min(settings, 8), least)
    runs = min(_within(settings * streams // blocks, least, most), max(1, _CPU_BLOCK_BYTES // size))
    # Settings share their samples, so a block takes many before a second vector of streams.
    down = runs // min(streams, _VECTOR, runs)
    if name == "fused" and streams >= _VECTOR:
        down = min(down, _FUSED_SETTINGS)
    down = _share(settings, down, _VECTOR if streams < _VECTOR else 1)
    return down, _share(streams, runs // down, _VECTOR)


def _gpu_shape(settings: int, streams: int, fitting: int, parts: int) -> tuple[int, int]:
    """Return blocks whose count is about a multiple of `parts`. Streams are cut before settings."""
    most = min(_GPU_RUNS, fitting)
    down = _share(settings, min(most, max(1, settings * streams // parts)))
    rows = -(-settings // down)
    columns = -(-streams // (most // down))
    columns += -columns % -(-parts // rows)
    across = -(-streams // columns)
    if across > 1 and rows * -(-streams // across) < parts:
        across -= 1
    return down, across


def block_shape(
    name: str,
    device: jax.Device,
    settings: int,
    streams: int,
    steps: int,
    bytes_per_run: int,
    gpus: int = 1,
) -> tuple[int, int]:
    """Return the (settings, streams) of a block, for a grid that this many `gpus` are to share."""
    if device.platform == "cpu":
        return _cpu_shape(name, settings, streams, steps, max(bytes_per_run, 1))
    memory = (device.memory_stats() or {}).get("bytes_limit", 2**33) * _GPU_MEMORY_SHARE
    fitting = max(1, min(int(memory), _GPU_BLOCK_BYTES) // max(bytes_per_run, 1))
    return _gpu_shape(settings, streams, fitting, gpus)
