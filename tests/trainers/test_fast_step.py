"""CUDA graphs and compiled layers against the unfused run: emulated in fp32 on the CPU, and for real in bf16."""

import warnings
from importlib import import_module

import emulation
import pytest
import tiny
import torch
import transformers
from accelerate.state import AcceleratorState
from datasets import concatenate_datasets
from peft import LoraConfig, get_peft_model

from trl_fused.batch import packing
from trl_fused.model.anatomy import Anatomy
from trl_fused.plan import planner
from trl_fused.runtime import compiler, graphs
from trl_fused.runtime.check import Findings

EVERYTHING = dict(fused_cuda_graphs=True, fused_compile=True)


class Bench:
    def __init__(self, folder, gpu):
        self.folder, self.gpu, self.replays = folder, gpu, 0

    def trainer(self, method, path, policy=None, rows=None, **settings):
        defaults = dict(use_cpu=not self.gpu, bf16=self.gpu, max_steps=8, learning_rate=0.02, max_grad_norm=0.5)
        policy = policy or tiny.model(hidden_size=64, head_dim=16)
        rows = rows or tiny.rows_for(method, 16, longest=30)
        return tiny.trainer(method, path, self.folder, policy, rows, **defaults | settings)

    def assert_same(self, actual, expected):
        if not self.gpu:
            return tiny.assert_same_run(actual, expected)
        # bf16 noise is a few percent of a gradient. A stale or doubled one is off by its whole size.
        for entry, expected_entry in zip(actual[0], expected[0], strict=True):
            for key in expected_entry.keys() & {"loss", "eval_loss", "logps/chosen", "grad_norm"}:
                assert entry[key] == pytest.approx(expected_entry[key], rel=0.05), key
        for step, expected_step in zip(actual[1], expected[1], strict=True):
            assert step.keys() == expected_step.keys()
            ours, theirs = (torch.cat([grad.flatten() for grad in each.values()]) for each in (step, expected_step))
            assert (ours - theirs).norm() < 0.08 * theirs.norm()

    def compare(self, method, overrides, make=dict, **settings):
        fast = self.trainer(method, "fused", **make(), **settings, **overrides)
        actual = tiny.outcome(fast)
        assert all(getattr(fast.plan, name.removeprefix("fused_")) for name in overrides), fast.plan
        assert self.replays > 4 or "fused_cuda_graphs" not in overrides
        self.assert_same(actual, tiny.outcome(self.trainer(method, "unfused", **make(), **settings)))


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def bench(request, tmp_path, monkeypatch):
    bench, forward = Bench(tmp_path, request.param == "gpu"), graphs._Replay.forward

    def counted(*args):
        bench.replays += 1
        return forward(*args)

    monkeypatch.setattr(graphs._Replay, "forward", staticmethod(counted))
    if not bench.gpu:
        emulation.emulate_gpu(monkeypatch)
    # These runs are short, but should meet the several buckets of a long one.
    monkeypatch.setattr(planner, "_MIN_STEPS_FOR_MANY_GRAPHS", 0)
    AcceleratorState._reset_state(reset_partial_state=True)
    yield bench
    AcceleratorState._reset_state(reset_partial_state=True)


def lora(**settings):
    return LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, lora_alpha=1, **settings)


def with_lora():
    return dict(arguments=dict(peft_config=lora(modules_to_save=["lm_head"])))


def with_trained_adapter():
    return dict(policy=get_peft_model(tiny.model(), lora()), arguments=dict(ref_model=None))


def with_evaluation():
    return dict(arguments=dict(eval_dataset=tiny.pairs(8, seed=3)))


def with_tied_head_and_window():
    return dict(policy=tiny.model("mistral", sliding_window=7, tie_word_embeddings=True))


@pytest.mark.parametrize(
    ("method", "make", "settings"),
    [
        ("DPO", with_tied_head_and_window, dict(gradient_accumulation_steps=2, max_steps=5)),
        ("DPO", dict, dict(gradient_checkpointing=False, precompute_ref_log_probs=True)),
        ("DPO", dict, dict(gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": True})),
        ("DPO", with_lora, {}),
        ("DPO", with_trained_adapter, {}),
        (
            "DPO",
            with_evaluation,
            dict(eval_strategy="steps", eval_steps=2, sync_ref_model=True, ref_model_sync_steps=2),
        ),
        ("KTO", dict, {}),
        ("ORPO", dict, {}),
    ],
)
def test_graphs_give_the_unfused_run(bench, method, make, settings):
    bench.compare(method, dict(fused_cuda_graphs=True), make, **settings)


@pytest.mark.parametrize(("make", "reentrant"), [(with_tied_head_and_window, False), (with_lora, False), (dict, True)])
def test_compiled_layers_in_graphs_give_the_unfused_run(bench, make, reentrant):
    saving = dict(gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    bench.compare("DPO", EVERYTHING, make, **saving)


def test_resumed_run_with_graphs_goes_on_as_the_unbroken_one(bench):
    settings = dict(
        fused_cuda_graphs=True, save_strategy="steps", save_steps=2, sync_ref_model=True, ref_model_sync_steps=1
    )
    logs, grads = tiny.outcome(bench.trainer("DPO", "fused", **settings))
    resumed = bench.trainer("DPO", "fused", **settings)
    resumed_logs, resumed_grads = tiny.outcome(resumed, resume_from_checkpoint=str(bench.folder / "fused/checkpoint-2"))
    bench.assert_same((resumed_logs[:-1], resumed_grads), (logs[:-1], grads[2:]))


def most_graphs(trainer):
    counts = []

    class Count(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            counts.append(len(trainer._policy.graphs))

    trainer.add_callback(Count())
    trainer.train()
    return max(counts)


def test_number_of_graphs_is_bounded(bench, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 1)
    trainer = bench.trainer("DPO", "fused", fused_cuda_graphs=True, per_device_train_batch_size=3, max_steps=14)
    assert most_graphs(trainer) == 1


@pytest.mark.parametrize("short", [True, False])
def test_short_run_fills_its_batches_up_to_one_graph(bench, monkeypatch, short):
    monkeypatch.setattr(planner, "_MIN_STEPS_FOR_MANY_GRAPHS", 9 if short else 8)
    monkeypatch.setattr(packing, "_FILLER_SEGMENT", 50)
    rows = concatenate_datasets([tiny.pairs(2, longest=200), tiny.pairs(2)])
    settings = dict(rows=rows, per_device_train_batch_size=1, train_sampling_strategy="sequential")
    trainer = bench.trainer("DPO", "fused", **settings)
    assert (most_graphs(trainer) == 1) == short and (bench.replays == 14) == short
    bench.assert_same(*(tiny.outcome(bench.trainer("DPO", path, **settings)) for path in ("fused", "unfused")))


def test_auto_find_batch_size_can_shrink_a_short_runs_batches(bench, monkeypatch):
    monkeypatch.setattr(planner, "_MIN_STEPS_FOR_MANY_GRAPHS", 200)

    def small_device(module, inputs):
        if inputs[0].numel() > 128:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    trainer = bench.trainer("DPO", "fused", auto_find_batch_size=True)
    trainer.model.get_input_embeddings().register_forward_pre_hook(small_device)
    trainer.train()
    assert trainer.state.global_step == 8 and trainer.state.train_batch_size < 4 and trainer.plan.cuda_graphs


def test_auto_takes_graphs_for_ten_steps_of_a_small_models_fullest_batches(bench):
    def graphs_wanted(hidden_size):
        with torch.device("meta"):
            anatomy = Anatomy(tiny.model(hidden_size=hidden_size))
        run = planner.Run(torch.device("cuda" if bench.gpu else "cpu"), micro_steps=10, batch_tokens=[16 * 1024])
        return "cuda_graphs" not in planner.make_plan(planner.Request(), run, anatomy, Findings()).reasons

    assert graphs_wanted(896) and not graphs_wanted(4096)


def test_auto_waits_longer_to_compile_layers_that_the_kernels_cover(bench):
    def compiles(model, micro_steps):
        run = planner.Run(torch.device("cuda" if bench.gpu else "cpu"), micro_steps=micro_steps, batch_tokens=[2**20])
        return planner.make_plan(planner.Request(), run, Anatomy(model), Findings()).compile

    assert compiles(tiny.model(), 20_000) and not compiles(tiny.model(), 5_000)
    assert compiles(tiny.model("gemma"), 5_000) and compiles(get_peft_model(tiny.model(), lora()), 5_000)


def test_compiled_layers_keep_no_more_for_the_backward_pass_than_uncompiled_ones(bench):
    def saved_activations(compiled):
        trainer = bench.trainer("DPO", "fused", fused_compile=compiled, fused_cuda_graphs=False, max_steps=1)
        tensors = []

        def keep(tensor):
            tensors.append(tensor)
            return tensor

        trainer.train()
        batch = next(iter(trainer.get_train_dataloader()))
        with trainer._policy.micro_step(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            trainer._policy.score(trainer.model.train(), batch.inputs)
        tokens = batch.inputs.layout.row.input_ids.shape[1]
        # The rotary tables are shared by all layers, and narrower than a layer's keys.
        wide = (each for each in tensors if each.is_floating_point() and each.numel() > tokens * 16)
        return sum(
            {each.data_ptr(): each.numel() for each in wide if not isinstance(each, torch.nn.Parameter)}.values()
        )

    assert 0 < saved_activations(True) <= saved_activations(False)


def test_failed_capture_falls_back_with_a_warning(bench):
    trainer = bench.trainer("DPO", "fused", fused_cuda_graphs=True)
    trainer.model.model.norm.register_forward_hook(lambda module, inputs, output: output.sum().item() and None)
    with pytest.warns(UserWarning, match="without CUDA graphs: capturing failed"):
        actual = tiny.outcome(trainer)
    assert "capturing failed" in trainer.plan.reasons["cuda_graphs"]
    bench.assert_same(actual, tiny.outcome(bench.trainer("DPO", "unfused")))
    assert torch.randn(3, device=trainer.args.device).isfinite().all()


def test_failed_compile_falls_back_with_a_warning(bench, monkeypatch):
    def broken(graph, inputs):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(compiler, "COMPILE_OPTIONS", {"backend": broken})
    trainer = bench.trainer("DPO", "fused", fused_compile=True)
    with pytest.warns(UserWarning, match="without compiled layers: compiling failed"):
        actual = tiny.outcome(trainer)
    assert not trainer.plan.compile
    bench.assert_same(actual, tiny.outcome(bench.trainer("DPO", "unfused")))


def test_auto_spends_start_up_time_only_on_long_runs(bench):
    short, long = (bench.trainer("DPO", "fused", max_steps=steps).plan for steps in (4, 10**9))
    assert "too short" in short.reasons["cuda_graphs"] and "too short" in short.reasons["compile"]
    assert long.cuda_graphs and long.compile


@pytest.mark.parametrize(
    ("policy", "reason"),
    [(dict(kind="mixtral", num_local_experts=4), "routed by the data"), (dict(attention_dropout=0.1), "needs packing")],
)
def test_forcing_graphs_on_a_model_that_cannot_take_them_is_an_error(bench, policy, reason):
    with pytest.raises(ValueError, match=f"fused_cuda_graphs=True.*{reason}"):
        bench.trainer("DPO", "fused", tiny.model(**policy), fused_cuda_graphs=True)


@pytest.mark.gpu
@pytest.mark.parametrize("method", tiny.STOCK_HOMES)
@pytest.mark.parametrize("use_graphs", [False, True])
def test_no_host_sync_in_a_micro_step(method, use_graphs, tmp_path):
    class Watch(transformers.TrainerCallback):
        """From the end of one step to the next's optimizer: loading the batches, and both micro-steps."""

        def on_step_end(self, args, state, control, **kwargs):
            if 6 <= state.global_step < state.max_steps:
                torch.cuda.set_sync_debug_mode("error")

        def on_pre_optimizer_step(self, *args, **kwargs):
            torch.cuda.set_sync_debug_mode("default")

    AcceleratorState._reset_state(reset_partial_state=True)
    settings = dict(fused_cuda_graphs=use_graphs, gradient_accumulation_steps=2, logging_steps=100, max_steps=9)
    trainer = Bench(tmp_path, gpu=True).trainer(method, "fused", arguments=dict(callbacks=[Watch()]), **settings)
    try:
        with warnings.catch_warnings(action="ignore"):
            trainer.train()
    finally:
        torch.cuda.set_sync_debug_mode("default")
        AcceleratorState._reset_state(reset_partial_state=True)
    assert trainer.state.global_step == 9 and trainer.plan.cuda_graphs == use_graphs


@pytest.mark.parametrize("overrides", [{}, EVERYTHING], ids=["eager", "everything"])
def test_policy_ties_with_an_equal_reference(bench, overrides):
    settings = dict(arguments=dict(ref_model=None), learning_rate=0.0, **overrides)
    logs, _ = tiny.outcome(bench.trainer("DPO", "fused", **settings))
    assert {(entry["rewards/chosen"], entry["rewards/accuracies"]) for entry in logs[:-1]} == {(0, 0)}


@pytest.mark.parametrize("bench", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
class TestOnlyOnTheGpu:
    def test_liger_layer_kernels(self, bench, monkeypatch):
        pytest.importorskip("liger_kernel")
        modeling = import_module("transformers.models.qwen3.modeling_qwen3")
        for name, value in vars(modeling).copy().items():
            monkeypatch.setattr(modeling, name, value)  # Liger replaces some of these for good.
        bench.compare(
            "DPO", dict(fused_cuda_graphs=True), lambda: dict(policy=tiny.model("qwen3")), use_liger_kernel=True
        )

    def test_activation_offloading(self, bench):
        bench.compare("DPO", {}, activation_offloading=True)

    def test_fp16_with_its_loss_scaler(self, bench):
        # The scaler skips steps until the gradients fit, which the two paths may reach at different steps.
        settings = dict(bf16=False, fp16=True, learning_rate=0.0, max_steps=16)
        logs, grads = tiny.outcome(bench.trainer("DPO", "fused", fused_cuda_graphs=True, **settings))
        expected_logs, expected_grads = tiny.outcome(bench.trainer("DPO", "unfused", **settings))
        assert bench.replays > 4
        bench.assert_same((logs[-3:], grads[-2:]), (expected_logs[-3:], expected_grads[-2:]))
