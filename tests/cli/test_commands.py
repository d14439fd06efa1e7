import csv
import json
import subprocess
import sys

import jax
import pytest

import jaxgtd
from jaxgtd import algorithms, problems
from tests.helpers.sweeps import MDP, command, same_numbers

SWEEP = """
steps = 2000
seeds = 2100
checkpoints = 12
metrics = ["squared_error"]

[problem]
file = "mdp.json"

[algorithm]
name = "gtd2"

[step_size]
scale = 0.1

[sweep]
sampler.hold = [0.0, 0.5]
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mdp.json").write_text(json.dumps(MDP))
    (tmp_path / "sweep.toml").write_text(SWEEP)
    return tmp_path / "sweep.toml"


def test_run_writes_its_files_and_plot_redraws_them(file, capsys):
    out = file.parent / "out"
    status, printed, progress = command(capsys, "run", file, "--out", out)
    assert status == 0
    assert progress.startswith("Device cpu, engine fused")
    assert "exponent" in printed
    with (out / "summary.csv").open(encoding="utf-8-sig") as table:
        assert [float(row["hold"]) for row in csv.DictReader(table)] == [0, 0.5]
    assert (out / "squared_error.png").exists()
    assert command(capsys, "plot", out, "--format", "svg")[0] == 0
    assert (out / "squared_error.svg").exists()
    file.write_text(SWEEP.replace("squared_error", "neu"))
    assert command(capsys, "run", file, "--out", out)[0] == 2
    assert command(capsys, "run", file, "--out", out, "--fresh")[0] == 0
    assert not list(out.glob("squared_error*"))


def test_shards_are_finished_by_a_plain_run(file, capsys):
    out = file.parent / "out"
    for shard in ("1/3", "2/3", "3/3"):
        assert command(capsys, "run", file, "--out", out, "--shard", shard)[0] == 0
        assert not (out / "result.nc").exists()
    assert "Made 0 updates" in command(capsys, "run", file, "--out", out)[2]
    same_numbers(jaxgtd.open_result(out), jaxgtd.run(file))


def test_a_dry_run_counts_and_writes_nothing(file, capsys):
    status, printed, _ = command(capsys, "run", file, "--out", file.parent / "out", "--dry-run")
    assert status == 0
    assert "4,200" in printed and "8,400,000" in printed
    assert [line.split()[0] for line in printed.splitlines()] == [
        "runs",
        "updates",
        "memory",
        "disk",
        "time",
    ]
    assert not (file.parent / "out").exists()


def test_solve_prints_a_line_for_each_problem(file, capsys):
    file.write_text(SWEEP + "problem.laziness = [0, 0.5]\nstep_size.scale = [1, 2]")
    lines = [json.loads(line) for line in command(capsys, "solve", file, "--json")[1].splitlines()]
    assert [line["cell"] for line in lines] == [{"laziness": 0}, {"laziness": 0.5}]
    assert lines[0]["fixed_point"] == jaxgtd.solve({"problem": MDP})[0]["fixed_point"].tolist()
    assert lines[0]["stationary"] == pytest.approx(lines[1]["stationary"])
    assert [sampler["hold"] for sampler in lines[0]["samplers"]] == [0, 0.5]
    assert "second_eigenvalue" in command(capsys, "solve", file)[1]


def test_a_sweep_file_as_people_save_it(file):
    typed = SWEEP.replace("2000", "2e3").replace("gtd2", "GTD2").replace("[problem]", "[Problem]")
    other = file.with_name("größe 問題.toml")
    other.write_bytes(typed.replace("\n", "\r\n").encode("utf-8-sig"))
    same_numbers(jaxgtd.run(other), jaxgtd.run(file))


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (
            SWEEP.replace("scale", "scael"),
            [],
            'sweep.toml: [step_size]: there is no setting "scael"',
        ),
        (SWEEP.replace("= 2000", "2000"), [], "sweep.toml: is not valid TOML"),
        (SWEEP.replace("mdp.json", "gone.json"), [], "gone.json: cannot be read"),
        ("", [], "sweep.toml: steps is missing"),
        (SWEEP, ["--engine", "fast"], "engine cannot be"),
        (SWEEP, ["--shard", "4/3"], "--shard"),
        (SWEEP, ["--threads", "0"], "threads"),
        pytest.param(
            SWEEP,
            ["--device", "gpu"],
            "JAX finds none",
            marks=pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is one"),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_bad_input_gives_one_line_and_status_2(file, capsys, text, arguments, message):
    file.write_text(text)
    status, printed, errors = command(capsys, "run", file, "--out", file.parent / "out", *arguments)
    assert (status, printed, errors.count("\n")) == (2, "", 1)
    assert message in errors
    assert not (file.parent / "out").exists()


def test_a_folder_that_cannot_be_one_is_named(file, capsys):
    status, _, errors = command(capsys, "run", file, "--out", file)
    assert status == 2 and "sweep.toml: cannot be written" in errors
    assert file.read_text() == SWEEP
    assert command(capsys, "plot", file.parent)[0] == 2


def test_labels_stay_text(file, capsys):
    labels = ["=1+1", r"$\broken{$ [/b] | é"]
    file.write_text(
        SWEEP.replace("2100", "8") + "".join(f"[cases.'{label}']\n" for label in labels), "utf-8"
    )
    status, printed, _ = command(capsys, "run", file, "--out", file.parent / "out")
    assert status == 0 and "[/b]" in printed
    assert jaxgtd.open_result(file.parent / "out").case.values.tolist() == labels
    assert "'=1+1" in (file.parent / "out" / "summary.csv").read_text("utf-8")


def test_list_shows_every_part_with_its_defaults(capsys):
    printed = command(capsys, "list")[1]
    for name in (*algorithms.BUILT_IN, *problems.BUILT_IN, "tracking_error", "mellowmax"):
        assert f"\n  {name} " in printed
    assert "successors=5" in printed and "regularisation=1.0" in printed


def test_help_loads_nothing_heavy():
    found = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "jaxgtd", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "solve" in found.stdout
    assert " numpy\n" not in found.stderr and " typer\n" in found.stderr
