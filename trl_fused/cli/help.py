"""The help that is shown without loading TRL."""

USAGE = """\
usage: trl-fused COMMAND [flags]

  demo                    Train a small model for a few steps, unfused and fused, and compare the runs.
  check FILE              Report what training would make of a data file. Loads no weights.
  compare METHOD [flags]  Train unfused and fused from one seed, and say whether the metrics agree.
  dpo | kto | cpo | orpo  Train. Takes the flags and YAML files of `trl dpo` and `trl kto`.
  eval                    Say whether a model got better, and on which rows it is wrong.
  merge ADAPTER           Write an adapter and its base as one plain model.

`trl-fused COMMAND --help` lists a command's flags, and `trl-fused --version` the versions in use.
"""

_TRAINING = """\
usage: trl-fused {command} --model_name_or_path MODEL --dataset_name DATA --output_dir DIR [flags]

Trains with {method} on {rows}.

  --model_name_or_path MODEL        A folder or a name on the hub: a model, or an adapter to train further.
{reference}\
  --dataset_name DATA               A file, a folder or a name on the hub. `trl-fused check` shows how it is read.
  --output_dir DIR                  Gets the model, checkpoints and a plot of the curves.
  --config FILE                     Read flags from a YAML file.

  --learning_rate X                 Adapters need about ten times as much as whole models.
  --beta X                          {beta}
  --num_train_epochs N              Or give --max_steps.
  --per_device_train_batch_size N   With --gradient_accumulation_steps, the rows of a step.
  --max_length N                    A prompt and its answer are cut to this many tokens.
  --use_peft                        Train a LoRA adapter of rank --lora_r. Add --load_in_4bit for QLoRA.

  --do_eval                         Evaluate at the end. --eval_strategy steps also does so on the way.
  --test_split_size X               The share or the number of rows to hold out, if the data has no test split.
  --resume_from_checkpoint PATH     Or `true`, for the last whole checkpoint in the output folder.
  --overwrite_output_dir            Replace the run that the output folder holds.
  --use_fused_loss false            Take the model's own forward pass and full logits.
  --nproc_per_node N                Start N processes. Other flags of torchrun or accelerate work too.

--help-all lists every flag, with its default.
"""

_EVAL = """\
usage: trl-fused eval --model_name_or_path MODEL --dataset_name DATA [flags]

Scores pairs or labelled rows, and says whether the model got better and where it is wrong.

  --model_name_or_path MODEL        A folder or a name on the hub: a model or an adapter.
  --ref_model_name_or_path MODEL    The model to compare with. Default: an adapter's base, or the run's reference.
  --dataset_name DATA               A file, a folder or a name on the hub, best with prompts that training never saw.
  --split NAME                      Default: test, validation or train, whichever the data has first.
  --output_dir DIR                  Gets eval.json, rows.jsonl and eval.png.

  --by COLUMN ...                   Also give the figures for each value of these columns.
  --keep_columns COLUMN ...         Further columns of yours for rows.jsonl.
  --show N                          Print the N rows that the model gets most wrong.
  --max_length N                    A prompt and its answer are cut to this many tokens. Default: as in the run.
  --dtype TYPE                      The precision of the weights. --load_in_4bit quantizes them.
  --nproc_per_node N                Start N processes. Other flags of torchrun or accelerate work too.

--help-all lists every flag, with its default.
"""

_REFERENCE = "  --ref_model_name_or_path MODEL    The reference, if it isn't the model as it starts.\n"
_BETAS = {"cpo": "The scale of the margin between the answers.", "orpo": "The weight of the odds ratio's term."}


def short_help(command: str) -> str:
    if command == "eval":
        return _EVAL
    return _TRAINING.format(
        command=command,
        method=command.upper(),
        rows="labelled rows or on pairs" if command == "kto" else "pairs of a chosen and a rejected answer",
        reference="" if command in _BETAS else _REFERENCE,
        beta=_BETAS.get(command, "Higher keeps the model nearer to its reference."),
    )
