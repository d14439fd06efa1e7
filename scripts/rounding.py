"""Compare long float32 runs with float64 runs on the same samples, beside the rounding warning.

The exit status is 1 if an averaged error is off by more than 5% with no warning.
"""

import itertools
import sys
import warnings

import numpy as np

import jaxgtd

PROBLEMS = {
    "garnet": {"name": "garnet", "states": 10, "features": 3},
    "boyan": {"name": "boyan"},
}
AXES = {"step_size.power": [0.5, 0.75, 1.0], "step_size.scale": [0.1, 0.3, 1.0, 3.0, 10.0]}


def warned(sweep: dict, power: float, scale: float) -> bool:
    step_size = sweep["step_size"] | {"power": power, "scale": scale}
    brief = sweep | {"step_size": step_size, "checkpoints": [1], "metrics": ["weights"]}
    return "float32" in jaxgtd.run(brief).attrs["notes"]


def main() -> int:
    warnings.simplefilter("ignore", jaxgtd.SweepWarning)
    rows = []
    for (label, problem), name in itertools.product(PROBLEMS.items(), ("td", "gtd2")):
        sweep = {"steps": 1e7, "seeds": 4, "checkpoints": 1, "metrics": ["squared_error"]}
        sweep |= {"problem": problem, "algorithm": {"name": name, "average": "uniform"}}
        sweep |= {"step_size": {"offset": 1000}}
        both = jaxgtd.run(sweep | {"sweep": {"dtype": ["float32", "float64"], **AXES}})
        single, double = both["squared_error"].mean("seed").values.reshape(2, -1)
        for cell, ratio in zip(itertools.product(*AXES.values()), single / double, strict=True):
            rows.append((abs(ratio - 1), warned(sweep, *cell)))
            print(f"{label} {name} {cell}: ratio {ratio:.3f}, warned {rows[-1][1]}", flush=True)
    offsets, warnings_given = map(np.array, zip(*rows, strict=True))
    silent, loud = offsets[~warnings_given], offsets[warnings_given]
    print(f"{silent.size} cells with no warning, off by at most {silent.max():.1%}")
    print(f"{loud.size} with a warning, of which {np.sum(loud > 0.05)} are off by more than 5%")
    return int(not silent.max() <= 0.05)


if __name__ == "__main__":
    sys.exit(main())
