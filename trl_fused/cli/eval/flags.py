"""The flags of `trl-fused eval`."""

from dataclasses import dataclass, field
from typing import Any

import trl

from trl_fused.cli.flags import RelatedModels, flag, parse_flags
from trl_fused.cli.source import FileArguments


@dataclass
class EvalArguments(RelatedModels):
    dataset_name: str | None = flag(None, "A file, a folder or a data set on the hub.")
    dataset_config: str | None = flag(None, "The configuration of a data set on the hub.")
    split: str | None = flag(None, "By default test, validation or train, whichever the data has first.")
    output_dir: str = flag("trl-fused-eval", "Gets eval.json, rows.jsonl and eval.png.")
    by: list[str] = field(default_factory=list, metadata={"help": "Also give the figures for these columns' values."})
    show: int = flag(3, "How many of the rows that the model gets most wrong to print.")
    max_length: int | None = flag(None, "Cut a prompt and its answer to this. By default the run's, or 1024.")
    truncation_mode: str | None = flag(None, "keep_start or keep_end. By default the run's, or keep_start.")
    use_fused_loss: bool = flag(True, "False takes the model's own forward pass and full logits.")
    bf16: bool = flag(True, "Compute in bfloat16 where that is safe, as training does.")
    use_cpu: bool = flag(False, "Pass over the accelerator.")
    trust_remote_code: bool = flag(False, "Let the models run their own code.")


@dataclass(frozen=True)
class Evaluation:
    args: Any  # EvalArguments
    model: Any  # trl.ModelConfig
    files: FileArguments
    others: list[str]  # flags that only a launcher might know


def parse_evaluation(flags: list[str]) -> Evaluation:
    job = Evaluation(*parse_flags("eval", (EvalArguments, trl.ModelConfig, FileArguments), flags))
    if job.args.dataset_name is None or job.files.eval_dataset_name is not None:
        raise ValueError("Name the rows to score with --dataset_name: a file, a folder or a data set on the hub.")
    if job.args.show < 0:
        raise ValueError(f"--show is {job.args.show}. Pass a number of rows.")
    defaults = vars(trl.ModelConfig())
    for name, value in vars(job.model).items():
        if value != defaults[name] and any(word in name for word in ("peft", "lora", "dora")):
            raise ValueError(f"eval takes an adapter as it was saved. Leave out --{name}.")
    return job
