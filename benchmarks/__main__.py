"""Run the benchmark: print Markdown tables, and write results.json and throughput.png."""

import argparse
import json
import os
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import jax

from benchmarks import costs, machine, report, speed
from jaxgtd import SweepWarning

FORMAT_VERSION = 1
SECTIONS = {
    section.__name__: section
    for section in (
        *(speed.workloads, speed.runs, speed.features),
        *(costs.threads, costs.metrics, costs.profile, costs.scaling, costs.memory, costs.start),
    )
}


class Settings(NamedTuple):
    device: str
    quick: bool
    seconds: float  # of each timed run of a baseline
    repeats: int


def main(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu", help="for JAX and xla")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--quick", action="store_true", help="a trial whose figures mean nothing")
    parser.add_argument("--out", type=Path, default=Path("results/benchmark"), metavar="FOLDER")
    options = parser.parse_args(argv)
    # Otherwise this process would take the GPU's memory from those that it starts.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        device = jax.devices(options.device)[0]
    except RuntimeError:
        parser.error('JAX finds no GPU. Install it with: pip install ".[cuda,benchmark]"')
    settings = Settings(options.device, options.quick, *((0, 1) if options.quick else (1.0, 4)))
    warnings.simplefilter("ignore", SweepWarning)  # advice on learning, which is not the point here
    about, sections = machine.describe(options.device), {}
    options.out.mkdir(parents=True, exist_ok=True)
    print(f"{machine.caption(about)}\n")
    for name in options.only:
        began = time.perf_counter()
        with jax.default_device(device):
            try:
                sections[name] = SECTIONS[name](settings)
            except speed.Disagreement as error:
                sys.exit(str(error))
        print(*map(report.markdown, sections[name]), sep="\n", flush=True)
        print(f"({name} took {time.perf_counter() - began:.0f} s)", file=sys.stderr)
    tables = {name: [table._asdict() for table in found] for name, found in sections.items()}
    record = {"format_version": FORMAT_VERSION, **about, **settings._asdict(), "sections": tables}
    (options.out / "results.json").write_text(json.dumps(record, indent=1) + "\n")
    if curves := {name: sections[name][0] for name in ("runs", "features") if name in sections}:
        report.draw_throughput(curves, machine.caption(about), options.out / "throughput.png")


if __name__ == "__main__":
    main()
