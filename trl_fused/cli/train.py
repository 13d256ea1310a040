"""`trl-fused dpo`, `kto`, `cpo` and `orpo`."""

from pathlib import Path

from trl_fused.cli.flags import Job, parse_job, say
from trl_fused.cli.job import build_trainer
from trl_fused.cli.launch import launch, launcher_for
from trl_fused.cli.recorder import Recorder

_SIGNS_OF_A_RUN = ("config.json", "adapter_config.json", "trainer_state.json", "checkpoint-*")


def main(method: str, flags: list[str]) -> int:
    job = parse_job(method, flags)
    args, launcher = job.training, launcher_for(job)
    resume = {"true": True, "false": None}.get(str(args.resume_from_checkpoint).lower(), args.resume_from_checkpoint)
    if not resume:
        _refuse_to_overwrite(job)
    if launcher is not None:
        return launch(launcher, job, flags)

    trainer = build_trainer(job)
    trainer.train(resume_from_checkpoint=resume)
    if args.do_eval and args.eval_strategy == "no":
        trainer.evaluate()
    trainer.save_model(args.output_dir)
    if args.should_save:
        Recorder().record(trainer).save(Path(args.output_dir))
    say(job, f"Saved the model to {args.output_dir}.")
    if args.push_to_hub:
        trainer.push_to_hub(dataset_name=job.script.dataset_name)
    trainer.accelerator.end_training()
    return 0


def _refuse_to_overwrite(job: Job) -> None:
    folder = Path(job.training.output_dir)
    if not job.command.overwrite_output_dir and any(any(folder.glob(sign)) for sign in _SIGNS_OF_A_RUN):
        raise ValueError(
            f"{folder} already holds a run. Choose another --output_dir, go on from its last checkpoint with "
            "--resume_from_checkpoint true, or pass --overwrite_output_dir."
        )
