import json
import os
import subprocess
import sys

import pytest

from helpers import ROOT, rows


@pytest.mark.pretrained
@pytest.mark.long
def test_the_five_scripts_run_on_the_real_models(tmp_path):
    small = {"PYTHON": sys.executable, "SCENES": "16", "FRAMES": "1", "QUESTIONS": "4", "STEPS": "2"}
    done = subprocess.run(
        ["bash", ROOT / "recipes/demo.sh", tmp_path], env=os.environ | small, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "shows the machinery, not a gain" in done.stdout
    assert len(list(tmp_path.glob("cache/topofuse-cache/vision/*.safetensors"))) == 16
    for arm in ("base", "dirichlet", "fusion"):
        results = json.loads((tmp_path / f"eval-{arm}/results.json").read_text())
        assert results["count"] == 4 and results["unparsed_share"] < 1
    assert [len(rows(tmp_path / arm / "metrics.jsonl")) for arm in ("dirichlet", "fusion")] == [2, 2]
