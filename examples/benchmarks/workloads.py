"""Real architectures with random weights, and rows of real lengths, for the benchmarks of whole steps."""

import csv
import gc
import random
import tempfile
from importlib import import_module
from typing import Any

import datasets
import torch
import transformers
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers

import trl_fused

BATCH = 8
_STOCK = {"dpo": "trl", "kto": "trl", "cpo": "trl.experimental.cpo", "orpo": "trl.experimental.orpo"}
_WORDS = [f"w{index}" for index in range(20_000)]
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
MODELS = {
    "qwen2-0.5b": ("qwen2", (151_936, 896, 4864, 24, 14, 2), True),
    "llama3-8b-lora": ("llama", (128_256, 4096, 14_336, 32, 32, 8), False),
    "llama-8m": ("llama", (20_480, 256, 704, 4, 4, 2), True),  # small enough for a CPU
}

datasets.disable_progress_bars()


def word_tokenizer() -> Any:
    """One token for each word, so that a row's length can be chosen."""
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["<pad>", "<eos>", *_WORDS])}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")


def rows_of_lengths(path: str, count: int, max_length: int, scale: int = 1) -> datasets.Dataset:
    """Random words at the lengths in a CSV file with the columns prompt, chosen and rejected, times `scale`."""
    with open(path) as file:
        lengths = [{side: int(length) * scale for side, length in row.items()} for row in csv.DictReader(file)]
    lengths, rng = [row for row in lengths if row["prompt"] < max_length], random.Random(0)
    lengths += rng.choices(lengths, k=max(0, count - len(lengths)))
    # TRL ends each answer with one more token.
    rows = [
        {
            side: " " + " ".join(rng.choices(_WORDS, k=max(1, length - (side != "prompt"))))
            for side, length in row.items()
        }
        for row in lengths[:count]
    ]
    return datasets.Dataset.from_list(rows)


def build_models(method: str, name: str, dtype: torch.dtype) -> dict[str, Any]:
    """The trainer's arguments that concern models."""
    kind, sizes, tied = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, tie_word_embeddings=tied, **dict(zip(_SIZES, sizes, strict=True)))

    def build() -> Any:
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)

    if name.endswith("lora"):
        return {"model": build(), "peft_config": LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")}
    return {"model": build(), "ref_model": build().eval()} if method in ("dpo", "kto") else {"model": build()}


def build_trainer(method: str, stock: bool, arguments: dict[str, Any], **settings: Any) -> Any:
    home = import_module(_STOCK[method]) if stock else trl_fused
    quiet = {"output_dir": tempfile.mkdtemp(), "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    order = {"per_device_train_batch_size": BATCH, "train_sampling_strategy": "sequential"}
    args = getattr(home, f"{method.upper()}Config")(use_cpu=not torch.cuda.is_available(), **quiet, **order, **settings)
    trainer = getattr(home, f"{method.upper()}Trainer")(args=args, **arguments)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def release_memory() -> None:
    torch.compiler.reset()
    gc.collect()
    if torch.cuda.is_available():
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
