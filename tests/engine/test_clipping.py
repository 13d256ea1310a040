"""Clipping within the update gives the run of clipping before it."""

from unittest import mock

import pytest
import tiny
import torch
import transformers

from trl_fused.trainers import clipping

ON_GPU = pytest.param(False, marks=pytest.mark.gpu)


def run(folder, dtype, optim="adamw_torch_fused", on_cpu=True, change=lambda trainer: None):
    """The weights, the logged norms, and how many steps were clipped in the update."""
    settings = dict(optim=optim, learning_rate=1e-3, max_grad_norm=0.05, adam_epsilon=1e-2, use_cpu=on_cpu)
    trainer = tiny.trainer("CPO", "fused", folder, tiny.model().to(dtype), None, dict(callbacks=[]), **settings)
    change(trainer)
    with mock.patch.object(clipping, "clip_in_update", wraps=clipping.clip_in_update) as folded:
        trainer.train()
    norms = [each["grad_norm"] for each in trainer.state.log_history[:-1]]
    return trainer.model.state_dict(), norms, folded.call_count


@pytest.mark.parametrize("on_cpu", [True, ON_GPU])
@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adamw_torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_run_is_that_of_clipping_first(dtype, optim, on_cpu, tmp_path):
    watcher = tiny.Gradients()
    weights, norms, folded = run(tmp_path, dtype, optim, on_cpu)
    expected, expected_norms, never = run(tmp_path, dtype, optim, on_cpu, lambda trainer: trainer.add_callback(watcher))
    assert (folded, never) == (3, 0) and min(norms) > 0.1 and norms == pytest.approx(expected_norms, rel=1e-5)
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-7 * (dtype == torch.float32))
    seen = torch.nn.utils.get_total_norm([each.float() for each in watcher.steps[0].values()])
    assert seen.item() == pytest.approx(0.05, rel=0.01)


def add_hook(trainer):
    trainer.create_optimizer().register_step_pre_hook(lambda *_: None)


def add_weight_of_ones_own(trainer):
    weight = torch.nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    trainer.create_optimizer().add_param_group({"params": [weight]})


@pytest.mark.parametrize("change", [add_hook, add_weight_of_ones_own])
def test_optimizer_that_would_notice_gets_clipped_gradients(change, tmp_path):
    assert run(tmp_path, torch.float32, change=change)[2] == 0


def test_step_that_never_came_leaves_no_scale(tmp_path):
    trainer = tiny.trainer("CPO", "fused", tmp_path, None, None, dict(callbacks=[]), optim="adamw_torch_fused")
    with mock.patch.object(transformers.trainer_callback.CallbackHandler, "on_pre_optimizer_step", side_effect=OSError):
        pytest.raises(OSError, trainer.train)
    assert trainer.optimizer.optimizer.grad_scale is None
