"""What every claim's check is given, and what it gives back."""

import sys
import tomllib
import warnings
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

import xarray as xr
from matplotlib.figure import Figure

from jaxgtd.errors import SweepWarning
from jaxgtd.sweeps.plan import Plan
from jaxgtd.sweeps.running import Launch, execute

PAPERS = {
    "gtd": "GTD under Markov sampling (Wang et al., 2017)",
    "sarsa": "SARSA with linear function approximation (Zou, Xu and Liang, 2019)",
}
SUPPORTED, NOT_SUPPORTED, INCONCLUSIVE, MEASURED = (
    "supported",
    "not supported",
    "inconclusive",
    "measured",
)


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
    out: Path
    full: bool = False
    root_seed: int = 0
    engine: str = "auto"
    device: str | None = None
    _runs: dict[str, tuple[xr.Dataset, Plan]] = field(default_factory=dict)

    def sweep_text(self, name: str) -> str:
        """Return a sweep file for this run.

        A line such as `seeds = 256  # full: 4096` takes the second value in a full study.
        """
        text = (
            resources.files(f"jaxgtd.studies.{self.paper}")
            .joinpath(f"{name}.toml")
            .read_text("utf-8")
        )
        lines = []
        for line in text.splitlines():
            setting, marked, larger = line.partition("# full:")
            lines.append(
                f"{setting.split('=')[0]}={larger}" if marked and self.full else setting.rstrip()
            )
        return "\n".join([f"root_seed = {self.root_seed}", *lines, ""])

    def run(self, name: str) -> xr.Dataset:
        """Return a sweep's result, and leave its file in the folder for the user to copy."""
        if name not in self._runs:
            text, path = self.sweep_text(name), self.out / "sweeps" / f"{self.paper}_{name}.toml"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
            print(f"Running {path.name}", file=sys.stderr)
            launch = Launch(tomllib.loads(text), self.engine, self.device, threads=None)
            with warnings.catch_warnings():
                # The studies choose steps that are too small or unstable on purpose.
                warnings.simplefilter("ignore", SweepWarning)
                result = execute(launch, None)
            assert result is not None
            self._runs[name] = result, launch.plan
        return self._runs[name][0]

    def plan(self, name: str) -> Plan:
        """Return a sweep's cells and exact answers."""
        self.run(name)
        return self._runs[name][1]

    def save(self, figure: Figure, name: str) -> str:
        """Write a figure, and return its file's name."""
        figure.savefig(self.out / f"{self.paper}_{name}.png", dpi=110)
        return f"{self.paper}_{name}.png"
