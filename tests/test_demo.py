import json
import os
import subprocess
import sys

import pytest

from helpers import ROOT, rows


@pytest.mark.pretrained
@pytest.mark.long
def test_it_runs_on_the_real_model_and_its_summary_has_the_scripts_figures(tmp_path):
    small = {"PYTHON": sys.executable, "SCENES": "15", "QUESTIONS": "4", "STEPS": "2"}
    done = subprocess.run(
        ["bash", ROOT / "recipes/demo.sh", tmp_path], env=os.environ | small, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.glob("cache/topofuse-cache/vision/*.safetensors"))) == 15
    assert [len(rows(tmp_path / arm / "metrics.jsonl")) for arm in ("plain", "dirichlet", "fusion")] == [2, 2, 2]

    summary = json.loads((tmp_path / "summary.json").read_text())
    for arm in ("plain", "blind", "dirichlet", "fusion"):
        results = json.loads((tmp_path / f"eval-{arm}/results.json").read_text())
        assert summary[arm]["accuracy"]["value"] == pytest.approx(results["overall"])
    change = summary["dirichlet_minus_plain"]["ratio"]
    assert change["value"] == pytest.approx(summary["dirichlet"]["ratio"]["value"] - summary["plain"]["ratio"]["value"])
    assert change["low"] <= change["value"] <= change["high"]
    page = (tmp_path / "index.html").read_text(encoding="utf-8")
    assert sum(row["question"] in page for row in rows(tmp_path / "eval-plain/predictions.jsonl")) >= 4
