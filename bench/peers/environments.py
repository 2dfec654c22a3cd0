"""A peer's requirements conflict with topofuse's, so each gets a virtual environment under out/peers."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.version import Version

ROOT = Path(__file__).parent.parent.parent
SAME_VERSION = ("torch", "torchvision", "transformers", "peft")


def _pins() -> list[str]:
    """The libraries that do the arithmetic, as this environment has them. An index knows no suffix such as +cpu."""
    return [f"{name}=={Version(metadata.version(name)).public}" for name in SAME_VERSION]


def python_with(name: str, requirements: list[str]) -> Path:
    """The interpreter of this peer's environment. The first call installs it, which takes minutes and some 6 GB."""
    folder = ROOT / "out/peers" / name
    python = folder / "bin/python"
    wanted = [*_pins(), *requirements]

    # The receipt is written last, so an installation that was interrupted is taken up again.
    receipt = folder / "installed.txt"
    if python.exists() and receipt.exists() and receipt.read_text().splitlines() == wanted:
        return python
    print(f"installing {' '.join(wanted)} in {folder}", flush=True)
    receipt.unlink(missing_ok=True)
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([python, "-I", "-m", "pip", "install", "--quiet", "--no-compile", *wanted], check=True)
    receipt.write_text("\n".join(wanted) + "\n")
    return python
