"""The study's table follows from its result files, and the docs show the committed ones."""

import json
import shutil

import numpy as np
import pytest

from helpers import ROOT, script
from recipes import study_results
from topofuse.common.errors import UserError


def write(folder, name, right):
    tally = np.stack([100 * np.array(right), np.full(len(right), 4)], 1).tolist()
    result = {"format": 1, "questions": 4 * len(right), "layers": [1], "tallies": {"accuracy": tally}}
    (folder / f"{name}.json").write_text(json.dumps(result))


def test_differences_pair_scenes_and_seeds(tmp_path):
    for seed, right in enumerate([[0, 1, 2, 3], [1, 1, 3, 3]]):
        write(tmp_path, f"plain-{seed}", right)
        write(tmp_path, f"fusion-{seed}", np.add(right, 1))  # one more of four, in every scene and seed
    table = study_results.markdown(tmp_path)
    assert "| plain LoRA | 2 | 43.8 ± 12.5 |" in table
    assert "| fusion - plain LoRA | +25.0 [+25.0, +25.0] ± 0.0 |" in table.replace("\\", "")
    write(tmp_path, "both-0", [1, 1])
    with pytest.raises(UserError, match="one set of questions"):
        study_results.markdown(tmp_path)


def test_a_result_file_keeps_the_scripts_figures(smolvlm, data, probed, tmp_path):
    shutil.copytree(probed, tmp_path / "probe")
    script("evaluate run", model=smolvlm, data=data, benchmark="synspat", split="all", workers=0, out=tmp_path / "eval")
    report = json.loads((probed / "report.json").read_text())
    study_results.record(tmp_path, smolvlm, [2], tmp_path / "results/plain-0.json")
    found = study_results.read(tmp_path / "results")[0]["plain"]
    assert found["accuracy"][0, 0] == pytest.approx(json.loads((tmp_path / "eval/results.json").read_text())["overall"])
    assert found["ratio"][0, 0] == pytest.approx(report["metrics"]["all"]["spatial"]["ratio"][2]["value"], abs=1e-3)


def test_the_docs_show_the_committed_results():
    folder = ROOT / "docs/study/SmolVLM-256M-Instruct_dinov2-small"
    table, page = study_results.markdown(folder), (ROOT / "docs/study.md").read_text(encoding="utf-8")
    assert table == (folder / "table.md").read_text(encoding="utf-8")
    assert table in page
