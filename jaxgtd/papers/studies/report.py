"""Writing findings as `claims.json` and `report.md`."""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from jaxgtd.outputs import Outputs
from jaxgtd.papers.studies.study import PAPERS, Finding
from jaxgtd.version import versions

FORMAT_VERSION = 1


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _numbers(finding: Finding) -> str:
    low, high = finding.interval
    return f"{finding.measured:.3g}" + (f" ({low:.3g} to {high:.3g})" if low != high else "")


def _paper(paper: str, findings: list[Finding]) -> Iterator[str]:
    yield f"## {PAPERS[paper]}\n"
    yield "| Id | Claim | Verdict | Measured (95% interval) |\n|---|---|---|---|"
    for each in findings:
        verdict = each.verdict + ("" if each.as_expected else f", **expected {each.expected}**")
        cells = each.id, each.claim, verdict, f"{each.quantity}: {_numbers(each)}"
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
    yield ""
    for figure, shown in itertools.groupby(findings, lambda finding: finding.figure):
        for each in shown:
            yield f"### {each.id}: {each.verdict}\n\n{each.claim}\n"
            yield f"- Criterion: {each.criterion}\n- Measured, {each.quantity}: {_numbers(each)}"
            yield from (f"- {detail}" for detail in each.details)
            yield from (f"- Sweep: `sweeps/{paper}_{name}.toml`" for name in each.sweeps)
            yield ""
        yield f"![{figure.removesuffix('.png').replace('_', ' ')}]({figure})\n"


def outputs_in(out: Path, papers: Sequence[str]) -> Outputs:
    """Return the writer of a report's files. Refuse if one might replace a file of the user's."""
    inherited: list[str] = []
    if not Outputs(out).names():  # version 0.1 kept no list, but its claims name its files
        with suppress(OSError, ValueError, KeyError, TypeError):
            for claim in json.loads((out / "claims.json").read_bytes()):
                paper = claim["id"].split("-")[0]
                sweeps = [f"sweeps/{paper}_{name}.toml" for name in claim["sweeps"]]
                inherited += ["claims.json", "report.md", claim["figure"], *sweeps]
    outputs = Outputs(out, inherited)
    patterns = [each for paper in papers for each in (f"{paper}_*.png", f"sweeps/{paper}_*.toml")]
    present = [path.relative_to(out).as_posix() for each in patterns for path in out.glob(each)]
    outputs.check(["claims.json", "report.md", *present])
    return outputs


def write_report(findings: Sequence[Finding], outputs: Outputs, full: bool, root_seed: int) -> None:
    claims = [
        dataclasses.asdict(each)
        | {"measured": _finite(each.measured), "interval": [*map(_finite, each.interval)]}
        | {"format_version": FORMAT_VERSION}
        for each in findings
    ]
    with outputs.writing("claims.json") as path:
        path.write_text(json.dumps(claims, indent=1, allow_nan=False) + "\n")
    made_with = ", ".join(f"{name} {version}" for name, version in versions().items())
    lines = [
        "# The papers' claims\n",
        f"{'Full' if full else 'Default'} study, root seed {root_seed}; {made_with}.\n",
    ]
    for paper, members in itertools.groupby(findings, lambda finding: finding.id.split("-")[0]):
        lines += _paper(paper, list(members))
    with outputs.writing("report.md") as path:
        path.write_text("\n".join(lines), "utf-8")
