"""Half-precision weights learn what float32 weights do."""

import copy
from functools import partial

import peft
import pytest
import tiny
import torch
import transformers

import trl_fused
from trl_fused import Engine
from trl_fused.engine import gradient_sums, precision
from trl_fused.engine.precision import SmallUpdates
from trl_fused.kernels.update.low_bits import joined
from trl_fused.runs.folder import LOW_BITS


class Normalized(torch.optim.SGD):
    """Looks at all weights at once, and calls its parent."""

    def step(self):
        grads = [each.grad for group in self.param_groups for each in group["params"]]
        norm = torch.stack([each.norm() for each in grads]).norm()
        for each in grads:
            each.div_(norm / 50)
        super().step()


def eight_bit(weights, lr):
    return pytest.importorskip("bitsandbytes").optim.AdamW8bit(weights, lr, min_8bit_size=256)


OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "amsgrad": lambda weights, lr: torch.optim.AdamW(weights, lr, amsgrad=True),
    "sgd": lambda weights, lr: torch.optim.SGD(weights, lr, momentum=0.9),
    "adagrad": torch.optim.Adagrad,
    "adafactor": lambda weights, lr: transformers.Adafactor(weights, lr, relative_step=False, scale_parameter=False),
    "8-bit": eight_bit,
    "own": Normalized,
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_updates_as_on_float32_weights_also_once_it_is_loaded(name, dtype, monkeypatch):
    monkeypatch.setattr(precision, "_AT_A_TIME", 600)
    torch.manual_seed(0)
    starts = [(0.02 * torch.randn(16, 32)).to(each) for each in (dtype, torch.float32, dtype)]
    ours, exact = ([torch.nn.Parameter(each.to(kind, copy=True)) for each in starts] for kind in (None, torch.float32))
    optimizer, expected = (OPTIMIZERS[name](each, 2e-6) for each in (ours, exact))
    updates = SmallUpdates.of(optimizer)[0]
    for step in range(20):
        for own, other in zip(ours, exact, strict=True):
            own.grad = (torch.randn_like(other) + 1).to(own)
            other.grad = own.grad.to(other, copy=True)
        optimizer.step()
        expected.step()
        if step == 9:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert all(
        own is each and own.grad is not None
        for own, each in zip(ours, optimizer.param_groups[0]["params"], strict=True)
    )
    assert [each.keys() for _, each in sorted(optimizer.state_dict()["state"].items())] == [
        each.keys() for each in expected.state_dict()["state"].values()
    ]
    for own, other, start in zip(ours, exact, starts, strict=True):
        whole = own if own.dtype == torch.float32 else joined(own.detach(), updates.low_bits(own))
        assert (whole - other).norm() < (0.004 if name == "adamw" else 0.0005) * (other - start).norm()


def half_run(folder, method="DPO", path="fused", dtype=torch.bfloat16, **settings):
    usual = dict(optim="adamw_torch", learning_rate=2e-5, lr_scheduler_type="constant", max_steps=20)
    policy = tiny.model().bfloat16().to(dtype)
    return tiny.trainer(method, path, folder, policy, tiny.rows_for(method, 4), **usual | settings)


def moved(trainer):
    """The update of the weights that the model computes with."""
    trainer.train()
    pairs = zip(trainer.model.parameters(), tiny.model().bfloat16().parameters(), strict=True)
    return torch.cat([(now.detach().bfloat16().float() - then.detach().float()).flatten() for now, then in pairs])


@pytest.mark.parametrize(("method", "path"), [("DPO", "fused"), ("ORPO", "unfused")])
def test_half_precision_moves_as_far_as_float32_unless_that_is_switched_off(method, path, tmp_path):
    expected = moved(half_run(tmp_path, method, path, torch.float32))
    for dtype in (torch.bfloat16, torch.float16):
        assert (moved(half_run(tmp_path, method, path, dtype)) @ expected).item() == pytest.approx(
            (expected @ expected).item(), rel=0.05
        )
    assert moved(half_run(tmp_path, method, path, keep_small_updates=False)) @ expected < 0.2 * expected @ expected


def test_adamw_takes_twelve_bytes_a_weight(tmp_path):
    trainer = half_run(tmp_path, max_steps=1)
    trainer.train()
    weight, updates = trainer.model.lm_head.weight, SmallUpdates.of(trainer.optimizer.optimizer)[0]
    held = [weight, weight, updates.low_bits(weight), *trainer.optimizer.state[weight].values()]  # with its gradient
    assert sum(each.nbytes for each in held) // weight.numel() == 12


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adafactor"])
def test_resuming_is_exact_and_checkpoints_pass_to_stock_and_back(optim, tmp_path):
    settings = dict(optim=optim, save_strategy="steps", save_steps=3, max_steps=6, path="unfused")
    whole, resumed = half_run(tmp_path, **settings), half_run(tmp_path / "resumed", **settings)
    whole.train()
    resumed.train(tmp_path / "unfused/checkpoint-3")
    for name in ("model.safetensors", LOW_BITS):
        assert (
            len({(each / "unfused/checkpoint-6" / name).read_bytes() for each in (tmp_path, tmp_path / "resumed")}) == 1
        )
    half_run(tmp_path, **settings | dict(path="stock")).train(str(tmp_path / "unfused/checkpoint-3"))
    assert (
        half_run(tmp_path / "back", **settings | dict(max_steps=7)).train(tmp_path / "stock/checkpoint-6").global_step
        == 7
    )


def test_fp16_weights_train_under_a_loss_scaler(tmp_path):
    expected, trainer = (
        moved(half_run(tmp_path, dtype=torch.float32)),
        half_run(tmp_path, dtype=torch.float16, optim="adamw_torch_fused"),
    )
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 256)
    trainer.accelerator.unscale_gradients = lambda: trainer.accelerator.scaler.unscale_(trainer.optimizer.optimizer)
    assert (moved(trainer) @ expected).item() == pytest.approx((expected @ expected).item(), rel=0.05)


def error_of(grads, expected):
    ours, theirs = (torch.cat([each.float().flatten() for each in found]) for found in (grads, expected))
    return ((ours - theirs).norm() / theirs.norm()).item()


@pytest.mark.parametrize("free", [0, 2**40], ids=["on the host", "on the device"])
def test_gradient_of_many_passes_is_as_exact_as_that_of_one(free, monkeypatch):
    """The same example in each pass, whose rounding adds up fastest."""
    monkeypatch.setattr(gradient_sums, "free_bytes", lambda device: free)
    grads, example = [], tiny.examples(1)
    for count in (1, 200):
        model = tiny.model().bfloat16()
        engine = Engine(model, fused_activation_mib=1e-3)
        engine.forward_backward(example * count, lambda index, logps: tiny.weighted_loss(0, logps))
        grads.append([each.grad.float() / count for each in model.parameters()])
    assert error_of(*grads) < 0.005


def test_gradient_of_many_accumulated_batches_is_as_exact_with_the_flag_off(tmp_path):
    grads = []
    for count, kept in ((1, True), (128, True), (128, False)):
        sizes = dict(per_device_train_batch_size=1, gradient_accumulation_steps=count, max_steps=1, max_grad_norm=0)
        rows = tiny.pairs(1).select([0] * count)
        trainer = tiny.trainer(
            "DPO", "unfused", tmp_path, tiny.model().bfloat16(), rows, keep_small_updates=kept, **sizes
        )
        grads.append(tiny.outcome(trainer)[1][0].values())
    assert error_of(grads[1], grads[0]) < 0.005 < error_of(grads[2], grads[0])


class Wrapper(torch.optim.Optimizer):
    def __init__(self, weights, hides):
        super().__init__(weights, dict(lr=1e-6))
        inner = torch.optim.AdamW(weights, 1e-6, weight_decay=0)
        self.inner = inner.step if hides else [inner]

    def step(self):
        self.inner() if callable(self.inner) else self.inner[0].step()


class Keyed(torch.optim.Optimizer):
    """Knows its weights by their identity, or holds their data."""

    def __init__(self, weights, aliases=False):
        super().__init__(weights, {})
        self.rates, self.aliases = {id(each): 1e-6 for each in weights}, [each.detach() for each in weights] * aliases

    @torch.no_grad()
    def step(self):
        for each in self.aliases or self.param_groups[0]["params"]:
            each.sub_(self.rates.get(id(each), 1))


@pytest.mark.parametrize("kind", [partial(Wrapper, hides=False), partial(Wrapper, hides=True), Keyed])
def test_users_optimizer_learns_however_it_finds_its_weights(kind):
    weight, seen = torch.nn.Parameter(torch.ones(4, dtype=torch.bfloat16)), []
    weight.grad, optimizer = torch.ones_like(weight), kind([weight])
    accumulator = weight.view(-1).grad_fn.next_functions[0][0]  # where DDP has its hook
    (updates,) = SmallUpdates.of(optimizer)
    optimizer.step()
    assert (1 - joined(weight.detach(), updates.low_bits(weight))).tolist() == pytest.approx([1e-6] * 4, rel=0.06)
    accumulator.register_hook(lambda *_: seen.append(1))
    weight.sum().backward()
    assert seen and weight.grad.tolist() == [2] * 4 and weight.dtype == torch.bfloat16


def test_optimizer_that_holds_the_weights_data_is_refused():
    SmallUpdates.of(optimizer := Keyed([torch.nn.Parameter(torch.ones(4, dtype=torch.bfloat16))], aliases=True))
    with pytest.raises(ValueError, match="other than through its param_groups"):
        optimizer.step()


def test_hook_after_the_step_sees_the_gradients():
    weight, seen = torch.nn.Parameter(torch.ones(4, dtype=torch.bfloat16)), []
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.AdamW([weight])
    optimizer.register_step_post_hook(lambda *_: seen.append(weight.grad is not None))
    SmallUpdates.of(optimizer)
    optimizer.step()
    assert seen == [True]


def test_subclass_with_a_schedule_of_its_own_keeps_small_updates_and_resumes(tmp_path):
    class Constant(trl_fused.CPOTrainer):
        def create_scheduler(self, num_training_steps, optimizer=None):
            self.lr_scheduler = transformers.get_constant_schedule(self.optimizer)

    def trained(checkpoint, **changes):
        settings = dict(optim="adamw_torch", learning_rate=1e-5, save_strategy="steps", save_steps=2, max_steps=4)
        trainer = tiny.trainer("CPO", "unfused", tmp_path, tiny.model().bfloat16(), **settings | changes)
        trainer.train(checkpoint)
        return trainer.model.state_dict()

    expected = trained(None, lr_scheduler_type="constant")
    for checkpoint in (None, tmp_path / "unfused/checkpoint-2"):
        torch.testing.assert_close(trained(checkpoint, kind=Constant), expected, rtol=0, atol=0)


def test_half_precision_adapter_resumes_exactly(tmp_path):
    def trained(checkpoint):
        settings = dict(optim="adamw_torch", learning_rate=1e-3, save_strategy="steps", save_steps=2, max_steps=4)
        model = peft.get_peft_model(tiny.model().bfloat16(), peft.LoraConfig(), autocast_adapter_dtype=False)
        trainer = tiny.trainer("CPO", "unfused", tmp_path, model, **settings)
        trainer.train(checkpoint)
        return model.state_dict()

    torch.testing.assert_close(trained(None), trained(tmp_path / "unfused/checkpoint-2"), rtol=0, atol=0)


def test_optimizer_that_kept_small_updates_is_refused_once_they_are_switched_off(tmp_path):
    trainer = tiny.trainer("CPO", "fused", tmp_path, tiny.model().bfloat16(), optim="adamw_torch", max_steps=1)
    trainer.train()
    trainer.args.keep_small_updates = False
    with pytest.raises(ValueError, match="has kept them so far"):
        trainer.train()
