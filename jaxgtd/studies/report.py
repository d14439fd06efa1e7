"""Writing findings as `claims.json` and `report.md`."""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxgtd.studies.study import PAPERS, Finding
from jaxgtd.sweeps.result import versions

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


def write_report(findings: Sequence[Finding], out: Path, full: bool, root_seed: int) -> None:
    claims = [
        dataclasses.asdict(each)
        | {"measured": _finite(each.measured), "interval": [*map(_finite, each.interval)]}
        | {"format_version": FORMAT_VERSION}
        for each in findings
    ]
    (out / "claims.json").write_text(json.dumps(claims, indent=1, allow_nan=False) + "\n")
    made_with = ", ".join(f"{name} {version}" for name, version in versions().items())
    lines = [
        "# The papers' claims\n",
        f"{'Full' if full else 'Default'} study, root seed {root_seed}; {made_with}.\n",
    ]
    for paper, members in itertools.groupby(findings, lambda finding: finding.id.split("-")[0]):
        lines += _paper(paper, list(members))
    (out / "report.md").write_text("\n".join(lines), "utf-8")
