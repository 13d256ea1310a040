"""CUDA graphs and compiled layers against the unfused run: emulated in fp32 on the CPU, and for real in bf16."""

import sys
import warnings
from functools import partial
from importlib import import_module
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
import transformers
from bench import EVERYTHING, Bench
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from trl_fused import DPOTrainer, Engine
from trl_fused.compat import devices
from trl_fused.compat.rehearsal import is_rehearsal
from trl_fused.engine import scorer
from trl_fused.kernels.attention import dispatch as attention_dispatch
from trl_fused.kernels.head import function as head_function
from trl_fused.kernels.layer import without_kernels
from trl_fused.model.anatomy import Anatomy
from trl_fused.plan import planner, rules
from trl_fused.plan.facts import Facts, Findings, SetUp, Workload
from trl_fused.plan.request import Request
from trl_fused.runtime.graphs import decoder as graphs
from trl_fused.runtime.graphs import head as head_graphs
from trl_fused.runtime.heads.tap import FusedHead
from trl_fused.runtime.layers import attention, batched, compiler
from trl_fused.runtime.layers import kernels as layer_kernels


def lora(**settings):
    return LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, lora_alpha=1, **settings)


def with_lora():
    return dict(arguments=dict(peft_config=lora(modules_to_save=["lm_head"])))


def with_trained_adapter():
    return dict(policy=get_peft_model(tiny.model(), lora()), arguments=dict(ref_model=None))


def with_evaluation():
    return dict(arguments=dict(eval_dataset=tiny.pairs(8, seed=3)))


def with_biased_head():
    return dict(policy=tiny.model("phi"))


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
        ("DPO", dict, dict(loss_type="aot", gradient_accumulation_steps=2, max_steps=5)),
        ("DPO", with_biased_head, dict(use_weighting=True)),
        ("KTO", dict, dict(gradient_accumulation_steps=2, max_steps=5)),
        ("ORPO", dict, {}),
        ("SFT", dict, dict(packing=True, max_length=96)),
        ("Reward", dict, dict(gradient_accumulation_steps=2, max_steps=5)),
        ("Reward", lambda: dict(arguments=dict(peft_config=lora(task_type="SEQ_CLS"))), {}),
    ],
)
def test_graphs_give_the_unfused_run(bench, method, make, settings):
    bench.compare(method, dict(fused_cuda_graphs=True), make, **settings)


@pytest.fixture
def without_our_kernels(bench, monkeypatch):
    for module in (attention_dispatch, head_function, layer_kernels):
        monkeypatch.setattr(module, "runs_triton", lambda device: False)
    monkeypatch.setattr(attention, "has_kernel", lambda query, value: False)
    monkeypatch.setattr(without_kernels, "suits", lambda device: True)
    if not bench.gpu:
        monkeypatch.setattr(batched, "can_attend_in_row", lambda *parts: True)


@pytest.mark.parametrize(
    ("make", "settings"), [(with_tied_head_and_window, {}), (with_lora, dict(fused_activation_mib=0.25))]
)
def test_graphs_without_our_kernels_give_the_unfused_run(bench, without_our_kernels, make, settings):
    trainer = bench.trainer("DPO", "fused", fused_cuda_graphs=True, **make(), **settings)
    own, calls = batched.attend_in_row, []
    # A `Mock` would keep its arguments, and with them the warm-up's gradient nodes, which belong to another stream.
    with mock.patch.object(batched, "attend_in_row", lambda *args: calls.append(1) or own(*args)):
        actual = tiny.outcome(trainer)
    assert trainer.plan.cuda_graphs and bench.replays > 4 and calls, trainer.plan
    bench.assert_same(actual, tiny.outcome(bench.trainer("DPO", "unfused", **make())))


def test_long_rows_get_no_graphs_without_our_kernels(bench, without_our_kernels, monkeypatch):
    monkeypatch.setattr(rules, "_MOST_UNDER_A_MASK", 32)
    assert "needs the attention kernel" in bench.trainer("DPO", "fused").plan.reasons["cuda_graphs"]


@pytest.mark.parametrize("trained", [True, False])
def test_graphs_over_a_head_in_several_slabs_give_the_unfused_run(bench, trained, monkeypatch):
    def make():
        adapter = {} if trained else dict(arguments=dict(peft_config=lora()))
        return dict(policy=tiny.model(vocab_size=2100, hidden_size=64, head_dim=16), **adapter)

    monkeypatch.setattr(scorer, "default_workspace", lambda trained_weights: 100_000)
    bench.compare("DPO", dict(fused_cuda_graphs=True), make, max_steps=5)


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


@pytest.mark.parametrize("compiled", [False, True])
def test_graphs_that_recompute_give_the_unfused_run(bench, compiled):
    fast = bench.trainer("DPO", "fused", fused_activation_mib=0.25, fused_cuda_graphs=True, fused_compile=compiled)
    assert "recomputes nothing" not in str(fast.plan)
    bench.assert_same(tiny.outcome(fast), tiny.outcome(bench.trainer("DPO", "unfused")))
    assert bench.replays > 4 and fast.plan.cuda_graphs and fast.plan.compile == compiled


def test_overridden_compute_loss_gets_graphs_too(bench):
    def build(path):
        trainer = bench.trainer("KTO", path, gradient_accumulation_steps=2, max_steps=5)
        compute = trainer.compute_loss
        trainer.compute_loss = lambda *args, **kwargs: 2 * compute(*args, **kwargs)
        return trainer

    fast = build("fused")
    bench.assert_same(tiny.outcome(fast), tiny.outcome(build("unfused")))
    assert bench.replays > 4 and not fast.plan.passes


@pytest.mark.parametrize("method", ["DPO", "KTO"])
def test_every_graph_is_captured_in_the_second_step(bench, method, monkeypatch):
    trainer, captures, capture = bench.trainer(method, "fused", max_steps=12), [], graphs.capture

    def noted(home, *args):
        captures.append((home, trainer.state.global_step))
        return capture(*args)

    for home in (graphs, head_graphs):
        monkeypatch.setattr(home, "capture", partial(noted, home))
    trainer.train()
    assert set(captures) == {(graphs, 1), (head_graphs, 1)} and bench.replays > 12


def steps_that_launch_the_head(trainer, monkeypatch):
    steps, score = [], FusedHead.score
    monkeypatch.setattr(FusedHead, "score", lambda *args: steps.append(trainer.state.global_step) or score(*args))
    return steps


@pytest.mark.parametrize("method", ["DPO", "KTO"])
def test_python_launches_no_head_after_the_second_step(bench, method, monkeypatch):
    trainer = bench.trainer(method, "fused", fused_cuda_graphs=True, max_steps=6)
    steps = steps_that_launch_the_head(trainer, monkeypatch)
    trainer.train()
    assert set(steps) == {0, 1} and trainer.state.global_step == 6


def test_pass_with_more_targets_than_tokens_runs_its_head_outside_the_graphs(bench, monkeypatch):
    """Sixteen answers share all but their last word, and each is scored whole."""
    answer = " ".join(["", *tiny.WORDS[:30]])
    rows = Dataset.from_list([dict(prompt="w1 w2", chosen=f"{answer} w3", rejected=f"{answer} w4")] * 8)
    settings = dict(rows=rows, per_device_train_batch_size=8, max_steps=4)
    fast = bench.trainer("DPO", "fused", fused_cuda_graphs=True, **settings)
    steps = steps_that_launch_the_head(fast, monkeypatch)
    actual = tiny.outcome(fast)
    assert bench.replays >= 3 and {2, 3} <= set(steps)
    bench.assert_same(actual, tiny.outcome(bench.trainer("DPO", "unfused", **settings)))


def plan_for(bench, model, **workload):
    set_up = SetUp(torch.device("cuda" if bench.gpu else "cpu"))
    return planner.make_plan(Facts(Request(), set_up, Workload(**workload), Anatomy(model), Findings("triton")))


def test_auto_takes_graphs_for_ten_steps_of_a_small_models_longest_pairs(bench):
    with torch.device("meta"):
        small, large = (tiny.model(hidden_size=size) for size in (896, 4096))
    assert plan_for(bench, small, steps=10, longest_example=16_384).cuda_graphs
    assert not plan_for(bench, large, steps=10, longest_example=16_384).cuda_graphs


def test_auto_compiles_only_what_the_kernels_do_not_cover(bench):
    def compiles(model, steps):
        return plan_for(bench, model, steps=steps, step_tokens=2**20).compile

    assert not compiles(tiny.model(), 10**6) and not compiles(get_peft_model(tiny.model(), lora()), 10**6)
    assert compiles(tiny.model("phi"), 5_000) and not compiles(tiny.model("phi"), 1_000)
    assert compiles(get_peft_model(tiny.model(), lora(use_dora=True)), 5_000)


def test_failed_capture_falls_back_with_a_warning(bench):
    def waits_in_later_steps(states):
        if trainer.state.global_step:
            states.sum().item()
        return own(states)

    trainer = bench.trainer("DPO", "fused", fused_cuda_graphs=True)
    own, trainer.model.model.norm.forward = trainer.model.model.norm.forward, waits_in_later_steps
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


def test_recomputing_run_goes_on_where_the_compiler_is_switched_off(bench):
    fast = bench.trainer("DPO", "fused", fused_activation_mib=0.25, fused_compile=True, max_steps=2)
    with torch.compiler.set_stance("force_eager"), pytest.warns(UserWarning, match="torch.compile is switched off"):
        actual = tiny.outcome(fast)
    bench.assert_same(actual, tiny.outcome(bench.trainer("DPO", "unfused", max_steps=2)))


def test_auto_spends_start_up_time_only_on_long_runs(bench):
    short, long = (bench.trainer("DPO", "fused", tiny.model("phi"), max_steps=steps).plan for steps in (4, 10**9))
    assert "too short" in short.reasons["cuda_graphs"] and "too short" in short.reasons["compile"]
    assert long.cuda_graphs and long.compile


def test_forcing_graphs_on_a_model_that_cannot_take_them_is_an_error(bench):
    with pytest.raises(ValueError, match="fused_cuda_graphs=True.*draws random numbers"):
        bench.trainer("DPO", "fused", tiny.model(attention_dropout=0.1), fused_cuda_graphs=True)


@pytest.mark.gpu
@pytest.mark.parametrize("method", tiny.METHODS)
@pytest.mark.parametrize("use_graphs", [False, True])
def test_no_host_sync_in_a_micro_step(method, use_graphs, tmp_path):
    class Watch(transformers.TrainerCallback):
        """From the end of one step to the next's optimizer: loading the batches, and both micro-steps."""

        def on_step_end(self, args, state, control, **kwargs):
            if 6 <= state.global_step < state.max_steps:
                torch.cuda.set_sync_debug_mode("error")

        def on_pre_optimizer_step(self, *args, **kwargs):
            torch.cuda.set_sync_debug_mode("default")

    tiny.reset_accelerate()
    settings = dict(fused_cuda_graphs=use_graphs, gradient_accumulation_steps=2, logging_steps=100, max_steps=9)
    # Rows that come again cost one wait a step, to make sure that the reference hasn't changed.
    settings["rows"] = tiny.rows_for(method, 80, longest=30)
    trainer = Bench(tmp_path, gpu=True).trainer(method, "fused", arguments=dict(callbacks=[Watch()]), **settings)
    try:
        with warnings.catch_warnings(action="ignore"):
            trainer.train()
    finally:
        torch.cuda.set_sync_debug_mode("default")
        tiny.reset_accelerate()
    assert trainer.state.global_step == 9 and trainer.plan.cuda_graphs == use_graphs


@pytest.mark.parametrize("overrides", [{}, EVERYTHING], ids=["eager", "everything"])
def test_policy_ties_with_an_equal_reference(bench, overrides):
    settings = dict(arguments=dict(ref_model=None), learning_rate=0.0, **overrides)
    settings["rows"] = tiny.pairs(32, longest=30)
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


def test_graphs_follow_a_reference_that_is_given_new_parameters(bench):
    def run(path, **overrides):
        class Assign(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                if state.global_step == 3:
                    weights = tiny.nudged(trainer.ref_model, seed=2, size=0.05).state_dict()
                    trainer.ref_model.load_state_dict(weights, assign=True)

        trainer = bench.trainer("DPO", path, max_steps=5, **overrides)
        trainer.add_callback(Assign())
        return tiny.outcome(trainer)

    bench.assert_same(run("fused", fused_cuda_graphs=True), run("unfused"))
    assert bench.replays > 4


def at_step(step, change):
    class Change(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if step is None or state.global_step == step:
                change(model)

    return Change()


def scale_adapters(model):
    for layer in model.modules():
        if isinstance(getattr(layer, "scaling", None), dict):
            layer.scaling["default"] *= 1.3


@pytest.mark.filterwarnings("ignore:Training goes on without CUDA graphs")
@pytest.mark.parametrize("forced", ["auto", True])
@pytest.mark.parametrize("step", [0, 4])
def test_hook_runs_in_every_pass(bench, step, forced):
    def run(path, **overrides):
        def hook(module, inputs, states):
            return states * (1 + 0.1 * trainer.state.global_step)

        trainer = bench.trainer("DPO", path, **overrides)
        trainer.add_callback(at_step(step, lambda model: model.model.layers[0].mlp.register_forward_hook(hook)))
        return tiny.outcome(trainer), trainer.plan

    actual, plan = run("fused", fused_cuda_graphs=forced)
    bench.assert_same(actual, run("unfused")[0])
    assert plan.packing and "hooks" in plan.reasons["cuda_graphs"] and bool(bench.replays) == (step > 0)


@pytest.mark.parametrize("make", [with_lora, with_trained_adapter])
@pytest.mark.parametrize("step", [4, None], ids=["once", "at every step"])
def test_graphs_follow_an_adapters_scale_without_another_check(bench, step, make, monkeypatch):
    def build(path):
        trainer = bench.trainer("DPO", path, **make())
        trainer.add_callback(at_step(step, scale_adapters))
        return trainer

    fast = build("fused")
    monkeypatch.setattr(scorer, "check", lambda *args, **kwargs: pytest.fail("checked again"))
    replays = []
    fast.add_callback(at_step(6, lambda model: replays.append(bench.replays)))
    bench.assert_same(tiny.outcome(fast), tiny.outcome(build("unfused")))
    assert (bench.replays > replays[0] > 0) if step else bench.replays == 0


@pytest.mark.parametrize("kind", [np.float32, torch.tensor])
def test_graphs_follow_scales_that_are_no_python_floats(bench, kind):
    def run(path):
        def set_scales(model):
            for layer in (each for each in model.modules() if isinstance(getattr(each, "scaling", None), dict)):
                layer.scaling["default"] = kind(1.0 + trainer.state.global_step)

        trainer = bench.trainer("DPO", path, max_steps=6, **with_lora())
        for step in (0, 4):
            trainer.add_callback(at_step(step, set_scales))
        return tiny.outcome(trainer)

    bench.assert_same(run("fused"), run("unfused"))


def test_override_that_switches_the_adapter_off_within_a_step_gets_no_stale_graph(bench):
    class Anchored(DPOTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            with torch.no_grad(), model.disable_adapter():
                base = self.concatenated_forward(model, inputs)["chosen_logps"]
            with torch.no_grad():
                adapted = self.concatenated_forward(model, inputs)["chosen_logps"]
            return (1 + (adapted - base).abs().mean().tanh()) * super().compute_loss(model, inputs, *args, **kwargs)

    def make():
        return dict(arguments=dict(peft_config=LoraConfig(r=4, init_lora_weights=False, target_modules="all-linear")))

    bench.compare("DPO", dict(fused_cuda_graphs=True), make, kind=Anchored, max_steps=6)


def test_engine_replays_graphs_in_a_loop_of_ones_own(bench):
    def run(**settings):
        model = tiny.model(hidden_size=64, head_dim=16).to("cuda" if bench.gpu else "cpu")
        engine, optimizer, steps = Engine(model, **settings), torch.optim.SGD(model.parameters(), 0.002), []
        for step in range(5):
            with torch.autocast(model.device.type, torch.bfloat16, enabled=bench.gpu):
                model.eval()
                engine.score(tiny.examples(seed=step))
                model.train()
                for part in range(2):
                    engine.forward_backward(tiny.examples(seed=10 * step + part), tiny.weighted_loss)
            steps.append({name: each.grad.to("cpu", copy=True) for name, each in model.named_parameters()})
            optimizer.step()
            optimizer.zero_grad()
        assert engine.plan.cuda_graphs == (not settings)
        return [], steps

    bench.assert_same(run(), run(use_fused_loss=False))
    assert bench.replays > 8


def run_with_own_gradients(bench, first_step, take, **settings):
    """From that step on, the loss is scaled by what `take` finds."""
    model = tiny.model(hidden_size=64, head_dim=16).to("cuda" if bench.gpu else "cpu")
    engine, steps = Engine(model, **settings), []

    def loss_fn(index, logps):
        loss = tiny.weighted_loss(index, logps)
        return loss if len(steps) < first_step else loss / (1 + take(loss, logps, model.model.norm.weight).norm())

    for step in range(4):
        with torch.autocast(model.device.type, torch.bfloat16, enabled=bench.gpu):
            engine.forward_backward(tiny.examples(seed=step), loss_fn)
        steps.append({name: each.grad.to("cpu", copy=True) for name, each in model.named_parameters()})
        model.zero_grad()
    return [], steps


def of_weight(loss, logps, weight):
    return torch.autograd.grad(loss, weight, retain_graph=True, materialize_grads=True)[0]


def of_edge(loss, logps, weight):
    return torch.autograd.grad(loss, torch.autograd.graph.get_gradient_edge(weight), retain_graph=True)[0]


def into_weight(loss, logps, weight):
    loss.backward(inputs=[weight], retain_graph=True)
    return loss.new_zeros(())


def of_logps(loss, logps, weight):
    return torch.autograd.grad(loss, logps[0], retain_graph=True)[0]


@pytest.mark.parametrize("take", [of_weight, of_edge, into_weight])
def test_loss_that_takes_gradients_of_weights_goes_without_graphs(bench, take):
    with pytest.warns(UserWarning, match="without CUDA graphs: a step took gradients"):
        actual = run_with_own_gradients(bench, 0, take)
    bench.assert_same(actual, run_with_own_gradients(bench, 0, take, use_fused_loss=False))


@pytest.mark.parametrize("take", [of_weight, of_edge, into_weight])
def test_gradients_of_weights_through_a_replayed_pass_are_refused(bench, take):
    with pytest.raises(RuntimeError, match="hide the weights.*fused_cuda_graphs=False"):
        run_with_own_gradients(bench, 2, take)


@pytest.mark.filterwarnings("ignore:Training goes on without CUDA graphs")
def test_trainer_whose_loss_takes_gradients_of_weights_gives_the_unfused_run(bench):
    class Normalized(DPOTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            loss = super().compute_loss(model, inputs, *args, **kwargs)
            return loss / (0.1 + 100 * of_weight(loss, None, self.model.model.norm.weight).norm())

    build = partial(bench.trainer, "DPO", kind=Normalized, gradient_accumulation_steps=2, max_steps=5)
    fused = build("fused", fused_cuda_graphs=True)
    bench.assert_same(tiny.outcome(fused), tiny.outcome(build("unfused")))
    assert "took gradients" in fused.plan.reasons["cuda_graphs"]


def test_loss_that_takes_gradients_of_log_probs_keeps_its_graphs(bench):
    run = partial(run_with_own_gradients, bench, 0, of_logps)
    bench.assert_same(run(), run(use_fused_loss=False))
    assert bench.replays > 2


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [False, True])
def test_every_kernel_of_a_run_is_compiled_in_the_rehearsal(lora, tmp_path, monkeypatch):
    import triton

    met = []
    assert devices.runs_triton(torch.device("cuda", 0))
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda fn, **_: met.append((fn.name, is_rehearsal())))
    for module in [each for name, each in sys.modules.items() if name.startswith("trl_fused.kernels.")]:
        for kernel in (each for each in vars(module).values() if isinstance(each, triton.JITFunction)):
            kernel.device_caches.clear()
    policy = tiny.model(hidden_size=192, intermediate_size=416, num_attention_heads=2, head_dim=32)
    arguments = dict(peft_config=LoraConfig(r=8, target_modules="all-linear")) if lora else None
    settings = dict(use_cpu=False, bf16=True, optim="adamw_torch_fused", max_steps=6)
    tiny.reset_accelerate()
    tiny.trainer("DPO", "fused", tmp_path, policy.bfloat16(), None, arguments, **settings).train()
    tiny.reset_accelerate()
    assert len(met) > 8 and [name for name, rehearsed in met if not rehearsed] == [], met
