"""Two CPU processes on loopback give the one-process update and metrics."""

import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from trainers import processes, sharding

from trl_fused.compat.sharding import overflow_found_at_once

pytestmark = pytest.mark.xdist_group("distributed")
FSDP2 = ("fsdp2", "fsdp2 in lockstep")
ZERO = ("zero1", "zero2", "zero2 in lockstep", "zero3", "zero3 in lockstep")
LAUNCHES = dict.fromkeys(("ddp", *FSDP2), ("ddp", *FSDP2)) | dict.fromkeys(ZERO, ZERO)
IN_LOCKSTEP = [each for each in LAUNCHES if "lockstep" in each]
PROOF = {"ddp": "DistributedDataParallel", "fsdp2": "DTensor", "zero3": "partitioned"}


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    @cache
    def launch(engines):
        folder = tmp_path_factory.mktemp("launch")
        paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        settings = dict(GLOO_SOCKET_IFNAME="lo", PYTHONPATH=paths)
        settings |= {} if "gpu" in engines else dict(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command += ["--nproc-per-node=2", processes.__file__, str(folder), *engines]
        run = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600)
        return torch.load(folder / "results.pt") if run.returncode == 0 else run.stdout[-300:] + run.stderr[-6000:]

    def results(engine):
        if engine in ZERO and not find_spec("deepspeed"):
            pytest.skip("DeepSpeed is not installed")
        found = launch(LAUNCHES.get(engine, (engine,)))
        assert isinstance(found, dict), found
        return found

    return results


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return cache(lambda name: processes.train(name, tmp_path_factory.mktemp("alone"), "none"))


@pytest.mark.parametrize(
    ("engine", "name"), [(each, name) for each in LAUNCHES for name in processes.scenarios_of(each)]
)
def test_two_processes_equal_one(engine, name, launched, alone):
    result, expected = launched(engine)[engine, name], alone(name)
    assert PROOF.get(engine.split()[0], "DeepSpeedEngine") in result["kinds"]
    gathered = engine not in ("ddp", *IN_LOCKSTEP) and "unfused" not in name
    gathered &= (engine, name) != ("zero3", "dpo, experts")  # They are among DeepSpeed's leaf modules.
    assert any("gathered once" in note for note in result["notes"]) == gathered
    assert result["packing"] == expected["packing"]
    for entry, expected_entry in zip(result["logs"], expected["logs"], strict=True):
        assert entry == pytest.approx(expected_entry, rel=1e-4, abs=1e-4)
    torch.testing.assert_close(result["weights"], expected["weights"], rtol=0, atol=1e-6)
    # Gathering saves a tied weight twice.
    torch.testing.assert_close(
        {name: result["saved"][name] for name in expected["saved"]}, expected["saved"], rtol=0, atol=1e-6
    )
    assert result["checks"] <= (0 if engine == "ddp" else 2)  # once for each sharded model
    if "uneven rows" in name:
        assert max(result["tokens"]) < 1.2 * min(result["tokens"])  # As they are loaded, the first has far more.
    if "uneven passes" in name:
        assert (result["passes"][0] > result["passes"][1]) == (engine not in IN_LOCKSTEP)


@pytest.mark.parametrize("engine", ["ddp", *FSDP2])
def test_engine_averages_over_processes_with_unequal_examples(engine, launched):
    (grads, sums, reductions, packing), model = launched(engine)[engine, "engine"], tiny.model()
    logps = [tiny.own_logps(model, example) for example in tiny.examples()]
    sum((1 if index < 5 else 0.5) * tiny.weighted_loss(0, each) for index, each in enumerate(logps)).backward()
    torch.testing.assert_close(grads, {name: each.grad for name, each in model.named_parameters()}, rtol=0, atol=1e-5)
    assert sums == pytest.approx([sum(part.sum().item() for part in each) for each in logps], abs=1e-4)
    assert packing and reductions == (2 if engine == "ddp" else 0)


def test_reference_log_probs_reach_the_process_that_meets_their_row_next(launched):
    assert sorted(launched("ddp")["reference calls"]) == [0, 0, 1, 1]


@pytest.mark.parametrize("engine", LAUNCHES)
def test_base_of_an_adapter_runs_only_in_the_first_epoch(engine, launched):
    assert sorted(launched(engine)[engine, "reference calls"]) == [0, 0, 1, 1]


@pytest.mark.parametrize("engine", ["ddp", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_graphs_and_compiled_layers_under_ddp_give_the_unfused_run(engine, launched):
    runs, replays = launched(engine)["graphs"]
    assert replays[0] != replays[1] and min(replays) > 8
    for name in ("graphs", "compiled"):
        (tiny.assert_close_in_bf16 if engine == "gpu" else tiny.assert_same_run)(runs[name], runs["unfused"])


def test_fsdp2_was_tried_with_the_head_as_a_unit_of_its_own(launched):
    assert "FSDPLinear" in launched("fsdp2")["fsdp2", "kto"]["kinds"]


def test_every_process_takes_the_plan_of_the_one_that_objects(launched):
    assert launched("ddp")["obstacle"] == (2, False)


@pytest.mark.parametrize("engine", FSDP2)
def test_fsdp2_in_bf16_stays_fused(engine, launched):
    runs, output_dtype = launched(engine)[engine, "mixed precision"]
    assert output_dtype == "torch.bfloat16" and runs["fused"][1]
    for entry, expected in zip(runs["fused"][0][:-1], runs["unfused"][0][:-1], strict=True):
        for key in ("loss", "grad_norm", "logps/chosen"):
            assert entry[key] == pytest.approx(expected[key], rel=0.02)


def assert_close_in_half_precision(logs):
    for entry, expected in zip(logs["fused"], logs["unfused"], strict=True):
        assert entry == pytest.approx(expected, rel=0.02) and entry["grad_norm"] > 0


@pytest.mark.parametrize("engine", ["zero2", "zero3"])
def test_gathered_zero_in_fp16_and_bf16_gives_the_unfused_run(engine, launched):
    assert_close_in_half_precision(launched(engine)[engine, "half precision"])


@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
def test_sharded_qlora_keeps_small_updates_and_remembers_its_reference(engine, launched):
    pytest.importorskip("bitsandbytes")
    logs, reference_calls, dtypes, refusal = launched(engine)[engine, "qlora"]
    assert_close_in_half_precision(logs)
    # DeepSpeed has float32 values of its own.
    assert reference_calls == 2 and dtypes == {"torch.float32" if engine == "fsdp2" else "torch.bfloat16"}
    assert "stored as torch.float16" in refusal and "Set bnb_4bit_quant_storage to bfloat16" in refusal


def test_leaf_modules_whose_gradients_deepspeed_would_drop_are_refused(launched):
    for message in launched("zero3")["zero3", "leaf modules"]:
        assert "would drop the gradient" in message and "leaf module of LlamaForCausalLM" in message


def test_sharding_frees_the_whole_weights(launched):
    assert launched("fsdp2")["fsdp2", "whole weights left"] == 0


def test_model_that_was_sharded_in_half_precision_is_refused(launched):
    assert "before the trainer got it. Load the model in float32" in launched("fsdp2")["fsdp2", "half-precision shards"]


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("engine", FSDP2 + ZERO)
def test_no_more_bytes_are_gathered_or_reduced_than_by_stock(engine, accumulation, launched):
    results = launched(engine)
    ours, stock = (
        results[engine, "traffic", "fused", accumulation],
        results[engine.split()[0], "traffic", "stock", accumulation],
    )
    assert all(0 < ours[kind] <= stock[kind] for kind in ("gathered", "reduced")), (ours, stock)
    if engine not in IN_LOCKSTEP:
        assert [ours["gathered"], ours["reduced"]] == pytest.approx([ours["weights"]] * 2, rel=0.05)


@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
def test_a_step_with_room_gathers_only_the_adapters(engine, launched):
    adapters = get_peft_model(tiny.model(), LoraConfig(r=8)).get_nb_trainable_parameters()[0]
    assert launched(engine)[engine, "LoRA's traffic", "fused"]["gathered"] == 4 * adapters


def test_models_that_zero3_loads_take_new_tokens_and_a_new_reward_head(launched):
    trained, margins = launched("zero3")["zero3", "by name"]
    assert any("score" in name for name in trained) and margins == pytest.approx([0, 0], abs=1e-6)


def test_frozen_weights_are_gathered_no_more_often_than_by_stock(launched):
    engine = "fsdp2 in lockstep"
    ours, stock = (launched(engine)[engine, "LoRA's traffic", path] for path in ("fused", "stock"))
    assert 0 < ours["gathered"] <= stock["gathered"]


@pytest.mark.parametrize("engine", IN_LOCKSTEP)
def test_a_pass_in_lockstep_exchanges_no_objects(engine, launched):
    one, many = (launched(engine)[engine, *key] for key in (("traffic", "fused", 1), ["traffic in small passes"]))
    assert many["reduced"] > 2 * one["reduced"] and 0 < many["objects"] <= one["objects"]


@pytest.mark.parametrize("engine", IN_LOCKSTEP)
def test_all_processes_recompute_the_same_layers_and_never_fewer(engine, launched):
    first, second = launched(engine)[engine, "recomputed"]
    assert first == second == sorted(first) and first[0] < first[-1]


@pytest.mark.parametrize(("engine", "lora"), [("fsdp2", False), ("fsdp2", True), ("zero2", True), ("zero3", True)])
def test_gathered_weights_give_the_unfused_run_with_graphs_edits_and_a_lack_of_memory(engine, lora, launched):
    runs, replaying_steps, failures = launched(engine)[engine, "eventful", lora]
    assert replaying_steps == [1, 2, 3, 4, 5] and failures == 1
    for entry, expected in zip(runs["fused"][0], runs["unfused"][0], strict=True):
        assert entry == pytest.approx(expected, rel=1e-4, abs=1e-4)
    torch.testing.assert_close(runs["fused"][1], runs["unfused"][1], rtol=0, atol=1e-6)


@pytest.mark.parametrize("engine", ["fsdp2", "zero2", "zero3"])
def test_weights_stay_sharded_if_one_process_has_no_room(engine, launched):
    notes = launched(engine)[engine, "little memory"]
    assert "too much memory" in notes[5] and "gathered once" in notes[500]


@pytest.mark.parametrize("engine", ["fsdp2", "zero2", "zero3"])
def test_weights_that_only_one_process_reaches_train_as_on_one_process(engine, launched, tmp_path):
    runs = launched(engine)[engine, "uneven use"]
    for run, expected in zip(runs, sharding.uneven_use_of_weights("none", tmp_path), strict=True):
        assert run[0] == [pytest.approx(entry, rel=1e-4, abs=1e-4) for entry in expected[0]]
        torch.testing.assert_close(run[1], expected[1], rtol=0, atol=1e-6)
    assert (runs[1][1]["model.embed_tokens.rare"] != 0.1).all()


def test_dynamo_on_several_processes_is_refused(launched):
    assert "--dynamo_backend no" in launched("ddp")["dynamo"]


def test_several_processes_go_on_at_the_next_row_with_another_batch_size(launched):
    unbroken, resumed = launched("ddp")["other batches"]
    assert unbroken == resumed and len(set(resumed)) == 12


def test_dispatching_batches_to_several_processes_is_refused(launched):
    assert "Leave it out of accelerator_config" in launched("ddp")["dispatching"]


@pytest.mark.parametrize("worst", [3.0, torch.inf, torch.nan])
def test_overflow_is_found_as_deepspeed_finds_it(worst):
    zero = pytest.importorskip("deepspeed.runtime.zero.stage_1_and_2").DeepSpeedZeroOptimizer
    optimizer = object.__new__(zero)
    grads = {0: [torch.ones(3).half(), None], 1: [torch.tensor([6e4, 6e4, worst]).half()]}
    vars(optimizer).update(averaged_gradients=grads, bit16_groups=[[], []])
    ((_, name, ours),) = overflow_found_at_once(optimizer)
    assert ours().tolist() == getattr(optimizer, name)().tolist() == [worst != 3.0]
