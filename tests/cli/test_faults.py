"""Outputs that alias an input, and a standard output that fails."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import regdsl as rd

SPEC = "loss squared\npenalty 0.1 * l2\n"


@pytest.fixture(autouse=True)
def _input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame({"x": np.arange(500) / 7, "y": np.arange(500) % 2})
    frame.to_csv("data.csv", index=False)
    Path("parts").mkdir()
    frame.to_parquet("parts/0.parquet")
    Path("weights.csv").write_text("1\n")
    Path("ridge.reg").write_text(SPEC)
    Path("inline.reg").write_text('loss squared\npenalty 0.1 * l2(weights=file("weights.csv"))\n')
    rd.fit(rd.parse(SPEC), frame[["x"]], frame["y"], solver="native").save("model")


@pytest.mark.parametrize(
    "line",
    [
        "fit ridge.reg data.csv --target y --coef hard_link.csv",
        "fit ridge.reg data.csv --target y --coef parts/../symbolic_link.csv",
        "fit inline.reg data.csv --target y --coef weights.csv",
        "fit ridge.reg parts --target y -o parts/0.parquet",
        "fit ridge.reg data.csv --target y --test parts --report parts/0.parquet",
        "fit ridge.reg data.csv --target y -o new --coef parts/../new",
        "predict model data.csv -o hard_link.csv",
        "query inline.reg data.csv --target y --interactive -o weights.csv",
    ],
)
def test_an_output_that_is_an_input_is_rejected(run_regdsl, line):
    Path("hard_link.csv").hardlink_to("data.csv")
    Path("symbolic_link.csv").symlink_to("data.csv")
    assert "of this command" in run_regdsl(line, code=2).err


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and a POSIX shell")
@pytest.mark.parametrize(
    "script",
    [
        "{regdsl} predict model data.csv > /dev/full",
        "{regdsl} fmt ridge.reg > /dev/full",
        "{regdsl} check ridge.reg >&-",
        "ulimit -f 1; {regdsl} predict model data.csv > truncated.csv",
    ],
    ids=["full", "full at exit", "closed", "short write"],
)
def test_a_failed_write_to_standard_output_is_one_error_line(script):
    command = script.format(regdsl=f"{sys.executable} -B -m regdsl")
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    process = subprocess.run(command, shell=True, env=environment, stderr=subprocess.PIPE, text=True, timeout=60)
    assert process.returncode == 2
    assert process.stderr.startswith("error: cannot write to standard output")
    assert len(process.stderr.splitlines()) == 1
