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
    summary = demo_report.summarise(dict.fromkeys(demo_report.ARMS, plain), [1])
    assert summary["plain"]["accuracy"] == {"value": pytest.approx(700 / 12), "low": 0, "high": 100}
    assert (summary["plain"]["rsa"]["low"], summary["plain"]["rsa"]["high"]) == (-1, 1)
    assert summary["fusion_minus_plain"]["accuracy"] == {"value": 0, "low": None, "high": None}


def test_the_table_has_a_gap_where_the_control_was_not_asked_about_real_rooms():
    tally = np.array([[400.0, 4], [0, 4], [300, 4]])
    tallies = {arm: {"accuracy": tally, "rooms": tally} for arm in demo_report.ARMS}
    del tallies["other-scene"]["rooms"]
    table = demo_report.table(demo_report.summarise(tallies, [1]))
    assert [bool(rooms) for _, _, rooms in table[1:]] == [True, True, False, True]


def test_the_rooms_are_checked_against_the_scans_on_every_run(tmp_path):
    (tmp_path / "rooms").mkdir()
    (tmp_path / "rooms/val.jsonl").touch()
    variables = os.environ | {"PYTHON": "echo", "ROOMS": "other.jsonl"}
    called = subprocess.check_output(["bash", ROOT / "recipes/demo.sh", tmp_path], env=variables, text=True)
    assert "import_scans.py --layout plain --scans other.jsonl" in called


def side_by_side(first, second, folder):
    functions = f"first() {{ {first}; }}; second() {{ {second}; }}"
    recipe = f'set -euo pipefail; source "$0"; {functions}; side_by_side first second; echo "after, $OMP_NUM_THREADS"'
    command = ["bash", "-c", recipe, ROOT / "recipes/common.sh"]
    (folder / "torch.py").write_text("def get_num_threads(): return 6")  # whatever this machine has
    variables = os.environ | {"PYTHON": sys.executable, "OMP_NUM_THREADS": "6"}
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=60)


def test_two_lanes_run_at_once_on_half_the_threads_and_print_in_turn(tmp_path):
    first = 'until [ -e begun ]; do sleep 0.01; done; echo "first, $OMP_NUM_THREADS" >&2'
    second = 'echo "second, $OMP_NUM_THREADS"; touch begun'
    done = side_by_side(first, second, tmp_path)
    assert done.stderr.splitlines() == ["first, 3", "second, 3"]
    assert done.stdout == "after, 6\n"


@pytest.mark.parametrize("fails_first", [True, False])
def test_a_failure_in_either_lane_is_shown_and_ends_the_recipe(fails_first, tmp_path):
    failing = "echo broken >&2; false; touch went-on"
    done = side_by_side(*((failing, "true") if fails_first else ("true", failing)), tmp_path)
    assert done.returncode == 1
    assert (done.stdout, done.stderr) == ("", "broken\n")
    assert not (tmp_path / "went-on").exists()


@pytest.mark.pretrained
@pytest.mark.long
def test_it_runs_on_the_real_model_and_its_summary_has_the_scripts_figures(tmp_path):
    small = {"PYTHON": sys.executable, "SCENES": "15", "QUESTIONS": "4", "STEPS": "2"}
    done = subprocess.run(
        ["bash", ROOT / "recipes/demo.sh", tmp_path], env=os.environ | small, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.glob("cache/topofuse-cache/vision/*.safetensors"))) == 15
    assert [len(rows(tmp_path / arm / "metrics.jsonl")) for arm in demo_report.ARMS] == [2, 2, 2, 2]

    summary = json.loads((tmp_path / "summary.json").read_text())
    for arm in demo_report.ARMS:
        results = json.loads((tmp_path / f"eval-{arm}/results.json").read_text())
        assert summary[arm.replace("-", "_")]["accuracy"]["value"] == pytest.approx(results["overall"])
    change = summary["dirichlet_minus_plain"]["ratio"]
    assert change["value"] == pytest.approx(summary["dirichlet"]["ratio"]["value"] - summary["plain"]["ratio"]["value"])
    assert change["low"] <= change["value"] <= change["high"]
    assert (tmp_path / "index.html").read_text(encoding="utf-8").count("<img") == 2
