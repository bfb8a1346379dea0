"""Fine-tune an EHRBert checkpoint on labels of your own: yes or no, classes, or a number.

    accelerate launch examples/run_classification.py --data omop_export/ --labels labels.csv \\
        --model_name_or_path pretrained --output_dir classifier --predictions predictions.parquet

`--labels` is an index file: `person_id`, `index_date` or `index_age`, `label`, and perhaps `split`. A MEDS label file
works as it is. Every option of `TrainingArguments` works. Copy this file and change it: it uses public names only.
"""

from dataclasses import dataclass, field

import numpy as np
from datasets import ClassLabel, Dataset, Value
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForSequenceClassification, AutoProcessor, TrainingArguments, set_seed

from ehrbert import (
    DataArguments,
    EHRBertCollator,
    EHRBertError,
    EHRBertTrainer,
    ModelArguments,
    ScriptParser,
    build_dataset,
    check_predictions_file,
    training_run,
    write_predictions,
)


@dataclass
class LabelArguments:
    labels: str = field(metadata={"help": "An index file with a label for each row."})
    label_kind: str | None = field(
        default=None,
        metadata={"help": "By default, whole numbers under 20 are classes.", "choices": ["classes", "number"]},
    )
    predictions: str | None = field(
        default=None, metadata={"help": "Write the held-out people's predictions to this CSV or Parquet file."}
    )


def head_settings(train_dataset: Dataset) -> dict:
    """The settings of the config that follow from the training people's labels."""
    feature = train_dataset.features["labels"]
    if isinstance(feature, ClassLabel):
        names = {"id2label": dict(enumerate(feature.names)), "label2id": {n: i for i, n in enumerate(feature.names)}}
        return names | {"problem_type": "single_label_classification", "label_mean": 0, "label_std": 1}
    if not isinstance(feature, Value):
        raise EHRBertError("--labels: the file has no column label")
    values = train_dataset.select_columns("labels").to_pandas()["labels"]
    scale = {"label_mean": float(values.mean()), "label_std": float(values.std(ddof=0)) or 1}
    return scale | {"id2label": {0: "value"}, "label2id": {"value": 0}, "problem_type": "regression"}


def main() -> None:
    # 1. Arguments
    parser = ScriptParser((ModelArguments, DataArguments, LabelArguments, TrainingArguments))
    parser.set_defaults(learning_rate=5e-4, warmup_steps=0.05, weight_decay=0.1, num_train_epochs=10)
    parser.set_defaults(per_device_train_batch_size=64, per_device_eval_batch_size=128)
    parser.set_defaults(eval_strategy="epoch", logging_strategy="epoch", save_strategy="no")
    parser.set_defaults(output_dir="ehrbert-classification")
    parser.set_defaults(train_sampling_strategy="group_by_length", ddp_find_unused_parameters=False)
    model_args, data_args, label_args, training_args = parser.parse_args_into_dataclasses()
    if None in (model_args.model_name_or_path, data_args.data):
        parser.error("give --data, and as --model_name_or_path a checkpoint from run_mlm.py or `ehrbert train`")

    with training_run(parser, "classification") as run:
        if label_args.predictions:
            check_predictions_file(label_args.predictions, overwrite=data_args.overwrite)
        checkpoint, overrides = model_args.checkpoint(), model_args.overrides()
        processor = AutoProcessor.from_pretrained(checkpoint, revision=model_args.model_revision)
        processor.max_tokens = overrides.get("max_tokens", processor.max_tokens)

        # 2. Data. The main process writes it to a private folder in the output, which is removed at the end.
        dataset = run.on_main(
            lambda: build_dataset(
                processor,
                data_args.data,
                label_args.labels,
                cache_dir=run.workdir,
                label_kind=label_args.label_kind,
                cohort=data_args.cohort,
                **data_args.cohort_options(),
            )
        )
        train_dataset, eval_dataset, test_dataset = run.split(dataset)

        # 3. Model: the checkpoint's encoder under --config_overrides, with a new head.
        set_seed(training_args.seed)
        model = AutoModelForSequenceClassification.from_pretrained(
            checkpoint,
            revision=model_args.model_revision,
            ignore_mismatched_sizes=True,  # the checkpoint may be a classifier of other labels
            **head_settings(train_dataset) | overrides,
        )

        # 4. Trainer. The default's small encoder learns best at a rate that would undo the paper's.
        if model.config.positions == "visits":
            parser.set_defaults(learning_rate=3e-3, num_train_epochs=6)
            training_args = parser.parse_args_into_dataclasses()[-1]
        trainer = EHRBertTrainer(
            model=model,
            args=training_args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            data_collator=EHRBertCollator(processor),
            processing_class=processor,
            patience=3,
        )
        trainer.train(resume_from_checkpoint=training_args.resume_from_checkpoint)

        # 5. Score the held-out people.
        found = trainer.predict(test_dataset, metric_key_prefix="held_out")
        logits, labels, metrics = found
        if logits.shape[1] == 2 and len(np.unique(labels)) == 2:
            metrics["held_out_auroc"] = roc_auc_score(labels, logits[:, 1] - logits[:, 0])
        trainer.log_metrics("held_out", metrics)

        # 6. Save the whole checkpoint, and with --push_to_hub upload it, privately. The predictions are never pushed.
        run.save(trainer)
        if label_args.predictions and trainer.is_world_process_zero():
            write_predictions(test_dataset, found, label_args.predictions, overwrite=data_args.overwrite)


if __name__ == "__main__":
    main()
