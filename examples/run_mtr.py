"""Train EHRBert to forecast risk factors (multi-target regression), on a CPU, a GPU or several.

    accelerate launch examples/run_mtr.py
    accelerate launch examples/run_mtr.py --data omop_export/ --model_name_or_path pretrained --output_dir forecaster

Every option of `TrainingArguments` works, and defaults to the preset's. The output folder is a checkpoint for
`ehrbert predict`, with the errors on held-out people in metrics.csv and report.html.
"""

from ehrbert import EHRBertTrainer
from ehrbert.commands.scripts import open_script


def main() -> None:
    # The main process reads the data, fits the processor and encodes the windows. Every rank gets the result.
    with open_script("mtr") as script:
        task = script.task
        stage = task.recipe.finetuning
        data = task.finetuning_data()
        training_args = script.training_arguments(stage, examples=len(data["train_dataset"]))

        # Unlike the stock Trainer, this one keeps the masked loss exact under accumulation and across ranks.
        trainer = EHRBertTrainer(
            model=task.finetuning_model(),  # with the weights of --model_name_or_path, if there is one
            args=training_args,
            train_dataset=data["train_dataset"],
            eval_dataset=data["eval_dataset"],
            data_collator=data["data_collator"],
            patience=stage.patience,
            snapshots=script.snapshots(training_args),  # if it is cut short, the same command goes on from there
        )
        trainer.train(resume_from_checkpoint=training_args.resume_from_checkpoint)

        # Calibrates the intervals, scores, saves the whole checkpoint, and with --push_to_hub uploads it, privately.
        script.finish(trainer)


if __name__ == "__main__":
    main()
