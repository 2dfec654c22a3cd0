"""Tiny random-weight instances of the real model and processor classes, saved as model folders."""

import importlib.util
import zlib
from dataclasses import dataclass

import numpy as np
import torch
import transformers as hf
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from render_scenes import COLORS, RELATIONS, SHAPES

LAYERS = 6
ATTENTION = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj")
LINEAR_ATTENTION = ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z", "linear_attn.out_proj")
TEXT = dict(
    hidden_size=32, intermediate_size=64, num_hidden_layers=LAYERS, num_attention_heads=2, num_key_value_heads=1,
    initializer_range=0.1,
)  # fmt: skip
# Each of these writes the same text as the published template.
PARTS = (
    "{% for p in m.content %}{{ IMAGE if p.type == 'image' else VIDEO if p.type == 'video' else p.text }}{% endfor %}"
)
SMOLVLM_TEMPLATE = (
    "{% set IMAGE = '<image>' %}<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:"
    "{{ '' if m.content[0].type == 'image' else ' ' }}" + PARTS + "{{ '<end_of_utterance>\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
QWEN_IMAGE = (
    "{% set IMAGE = '<|vision_start|><|image_pad|><|vision_end|>' %}"
    "{% set VIDEO = '<|vision_start|><|video_pad|><|vision_end|>' %}"
)
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}" + PARTS + "{{ '<|im_end|>\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt else '' }}"
)
QWEN25_SYSTEM = "{{ '<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n' if messages[0].role != 'system' }}"
QWEN25_TEMPLATE = QWEN_IMAGE + QWEN25_SYSTEM + CHATML
# It thinks unless told not to, trims each message, and gives only a final answer the empty think block.
QWEN35_TEMPLATE = QWEN_IMAGE + (
    "{% set EMPTY = '<think>\\n\\n</think>\\n\\n' %}{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{{ EMPTY if loop.last and m.role == 'assistant' else '' }}{% filter trim %}" + PARTS + "{% endfilter %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
    "{{ EMPTY if enable_thinking is false else '<think>\\n' }}{% endif %}"
)
INTERNVL_TEMPLATE = (
    "{% set IMAGE = '<IMG_CONTEXT>\\n' %}{% set VIDEO = '<video>\\n' %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}" + PARTS + "{{ '<|im_end|>\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt else '' }}"
)
# Media go ahead of the text, and a space follows the role everywhere but in the generation prompt.
ONEVISION_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + ' ' }}"
    "{% for p in m.content if p.type != 'text' %}<{{ p.type }}>{% endfor %}"
    "{% for p in m.content if p.type == 'text' %}{{ '\\n' + p.text }}{% endfor %}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt else '' }}"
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


def smolvlm2():
    """As in the published checkpoint, the template drops videos, and a video's frames are resized less."""
    older, processor = smolvlm()
    words = processor.tokenizer
    sizes = dict(max_image_size={"longest_edge": 64})
    config = hf.SmolVLMConfig(
        text_config=older.text_config.to_dict(),
        vision_config=older.vision_config.to_dict() | dict(model_type="smolvlm_vision"),
        scale_factor=2, image_token_id=3, pad_token_id=1, tie_word_embeddings=False,
    )  # fmt: skip
    images = hf.SmolVLMImageProcessor(size={"longest_edge": 128}, **sizes)
    videos = hf.SmolVLMVideoProcessor(size={"longest_edge": 64}, **sizes)
    return config, hf.SmolVLMProcessor(images, words, videos, 64, SMOLVLM_TEMPLATE)


def qwen_parts(extra=()):
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
    words = tokenizer([*special, "<|video_pad|>", *extra], pad_token="<|endoftext|>", eos_token="<|im_end|>")
    ids = dict(vision_start_token_id=3, vision_end_token_id=4, image_token_id=5, video_token_id=6)
    return words, ids, TEXT | dict(vocab_size=len(words), bos_token_id=0, eos_token_id=0 if extra else 2)


def qwen25():
    words, ids, text = qwen_parts()
    config = hf.Qwen2_5_VLConfig(
        text_config=text | dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 3, 3])),
        vision_config=dict(
            hidden_size=16, intermediate_size=32, depth=4, num_heads=2, out_hidden_size=32, window_size=56,
            fullatt_block_indexes=[1], tokens_per_second=2,
        ),
        tie_word_embeddings=False, **ids,
    )  # fmt: skip
    images = hf.Qwen2VLImageProcessor(size={"shortest_edge": 3136, "longest_edge": 12845056})
    return config, hf.Qwen2_5_VLProcessor(
        images, words, hf.Qwen2VLVideoProcessor(size=dict(images.size)), chat_template=QWEN25_TEMPLATE
    )


def qwen35():
    words, ids, text = qwen_parts(["<think>", "</think>"])
    rope = dict(
        rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1], mrope_interleaved=True, partial_rotary_factor=0.25
    )
    config = hf.Qwen3_5Config(
        text_config=text | dict(
            head_dim=32, linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=8,
            linear_value_head_dim=8, rope_parameters=rope,
        ),
        vision_config=dict(
            hidden_size=16, intermediate_size=32, depth=4, num_heads=2, out_hidden_size=32, num_position_embeddings=16
        ),
        tie_word_embeddings=True, **ids,
    )  # fmt: skip
    images = hf.Qwen2VLImageProcessor(
        size={"shortest_edge": 4096, "longest_edge": 16777216}, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    return config, hf.Qwen3VLProcessor(
        images,
        words,
        hf.Qwen3VLVideoProcessor(size={"shortest_edge": 4096, "longest_edge": 25165824}),
        chat_template=QWEN35_TEMPLATE,
    )


def qwen3vl():
    words, ids, text = qwen_parts()
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[4, 2, 2], mrope_interleaved=True)
    config = hf.Qwen3VLConfig(
        text_config=text | dict(head_dim=16, rope_parameters=rope),
        vision_config=dict(
            hidden_size=16, intermediate_size=32, depth=4, num_heads=2, out_hidden_size=32, num_position_embeddings=16,
            deepstack_visual_indexes=[0, 1, 2], initializer_range=0.1,
        ),
        tie_word_embeddings=False, **ids,
    )  # fmt: skip
    _, shared = qwen35()
    return config, hf.Qwen3VLProcessor(
        shared.image_processor, words, shared.video_processor, chat_template=QWEN_IMAGE + CHATML
    )


def qwen2_parts(extra, **roles):
    words = tokenizer(
        ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *extra],
        pad_token="<|endoftext|>",
        eos_token="<|im_end|>",
        **roles,
    )
    vision = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, patch_size=14)
    return words, TEXT | dict(model_type="qwen2", vocab_size=len(words), bos_token_id=0, eos_token_id=2), vision


def internvl():
    roles = dict(
        context_image_token="<IMG_CONTEXT>", start_image_token="<img>", end_image_token="</img>", video_token="<video>"
    )
    words, text, vision = qwen2_parts(roles.values(), extra_special_tokens=roles)
    config = hf.InternVLConfig(
        text_config=text, vision_config=vision | dict(image_size=112, layer_scale_init_value=1.0), image_seq_length=16,
        image_token_id=3, tie_word_embeddings=False,
    )  # fmt: skip
    pixels = dict(size={"height": 112, "width": 112}, image_mean=[0.485, 0.456, 0.406], image_std=[0.229, 0.224, 0.225])
    videos = hf.InternVLVideoProcessor()  # with its defaults, which do not fit the model
    return config, hf.InternVLProcessor(hf.GotOcr2ImageProcessor(**pixels), words, videos, 16, INTERNVL_TEMPLATE)


def onevision():
    """As in the real model, the grid is odd and the last six pixels lie outside every patch."""
    words, text, vision = qwen2_parts(["<image>", "<video>"])
    config = hf.LlavaOnevisionConfig(
        text_config=text,
        vision_config=vision | dict(model_type="siglip_vision_model", image_size=104, vision_use_head=False),
        image_token_index=3, video_token_index=4, image_grid_pinpoints=[[104, 104]], tie_word_embeddings=False,
    )  # fmt: skip
    pixels = dict(size={"height": 104, "width": 104}, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    images = hf.LlavaOnevisionImageProcessor(image_grid_pinpoints=[[104, 104]], **pixels)
    videos = hf.LlavaOnevisionVideoProcessor()
    return config, hf.LlavaOnevisionProcessor(images, words, videos, 49, "full", ONEVISION_TEMPLATE)


FAMILIES = {
    "smolvlm": smolvlm,
    "smolvlm2": smolvlm2,
    "qwen25": qwen25,
    "qwen3vl": qwen3vl,
    "qwen35": qwen35,
    "internvl": internvl,
    "onevision": onevision,
}
if not importlib.util.find_spec("num2words"):  # an existing environment may lack it, and that processor needs it
    del FAMILIES["smolvlm2"]


@dataclass(frozen=True)
class Traits:
    """What the tests expect of a family's tiny model."""

    side: int  # of a square frame that reaches the tower without being resampled
    end_of_turn: str = "<|im_end|>\n"  # what follows an answer, and is learnt with it
    before_answer: str = ""
    square_by: str | None = None  # "padding" or "cropping", where the processor does not simply stretch an image
    seen: float = 1.0  # the fraction of a side that the tower's patches cover
    takes_video: bool = True
    always_resamples: bool = False  # whether the processor blurs a frame of that side too
    decoder: str = "model.language_model"
    adapted: tuple = (ATTENTION, ATTENTION)  # the modules that get LoRA, in layers 0 and 3


TRAITS = {
    "smolvlm": Traits(
        side=64,
        end_of_turn="<end_of_utterance>\n",
        before_answer=" ",
        takes_video=False,
        always_resamples=True,
        decoder="model.text_model",
    ),
    "smolvlm2": Traits(
        side=64,
        end_of_turn="<end_of_utterance>\n",
        before_answer=" ",
        always_resamples=True,
        decoder="model.text_model",
    ),
    "qwen25": Traits(side=112),
    "qwen3vl": Traits(side=128),
    "qwen35": Traits(side=128, adapted=(LINEAR_ATTENTION, ATTENTION)),
    "internvl": Traits(side=112),
    "onevision": Traits(side=104, end_of_turn="<|im_end|>", square_by="padding", seen=98 / 104),
}


def save_vlm(family, folder, seed=0):
    torch.manual_seed(seed)
    config, processor = FAMILIES[family]()
    model = hf.AutoModelForImageTextToText.from_config(config)
    if not config.tie_word_embeddings:
        model.lm_head.weight.data *= 5  # LoRA leaves the head frozen, and it needs room to be confident
        silent = set(processor.tokenizer.get_added_vocab().values()) - {processor.tokenizer.eos_token_id}
        model.lm_head.weight.data[list(silent)] = 0  # a trained model does not reply with image tokens
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def save_dinov2(folder, depth=4):
    torch.manual_seed(0)
    config = hf.Dinov2Config(
        hidden_size=12, num_hidden_layers=depth, num_attention_heads=2, patch_size=14, image_size=56
    )
    hf.Dinov2Model(config).save_pretrained(folder)
    return folder


def save_depth_anything(folder):
    torch.manual_seed(0)
    backbone = hf.Dinov2Config(
        hidden_size=12, num_hidden_layers=4, num_attention_heads=2, patch_size=14, image_size=56,
        out_indices=[1, 2, 3, 4], reshape_hidden_states=False,
    )  # fmt: skip
    config = hf.DepthAnythingConfig(
        backbone_config=backbone, reassemble_hidden_size=12, neck_hidden_sizes=[4] * 4, fusion_hidden_size=4
    )
    hf.DepthAnythingForDepthEstimation(config).save_pretrained(folder)
    return folder


def save_vit(folder):
    torch.manual_seed(0)
    config = hf.ViTConfig(hidden_size=12, intermediate_size=16, num_hidden_layers=4, num_attention_heads=2)
    hf.ViTForImageClassification(config).save_pretrained(folder)
    return folder


def vggt_shapes(width=64, head=32, mlp=256, stem=2, depth=4, side=5):
    """The published checkpoint's aggregator keys, at any size."""
    block = {f"norm{i}.{part}": (width,) for i in (1, 2) for part in ("weight", "bias")}
    block |= {"ls1.gamma": (width,), "ls2.gamma": (width,)}
    linears = {
        "attn.qkv": (3 * width, width),
        "attn.proj": (width, width),
        "mlp.fc1": (mlp, width),
        "mlp.fc2": (width, mlp),
    }
    for name, shape in linears.items():
        block |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rotary = block | {f"attn.{x}_norm.{part}": (head,) for x in "qk" for part in ("weight", "bias")}
    stem_shapes = {
        "cls_token": (1, 1, width), "pos_embed": (1, 1 + side**2, width), "register_tokens": (1, 4, width),
        "mask_token": (1, width), "patch_embed.proj.weight": (width, 3, 14, 14), "patch_embed.proj.bias": (width,),
        "norm.weight": (width,), "norm.bias": (width,),
    } | {f"blocks.{i}.{name}": shape for i in range(stem) for name, shape in block.items()}  # fmt: skip
    shapes = {"camera_token": (1, 2, 1, width), "register_token": (1, 2, 4, width)}
    shapes |= {f"patch_embed.{name}": shape for name, shape in stem_shapes.items()}
    shapes |= {
        f"{kind}_blocks.{i}.{name}": s
        for kind in ("frame", "global")
        for i in range(depth)
        for name, s in rotary.items()
    }
    return {f"aggregator.{name}": shape for name, shape in shapes.items()}


def seeded(name):
    return np.random.RandomState(zlib.crc32(name.encode()))


def save_vggt(folder, **sizes):
    """Weights by the rule that the recorded outputs in tests/data were made with."""
    tensors = {"camera_head.trunk.weight": torch.zeros(2)}
    for key, shape in vggt_shapes(**sizes).items():
        z = seeded(key).standard_normal(shape)
        if key.endswith(".weight"):
            z = 1 + 0.1 * z if z.ndim == 1 else z / np.sqrt(np.prod(shape[1:]))
        else:
            z = 0.3 + 0.05 * z if key.endswith(".gamma") else 0.05 * z if key.endswith(".bias") else 0.5 * z
        tensors[key] = torch.from_numpy(z.astype(np.float32))
    save_file(tensors, folder / "model.safetensors")
    return folder
