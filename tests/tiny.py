"""Tiny random-weight instances of the real model and processor classes, saved as model folders."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from render_scenes import COLORS, RELATIONS, SHAPES

LAYERS = 6
TEXT = dict(
    hidden_size=32, intermediate_size=64, num_hidden_layers=LAYERS, num_attention_heads=2, num_key_value_heads=1,
    initializer_range=0.1,
)  # fmt: skip
# Each of these writes the same text as the published template.
PARTS = "{% for p in m.content %}{{ IMAGE if p.type == 'image' else p.text }}{% endfor %}"
SMOLVLM_TEMPLATE = (
    "{% set IMAGE = '<image>' %}<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:"
    "{{ '' if m.content[0].type == 'image' else ' ' }}" + PARTS + "{{ '<end_of_utterance>\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)


def tokenizer(special, **roles):
    """Byte-level BPE that knows the words of the synthetic questions."""
    words = [*COLORS, *SHAPES, *RELATIONS, "Is Which is closer or yes no User Assistant user assistant system"]
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=420,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([f"{word} {word}" for word in " ".join(words).split()], trainer)
    return hf.PreTrainedTokenizerFast(tokenizer_object=bpe, **roles)


def smolvlm():
    special = [
        "<|im_start|>",
        "<|im_end|>",
        "<fake_token_around_image>",
        "<image>",
        "<end_of_utterance>",
        "<global-img>",
    ]
    words = tokenizer(special, bos_token="<|im_start|>", pad_token="<|im_end|>", eos_token="<end_of_utterance>")
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
    config = hf.Idefics3Config(
        text_config=dict(model_type="llama", vocab_size=len(words), pad_token_id=1, eos_token_id=4, **TEXT),
        vision_config=dict(
            hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=64,
            patch_size=4,
        ),
        scale_factor=2, image_token_id=3, pad_token_id=1, tie_word_embeddings=False,
    )  # fmt: skip
    return config, hf.Idefics3Processor(images, words, image_seq_len=64, chat_template=SMOLVLM_TEMPLATE)


FAMILIES = {"smolvlm": smolvlm}


def save_vlm(family, folder, seed=0):
    torch.manual_seed(seed)
    config, processor = FAMILIES[family]()
    model = hf.AutoModelForImageTextToText.from_config(config)
    model.lm_head.weight.data *= 5  # LoRA leaves the head frozen, and it needs room to be confident
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def save_dinov2(folder):
    torch.manual_seed(0)
    config = hf.Dinov2Config(hidden_size=12, num_hidden_layers=4, num_attention_heads=2, patch_size=14, image_size=56)
    hf.Dinov2Model(config).save_pretrained(folder)
    return folder
