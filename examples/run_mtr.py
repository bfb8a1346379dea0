"""Train EHRBert to forecast risk factors (multi-target regression), on a CPU, a GPU or several.

    accelerate launch examples/run_mtr.py
    accelerate launch examples/run_mtr.py --data omop_export/ --model_name_or_path pretrained --output_dir forecaster

Every option of `TrainingArguments` works, and defaults to the preset's. The output folder is a checkpoint for
`ehrbert predict`, with the errors on held-out people in metrics.csv and report.html.
Copy this file and change it: it uses public names only.
"""

from transformers import TrainingArguments, set_seed

from ehrbert import (
    DataArguments,
    EHRBertCollator,
    EHRBertForMultiTargetRegression,
    EHRBertTrainer,
    ModelArguments,
    ScriptParser,
    training_run,
)


def main() -> None:
    # 1. Arguments
    parser = ScriptParser((ModelArguments, DataArguments, TrainingArguments))
    model_args, data_args, training_args = parser.parse_args_into_dataclasses()

    with training_run(parser, "mtr") as run:
        # 2. Data. The main process selects the cohort and fits the processor, and every rank gets the result.
        task = run.prepare(model_args, data_args, training_args.seed)
        processor, stage = task.processor, task.recipe.finetuning
        train_dataset, eval_dataset = (part.to_dataset() for part in task.finetuning_data())

        # 3. Model: the preset's shape under --config_overrides, with the weights of any --model_name_or_path.
        set_seed(training_args.seed)
        model = EHRBertForMultiTargetRegression(task.config(stage))
        task.initialize(model)

        # 4. Trainer. Unlike the stock one, this keeps the masked loss exact under accumulation and across ranks.
        training_args = parser.with_preset(task, stage, examples=len(train_dataset))
        trainer = EHRBertTrainer(
            model=model,
            args=training_args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            data_collator=EHRBertCollator(processor),
            processing_class=processor,
            patience=stage.patience,
            code_decay=stage.code_decay,
            snapshots=run.snapshots(training_args),  # if it is cut short, the same command goes on from there
        )
        trainer.train(resume_from_checkpoint=training_args.resume_from_checkpoint)

        # 5. Fit the intervals, score the held-out people, save, and with --push_to_hub upload, privately.
        run.calibrate_and_save(trainer, task)


if __name__ == "__main__":
    main()
