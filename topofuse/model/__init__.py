"""A model at work: its inputs, the forward pass, decoding and checkpoints."""

from topofuse.model.batch import Batch
from topofuse.model.checkpoint import find_model
from topofuse.model.inputs import Sample, tokens_at
from topofuse.model.spec import TRAINING, ModelSpec, Preprocessing
from topofuse.model.vlm import Vlm

__all__ = ["TRAINING", "Batch", "ModelSpec", "Preprocessing", "Sample", "Vlm", "find_model", "tokens_at"]
