"""The benchmark's GPU sections, as far as they go without a GPU."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest

from benchmarks import __main__ as benchmark
from benchmarks import gpu_check, ptx
from benchmarks.baselines import cuda_kernel, native
from benchmarks.workloads import GRID
from tests.gpu.test_sweeps import WrongKernel
from tests.helpers.gpu import PTXAS, stand_in

LOOP = """.entry advance(
\tld.param.b64 \t%rd1, [span];
$L__BB0_1:
\tadd.s32 \t%r1, %r1, 1;
\t@%p1 bra \t$L__BB0_3;
$L__BB0_2:
\tadd.s32 \t%r2, %r2, 1;
\t@%p2 bra \t$L__BB0_1;
\tbra.uni \t$L__BB0_4;
$L__BB0_3:
\tadd.s32 \t%r3, %r3, 1;
\tbra.uni \t$L__BB0_2;
$L__BB0_4:
\tret;
}
"""


@pytest.fixture(autouse=True)
def _keep_the_environment(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def test_a_step_is_counted_without_its_rare_branch():
    assert ptx.instructions_a_step(LOOP) == 4


@pytest.mark.skipif(PTXAS is None, reason="ptxas is not installed")
def test_the_workloads_use_no_stack_and_spill_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(PTXAS).parent}{os.pathsep}{os.environ['PATH']}")
    benchmark.main(["--only", "kernels", "--out", str(tmp_path)])
    [table] = json.loads((tmp_path / "results.json").read_text())["sections"]["kernels"]
    rows = {row["workload"]: row for row in table["rows"]}
    for name in ("gtd2-grid", "gtd2-seeds", "sarsa"):
        assert ".entry advance" in (tmp_path / f"{name}.ptx").read_text()
        assert rows[name]["stack (bytes)"] == rows[name]["spilled (bytes)"] == 0
        assert 30 < rows[name]["registers"] < 200


def test_the_gpu_command_checks_and_then_measures(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("jax.default_device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(gpu_check, "LEARNERS", {})
    monkeypatch.setattr(gpu_check, "WORKLOADS", [GRID])
    # As C++ the CUDA baseline is a loop over the same code, and must agree with plain JAX.
    monkeypatch.setattr(cuda_kernel, "COMPILER", ["c++", "-x", "c++", "-fPIC"])
    arguments = [
        "--device",
        "gpu",
        "--quick",
        "--only",
        "check",
        "workloads",
        "--out",
        str(tmp_path),
    ]
    stand_in(monkeypatch)
    benchmark.main(arguments)
    printed = capsys.readouterr().out
    assert "| gtd2-grid | the same bits | 100 |" in printed
    assert "| workload | engine | million updates/s | × plain JAX | × CUDA |" in printed
    assert "skipped" not in printed or not shutil.which("c++")
    stand_in(monkeypatch, kernels=WrongKernel)
    with pytest.raises(SystemExit, match="differed from the CPU"):
        benchmark.main(arguments)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_the_cuda_baseline_builds_for_an_h100():
    compiler = [word.replace("native", "sm_90") for word in cuda_kernel.COMPILER]
    assert native.library(compiler, "gtd2_grid.cu", GRID, "nvcc").all_runs
