"""Write runs' adapters as one, in 16 bits, without the runs' own files: halve_adapter.py ADAPTER... FOLDER

Each later one was trained on top of those before it. Two updates B A to one module are one update of both ranks.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save

from topofuse.common import files, json_files
from topofuse.model.lora import ADAPTER_CONFIG, ADAPTER_FILE, PEFT_PREFIX

*stages, folder = map(Path, sys.argv[1:])
for stage in stages:
    if not (stage / ADAPTER_CONFIG).is_file():
        sys.exit(f"error: {stage} is not one LoRA on a stock model, so no adapter of it is the whole model")
config, *later = (json_files.read_json(stage / ADAPTER_CONFIG) for stage in stages)
if any((other["r"], other["lora_alpha"]) != (config["r"], config["lora_alpha"]) for other in later):
    sys.exit("error: the adapters must have one rank and one alpha")

joined: dict[str, torch.Tensor] = {}
for stage in stages:
    for name, tensor in load_file(stage / ADAPTER_FILE).items():
        rank_axis = 0 if ".lora_A." in name else 1
        joined[name] = torch.cat([joined[name], tensor.half()], rank_axis) if name in joined else tensor.half()

# peft scales an update by alpha / rank, which must stay as it was.
ranks = {name: len(tensor) for name, tensor in joined.items() if ".lora_A." in name}
ranks = {name.removeprefix(PEFT_PREFIX).partition(".lora_A.")[0]: rank for name, rank in ranks.items()}
config["target_modules"] = sorted(ranks)
config["rank_pattern"] = {module: rank for module, rank in ranks.items() if rank != config["r"]}
config["alpha_pattern"] = {
    module: rank // config["r"] * config["lora_alpha"] for module, rank in config["rank_pattern"].items()
}
files.write_json(folder / ADAPTER_CONFIG, config)
(folder / ADAPTER_FILE).write_bytes(save(joined, metadata={"format": "pt"}))
