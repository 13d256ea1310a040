"""Real architectures with random weights, and rows for them, for the benchmarks of whole steps."""

import gc
import random
import tempfile
from importlib import import_module
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers

import trl_fused

BATCH = 8
_STOCK = dict.fromkeys(("dpo", "kto", "sft", "reward"), "trl")
_STOCK |= {name: f"trl.experimental.{name}" for name in ("cpo", "orpo")}
_WORDS = [f"w{index}" for index in range(20_000)]
_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads".split()
_LLAMA3_8B = ("llama", (128_256, 4096, 14_336, 32, 32, 8), {})
MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "qwen2-0.5b": ("qwen2", (151_936, 896, 4864, 24, 14, 2), {"tie_word_embeddings": True}),
    "qwen3-4b-lora": ("qwen3", (151_936, 2560, 9728, 36, 32, 8), {"tie_word_embeddings": True, "head_dim": 128}),
    "llama3-8b": _LLAMA3_8B,
    "llama3-8b-lora": _LLAMA3_8B,
    "llama3-8b-qlora": _LLAMA3_8B,
    "qwen3.5-0.8b": (
        "qwen3_5_text",
        (248_320, 1024, 3584, 24, 8, 2),
        {"tie_word_embeddings": True, "head_dim": 256, "linear_num_value_heads": 16},
    ),
    "lfm2-1.2b": ("lfm2", (65_536, 2048, 12_288, 16, 32, 8), {"full_attn_idxs": [2, 5, 8, 10, 12, 14]}),
    "gemma3-1b": ("gemma3_text", (262_144, 1152, 6912, 26, 4, 1), {"head_dim": 256, "sliding_window": 512}),
    # These two have a quarter of their layers, and adapters on attention alone.
    "gpt-oss-cut-lora": ("gpt_oss", (201_088, 2880, 2880, 6, 64, 8), {"head_dim": 64, "num_local_experts": 32}),
    "qwen3-moe-cut-lora": (
        "qwen3_moe",
        (151_936, 2048, 6144, 12, 32, 4),
        {"head_dim": 128, "num_experts": 128, "moe_intermediate_size": 768},
    ),
    "llama-130m": ("llama", (20_480, 1024, 2816, 8, 8, 2), {}),
    "llama-8m": ("llama", (20_480, 256, 704, 4, 4, 2), {"tie_word_embeddings": True}),  # small enough for a CPU
}

datasets.disable_progress_bars()


def word_tokenizer() -> Any:
    """One token for each word, so that a row's length can be chosen."""
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["<pad>", "<eos>", *_WORDS])}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")


def random_rows(count: int, length: int | None = None, prompt_share: float = 0.25, system: int = 0) -> dict[str, Any]:
    """The trainer's arguments for pairs of random words, behind `system` words that all share.

    Each sequence has `length` tokens, or about as many as UltraFeedback's have.
    """
    rng = random.Random(0)

    def words(number: float) -> str:
        return " " + " ".join(rng.choices(_WORDS, k=max(1, int(number))))

    shared, rows = words(system) if system else "", []
    for _ in range(count):
        if length is None:
            prompt, answers = min(900, 30 + rng.lognormvariate(4.5, 1.0)), [rng.gammavariate(1.4, 215) for _ in "cr"]
        else:
            # TRL ends each answer with one more token.
            prompt, answers = int(prompt_share * length), [length - int(prompt_share * length) - 1] * 2
        rows.append({"prompt": shared + words(prompt), "chosen": words(answers[0]), "rejected": words(answers[1])})
    return {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": word_tokenizer()}


def rows_of_file(path: str, tokenizer_name: str, count: int, system: int = 0) -> dict[str, Any]:
    """The same from a file of conversations. Where it is too short, its rows come again under a numbered prompt."""
    tokenizer, source = transformers.AutoTokenizer.from_pretrained(tokenizer_name), trl_fused.load_preferences(path)
    text = " ".join(message["content"] for row in source.select(range(50)) for message in row["chosen"])
    opening = [{"role": "system", "content": tokenizer.decode(tokenizer.encode(text)[:system])}] if system else []
    rows = []
    for index in range(count):
        (again, place), row = divmod(index, len(source)), source[index % len(source)]
        first, *rest = row["prompt"]
        first = first | {"content": f"{again}.{place} {first['content']}"} if again else first
        rows.append(row | {"prompt": [*opening, first, *rest]})
    return {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}


def conversations(path: str, tokenizer_name: str, count: int, turns: int, copies: bool) -> dict[str, Any]:
    """Pairs of conversations with reasoning, from a file's texts, on Qwen3's template, which drops earlier reasoning.

    With `copies`, each turn is a pair of its own, after the chosen conversation so far: about as many tokens to score.
    """
    tokenizer, source = transformers.AutoTokenizer.from_pretrained(tokenizer_name), trl_fused.load_preferences(path)
    tokenizer.chat_template = (files("trl") / "chat_templates" / "qwen3.jinja").read_text("utf-8")
    words = iter(" ".join(row[side][-1]["content"] for row in source for side in ("chosen", "rejected")).split() * 9)

    def said(role: str) -> dict[str, str]:
        thought, text = (" ".join(islice(words, length)) for length in (150, 60))
        return {"role": role, "content": f"<think>\n{thought}\n</think>\n\n" * (role == "assistant") + text}

    rows = []
    for _ in range(count):
        chosen, rejected = ([said(role) for _ in range(turns) for role in ("user", "assistant")] for _ in "cr")
        ends = range(1, 2 * turns, 2)
        each = ({"prompt": chosen[:end], "chosen": [chosen[end]], "rejected": [rejected[end]]} for end in ends)
        rows += each if copies else [{"prompt": chosen[:1], "chosen": chosen[1:], "rejected": rejected[1:]}]
    return {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}


def build_models(method: str, name: str, dtype: torch.dtype) -> dict[str, Any]:
    """The trainer's arguments that concern models."""
    kind, sizes, settings = MODELS[name]
    auto, task = transformers.AutoModelForCausalLM, "CAUSAL_LM"
    if method == "reward":
        auto, task, settings = transformers.AutoModelForSequenceClassification, "SEQ_CLS", settings | {"num_labels": 1}
    config = transformers.AutoConfig.for_model(kind, **dict(zip(_SIZES, sizes, strict=True)), **settings)

    def build() -> Any:
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            return auto.from_config(config, dtype=dtype)

    if name.endswith("lora"):
        model = _quantized(build()) if name.endswith("qlora") else build()
        targets = ["q_proj", "k_proj", "v_proj", "o_proj"] if "cut" in name else "all-linear"
        return {"model": model, "peft_config": LoraConfig(r=16, target_modules=targets, task_type=task)}
    return {"model": build(), "ref_model": build().eval()} if method in ("dpo", "kto") else {"model": build()}


def save_model(name: str, tokenizer_name: str, folder: Path) -> None:
    """For a command to load."""
    build_models("cpo", name, torch.float32)["model"].save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tokenizer_name).save_pretrained(folder)
    release_memory()


def _quantized(model: Any) -> Any:
    """As `from_pretrained` leaves it with NF4, double quantization and a bf16 compute dtype."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for name, linear in [each for each in model.model.named_modules() if isinstance(each[1], torch.nn.Linear)]:
        small = Linear4bit(*linear.weight.shape[::-1], False, torch.bfloat16, quant_type="nf4", device="meta")
        small.weight = Params4bit(linear.weight.data, False, quant_type="nf4", module=small).to(linear.weight.device)
        model.model.set_submodule(name, small)
    model.is_loaded_in_4bit = True
    return model


def _name(method: str) -> str:
    return "Reward" if method == "reward" else method.upper()


def import_trainers() -> None:
    """So that no contestant's time includes it."""
    for method, home in _STOCK.items():
        for package in (import_module(home), trl_fused):
            getattr(package, f"{_name(method)}Trainer")


def build_trainer(method: str, stock: bool, arguments: dict[str, Any], **settings: Any) -> Any:
    home = import_module(_STOCK[method]) if stock else trl_fused
    quiet = {"output_dir": tempfile.mkdtemp(), "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    order = {"per_device_train_batch_size": BATCH, "train_sampling_strategy": "sequential"}
    settings = {"use_cpu": not torch.cuda.is_available()} | quiet | order | settings
    args = getattr(home, f"{_name(method)}Config")(**settings)
    trainer = getattr(home, f"{_name(method)}Trainer")(args=args, **arguments)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def release_memory() -> None:
    torch.compiler.reset()
    gc.collect()
    if torch.cuda.is_available():
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
