"""Whole commands of topofuse beside those of other tools, on the real SmolVLM in float32 on a CPU.

lmms          evaluate.py beside lmms-eval
trl_sft       train_fusion.py beside TRL's SFTTrainer
environments  installs each peer in an environment of its own
commands      times a command, and follows its memory
shared        the model folder and the frames that both sides get
inside/       the files that run in a peer's environment, where topofuse is not installed
"""
