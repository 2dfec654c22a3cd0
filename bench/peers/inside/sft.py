"""LoRA on a VLM with TRL's SFTTrainer: one pass over a JSONL file in its order, with the loss on the answers only."""

import argparse
from typing import Any

import torch
from datasets import Image, List, load_dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer

DECODER_ATTENTION = r"model\.text_model\.layers\.\d+\.self_attn\.[qkvo]_proj"  # the tower has a q, k and v too


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--data", "--out"):
        parser.add_argument(flag, required=True)
    for flag in ("--batch-size", "--micro-batch", "--lora-rank", "--lora-alpha", "--seed", "--workers"):
        parser.add_argument(flag, type=int, required=True)
    for flag in ("--lr", "--weight-decay"):
        parser.add_argument(flag, type=float, required=True)
    return parser.parse_args()


def as_example(row: dict[str, Any]) -> dict[str, Any]:
    """TRL puts the images ahead of the question."""
    return {
        "images": row["frames"],
        "prompt": [{"role": "user", "content": row["question"]}],
        "completion": [{"role": "assistant", "content": row["answer"]}],
    }


def main() -> None:
    args = parse_args()
    rows = load_dataset("json", data_files=args.data, split="train")
    examples = rows.map(as_example, remove_columns=rows.column_names)
    examples = examples.cast_column("images", List(Image()))  # the loader's workers decode them

    # Seeding just before the adapters are made gives them the same first values as in train_fusion.py.
    model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32)
    lora = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, lora_dropout=0, target_modules=DECODER_ATTENTION)
    torch.manual_seed(args.seed)
    model = get_peft_model(model, lora)

    config = SFTConfig(
        output_dir=args.out,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        completion_only_loss=True,
        max_length=None,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=args.batch_size // args.micro_batch,
        learning_rate=args.lr,
        lr_scheduler_type="constant",
        weight_decay=args.weight_decay,
        dataloader_num_workers=args.workers,
        dataloader_pin_memory=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        seed=args.seed,
    )
    processor = AutoProcessor.from_pretrained(args.model)
    trainer = SFTTrainer(model, config, train_dataset=examples, processing_class=processor)
    trainer.train()
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main()
