"""The training commands, `compare` and the examples, on a tiny model in a folder."""

import json
import math
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers

from trl_fused import load_preferences
from trl_fused.cli import compare, contestant, demo
from trl_fused.cli.flags import parse_job
from trl_fused.cli.launch import launcher_for
from trl_fused.cli.main import main
from trl_fused.cli.record import Record

ROOT = Path(__file__).parents[2]
QUICK = (
    "--use_cpu --bf16 false --max_steps 2 --per_device_train_batch_size 2 --logging_steps 1 --report_to none".split()
)


@pytest.fixture
def flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.model().save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    tiny.pairs().to_json("rows.jsonl")
    return ["--model_name_or_path", "model", "--dataset_name", "rows.jsonl", "--learning_rate", "0.01", *QUICK]


def logs(folder):
    return Record.load(Path(folder)).logs


@pytest.mark.parametrize("method", ["dpo", "kto", "cpo", "orpo"])
def test_command_and_example_train_the_same_run_and_save_a_plain_model(method, flags, monkeypatch, capsys):
    assert main([method, *flags, "--output_dir", "command"]) == 0
    assert "packing on" in Record.load(Path("command")).plan
    trained = transformers.AutoModelForCausalLM.from_pretrained("command")
    assert not torch.equal(trained.lm_head.weight, tiny.model().lm_head.weight)

    monkeypatch.setattr(sys, "argv", ["example", *flags, "--output_dir", "example", "--use_fused_loss", "false"])
    runpy.run_path(str(ROOT / "examples" / f"train_{method}.py"), run_name="__main__")
    assert main(["compare", "--runs", "command", "example"]) == 0
    assert "SAME" in capsys.readouterr().out


def test_yaml_file_with_peft_and_held_out_rows(flags, capsys):
    Path("run.yaml").write_text("use_peft: true\nlora_r: 4\neval_strategy: steps\neval_steps: 2\noutput_dir: out\n")
    assert main(["dpo", "--config", "run.yaml", *flags]) == 0
    assert "2 of its 12 rows, which are held out" in capsys.readouterr().err
    assert json.loads(Path("out/adapter_config.json").read_text())["r"] == 4
    assert any("eval_loss" in entry for entry in logs("out"))


def test_finished_run_is_not_overwritten_unasked_and_can_be_resumed(flags, capsys):
    command = ["dpo", *flags, "--output_dir", "out"]
    assert main(command) == 0 and main(command) == 2
    assert "already holds a run" in capsys.readouterr().err
    first = logs("out")
    assert main([*command, "--resume_from_checkpoint", "true", "--max_steps", "3", "--seed", "1"]) == 0
    assert logs("out")[:2] == first[:2] and logs("out")[2]["step"] == 3
    assert main([*command, "--overwrite_output_dir"]) == 0


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--dataset_name", "absent.jsonl"], "absent.jsonl"),
        (["--model_name_or_path", "./absent"], "The model ./absent can't be loaded"),
        (["--learning_rat3", "1"], "Unknown flag --learning_rat3"),
        (["--max_steps", "many"], "invalid int value"),
        (["--config", "absent.yaml"], "absent.yaml"),
        (["--loss_type", "best"], "loss_type"),
    ],
)
def test_a_mistake_gets_one_message(extra, message, flags, capsys):
    capsys.readouterr()
    assert main(["dpo", *flags, *extra]) == 2
    said = capsys.readouterr().err.strip().splitlines()[-1]
    assert said.startswith("trl-fused: ") and message in said


def test_launcher_flags_pick_the_launcher(flags):
    assert launcher_for(parse_job("dpo", flags)) is None
    assert launcher_for(parse_job("dpo", [*flags, "--nproc_per_node", "2"]))[0] == "torch.distributed.run"
    assert launcher_for(parse_job("dpo", [*flags, "--num_processes", "2"]))[0] == "accelerate.commands.launch"


def test_command_starts_two_processes(flags, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = ["--nproc_per_node", "2", "--standalone", "--local_addr", "127.0.0.1"]
    assert main(["dpo", *flags, "--output_dir", "out", *launcher]) == 0
    assert logs("out")[0]["epoch"] == pytest.approx(4 / 12)


def test_compare_runs_all_three_and_writes_its_report(flags, capsys):
    assert main(["compare", "dpo", *flags, "--stock", "--fused_packing", "true"]) == 0
    report = json.loads(Path("trl-fused-compare/comparison.json").read_text())
    assert report["verdict"] == "same" and all(gap["agrees"] for gap in report["differences"]["stock"])
    plans = [report["runs"][name]["plan"] for name in ("unfused", "fused", "stock")]
    assert plans[0].startswith("unfused") and plans[1].startswith("fused head") and plans[2] is None
    assert Path("trl-fused-compare/comparison.png").read_bytes().startswith(b"\x89PNG")
    assert "peak memory" in capsys.readouterr().out


def test_verdict_fails_when_the_runs_differ(flags, capsys):
    for folder, beta in (("a", "0.1"), ("b", "0.11")):
        assert main(["dpo", *flags, "--output_dir", folder, "--beta", beta]) == 0
    assert main(["compare", "--runs", "a", "b"]) == 1
    assert "DIFFERENT" in capsys.readouterr().out


@pytest.mark.parametrize(
    "other", [[{"step": 1, "loss": math.nan}, {"step": 2, "loss": 0.5}], [{"step": 1, "loss": 0.7}]]
)
def test_nan_or_a_missing_step_is_a_difference(other, tmp_path):
    Record([{"step": 1, "loss": 0.7}, {"step": 2, "loss": 0.5}], "half").save(tmp_path / "a")
    Record(other, "half").save(tmp_path / "b")
    assert main(["compare", "--runs", str(tmp_path / "a"), str(tmp_path / "b"), "--output_dir", str(tmp_path)]) == 1


def test_fused_run_is_reported_when_the_unfused_one_is_out_of_memory(flags, monkeypatch, capsys):
    def out_of_memory(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("trl_fused.runtime.scorer.score_output", out_of_memory)
    monkeypatch.setattr(
        compare, "_run", lambda variant, folder, flags: contestant.main(variant, folder, flags[0], flags[1:])
    )
    assert main(["compare", "dpo", *flags]) == 1
    shown = capsys.readouterr().out
    assert "The unfused run ran out of memory" in shown and "rewards/margins" in shown and "NOT COMPARED" in shown


def test_demo_is_compare_on_the_packaged_sample(monkeypatch):
    monkeypatch.setattr(compare, "main", lambda argv: parse_job(argv[0], argv[1:]))
    job = demo.main(["--max_steps", "7", "--output_dir", "unused"])
    assert job.training.max_steps == 7 and len(load_preferences(job.script.dataset_name)) == 12


def test_help_imports_nothing_heavy(tmp_path):
    code = "import sys; from trl_fused.cli.main import main; main(['--help']); print('torch' in sys.modules)"
    shown = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True).stdout
    assert shown.startswith("usage: trl-fused") and shown.endswith("False\n")


@pytest.mark.parametrize("name", ["dpo_en_demo.json", "dpo_zh_demo.json", "kto_en_demo.json"])
def test_public_demo_files_train(name, public_data, flags):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained("chat")
    tiny.model(vocab_size=len(tokenizer)).save_pretrained("chat")
    source = ["--model_name_or_path", "chat", "--dataset_name", str(public_data / name), "--max_length", "200"]
    assert main([name[:3], *flags, *source, "--output_dir", "out"]) == 0
    assert 0 < logs("out")[1]["grad_norm"] < math.inf


def test_custom_loop_lowers_its_loss(flags, capsys):
    example = runpy.run_path(str(ROOT / "examples" / "custom_loop.py"))
    example["PAIRS"][:] = [(" w1 w2", " w3", " w4 w5")]
    example["main"]("model")
    losses = [float(line.split()[3].rstrip(",")) for line in capsys.readouterr().out.splitlines()]
    assert losses[0] == 0.6931 and losses[-1] < losses[0]
