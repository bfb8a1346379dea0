"""Pre-train EHRBert by naming masked codes, on a CPU, a GPU or several.

    accelerate launch examples/run_mlm.py
    accelerate launch examples/run_mlm.py --data omop_export/ --output_dir pretrained

Every option of `TrainingArguments` works, and defaults to the preset's. The output folder is a checkpoint for
`--model_name_or_path` in the other scripts, and for `ehrbert train --init`. Held-out people play no part.
Copy this file and change it: it uses public names only.
"""

from transformers import TrainingArguments, set_seed

from ehrbert import (
    DataArguments,
    EHRBertCollator,
    EHRBertError,
    EHRBertForMaskedLM,
    EHRBertTrainer,
    ModelArguments,
    ScriptParser,
    training_run,
)


def main() -> None:
    # 1. Arguments
    parser = ScriptParser((ModelArguments, DataArguments, TrainingArguments))
    model_args, data_args, training_args = parser.parse_args_into_dataclasses()

    with training_run(parser, "mlm") as run:
        # 2. Data. The main process selects the cohort and fits the processor, and every rank gets the result.
        task = run.prepare(model_args, data_args, training_args.seed)
        processor, stage = task.processor, task.recipe.pretraining
        if stage is None or not task.can_pretrain:
            raise EHRBertError("no code is held by enough people to pre-train on")
        train_dataset, eval_dataset = (part.to_dataset() for part in task.pretraining_data())
        collator = EHRBertCollator(processor, mlm=True, mlm_probability=0.15, seed=training_args.seed, only_masked=True)

        # 3. Model: the preset's shape under --config_overrides, with the weights of any --model_name_or_path.
        set_seed(training_args.seed)
        model = EHRBertForMaskedLM(task.config(stage))
        task.initialize(model)

        # 4. Trainer
        training_args = parser.with_preset(task, stage, examples=len(train_dataset))
        trainer = EHRBertTrainer(
            model=model,
            args=training_args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            data_collator=collator,
            processing_class=processor,
            patience=stage.patience,
            code_decay=stage.code_decay,
            snapshots=run.snapshots(training_args),  # if it is cut short, the same command goes on from there
        )
        trainer.train(resume_from_checkpoint=training_args.resume_from_checkpoint)

        # 5. Save the whole checkpoint, and with --push_to_hub upload it, privately.
        run.save(trainer)


if __name__ == "__main__":
    main()
