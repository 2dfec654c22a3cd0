"""The library's imports run one way, and it knows no script."""

import ast
import graphlib

import pytest

from helpers import ROOT

LEVELS = [
    ["common", "kernels"],
    ["media"],
    ["backbones", "vggt", "geometry", "fusion", "data"],
    ["cache", "model", "benchmarks"],
    ["topology"],
    ["reports"],
    ["scans", "cli", "hf"],
    ["training", "plugins"],
]
LEVEL = {name: number for number, names in enumerate(LEVELS) for name in names}
SCRIPTS = {path.stem for path in ROOT.glob("*.py")}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*ROOT.glob("topofuse/**/*.py"), *ROOT.glob("topofuse/kernels/*.py")]
}
LIBRARY = sorted(MODULES.keys() - {"topofuse"})


def imports(path):
    """The modules that a file imports, inside functions too."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            found |= {name if name in MODULES else node.module for name in names}
    return found


def test_imports_run_one_way():
    graph = {module: imports(MODULES[module]) - {"topofuse"} for module in LIBRARY}
    for module, imported in graph.items():
        for other in imported:
            assert other not in SCRIPTS, f"{module} imports the script {other}"
            if other.startswith("topofuse."):
                assert other in LIBRARY
                assert LEVEL[other.split(".")[1]] <= LEVEL[module.split(".")[1]], f"{module} imports {other}"
    graphlib.TopologicalSorter(graph).prepare()  # raises an error that names any cycle


def test_only_cli_and_the_trainers_helpers_know_argparse():
    assert {module.split(".")[1] for module in LIBRARY if "argparse" in imports(MODULES[module])} == {"cli", "training"}


@pytest.mark.parametrize("name", sorted(SCRIPTS))
def test_a_script_imports_no_other_script(name):
    imported = imports(ROOT / f"{name}.py")
    assert not imported & SCRIPTS
    assert {module for module in imported if module.startswith("topofuse.")} <= set(LIBRARY)
