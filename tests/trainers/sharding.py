"""FSDP2 and ZeRO on CPU processes, and what processes.py tries only under them.

An engine whose name ends with "in lockstep" finds no room for whole weights.
"""

import os
import warnings
import weakref
from collections import Counter
from contextlib import nullcontext
from importlib.util import find_spec
from unittest import mock

import emulation
import pytest
import tiny
import tiny_vision
import torch
import transformers
from accelerate.state import AcceleratorState, DistributedType, PartialState
from accelerate.utils import gather_object
from datasets import Dataset
from peft import LoraConfig
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import trl_fused
from trl_fused.compat.modules import local_part
from trl_fused.engine import memory, scorer
from trl_fused.engine.parallel.gathered import Gathered
from trl_fused.engine.reference import Reference
from trl_fused.model.weights import read_weights
from trl_fused.plan import sizing
from trl_fused.runtime.graphs import decoder as graphs

QUIET = dict(bf16=False, max_steps=1, logging_steps=1, optim="sgd", save_strategy="no", report_to=[], disable_tqdm=True)
PATHS = ("unfused", "fused")
WEIGHTS = sum(each.nbytes for each in tiny.model().parameters())


def allow_sharding_on_the_cpu():
    """On the CPU, accelerate runs DDP in FSDP's place without a word, and takes DeepSpeed for a single process."""
    PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", DistributedType.MULTI_CPU)
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    initialise = AcceleratorState.__init__

    def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        fsdp_plugin = fsdp_plugin or self._shared_state.get("fsdp_plugin")
        initialise(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            if self.mixed_precision != "no":
                # Some releases of accelerate round each unit's output too.
                fsdp_plugin.mixed_precision_policy = MixedPrecisionPolicy(*[torch.bfloat16] * 3)

    AcceleratorState.__init__ = with_fsdp


def engine_settings(engine, name=""):
    if engine.startswith("fsdp2"):
        saving = dict(state_dict_type="SHARDED_STATE_DICT" if "synced" in name else "FULL_STATE_DICT")
        return dict(fsdp=True, fsdp_config=dict(version=2, cpu_ram_efficient_loading="one process" in name, **saving))
    if engine.startswith("zero"):
        auto = dict.fromkeys(
            ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
        )
        auto |= dict(bf16=dict(enabled="auto"), fp16=dict(enabled="auto", initial_scale_power=4))
        zero = dict(stage=int(engine[4]), stage3_param_persistence_threshold=0, reduce_bucket_size=2**16)
        return dict(deepspeed=dict(zero_optimization=zero, zero_allow_untested_optimizer=True, **auto), use_cpu=False)
    return {}


def room_of(engine):
    return mock.patch.object(Gathered, "whole_bytes", lambda self: 2**60) if "lockstep" in engine else nullcontext()


def built(engine, folder, method="DPO", path="fused", rows=None, arguments=None, **settings):
    unset_hf_deepspeed_config()  # An earlier run's ZeRO 3 would shard models as they are built.
    trainer = tiny.trainer(method, path, folder, None, rows, arguments, **settings, **engine_settings(engine))
    trainer.remove_callback(tiny.Gradients)
    return trainer


def result_of(trainer):
    trainer.train()
    logs = [
        {key: entry[key] for key in ("loss", "grad_norm", "logps/chosen")} for entry in trainer.state.log_history[:-1]
    ]
    return logs, dict(read_weights(trainer.model))


class Traffic(TorchDispatchMode):
    """Of the run's last step: the bytes that are gathered and reduced, and how many objects are exchanged."""

    def __init__(self, trainer):
        super().__init__()
        self.trainer, self.counts = trainer, Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "c10d" and self.trainer.state.global_step == self.trainer.args.max_steps - 1:
            tensors = [each for each in tree_leaves(args) if torch.is_tensor(each)]
            if tensors[0].dtype == torch.uint8:
                self.counts["objects"] += 1
            elif (
                size := max(sum(each.nbytes for each in tree_leaves(part) if torch.is_tensor(each)) for part in args)
            ) > 256:
                self.counts["reduced" if "reduce" in operation.__name__ else "gathered"] += size
        return operation(*args, **kwargs or {})


def traffic(engine, folder, path, accumulation, arguments=None, **settings):
    """Each batch has more than a pass's usual tokens."""
    rows = tiny.pairs(32 * accumulation, longest=30)
    trainer = built(
        engine, folder, "DPO", path, rows, arguments, gradient_accumulation_steps=accumulation, max_steps=2, **settings
    )
    with mock.patch.multiple(sizing, _HIDES_THE_HOST=64, _FILLS_THE_GPU=64), Traffic(trainer) as counting:
        trainer.train()
    return dict(counting.counts, weights=WEIGHTS)


def recomputed_layers(engine, folder):
    """In each pass of each process. Only the first process meets long rows, in the second step."""
    rows = tiny.pairs(16).map(
        lambda row, index: {"prompt": " w7" * 50 * (index == 4) + row["prompt"]}, with_indices=True
    )
    settings = dict(per_device_train_batch_size=2, max_steps=4, train_sampling_strategy="sequential")
    trainer, counts, own = (
        built(engine, folder, rows=rows, fused_activation_mib=0.35, **settings),
        [],
        scorer.run_packed,
    )

    def counted(model, anatomy, tree, options, **more):
        counts.extend([len(options.checkpoints)] * torch.is_grad_enabled())
        return own(model, anatomy, tree, options, **more)

    with mock.patch.object(scorer, "run_packed", counted), warnings.catch_warnings(action="ignore"):
        trainer.train()
    return gather_object([counts])


class Edits(transformers.TrainerCallback):
    """After the third step, one process changes its part of a frozen weight."""

    def __init__(self, weight):
        self.weight = weight

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 3 and (os.environ["RANK"] == "1" or local_part(self.weight()) is self.weight()):
            local_part(self.weight()).data.mul_(1.5)


def eventful_runs(engine, folder, lora):
    """With graphs, a frozen weight that changes, rows that come again, and one process that runs out of memory."""
    runs, replays, failures = {}, [], []
    for path in PATHS:
        arguments = dict(peft_config=LoraConfig(r=3, init_lora_weights=False)) if lora else None  # uneven shards
        settings = dict(per_device_train_batch_size=2, max_steps=6, fused_cuda_graphs=path == "fused" or "auto")
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
            emulation.emulate_gpu(patch)
            patch.setattr(sizing, "_FILLS_THE_GPU", 64)
            torch.manual_seed(0)
            trainer = built(engine, folder, "DPO", path, tiny.pairs(8), arguments, **settings)
            frozen = trainer.model if lora else trainer.ref_model
            trainer.add_callback(
                Edits(
                    lambda frozen=frozen: next(
                        each for name, each in frozen.named_parameters() if "up_proj.weight" in name
                    )
                )
            )

            def replay(*args, own=graphs.DecoderGraphs.run, trainer=trainer):
                replays.append(trainer.state.global_step)
                if (os.environ["RANK"], replays[-1], failures) == ("1", 4, []) and torch.is_grad_enabled():
                    failures.append(1)
                    raise torch.OutOfMemoryError("out of memory")
                return own(*args)

            patch.setattr(graphs.DecoderGraphs, "run", replay)
            runs[path] = result_of(trainer)
    return runs, sorted(set(replays)), sum(gather_object([len(failures)]))


def plans_in_little_memory(engine, folder):
    """For each multiple of the weights' bytes that the second process has free: the plan's notes."""
    notes = {}
    for multiple in (5, 500):
        free = multiple * WEIGHTS if os.environ["RANK"] == "1" else 2**40
        with mock.patch.multiple(memory, free_bytes=lambda device, free=free: free, _HEAD_BYTES=1):
            trainer = built(engine, folder, max_steps=1)
            with warnings.catch_warnings(action="ignore"):
                trainer.train()
        notes[multiple] = " ".join(trainer.plan.notes)
    return notes


def half_precision_runs(engine, folder, precision):
    """In fp16, DeepSpeed scales the loss."""
    from deepspeed.accelerator import get_accelerator

    settings = {"gradient_accumulation_steps": 2, "max_steps": 2, precision: True}
    with mock.patch.object(get_accelerator(), "is_fp16_supported", lambda: True):
        return {path: result_of(built(engine, folder, "DPO", path, tiny.pairs(32), **settings))[0] for path in PATHS}


def qlora(engine, folder):
    """With 4-bit weights stored as bf16, some of which read as NaN."""

    def build(path, storage=torch.bfloat16):
        unset_hf_deepspeed_config()
        quantization = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_storage=storage, bnb_4bit_compute_dtype=torch.bfloat16
        )
        policy = transformers.AutoModelForCausalLM.from_pretrained(
            folder / "base", quantization_config=quantization, dtype=torch.bfloat16, device_map="cpu"
        )
        assert policy.model.layers[0].mlp.up_proj.weight.isnan().any()
        torch.manual_seed(0)
        arguments, settings = dict(peft_config=LoraConfig(r=4)), dict(bf16=True, **engine_settings(engine))
        return tiny.trainer("DPO", path, folder, policy, tiny.pairs(16), arguments, max_steps=4, **settings)

    unset_hf_deepspeed_config()
    tiny.model(hidden_size=64, intermediate_size=128).save_pretrained(folder / "base")
    torch.distributed.barrier()
    with pytest.raises(ValueError) as refusal:
        build("fused", torch.float16)
    logs = {"unfused": result_of(build("unfused"))[0]}
    with mock.patch.object(Reference, "token_logps", autospec=True, side_effect=Reference.token_logps) as reference:
        logs["fused"], weights = result_of(build("fused"))
    dtypes = {str(each.dtype) for name, each in weights.items() if "lora" in name}
    return logs, reference.call_count, dtypes, str(refusal.value)


def whole_weights_left(engine, folder):
    """Of those from before sharding: how many are alive when the loop begins, with no garbage collected."""
    trainer, alive = built(engine, folder, max_steps=1), []
    weights = list(map(weakref.ref, trainer.model.parameters()))

    class Count(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            alive.extend(each for each in weights if each() is not None)

    trainer.add_callback(Count())
    trainer.train()
    return len(alive)


def refusal_of_half_precision_shards(folder):
    policy = tiny.model().bfloat16()
    fully_shard(policy)
    with pytest.raises(ValueError) as refusal:
        tiny.trainer("CPO", "unfused", folder, policy, bf16=True, **engine_settings("fsdp2")).train()
    return str(refusal.value)


def uneven_use_of_weights(engine, folder):
    """In each step, only one process's rows have images, or reach a weight of a text model."""
    unset_hf_deepspeed_config()
    size = 4 // int(os.environ.get("WORLD_SIZE", 1))
    settings = dict(per_device_train_batch_size=size, max_steps=2, train_sampling_strategy="sequential")
    rows = tiny_vision.rows("qwen3_vl").select([0, 1, 5, 5, 5, 5, 2, 3])
    seeing = tiny_vision.trainer("qwen3_vl", "DPO", "fused", folder, None, rows, **settings, **engine_settings(engine))
    seeing.remove_callback(tiny.Gradients)
    results = [result_of(seeing)]

    def add_to_rare_token(module, inputs, states):
        is_rare = inputs[0] == tiny.tokenizer().convert_tokens_to_ids("w7")
        return states + is_rare[..., None] * module.rare if is_rare.any() else states

    unset_hf_deepspeed_config()
    policy, rows = tiny.model(), [dict(prompt=f"w{7 if each % 7 == 0 else 1}") for each in range(8)]
    rows = Dataset.from_list([row | dict(chosen=" w2 w3", rejected=" w4 w5") for row in rows])
    embedding = policy.get_input_embeddings()
    embedding.rare, embedding.unused = (torch.nn.Parameter(torch.full((32,), 0.1)) for _ in range(2))
    embedding.register_forward_hook(add_to_rare_token)
    routing = tiny.trainer("CPO", "fused", folder, policy, rows, **settings, **engine_settings(engine))
    routing.remove_callback(tiny.Gradients)
    return [*results, result_of(routing)]


def refusals_of_leaf_modules(folder):
    """The threshold makes one of the whole model."""
    messages = []
    for path in PATHS:
        unset_hf_deepspeed_config()
        settings = engine_settings("zero3")
        settings["deepspeed"]["zero_optimization"]["stage3_module_granularity_threshold"] = 2000
        with pytest.raises(ValueError) as refusal:
            tiny.trainer("SFT", path, folder, **settings).train()
        messages.append(str(refusal.value))
    return messages


def models_by_name(engine, folder):
    """Which ZeRO 3 shards as they are loaded. Gives a reward adapter's weights, and DPO's margins on new tokens."""
    unset_hf_deepspeed_config()
    policy, reference = (str(folder / name) for name in ("policy", "reference"))
    chat, margins = tiny.tokenizer(), []
    chat.add_special_tokens(dict(eos_token="<end>"))
    chat.chat_template = "{% for each in messages %} {{ each.content }} <end>{% endfor %}"
    if os.environ["RANK"] == "0":
        for name in (policy, reference):
            tiny.model().save_pretrained(name)
        chat.save_pretrained(reference)
    torch.distributed.barrier()
    roles = dict(prompt="user", chosen="assistant", rejected="assistant")
    rows = tiny.pairs().map(lambda row: {side: [dict(role=roles[side], content=row[side])] for side in roles})

    def build(method, arguments, **settings):
        unset_hf_deepspeed_config()
        config = getattr(trl_fused, f"{method}Config")
        args = config(str(folder / "by name"), use_fused_loss=True, **QUIET | engine_settings(engine) | settings)
        arguments = arguments() | dict(processing_class=tiny.tokenizer())
        return getattr(trl_fused, f"{method}Trainer")(policy, args=args, **arguments)

    for load in (lambda name: None, transformers.AutoModelForCausalLM.from_pretrained):
        trainer = build(
            "DPO", lambda load=load: dict(ref_model=load(reference), train_dataset=rows), chat_template_path=reference
        )
        trainer.train()
        margins.append(trainer.state.log_history[0]["rewards/margins"])
    trainer = build("Reward", lambda: dict(peft_config=LoraConfig(r=4), train_dataset=tiny.pairs()))
    trainer.train()
    return [name for name, each in trainer.model.named_parameters() if each.requires_grad], margins


def trials(engine, folder):
    results = {
        ("traffic", path, accumulation): traffic(engine, folder, path, accumulation)
        for path in ("stock", "fused")[("lockstep" in engine) :]
        for accumulation in (1, 2)
    }
    if engine.startswith("fsdp2") or engine == "zero3":
        for path in ("stock", "fused")[("lockstep" not in engine) :]:
            results["LoRA's traffic", path] = traffic(engine, folder, path, 1, dict(peft_config=LoraConfig(r=8)))
    if "lockstep" in engine:
        results["traffic in small passes"] = traffic(engine, folder, "fused", 1, fused_activation_mib=0.15)
        results["recomputed"] = recomputed_layers(engine, folder)
    elif engine != "zero1":
        for lora in (False, True)[engine != "fsdp2" :]:
            results["eventful", lora] = eventful_runs(engine, folder, lora)
        results["uneven use"] = uneven_use_of_weights(engine, folder)
        results["little memory"] = plans_in_little_memory(engine, folder)
    if engine in ("zero2", "zero3"):
        results["half precision"] = half_precision_runs(engine, folder, "fp16" if engine == "zero2" else "bf16")
    if engine in ("fsdp2", "zero3") and find_spec("bitsandbytes"):
        results["qlora"] = qlora(engine, folder)
    if engine == "zero3":
        results["by name"] = models_by_name(engine, folder)
        results["leaf modules"] = refusals_of_leaf_modules(folder)
    if engine == "fsdp2":
        results["whole weights left"] = whole_weights_left(engine, folder)
        results["half-precision shards"] = refusal_of_half_precision_shards(folder)
    return {(engine, *(key if isinstance(key, tuple) else [key])): each for key, each in results.items()}
