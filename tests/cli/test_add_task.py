from pathlib import Path

import numpy as np
import pandas as pd

import regdsl as rd


def test_add_task_matches_the_library_and_keeps_the_stored_roles(run_regdsl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"x": rng.normal(size=80), "kind": rng.choice(["u", "v"], 80), "site": np.repeat([*"adcb"], 20)}
    )
    frame["y"] = frame.x * np.repeat([1, 2, 3, 4], 20) + rng.normal(size=80)
    frame[:60].to_csv("old.csv", index=False)
    new = frame[60:]
    new.to_csv("new.csv", index=False)
    Path("spec.reg").write_text("loss squared\npenalty 0.1 * pooled")
    run_regdsl("fit spec.reg old.csv --target y --task site --solver native -o old.model")
    assert "added 1 to 3 tasks" in run_regdsl("add-task old.model new.csv --target y --strength 2 -o new.model").out
    run_regdsl("predict new.model new.csv -o predictions.csv")
    expected = rd.load("old.model").add_task(new, new.y, "b", strength=2).predict(new, task="b")
    np.testing.assert_allclose(pd.read_csv("predictions.csv").prediction, expected)
    assert "already has" in run_regdsl("add-task new.model new.csv --target y -o other.model", code=2).err
    assert "also an input" in run_regdsl("add-task old.model new.csv --target y -o old.model", code=2).err
