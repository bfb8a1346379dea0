"""`Trainer`, with Equation 2 kept exact under accumulation and across ranks, and runs that resume by themselves."""

import logging
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import DistributedType
from huggingface_hub import HfApi
from torch.utils.data import SequentialSampler
from transformers import EvalPrediction, Trainer
from transformers.trainer_utils import get_last_checkpoint

from ehrbert.errors import EHRBertError
from ehrbert.model.kernels_ehrbert import fast_gpu
from ehrbert.model.layers_ehrbert import masked_mse
from ehrbert.model.saving_ehrbert import MLM_HEAD, open_repository
from ehrbert.training.callbacks import KeepBest, Snapshots
from ehrbert.training.collators import LengthSampler
from ehrbert.training.graphs import MIN_EXAMPLES_TO_COMPILE, GraphedSteps
from ehrbert.training.shapes import FixedShapes, split_by_length

log = logging.getLogger("ehrbert")
GRAPHABLE = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)

# On several CPU ranks, the oldest supported libraries resume onto "cpu:0", which `torch.load` does not know.
torch.serialization.register_package(19, lambda _: None, lambda data, place: data if place == "cpu:0" else None)


class EHRBertTrainer(Trainer):
    """Trains `EHRBertForMaskedLM` and `EHRBertForMultiTargetRegression`.

    Args:
        patience: Stop after this many evaluations without a gain, and end on the best weights.
        snapshots: A folder of this run's own. Training saves there every few seconds, and goes on from what it finds.
            It is not used if the arguments set a `save_strategy`.
        graphs: Run each step as a CUDA graph. By default, on a GPU if `EHRBERT_FAST_GPU=1`.
    """

    data_collator: Any
    compute_metrics: Any

    def __init__(
        self,
        *args: Any,
        patience: int | None = None,
        snapshots: Path | None = None,
        graphs: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.args.remove_unused_columns = False  # the collators need the row numbers
        self.args.average_tokens_across_devices = True
        self.args.logging_nan_inf_filter = False  # it would hide a diverged loss, and waits for the device each step
        self.model_accepts_loss_kwargs = True
        self.label_names = ["labels"]
        if hasattr(self.model, "mlm_decoder"):
            self.args.prediction_loss_only = True
        elif self.compute_metrics is None:
            self.compute_metrics = regression_metrics
        self.keep_best = None if patience is None else KeepBest(patience)
        self.snapshots = Snapshots(snapshots) if snapshots and self.args.save_strategy == "no" else None
        for callback in filter(None, (self.keep_best, self.snapshots)):
            self.add_callback(callback)
        self.graphs = (fast_gpu() and self.args.device.type == "cuda") if graphs is None else graphs
        # Recurrent baselines change shape with the data; fp16, DataParallel and sharding need the stock step.
        self.graphs &= hasattr(self.model, "ehrbert") and not self.args.fp16 and self.args.n_gpu < 2
        self.graphs &= self.accelerator.distributed_type in GRAPHABLE
        self.graphed: GraphedSteps | None = None
        if self.graphs or (self.args.bf16 and self.args.device.type == "cpu" and hasattr(self.model, "ehrbert")):
            self.data_collator = FixedShapes(self.data_collator)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir) or True  # the stock error says that there is none
        elif not checkpoint and self.snapshots and (newest := self.snapshots.newest()):
            log.info("Going on from step %s", newest.name.rpartition("-")[2])
            checkpoint = str(newest)
        if self.keep_best and not isinstance(checkpoint, bool | None):
            self.keep_best.restore(Path(checkpoint))
        try:
            return super().train(checkpoint, *args, **kwargs)
        finally:
            self.graphed = None

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        if self.graphs:
            return self._graphed_step(inputs, num_items_in_batch)
        if self.args.device.type != "cpu" or not hasattr(self.model, "ehrbert") or num_items_in_batch is None:
            return super().training_step(model, inputs, num_items_in_batch)
        *parts, last = split_by_length(dict(inputs), self.model.config)
        loss = 0  # each part's is its share of the step's, so they add up
        for part in parts:
            with self.accelerator.no_sync(model):
                loss += super().training_step(model, part, num_items_in_batch)
        return loss + super().training_step(model, last, num_items_in_batch)

    def _graphed_step(self, inputs: dict[str, Any], num_items_in_batch: Any) -> torch.Tensor:
        if self.graphed is None:
            examples = (self.state.max_steps - self.state.global_step) * self.args.train_batch_size
            is_long = examples * self.args.gradient_accumulation_steps >= MIN_EXAMPLES_TO_COMPILE
            compiled = self.args.torch_compile or (is_long and shutil.which("cc") is not None)
            self.graphed = GraphedSteps(self.model, compiled=compiled)
        if not self.model.training:
            self.model.train()
        loss = self.graphed(self._prepare_inputs(inputs) | {"num_items_in_batch": num_items_in_batch})
        if self.args.world_size > 1 and self.accelerator.sync_gradients:
            torch.distributed.all_reduce(self.graphed.total)
        return loss * self.args.world_size  # the log takes the mean over ranks, of parts that add up

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        """Count labels for each target over the whole step; the stock count is one number, and counts NaN."""
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        if batches and batches[0]["labels"].is_floating_point():
            count = torch.stack([(~batch["labels"].isnan()).sum(0) for batch in batches]).sum(0).to(device)
            count = self.accelerator.reduce(count, "sum")
            if self.args.n_gpu > 1:  # DataParallel splits the first dimension between the devices
                count = count.expand(self.args.n_gpu, -1)
        return batches, count

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        """The stock sampler reads lengths one Python call at a time, and runs from long records to short ones."""
        dataset = self.train_dataset if train_dataset is None else train_dataset
        if self.args.train_sampling_strategy != "group_by_length" or "length" not in getattr(
            dataset, "column_names", ()
        ):
            return super()._get_train_sampler(train_dataset)
        step = self.args.train_batch_size * self.args.gradient_accumulation_steps * self.args.world_size
        lengths = dataset.with_format("numpy")[:]["length"]
        return LengthSampler(lengths, step, self.args.seed, epoch=lambda: int(self.state.epoch or 0))

    def _get_eval_sampler(self, eval_dataset: Any) -> SequentialSampler:
        """Grouping by length would reorder `predict()`, and give people each other's forecasts."""
        return SequentialSampler(eval_dataset)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self.snapshots.folder) if self.snapshots else super()._get_output_dir(trial)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        checkpoint = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        if self.keep_best and self.args.should_save:
            self.keep_best.save(checkpoint)
        if self.snapshots:
            self.accelerator.wait_for_everyone()  # each rank writes the state of its own random numbers
            if self.is_world_process_zero():
                self.snapshots.seal(checkpoint)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """A checkpoint stores tied weights once, and may hold another class's head. Nothing else may be missing."""
        if missing := set(load_result.missing_keys) - {f"{MLM_HEAD}decoder.weight"}:
            raise EHRBertError(f"the checkpoint to resume from lacks the weights {min(missing)}")

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        """Open the repository before training, so that a missing token or a public repository shows at once."""
        if self.is_world_process_zero():
            name = self.args.hub_model_id or Path(self.args.output_dir).absolute().name
            private = self.args.hub_private_repo is not False
            self.hub_model_id = open_repository(HfApi(token=self.args.hub_token), name, private=private)
        self.push_in_progress = None

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Only a finished model is pushed."""

    def push_to_hub(self, commit_message: str | None = None, **kwargs: Any) -> Any:
        """The checkpoint alone, and privately unless `hub_private_repo=False`. The stock one uploads `output_dir`."""
        self.init_hf_repo()
        if not self.is_world_process_zero():
            return None
        self.model.processor = self.processing_class or self.model.processor
        return self.model.push_to_hub(
            self.hub_model_id,
            private=self.args.hub_private_repo,
            token=self.args.hub_token,
            revision=kwargs.get("revision") or self.args.hub_revision,
            commit_message=commit_message,
        )

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """Not counted: the stock estimate walks every parameter at every step."""
        return 0

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if not math.isfinite(logs.get("loss", logs.get("train_loss", 0))):
            raise EHRBertError(
                f"the training loss stopped being finite by step {self.state.global_step}; lower the learning rate"
            )
        super().log(logs, *args, **kwargs)


def regression_metrics(prediction: EvalPrediction) -> dict[str, float]:
    """Equation 2 over all gathered forecasts. It replaces `eval_loss`, which would be a mean over uneven batches."""
    return {"loss": float(masked_mse(torch.as_tensor(prediction.predictions), torch.as_tensor(prediction.label_ids)))}
