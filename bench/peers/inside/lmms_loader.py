"""Lets lmms-eval's `huggingface` model, unmodified, run SmolVLM in float32. The model folder names these classes.

That model has three faults. It opens every checkpoint with AutoModel, which for SmolVLM gives a network with no head
and no `generate`. It always asks for bfloat16. And it passes the processor `audios`, which transformers now refuses.
"""

from typing import Any

import torch
from transformers import AutoModelForImageTextToText, Idefics3ForConditionalGeneration, Idefics3Processor


class Float32Loader(Idefics3ForConditionalGeneration):
    @classmethod
    def from_pretrained(cls, folder: str, **_: Any) -> Any:
        """The stock model, of the stock class."""
        return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False)


class ImagesOnlyProcessor(Idefics3Processor):
    def __call__(self, *, audios: list[Any], videos: list[Any], **inputs: Any) -> Any:
        """Both lists are empty."""
        return super().__call__(**inputs)
