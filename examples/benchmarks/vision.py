"""Qwen2.5-VL-3B with random weights and LoRA, and pairs that each have a random image of about 1,000 tokens."""

import io
from typing import Any

import datasets
import numpy as np
import torch
import transformers
import trl
import workloads
from peft import LoraConfig
from PIL import Image
from transformers.utils import is_torchvision_available

IMAGE_TOKENS = 1026  # at most, with the two around it. Add them to the text's max_length.
_MARKUP = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
_GRIDS = [(32, 32), (28, 36), (36, 28), (25, 40)]  # in tokens
_TOKEN_PIXELS = 28
_TEXT = dict(vocab_size=151_936, hidden_size=2048, intermediate_size=11_008, num_hidden_layers=36)
_TEXT |= dict(num_attention_heads=16, num_key_value_heads=2)
_TOWER = dict(depth=32, hidden_size=1280, intermediate_size=3420, num_heads=16, fullatt_block_indexes=[7, 15, 23, 31])
_TINY_TEXT = dict(hidden_size=128, intermediate_size=256, num_hidden_layers=2)
_TINY_TEXT |= dict(num_attention_heads=1, num_key_value_heads=1)
_TINY_TOWER = dict(depth=2, hidden_size=32, intermediate_size=64, num_heads=2, fullatt_block_indexes=[1])


class _Processor(transformers.Qwen2_5_VLProcessor):
    """Without a video processor, which needs torchvision."""

    def __init__(self, image_processor: Any, tokenizer: Any, chat_template: str | None = None) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template)


def vision_rows(
    count: int, data: str | None = None, tokenizer_name: str | None = None, tiny: bool = False
) -> dict[str, Any]:
    """The trainer's arguments that need no device. Without `data`, of random words."""
    text = workloads.rows_of_file(data, tokenizer_name, count) if data else workloads.random_rows(count)
    tokenizer, rng, rows = text["processing_class"], np.random.default_rng(0), []
    for index, row in enumerate(text["train_dataset"]):
        row = trl.maybe_apply_chat_template({key: row[key] for key in ("prompt", "chosen", "rejected")}, tokenizer)
        height, width = (side // (8 if tiny else 1) for side in _GRIDS[index % len(_GRIDS)])
        rows.append(row | {"prompt": "".join(_MARKUP[:3]) + row["prompt"], "images": [_jpeg(rng, height, width)]})
    tokenizer.add_tokens(_MARKUP, special_tokens=True)
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    images = getattr(transformers, "Qwen2VLImageProcessor" + ("" if is_torchvision_available() else "Pil"))()
    dataset = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    return {"train_dataset": dataset, "processing_class": _Processor(images, tokenizer)}


def vision_model(processor: Any, tiny: bool = False) -> dict[str, Any]:
    """LoRA goes on all linear layers, those of the vision tower too."""
    text = _TINY_TEXT | {"vocab_size": len(processor.tokenizer)} if tiny else _TEXT
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    config = transformers.Qwen2_5_VLConfig(
        text_config=text | {"rope_parameters": rope, "bos_token_id": None, "eos_token_id": None},
        vision_config=(_TINY_TOWER if tiny else _TOWER) | {"out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=True,
        **dict(zip(names, processor.tokenizer.convert_tokens_to_ids(_MARKUP), strict=True)),
    )
    gpu = torch.cuda.is_available()
    torch.manual_seed(0)
    with torch.device("cuda" if gpu else "cpu"):
        dtype = torch.bfloat16 if gpu else torch.float32
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    return {"model": model, "peft_config": LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")}


def _jpeg(rng: np.random.Generator, height: int, width: int) -> dict[str, Any]:
    """Blurred noise, which takes about as long to decode as a photograph."""
    coarse, file = Image.fromarray(rng.integers(0, 256, (4 * height, 4 * width, 3), dtype=np.uint8)), io.BytesIO()
    coarse.resize((_TOKEN_PIXELS * width, _TOKEN_PIXELS * height)).save(file, "JPEG")
    return {"bytes": file.getvalue(), "path": None}
