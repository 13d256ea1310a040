"""Trains with CPO on the fused path. Takes TRL's flags, and a YAML file as --config.

python examples/train_cpo.py --output_dir out
python examples/train_cpo.py --output_dir out --model_name_or_path ./model --dataset_name rows.jsonl

Without a GPU, add --use_cpu --bf16 false.
"""

from pathlib import Path

from datasets import load_dataset
from trl import ModelConfig, ScriptArguments, TrlParser, get_peft_config, get_quantization_config

from trl_fused import CPOConfig, CPOTrainer, load_preferences


def main() -> None:
    parser = TrlParser((ScriptArguments, CPOConfig, ModelConfig))
    parser.set_defaults(
        model_name_or_path="Qwen/Qwen2-0.5B-Instruct",
        dataset_name="trl-lib/ultrafeedback_binarized",
        use_fused_loss=True,
    )
    script, args, model = parser.parse_args_and_config()

    if Path(script.dataset_name).exists():
        splits = {script.dataset_train_split: load_preferences(script.dataset_name)}
    else:
        splits = load_dataset(script.dataset_name, script.dataset_config, streaming=script.dataset_streaming)
    if args.eval_strategy != "no" and script.dataset_test_split not in splits:
        parser.exit(2, f"{script.dataset_name} has no split to evaluate on. `trl-fused cpo` holds rows out.\n")

    loading = {"revision": model.model_revision, "attn_implementation": model.attn_implementation, "dtype": model.dtype}
    loading |= {"quantization_config": get_quantization_config(model), "device_map": None}
    args.model_init_kwargs = loading | (args.model_init_kwargs or {})
    trainer = CPOTrainer(
        model.model_name_or_path,
        args=args,
        train_dataset=splits[script.dataset_train_split],
        eval_dataset=splits[script.dataset_test_split] if args.eval_strategy != "no" else None,
        peft_config=get_peft_config(model),
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main()
