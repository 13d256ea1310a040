import numpy as np
import pytest
import tiny
import torch
import transformers
from PIL import Image


def processor():
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    return transformers.LlavaProcessor(images, tokenizer, 4, "default", num_additional_image_tokens=1)


def llava():
    torch.manual_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny.model(vocab_size=124).config, image_token_index=123
    )
    return tiny.nudged(transformers.LlavaForConditionalGeneration(config), size=0.1)


def rows_with_images(method, count=12, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (count, 8, 8, 3), dtype=np.uint8)

    def add_image(row, index):
        return {"prompt": f"<image>{row['prompt']}", "images": [Image.fromarray(pixels[index])]}

    return tiny.rows_for(method, count).map(add_image, with_indices=True)


def build(method, path, folder, rows, **settings):
    return tiny.trainer(method, path, folder, llava(), rows, dict(processing_class=processor()), **settings)


@pytest.mark.parametrize("method", ["DPO", "KTO"])
def test_fused_equals_unfused_equals_stock(method, tmp_path):
    trainer = build(method, "fused", tmp_path, rows_with_images(method))
    assert trainer.plan.fused_head and "images" in trainer.plan.reasons["packing"]
    fused = tiny.outcome(trainer)
    assert any("vision_tower" in name and grad.any() for name, grad in fused[1][0].items())
    for path in ("unfused", "stock"):
        tiny.assert_same_run(fused, tiny.outcome(build(method, path, tmp_path, rows_with_images(method))))


def test_images_reach_the_kl_sequences_and_a_lone_row_gets_a_partner(tmp_path):
    results = []
    for seed in (0, 1):
        trainer = build("KTO", "fused", tmp_path, rows_with_images("KTO", seed=seed), per_device_train_batch_size=1)
        batch = next(iter(trainer.get_train_dataloader()))
        assert batch["input_ids"].tolist() != batch["KL_input_ids"].tolist()
        results.append(trainer.compute_ref_log_probs(trainer.ref_model, batch)[1])
    assert (results[0] - results[1]).abs() > 1e-3


def test_vision_model_on_text_alone_is_packed(tmp_path):
    trainer = build("DPO", "fused", tmp_path, tiny.pairs())
    assert trainer.plan.packing
    tiny.assert_same_run(tiny.outcome(trainer), tiny.outcome(build("DPO", "stock", tmp_path, tiny.pairs())))
