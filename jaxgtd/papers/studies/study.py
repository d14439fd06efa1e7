"""What every claim's check is given, and what it gives back."""

import sys
import tomllib
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import xarray as xr
from matplotlib.figure import Figure

import jaxgtd
from jaxgtd.outputs import Outputs

PAPERS = {
    "gtd": "GTD under Markov sampling (Wang et al., 2017)",
    "sarsa": "SARSA with linear function approximation (Zou, Xu and Liang, 2019)",
}
SUPPORTED, NOT_SUPPORTED = "supported", "not supported"
INCONCLUSIVE, MEASURED = "inconclusive", "measured"


@dataclass(frozen=True)
class Finding:
    id: str  # such as "gtd-2a"
    claim: str
    criterion: str  # what the measured value must do, in words
    expected: str  # the verdict that the study expects
    verdict: str
    measured: float
    interval: tuple[float, float]  # 95%; both ends are `measured` if that is exact
    quantity: str  # what `measured` is
    figure: str
    sweeps: tuple[str, ...]
    details: tuple[str, ...] = ()  # further numbers, as sentences

    @property
    def as_expected(self) -> bool:
        return self.verdict == self.expected


@dataclass
class Study:
    """One paper's run. Its sweeps are the .toml files in the paper's package."""

    paper: str
    outputs: Outputs
    full: bool = False
    root_seed: int = 0
    engine: str = "auto"
    device: str | None = None
    _runs: dict[str, xr.Dataset] = field(default_factory=dict)
    _bounds: dict[str, xr.Dataset] = field(default_factory=dict)

    def sweep_text(self, name: str) -> str:
        """Return a sweep file for this run.

        A line such as `seeds = 256  # full: 4096` takes the second value in a full study.
        """
        folder = resources.files(f"jaxgtd.papers.studies.{self.paper}")
        text = (folder / f"{name}.toml").read_text("utf-8")
        lines = []
        for line in text.splitlines():
            setting, marked, larger = line.partition("# full:")
            full = f"{setting.split('=')[0]}={larger}"
            lines.append(full if marked and self.full else setting.rstrip())
        return "\n".join([f"root_seed = {self.root_seed}", *lines, ""])

    def sweep(self, name: str) -> dict[str, Any]:
        return tomllib.loads(self.sweep_text(name))

    def run(self, name: str) -> xr.Dataset:
        """Return a sweep's result, and leave its file in the folder for the user to copy."""
        if name not in self._runs:
            with self.outputs.writing(f"sweeps/{self.paper}_{name}.toml") as path:
                path.write_text(self.sweep_text(name), "utf-8")
            print(f"Running {self.paper}_{name}.toml", file=sys.stderr)
            self._runs[name] = jaxgtd.run(self.sweep(name), engine=self.engine, device=self.device)
        return self._runs[name]

    def bounds(self, name: str) -> xr.Dataset:
        """Return a sweep's bounds, with their constants."""
        if name not in self._bounds:
            self._bounds[name] = jaxgtd.bounds(self.sweep(name))
        return self._bounds[name]

    def save(self, figure: Figure, name: str) -> str:
        """Write a figure, and return its file's name."""
        with self.outputs.writing(f"{self.paper}_{name}.png") as path:
            figure.savefig(path, format="png")
        return f"{self.paper}_{name}.png"
