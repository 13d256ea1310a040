"""`trl-fused demo`: a preset of `compare`."""

import tempfile
from pathlib import Path

from trl_fused.cli import compare

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Written and labelled by a language model for this package.
_SAMPLE = Path(__file__).with_name("sample.jsonl")
_PRESET = ["--max_steps", "4", "--per_device_train_batch_size", "3", "--learning_rate", "2e-6"]


def main(flags: list[str]) -> int:
    if {"-h", "--help"} & set(flags):
        print(f"usage: trl-fused demo [flags]\n\nRuns `trl-fused compare dpo` with {_MODEL} on a small sample.")
        print("Further flags go to that command, and override the preset.")
        return 0
    folder = [] if "--output_dir" in flags else ["--output_dir", tempfile.mkdtemp(prefix="trl-fused-demo-")]
    return compare.main(
        ["dpo", "--model_name_or_path", _MODEL, "--dataset_name", str(_SAMPLE), *_PRESET, *folder, *flags]
    )
