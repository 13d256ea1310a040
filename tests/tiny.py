"""Tiny models, a tokenizer and rows, and a way to train on them and see everything that a run logs and learns."""

import copy
import random
from importlib import import_module

import pytest
import torch
import transformers
import trl
from accelerate.state import AcceleratorState
from datasets import Dataset
from packaging.version import Version
from tokenizers import Tokenizer, models, pre_tokenizers

import trl_fused

WORDS = [f"w{index}" for index in range(120)]
VOCAB = 123
STOCK_HOMES = {"DPO": "trl", "KTO": "trl", "CPO": "trl.experimental.cpo", "ORPO": "trl.experimental.orpo"}
METHODS = (*STOCK_HOMES, "SFT", "Reward")
TIMINGS = ("runtime", "per_second", "preparation_time", "total_flos")


def tokenizer():
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<eos>", "<unk>", *WORDS])}
    core = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", model_input_names=["input_ids", "attention_mask"]
    )


def model(kind="llama", seed=0, auto=transformers.AutoModelForCausalLM, **settings):
    sizes = dict(vocab_size=VOCAB, hidden_size=32, intermediate_size=48, num_hidden_layers=2, head_dim=8)
    sizes |= dict(num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1)
    sizes |= dict(pad_token_id=0, eos_token_id=1, bos_token_id=None)
    torch.manual_seed(seed)
    return auto.from_config(transformers.AutoConfig.for_model(kind, **sizes | settings))


def reward_model(*args, **settings):
    return model(*args, auto=transformers.AutoModelForSequenceClassification, num_labels=1, **settings)


def model_for(method, *args, **settings):
    return (reward_model if method == "Reward" else model)(*args, **settings)


def nudged(original, seed=1, size=0.01):
    """A model near the original. With equal models the DPO loss is ln 2 whatever the code does."""
    twin, generator = copy.deepcopy(original), torch.Generator().manual_seed(seed)
    for parameter in twin.parameters():
        parameter.data += size * torch.randn(parameter.shape, generator=generator).to(parameter)
    return twin


def text(rng, shortest, longest):
    return "".join(f" {word}" for word in rng.choices(WORDS, k=rng.randint(shortest, longest)))


def pairs(count=12, seed=0, longest=9):
    rng = random.Random(seed)
    sides = ("prompt", "chosen", "rejected")
    return Dataset.from_list([{side: text(rng, 2, longest) for side in sides} for _ in range(count)])


def unpaired(count=12, seed=0, longest=9):
    rng = random.Random(seed)
    rows = [{"prompt": text(rng, 2, longest), "completion": text(rng, 2, longest)} for _ in range(count)]
    return Dataset.from_list([row | {"label": index % 3 != 0} for index, row in enumerate(rows)])


def rows_for(method, *args, **kwargs):
    if method == "SFT":
        return unpaired(*args, **kwargs).remove_columns("label")
    return (unpaired if method == "KTO" else pairs)(*args, **kwargs)


def examples(count=6, seed=0):
    """For the engine: one to four sequences each, after one prompt, with holes in their masks."""
    rng, found = random.Random(seed), []
    for _ in range(count):
        prompt = rng.choices(range(3, VOCAB), k=rng.randint(2, 12))
        answers = [rng.choices(range(3, VOCAB), k=rng.randint(1, 14)) for _ in range(rng.randint(1, 4))]
        masks = ([0] * len(prompt) + [int(rng.random() < 0.7) for _ in answer] for answer in answers)
        found.append([dict(input_ids=prompt + ids, loss_mask=mask) for ids, mask in zip(answers, masks, strict=True)])
    return found


def weighted_loss(index, logps):
    """Tells examples, sequences and tokens apart."""
    sums = [(each * torch.arange(len(each), device=each.device).cos()).sum() for each in logps]
    return (1 + index % 3) * torch.stack(sums).mul(0.1).cumsum(0).logsumexp(0)


def own_logps(model, example):
    """From the model's own forward pass, on one sequence at a time."""
    found = []
    for sequence in example:
        ids, mask = (torch.as_tensor(sequence[key], device=model.device) for key in ("input_ids", "loss_mask"))
        logps = model(ids[None]).logits[0, :-1].float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        found.append(logps[mask[1:].bool()])
    return found


def handed_to_autograd(loss, parameters):
    """Runs the backward pass, and says of each parameter whether autograd had a gradient to add."""
    handed, nodes = set(), [torch.autograd.graph.get_gradient_edge(each).node for each in parameters]
    for node in nodes:
        node.register_prehook(lambda grads, node=node: None if grads[0] is None else handed.add(node))
    loss.backward()
    return [node in handed for node in nodes]


class Gradients(transformers.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        grads = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
        whole = {name: grad.full_tensor() if hasattr(grad, "full_tensor") else grad for name, grad in grads.items()}
        self.steps.append({name: grad.detach().to("cpu", copy=True) for name, grad in whole.items()})


def home(method, path):
    return import_module(STOCK_HOMES.get(method, "trl")) if path == "stock" else trl_fused


def reset_accelerate():
    """It keeps the first trainer's device and precision for the whole process."""
    AcceleratorState._reset_state(reset_partial_state=True)


def trainer(method, path, folder, policy=None, rows=None, arguments=None, kind=None, **settings):
    """`path` is "stock", "unfused", "padded" (the fused head alone) or "fused". `kind` is a subclass to use."""
    package = home(method, path)
    defaults = dict(output_dir=str(folder / path), use_cpu=True, bf16=False, report_to=[], save_strategy="no")
    defaults |= dict(per_device_train_batch_size=4, max_steps=3, logging_steps=1, disable_tqdm=True)
    # Adam would blow rounding in gradients that are zero up to whole steps.
    defaults |= dict(optim="sgd", learning_rate=0.05, dataloader_pin_memory=False)
    if path in ("padded", "fused"):
        defaults |= dict(use_fused_loss=True, fused_packing="auto" if path == "fused" else False)
    policy = model_for(method) if policy is None else policy
    arguments = dict(processing_class=tokenizer(), callbacks=[Gradients()]) | (arguments or {})
    if method in ("DPO", "KTO") and "peft_config" not in arguments and "ref_model" not in arguments:
        arguments["ref_model"] = nudged(policy).eval()
    rows = rows_for(method) if rows is None else rows
    if (method, path) == ("KTO", "stock") and Version(trl.__version__) < Version("1.20"):
        rows = rows.shuffle(seed=42)  # as later releases do
    built = (kind or getattr(package, f"{method}Trainer"))(
        policy,
        args=getattr(package, f"{method}Config")(**defaults | settings),
        train_dataset=rows,
        **arguments,
    )
    built.remove_callback(transformers.PrinterCallback)
    return built


def in_a_step(built):
    return built._micro_steps is not None


def outcome(built, **options):
    """Trains, and returns the logs and each step's gradients."""
    built.train(**options)
    logs = [
        {key: value for key, value in entry.items() if not key.endswith(TIMINGS)} for entry in built.state.log_history
    ]
    return logs, next(each for each in built.callback_handler.callbacks if isinstance(each, Gradients)).steps


def run(*args, **kwargs):
    return outcome(trainer(*args, **kwargs))


def assert_same_run(actual, expected, skip=()):
    """To 1e-4. Metrics whose name holds a word in `skip` are left out."""
    (logs, grads), (expected_logs, expected_grads) = actual, expected
    assert len(logs) == len(expected_logs) and len(grads) == len(expected_grads) > 0
    for entry, expected_entry in zip(logs, expected_logs, strict=True):
        kept, expected_kept = (
            {key: value for key, value in each.items() if not any(word in key for word in skip)}
            for each in (entry, expected_entry)
        )
        assert kept == pytest.approx(expected_kept, rel=1e-4, abs=1e-4)
    for step, expected_step in zip(grads, expected_grads, strict=True):
        assert step.keys() == expected_step.keys()
        largest = max(grad.abs().max().item() for grad in expected_step.values())
        assert largest > 0
        torch.testing.assert_close(step, expected_step, rtol=0, atol=1e-4 * min(1, largest))


def assert_close_in_bf16(actual, expected):
    # bf16 noise is a few percent of a gradient. A stale or doubled one is off by its whole size.
    for entry, expected_entry in zip(actual[0], expected[0], strict=True):
        for key in expected_entry.keys() & {"loss", "eval_loss", "logps/chosen", "grad_norm"}:
            assert entry[key] == pytest.approx(expected_entry[key], rel=0.05), key
    for step, expected_step in zip(actual[1], expected[1], strict=True):
        assert step.keys() == expected_step.keys()
        ours, theirs = (torch.cat([grad.flatten() for grad in each.values()]) for each in (step, expected_step))
        assert (ours - theirs).norm() < 0.08 * theirs.norm()


def listed(results, headings):
    """The lines of a sweep's table, from {(heading, reason): names}."""
    lines = []
    for heading in headings:
        groups = {reason: names for (title, reason), names in results.items() if title == heading}
        if groups:
            lines += ["", f"## {heading} ({sum(map(len, groups.values()))})", ""]
            for reason, names in groups.items():
                quoted = ", ".join(f"`{name}`" for name in names)
                lines.append(f"- {reason[0].upper()}{reason[1:]}: {quoted}" if reason else quoted)
    return lines
