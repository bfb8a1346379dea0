"""Pre-train EHRBert by naming masked codes, on a CPU, a GPU or several.

    accelerate launch examples/run_mlm.py
    accelerate launch examples/run_mlm.py --data omop_export/ --output_dir pretrained

Every option of `TrainingArguments` works, and defaults to the preset's. The output folder is a checkpoint for
`run_mtr.py --model_name_or_path` and for `ehrbert train --init`. People who are held out for scoring play no part.
"""

from ehrbert import EHRBertError, EHRBertTrainer
from ehrbert.commands.scripts import open_script


def main() -> None:
    # The main process reads the data, fits the processor and encodes the histories. Every rank gets the result.
    with open_script("mlm") as script:
        task = script.task
        stage = task.recipe.pretraining
        if stage is None or not task.can_pretrain:
            raise EHRBertError("no code is held by enough people to pre-train on")
        data = task.pretraining_data()
        training_args = script.training_arguments(stage, examples=len(data["train_dataset"]))

        trainer = EHRBertTrainer(
            model=task.pretraining_model(),
            args=training_args,
            train_dataset=data["train_dataset"],
            eval_dataset=data["eval_dataset"],
            data_collator=data["data_collator"],  # masks 15% of the codes: 80% hidden, 10% replaced, 10% kept
            patience=stage.patience,
            snapshots=script.snapshots(training_args),  # if it is cut short, the same command goes on from there
        )
        trainer.train(resume_from_checkpoint=training_args.resume_from_checkpoint)

        # Saves the whole checkpoint, and with --push_to_hub uploads it, privately.
        script.finish(trainer)


if __name__ == "__main__":
    main()
