"""`Trainer`, with every loss kept exact under accumulation and across ranks, and runs that resume by themselves."""

import copy
import logging
import math
import shutil
from collections.abc import Callable, Iterator, Sized
from contextlib import nullcontext
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import DistributedType
from accelerate.utils import send_to_device
from huggingface_hub import CommitInfo, HfApi
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import EarlyStoppingCallback, EvalPrediction, Trainer, TrainingArguments
from transformers.trainer_utils import HubStrategy, SaveStrategy, get_last_checkpoint

from ehrbert.errors import EHRBertError
from ehrbert.forecast.hardware import fast_gpu
from ehrbert.model.modeling_ehrbert import EHRBertForMaskedLM, EHRBertForMultiTargetRegression
from ehrbert.model.objectives import Objective
from ehrbert.quiet import quiet_bars
from ehrbert.storage.hub import open_repository
from ehrbert.timeline.arrays import reuse_freed_memory
from ehrbert.training.callbacks import SaveAtEvaluation, Snapshots
from ehrbert.training.collator import EHRBertCollator
from ehrbert.training.graphs import MIN_EXAMPLES_TO_COMPILE, GraphedSteps
from ehrbert.training.optimizer import MuonAdamW
from ehrbert.training.sampler import LengthSampler
from ehrbert.training.shapes import Batch, FixedShapes, split_by_length
from ehrbert.training.window_data import NumpyRows, WindowData

log = logging.getLogger("ehrbert")
GRAPHABLE = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)
GRAPHED_MODELS = (EHRBertForMaskedLM, EHRBertForMultiTargetRegression)
BEST = "_best-weights"  # a folder in `output_dir` while training lasts, for a run that saves nothing else


class EHRBertTrainer(Trainer):
    """Trains any model that declares an `objective`. It adds speed and safety to the stock `Trainer`, which also works.

    Args:
        model, args, more, kwargs: As in `Trainer`. It works on a copy of `args`.
        patience: Stop after this many evaluations without a gain, and end on the best weights.
        snapshots: A folder of this run's own. Training saves there every few seconds, and goes on from what it finds.
            It is not used if the arguments set a `save_strategy`.
        graphs: Run each step as a CUDA graph. By default on one GPU, unless the model, trainer or loss is your own.
        code_decay: The weight decay of the table of codes. With one, the encoder's matrices are trained by Muon.
            It is not used if the arguments' `optim` is not torch's AdamW, or in fp16.
    """

    args: TrainingArguments
    optimizer: Any
    data_collator: Callable[[Any], Batch]
    compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        *more: Any,
        patience: int | None = None,
        snapshots: Path | None = None,
        graphs: bool | None = None,
        code_decay: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, _on_one_gpu(args or TrainingArguments()), *more, **kwargs)
        args = self.args
        args.remove_unused_columns = False  # the collator chooses
        args.average_tokens_across_devices = self.model_accepts_loss_kwargs = True
        args.logging_nan_inf_filter = False  # it would hide a diverged loss, and waits for the device each step
        args.hub_strategy = HubStrategy.END  # any other uploads `output_dir` at each save
        self.groups_by_length = args.train_sampling_strategy == "group_by_length"
        if self.groups_by_length:  # it would also reorder `predict()`, and give people each other's forecasts
            args.train_sampling_strategy = "random"
        self.code_decay = code_decay
        self.objective: Objective = self.model.objective
        self.has_own_collator = type(self.data_collator) is EHRBertCollator
        if self.compute_metrics is None and not self.objective.per_token:
            self.compute_metrics = self._objective_metrics

        stops_early, self.snapshots = patience is not None and args.eval_strategy != "no", None
        if args.save_strategy == "no" and (snapshots or stops_early):
            self.snapshots = Snapshots(Path(snapshots or Path(args.output_dir, BEST)), timed=bool(snapshots))
            self.add_callback(self.snapshots)
        if stops_early:
            self._stop_early(patience or 1)

        self.graphs = self._may_use_graphs() if graphs is None else graphs
        # Models of visits change shape with the data; fp16 and sharding need the stock step.
        can_be_padded = self.model.is_transformer and self.model.config.positions == "tokens"
        self.graphs &= can_be_padded and not args.fp16 and self.accelerator.distributed_type in GRAPHABLE
        self.graphed: GraphedSteps | None = None
        if self.graphs or (args.bf16 and args.device.type == "cpu" and can_be_padded):
            self.data_collator = FixedShapes(self.data_collator, self.objective)

    def _may_use_graphs(self) -> bool:
        """A graph replays the kernels of its first step, so it would skip whatever a user's own code decides."""
        is_ours = type(self) is EHRBertTrainer and type(self.model) in GRAPHED_MODELS and self.has_own_collator
        is_alone = self.args.device.type == "cuda" and self.args.world_size == 1
        return fast_gpu() and is_alone and is_ours and self.compute_loss_func is None

    def _stop_early(self, patience: int) -> None:
        args = self.args
        args.load_best_model_at_end = args.restore_callback_states_from_checkpoint = True
        if args.metric_for_best_model is None:
            args.metric_for_best_model, args.greater_is_better = "loss", False
        if args.save_strategy == "no":
            args.save_strategy = SaveStrategy.BEST
        self.add_callback(EarlyStoppingCallback(patience))
        self.add_callback(SaveAtEvaluation())

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        """As in `Trainer`, with its `args` and `kwargs`, unless there is a `code_decay`."""
        is_adamw = self.args.optim in ("adamw_torch", "adamw_torch_fused") and self.optimizer_cls_and_kwargs is None
        if self.optimizer is None and self.code_decay is not None and is_adamw and not self.args.fp16:
            self.optimizer = MuonAdamW.for_model(self.model, self.args, self.code_decay)
        return super().create_optimizer(*args, **kwargs)

    def _objective_metrics(self, found: EvalPrediction) -> dict[str, float]:
        return self.objective.metrics(torch.as_tensor(found.predictions), torch.as_tensor(found.label_ids))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in `Trainer`, like `args` and `kwargs`. Without `resume_from_checkpoint`, it goes on from a snapshot."""
        checkpoint, output_dir = resume_from_checkpoint, self.args.output_dir
        if checkpoint is True:
            checkpoint = get_last_checkpoint(output_dir) or True  # the stock error says that there is none
        elif not checkpoint and self.snapshots and (newest := self.snapshots.newest()):
            log.info("Going on from step %s", newest.name.rpartition("-")[2])
            checkpoint = str(newest)
        if checkpoint and self.accelerator.distributed_type == DistributedType.MULTI_CPU:
            _read_cpu_0_as_cpu()
        try:
            with quiet_bars() if self.snapshots else nullcontext():
                self.args.output_dir = str(self.snapshots.folder) if self.snapshots else output_dir
                output = super().train(checkpoint, *args, **kwargs)
        finally:
            self.graphed, self.args.output_dir = None, output_dir
        if self.snapshots and not self.snapshots.timed:
            self.accelerator.wait_for_everyone()
            shutil.rmtree(self.snapshots.folder, ignore_errors=True)
        return output

    def get_train_dataloader(self) -> DataLoader:
        """Groups by length more quickly than the stock sampler, which also runs from long records to short ones."""
        args = self.args
        if not self.groups_by_length or args.auto_find_batch_size or (lengths := self._lengths()) is None:
            return super().get_train_dataloader()
        step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        loader = DataLoader(
            self._quick(self.train_dataset),
            args.train_batch_size,
            sampler=LengthSampler(lengths, step, args.seed, epoch=lambda: int(self.state.epoch or 0)),
            collate_fn=self.data_collator,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            drop_last=args.dataloader_drop_last,
            prefetch_factor=args.dataloader_prefetch_factor,
            persistent_workers=args.dataloader_persistent_workers,
        )
        return self.accelerator.prepare(loader)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        """As in `Trainer`: of `eval_dataset`, or of the trainer's own."""
        return super().get_eval_dataloader(self._quick(self.eval_dataset if eval_dataset is None else eval_dataset))

    def _quick(self, dataset: Any) -> Any:
        """Our own collator takes NumPy rows, which are several times quicker to get from a plain `Dataset`."""
        is_plain = self.has_own_collator and getattr(dataset, "format", {}).get("type", "no Dataset") is None
        return NumpyRows(dataset) if is_plain else dataset

    def _lengths(self) -> np.ndarray | None:
        dataset, column = self.train_dataset, self.args.length_column_name
        if isinstance(dataset, WindowData):
            return dataset.lengths
        if isinstance(dataset, Sized) and column in getattr(dataset, "column_names", ()):
            return self.train_dataset.select_columns(column).with_format("numpy")[:][column]
        return None

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        """The next `num_batches` of `epoch_iterator`, and on `device` the objective's count of their labels."""
        batches = list(islice(epoch_iterator, num_batches))
        if not batches:
            return batches, None
        count = torch.stack([self.objective.count(_labels_of(batch)) for batch in batches]).sum(0)
        return batches, self.accelerator.reduce(count.to(device), "sum")

    def prediction_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        """As in `Trainer`, with its `args` and `kwargs`, but `model` counts the labels of `inputs` by itself."""
        self.model_accepts_loss_kwargs = False
        try:
            return super().prediction_step(model, inputs, *args, **kwargs)
        finally:
            self.model_accepts_loss_kwargs = True

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        """Add the gradient of `inputs` to `model`, as their share of a step with `num_items_in_batch` labels."""
        if self.graphs and self.graphed is None:  # a graph's step cannot compute a layer again
            self.graphs = not any(getattr(part, "gradient_checkpointing", False) for part in self.model.modules())
        if self.graphs:
            return self._graphed_step(inputs, num_items_in_batch)
        if self.args.device.type != "cpu" or not self.model.is_transformer or num_items_in_batch is None:
            return super().training_step(model, inputs, num_items_in_batch)
        reuse_freed_memory()
        *parts, last = split_by_length(dict(inputs), self.model.config, self.objective)
        loss = 0  # each part's is its share of the step's, so they add up
        for part in parts:
            with self.accelerator.no_sync(model):
                loss += super().training_step(model, part, num_items_in_batch)
        return loss + super().training_step(model, last, num_items_in_batch)

    def _graphed_step(self, inputs: Batch, num_items_in_batch: Tensor) -> Tensor:
        if self.graphed is None:
            examples = (self.state.max_steps - self.state.global_step) * self.args.train_batch_size
            is_long = examples * self.args.gradient_accumulation_steps >= MIN_EXAMPLES_TO_COMPILE
            compiled = self.args.torch_compile or (is_long and shutil.which("cc") is not None)
            self.graphed = GraphedSteps(self.model, compiled=compiled)
        if not self.model.training:
            self.model.train()
        loss = self.graphed(send_to_device(dict(inputs), self.args.device) | {"num_items_in_batch": num_items_in_batch})
        if self.args.world_size > 1 and self.accelerator.sync_gradients:
            torch.distributed.all_reduce(self.graphed.total)
        return loss * self.args.world_size  # the log takes the mean over ranks, of parts that add up

    def init_hf_repo(self, token: str | None = None) -> None:
        """Open the repository before training, so that a missing `token` or a public repository shows at once."""
        if self.is_world_process_zero():
            name = self.args.hub_model_id or Path(self.args.output_dir).absolute().name
            private = self.args.hub_private_repo is not False
            self.hub_model_id = open_repository(HfApi(token=token or self.args.hub_token), name, private=private)
        self.push_in_progress = None

    def push_to_hub(self, commit_message: str | None = None, **kwargs: Any) -> CommitInfo | None:
        """The checkpoint alone, and privately unless `hub_private_repo=False`. The stock one uploads `output_dir`.

        Args:
            commit_message: Of the one commit.
            kwargs: `revision` names a branch. The stock method's others are ignored.
        """
        self.init_hf_repo()
        if not self.is_world_process_zero():
            return None
        self.model.processor = self.processing_class or self.model.processor
        return self.model.push_to_hub(
            self.hub_model_id,
            private=self.args.hub_private_repo is not False,
            token=self.args.hub_token,
            revision=kwargs.get("revision") or self.args.hub_revision,
            commit_message=commit_message,
        )

    def floating_point_ops(self, inputs: Batch) -> int:
        """0 for any `inputs`: the stock estimate walks every parameter at every step."""
        return 0

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """As in `Trainer`, with its `args` and `kwargs`, but it stops once the loss in `logs` is not finite."""
        if not math.isfinite(logs.get("loss", logs.get("train_loss", 0))):
            raise EHRBertError(
                f"the training loss stopped being finite by step {self.state.global_step}; lower the learning rate"
            )
        super().log(logs, *args, **kwargs)


def _labels_of(batch: Batch) -> Tensor:
    if "labels" not in batch:
        raise EHRBertError("the training data has no column `labels`; to pre-train, give the collator mlm=True")
    return batch["labels"]


def _on_one_gpu(args: TrainingArguments) -> TrainingArguments:
    """A copy. With several GPUs and no launcher, `Trainer` would use `DataParallel`, whose threads lose bf16."""
    args = copy.copy(args)
    if args.n_gpu > 1:
        log.info(
            "Training on one of %d GPUs. To use them all, start an example script with `accelerate launch`.", args.n_gpu
        )
        args._n_gpu = 1  # as `Trainer` does for a model that spreads itself over the devices
    return args


@cache
def _read_cpu_0_as_cpu() -> None:
    """On several CPU ranks, the oldest supported libraries resume onto "cpu:0", which `torch.load` does not know."""
    torch.serialization.register_package(19, lambda _: None, lambda data, place: data if place == "cpu:0" else None)
