"""A wheel, an sdist and a git URL each install and run away from the checkout."""

import importlib.util
import os
import subprocess
import sys
import tomllib

import pytest

from helpers import ROOT, python

SCRIPTS = ["render_scenes", "import_scans", "probe", "train_dirichlet", "train_fusion", "evaluate"]


def test_pyproject_lists_the_requirements():
    listed = (ROOT / "requirements.txt").read_text().split("# To develop")[0].splitlines()
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert declared == [line for line in listed if line and not line.startswith("#")]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("hatchling") or not (ROOT / ".git").exists(), reason="needs a clone")
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_installed_copy_runs(kind, tmp_path):
    package, site = f"git+{ROOT.as_uri()}", tmp_path / "site"
    if kind != "git":
        python("-m", "build", f"--{kind}", "--no-isolation", "--outdir", tmp_path / "dist", ROOT)
        package = next((tmp_path / "dist").iterdir())
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, package)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["topofuse"]
    expected = {f"{name}.py" for name in SCRIPTS} | {f"kernels/{path.name}" for path in ROOT.glob("kernels/*.py")}
    assert all((site / "topofuse" / name).is_file() for name in expected)

    render = ["-m", "topofuse.render_scenes", "--out", "data", "--scenes", "2", "--frames", "1", "--size", "32"]
    imports = ["-c", "; ".join(f"import topofuse.{name}" for name in SCRIPTS)]
    for words in [render, imports] if kind == "sdist" else [render]:
        subprocess.run([sys.executable, *words], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    assert (tmp_path / "data/val.jsonl").is_file()


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("editables"), reason="needs the package editables")
def test_an_editable_install_runs_the_scripts_as_modules(tmp_path):
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", tmp_path, "-e", ROOT)
    code = "import runpy, site; site.addsitedir('.'); runpy.run_module('topofuse.probe', run_name='__main__')"
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    shown = subprocess.check_output([sys.executable, "-c", code, "--help"], cwd=tmp_path, env=clean, text=True)
    assert "counterfactual" in shown
