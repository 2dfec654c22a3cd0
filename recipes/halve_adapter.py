"""Copy a run's adapter in 16 bits, without the run's own files: halve_adapter.py FINAL FOLDER"""

import shutil
import sys
from pathlib import Path

from safetensors.torch import load_file, save

final, folder = map(Path, sys.argv[1:])
if not (final / "adapter_config.json").is_file():
    sys.exit(f"error: {final} is not one LoRA on a stock model, so no adapter of it is the whole model")
folder.mkdir(parents=True, exist_ok=True)
shutil.copyfile(final / "adapter_config.json", folder / "adapter_config.json")
halved = {name: tensor.half() for name, tensor in load_file(final / "adapter_model.safetensors").items()}
(folder / "adapter_model.safetensors").write_bytes(save(halved, metadata={"format": "pt"}))
