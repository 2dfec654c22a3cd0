import json
import os
import subprocess
import sys

import numpy as np
import pytest

from helpers import ROOT, rows
from recipes import demo_report


def test_with_few_scenes_an_interval_is_possible_or_withheld():
    plain = {"accuracy": np.array([[400.0, 4], [0, 4], [300, 4]]), "rsa": np.array([[1.0, 1], [-1, 1], [0.5, 1]])}
    summary = demo_report.summarise({"plain": plain, "fusion": plain}, [1])
    assert summary["plain"]["accuracy"] == {"value": pytest.approx(700 / 12), "low": 0, "high": 100}
    assert (summary["plain"]["rsa"]["low"], summary["plain"]["rsa"]["high"]) == (-1, 1)
    assert summary["fusion_minus_plain"]["accuracy"] == {"value": 0, "low": None, "high": None}


def test_the_rooms_are_checked_against_the_scans_on_every_run(tmp_path):
    (tmp_path / "rooms").mkdir()
    (tmp_path / "rooms/val.jsonl").touch()
    variables = os.environ | {"PYTHON": "echo", "ROOMS": "other.jsonl"}
    called = subprocess.check_output(["bash", ROOT / "recipes/demo.sh", tmp_path], env=variables, text=True)
    assert "import_scans.py --layout plain --scans other.jsonl" in called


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
