"""Run several script commands in one process, so that a test pays for the imports and for torchrun once."""

import importlib
import json
import sys

import torch.distributed as dist

from topofuse import cli

if __name__ == "__main__":
    join, leave = dist.init_process_group, dist.destroy_process_group
    dist.init_process_group = lambda *args, **kwargs: dist.is_initialized() or join(*args, **kwargs)
    dist.destroy_process_group = lambda: None
    for name, words in json.loads(sys.argv[1]):
        cli.run(lambda name=name, words=words: importlib.import_module(name).main(words))
    if dist.is_initialized():
        leave()
