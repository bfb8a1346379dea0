"""What surrounds a script's training: its output folder, one preparation for all ranks, and a whole checkpoint."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from datasets import Dataset
from huggingface_hub.errors import StrictDataclassError
from transformers import Trainer, TrainingArguments

from ehrbert.checkpoint import save_checkpoint
from ehrbert.cohort.splits import HELD_OUT, TRAIN, TUNING, assign_splits
from ehrbert.commands.results import log_results
from ehrbert.commands.simulate import simulate
from ehrbert.commands.train import TrainingPlan, plan_training
from ehrbert.errors import EHRBertError
from ehrbert.evaluation.provenance import base_name
from ehrbert.model.base import EHRBertPreTrainedModel
from ehrbert.model.configuration_ehrbert import EHRBertConfig
from ehrbert.output import PRIVATE, PROGRESS, check_free, move_in, progress_folder, remove_if_empty, scratch_folder
from ehrbert.ownership import RECORD, Result, is_changed, not_ours
from ehrbert.quiet import quiet
from ehrbert.scripts.arguments import DataArguments, ModelArguments, ScriptParser
from ehrbert.signals import last_message
from ehrbert.storage.files import CARD, CONFIG, WEIGHTS
from ehrbert.study import Study, fingerprint
from ehrbert.training.presets import with_config
from ehrbert.training.scaling import SIZES
from ehrbert.training.stages import Fitted, loss_curves
from ehrbert.training.task import Task

log = logging.getLogger("ehrbert")
SIMULATED_PEOPLE = 1000
WORK = "_work"  # for patient data; not even the stock `Trainer` pushes a name that starts with an underscore
RESULT = Result(CONFIG)
OF_ONE_PROCESS = ("local_rank", "logging_dir", "hub_token")
REFUSALS = (EHRBertError, StrictDataclassError, OSError)  # these end a script in one line


@dataclass
class TrainingRun:
    """What `training_run` gives a script.

    Args:
        parser, name: The script's.
        out: The output folder.
        state: The ranks.
    """

    parser: ScriptParser
    name: str
    out: Path
    state: PartialState
    workdir: Path = field(init=False)  # private, and removed at the end. It is the main process's, like the next
    _prepared: tuple[TrainingPlan, Study] | None = field(default=None, init=False)
    _progress: Path = field(init=False)

    def on_main[Value](self, work: Callable[[], Value]) -> Value:
        """Call `work` on the main process alone, and give every rank its result, or its refusal."""
        shared: list[Any] = [None]
        if self.state.is_main_process:
            try:
                shared[0] = work()
            except REFUSALS as error:  # the other ranks are waiting, and must stop too
                shared[0] = EHRBertError(str(error))
        (sent,) = broadcast_object_list(shared)
        if isinstance(sent, EHRBertError):
            raise sent
        return sent

    def _source(self, data_args: DataArguments) -> str | Path:
        """The `data` of `data_args`; without one, simulated people."""
        if data_args.data is not None:
            return data_args.data
        log.info("No --data was given, so these people are simulated, and the model is of no use for real ones.")
        simulate(self.workdir / "synthetic", patients=SIMULATED_PEOPLE)
        return self.workdir / "synthetic"

    def prepare(self, model_args: ModelArguments, data_args: DataArguments, seed: int) -> Task:
        """Select the cohort of `data_args`, fit a processor for `model_args`, and encode all but the held-out people.

        `seed` draws the windows. Every rank gets the same task.
        """

        def work() -> tuple[Task, Path]:
            start, options = (model_args.model_name_or_path, model_args.model_revision), data_args.cohort_options()
            options["min_cell"] = data_args.min_cell
            plan = plan_training(model_args.preset, data_args.cohort, *start, seed, options)
            plan.recipe = with_config(plan.recipe, model_args.overrides())
            # Settings that do not agree are refused before the data is read.
            EHRBertConfig(**(SIZES["small"] if plan.recipe.summaries else {}) | plan.recipe.config)
            study, task = plan.prepare(self._source(data_args), self.workdir)
            self._prepared = plan, study
            script = Path(sys.argv[0]).read_bytes() if Path(sys.argv[0]).is_file() else None  # people edit these
            return task, plan.training_folder(self.out / PROGRESS, study, self.name, asdict(plan.recipe), script)

        task, self._progress = self.on_main(work)
        return task

    @staticmethod
    def split(dataset: Dataset) -> list[Dataset]:
        """The training, tuning and held-out rows of `dataset`. If it has no tuning people, some are set aside."""
        rows = dataset.select_columns(["person_id", "split"]).to_pandas()
        split = rows["split"].to_numpy(object)
        if TUNING not in split:
            split = assign_splits(rows["person_id"], split == HELD_OUT)
        for name in (TRAIN, TUNING, HELD_OUT):
            if name not in split:
                raise EHRBertError(f"too few labels: none of the {len(rows):,} rows is in the split {name}")
        return [dataset.select(np.flatnonzero(split == name)) for name in (TRAIN, TUNING, HELD_OUT)]

    def snapshots(self, training_args: TrainingArguments) -> Path:
        """Where a prepared run keeps its progress. With other data or `training_args` it is another folder."""
        settings = {name: value for name, value in training_args.to_dict().items() if name not in OF_ONE_PROCESS}
        return self._progress / fingerprint([settings, training_args.world_size])

    def save(self, trainer: Trainer) -> None:
        """Write the model and the processor of `trainer` into the output folder, and push them if it was asked to."""
        with self._staged(trainer) as (model, folder):
            if folder:
                save = self._prepared[0].save if self._prepared else save_checkpoint
                save(model, trainer.processing_class, folder / "model")

    def calibrate_and_save(self, trainer: Trainer, task: Task) -> None:
        """`save` the forecaster of `trainer` and `task`, with its intervals and a report of its held-out errors."""
        with self._staged(trainer) as (model, folder):
            if folder:
                assert self._prepared, "`task` comes from `prepare`"
                plan, study = self._prepared
                task.calibrate(model)
                ranks = trainer.args.world_size  # each takes a batch in a step, so their number changes the result
                launch = ["--multi_gpu", "--num_processes", str(ranks)] if ranks > 1 else ["--num_processes", "1"]
                script = f"examples/{base_name(sys.argv[0])}"
                plan.script = ["accelerate", "launch", *launch, script, *self.parser.shown()]
                fitted = Fitted(model, task.processor, loss_curves(trainer.state.log_history, "fine-tuning"))
                log_results(plan.write(study, fitted, folder))

    @contextmanager
    def _staged(self, trainer: Trainer) -> Iterator[tuple[EHRBertPreTrainedModel, Path | None]]:
        """The bare model, and on the main process a folder whose files, and those of `model/`, become the output."""
        model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
        trainer.accelerator.wait_for_everyone()
        trainer.accelerator.end_training()  # the rest is the main process's, however long it takes
        if not self.state.is_main_process:
            yield model, None
            return
        with scratch_folder(self.out) as work:
            yield model, (new := work / "new")
            model.card = (new / "model" / CARD).read_text(encoding="utf-8")
            for path in list((new / "model").iterdir()):
                path.rename(new / path.name)
            (new / "model").rmdir()
            move_in(work, RESULT)
        log.info("Wrote %s", self.out)
        if trainer.args.push_to_hub:
            with quiet():
                log.info("Pushed it to %s, as commit %s", trainer.hub_model_id, trainer.push_to_hub().oid)


@contextmanager
def training_run(parser: ScriptParser, name: str) -> Iterator[TrainingRun]:
    """Hold the output folder while a script works, and end the script with one line if its input is wrong.

    Args:
        parser: It has `DataArguments` and `TrainingArguments`.
        name: Of the script. Without `--output_dir`, the folder is `ehrbert-NAME`.
    """
    given, usual = parser.given(), parser.parse_args_into_dataclasses()[-1]
    state = PartialState(cpu=usual.use_cpu, timeout=timedelta(seconds=usual.ddp_timeout))
    # Like the demo's, the default folder of a run on simulated people is replaced unasked.
    is_demo = not given.keys() & {"data", "output_dir"}
    out = Path(given.get("output_dir") or f"ehrbert-{name}{'-simulated' if is_demo else ''}").expanduser()
    run = TrainingRun(parser, name, out, state)
    parser.set_defaults(output_dir=str(out))
    try:
        with ExitStack() as held:

            def claim() -> None:
                log.addHandler(logging.StreamHandler(sys.stdout))
                log.setLevel(logging.INFO)
                log.info("Training on %s, with a world size of %d", state.device.type, state.num_processes)
                run.workdir = _claim(out, held, overwrite=given.get("overwrite", False), renew=is_demo)

            run.on_main(claim)
            yield run
    except KeyboardInterrupt as error:
        print(last_message("interrupted", error), file=sys.stderr)
        sys.exit(130)
    except REFUSALS as error:
        sys.exit(last_message(f"error: {' '.join(str(error).split())}", error))
    finally:
        state.destroy_process_group()
        if state.num_processes > 1:  # a gloo thread that frees its last tensors while Python exits aborts the process
            time.sleep(1)


def _claim(out: Path, held: ExitStack, *, overwrite: bool, renew: bool) -> Path:
    """A folder for patient data. `held` keeps other runs out of `out` until the script ends."""
    held.enter_context(scratch_folder(out))
    check_free(out)
    held.enter_context(progress_folder(out))
    (out / WORK).mkdir(PRIVATE, exist_ok=True)  # a killed run may have made it
    held.callback(remove_if_empty, out / WORK)
    workdir = held.enter_context(scratch_folder(out / WORK))
    own = RESULT.files(out) or {}
    for file in (CONFIG, WEIGHTS, CARD, "metrics.csv", "report.html", RECORD):  # now, and not only after training
        if file not in own and (out / file).exists():
            raise not_ours(out / file)
    if not overwrite and (taken := [file for file in own if not renew or is_changed(out, file, own)]):
        raise EHRBertError(f"{out}: already holds {taken[0]}; name another --output_dir or pass --overwrite")
    return workdir
