"""Tiny vision-language models, their processors, and rows with images."""

import random

import numpy as np
import tiny
import torch
import transformers
from datasets import Dataset
from PIL import Image

FAMILIES = ["qwen2_5_vl", "qwen3_vl", "gemma3", "llava"]
START, PLACEHOLDER, END, VIDEO = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"
IDS = dict(zip((START, PLACEHOLDER, END, VIDEO), range(tiny.VOCAB, tiny.VOCAB + 4), strict=True))
MARKUP = {"gemma3": START, "llava": PLACEHOLDER}
TEXT = dict(vocab_size=tiny.VOCAB + 4, hidden_size=32, intermediate_size=48, num_hidden_layers=2, head_dim=8)
TEXT |= dict(num_attention_heads=4, num_key_value_heads=2, pad_token_id=0, eos_token_id=1, bos_token_id=None)
VIT = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=8)


def processor(family):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(list(IDS), special_tokens=True)
    if family == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
        return transformers.LlavaProcessor(
            images, tokenizer, 4, "default", image_token=PLACEHOLDER, num_additional_image_tokens=1
        )
    if family == "gemma3":
        for name, token in {"boi_token": START, "image_token": PLACEHOLDER, "eoi_token": END}.items():
            vars(tokenizer).update({name: token, f"{name}_id": IDS[token]})
        images = transformers.Gemma3ImageProcessorPil(size={"height": 8, "width": 8})
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)

    class WithoutVideos(transformers.Qwen3VLProcessor if "qwen3" in family else transformers.Qwen2_5_VLProcessor):
        def __init__(self, image_processor, tokenizer):
            super().__init__(image_processor, tokenizer)

    size = {"shortest_edge": 16, "longest_edge": 1024}
    return WithoutVideos(transformers.Qwen2VLImageProcessorPil(patch_size=2, size=size), tokenizer)


def model(family, **text):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
    tower = dict(depth=2, hidden_size=16, intermediate_size=16, num_heads=2, patch_size=2, out_hidden_size=32)
    tokens = dict(image_token_id=IDS[PLACEHOLDER], video_token_id=IDS[VIDEO], vision_start_token_id=IDS[START])
    # Gemma's window is shorter than a prompt, and ends within an image.
    window = dict(sliding_window=3, layer_types=["sliding_attention", "full_attention"], query_pre_attn_scalar=8)
    hybrid = dict(layer_types=["linear_attention", "full_attention"], head_dim=32)
    hybrid |= dict(linear_num_key_heads=2, linear_num_value_heads=2, linear_key_head_dim=8, linear_value_head_dim=8)
    own_text, vision, others = {
        "qwen2_5_vl": (rope, tower | dict(window_size=8, fullatt_block_indexes=[1]), tokens),
        "qwen3_vl": (rope, tower | dict(deepstack_visual_indexes=[0], num_position_embeddings=16), tokens),
        "qwen3_5": (rope | hybrid, tower | dict(num_position_embeddings=16), tokens),
        "gemma3": (window, VIT | dict(patch_size=2), dict(mm_tokens_per_image=4, image_token_index=IDS[PLACEHOLDER])),
        "llava": ({}, VIT | dict(patch_size=4), dict(image_token_index=IDS[PLACEHOLDER])),
    }[family]
    if family == "llava":
        vision = transformers.CLIPVisionConfig(**vision)
    config = transformers.AutoConfig.for_model(
        family, text_config=TEXT | own_text | text, vision_config=vision, **others
    )
    torch.manual_seed(0)
    return tiny.nudged(transformers.AutoModelForImageTextToText.from_config(config), size=0.1)


def rows(family, method="DPO", seed=0):
    """Eight rows with all that a tree must tell apart. Qwen's images keep their different sizes."""
    rng, words = np.random.default_rng(seed), random.Random(0)
    sizes = [(8, 12), (8, 12), (12, 8), (16, 12), (4, 8)]
    a, b, c, d, e = (Image.fromarray(rng.integers(0, 256, (*size, 3), dtype=np.uint8)) for size in sizes)
    prompts = [
        ("w1 w2 {} w3", [a]),
        ("w1 w2 {} w3", [b]),  # the same text, and another image of the same size
        ("w1 w2 {} w4 w5", [a]),  # another question about the first image
        ("w1 w2 {}{} w6", [a, c]),
        ("{} w7 w8 {} w9", [d, e]),
        ("w1 w2 w3 w4", []),
        ("w5 {}", [a]),  # the first image, after other text
        ("{} w7", [e]),
    ]
    found = []
    for index, (prompt, images) in enumerate(prompts):
        prompt = prompt.replace("{}", MARKUP.get(family, START + PLACEHOLDER + END))
        sides = ["completion"] if method == "KTO" else ["chosen", "rejected"]
        answers = {side: tiny.text(words, 2, 9) for side in sides} | (
            {"label": index % 3 > 0} if method == "KTO" else {}
        )
        found.append({"prompt": prompt, "images": images, **answers})
    return Dataset.from_list(found)


def trainer(family, method, path, folder, policy=None, dataset=None, arguments=None, **settings):
    arguments = {"processing_class": processor(family)} | (arguments or {})
    policy, dataset = model(family) if policy is None else policy, rows(family, method) if dataset is None else dataset
    settings = {"max_steps": 2, "train_sampling_strategy": "sequential"} | settings
    return tiny.trainer(method, path, folder, policy, dataset, arguments, **settings)
