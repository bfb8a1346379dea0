"""What the example scripts share: their options, one preparation for all ranks, and a whole checkpoint at the end."""

import logging
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from transformers import HfArgumentParser, TrainingArguments

from ehrbert.commands.results import log_results
from ehrbert.commands.simulate import simulate
from ehrbert.commands.train import Plan, plan_training
from ehrbert.errors import EHRBertError
from ehrbert.evaluation.provenance import base_name, model_name
from ehrbert.model.saving_ehrbert import CARD, CONFIG, WEIGHTS, CheckpointError
from ehrbert.output import PRIVATE, PROGRESS, check_free, move_in, progress_folder, remove_if_empty, scratch_folder
from ehrbert.ownership import RECORD, Result, is_changed, not_ours
from ehrbert.signals import last_message
from ehrbert.study import Study, fingerprint
from ehrbert.training.arguments import stage_arguments
from ehrbert.training.fitting import Fitted, loss_curves
from ehrbert.training.presets import PRESETS, Stage
from ehrbert.training.task import Task
from ehrbert.training.trainer import EHRBertTrainer

log = logging.getLogger("ehrbert")
SIMULATED_PEOPLE = 1000
WORK = "_work"  # for patient data; not even the stock `Trainer` pushes a name that starts with an underscore
RESULT = Result(CONFIG)
# Secrets, places on this machine or the Hub, and what has no bearing on the result.
NOT_SHOWN = (
    "--hub_token",
    "--hub_model_id",
    "--push_to_hub",
    "--output_dir",
    "--logging_dir",
    "--overwrite",
    "--local_rank",
)
OF_ONE_PROCESS = ("local_rank", "logging_dir", "hub_token")


def _option(default: Any, text: str, **more: Any) -> Any:
    return field(default=default, metadata={"help": text, **more})


@dataclass
class ScriptArguments:
    data: str | None = _option(
        None, "An export, or a folder that `ehrbert prepare` wrote. By default, simulated people."
    )
    model_name_or_path: str | None = _option(None, "A checkpoint to go on from: a folder or a Hub id.")
    model_revision: str | None = _option(None, "Its branch, tag or commit on the Hub.")
    preset: str | None = _option(None, "By default forecast, or the checkpoint's.", choices=list(PRESETS))
    cohort: str = _option("all", "Who is kept.", choices=["all", "paper"])
    overwrite: bool = _option(False, "Replace an earlier checkpoint in the output folder.")


@dataclass
class Script:
    """`plan` and `study` are the main process's alone. Every rank has the same `task`."""

    parser: HfArgumentParser
    out: Path
    task: Task
    plan: Plan | None
    study: Study | None
    progress: Path

    def training_arguments(self, stage: Stage, examples: int) -> TrainingArguments:
        """The command line's, over the preset's defaults for this stage."""
        given, width = self.parser.parse_args(), self.task.config(stage).hidden_size
        defaults = stage_arguments(stage, examples=examples, width=width, seed=self.task.seed)
        if given.num_train_epochs is not None:
            defaults["max_steps"] = -1
        if given.fp16:
            defaults["bf16"] = False
        self.parser.set_defaults(**defaults, output_dir=str(self.out))
        return self.parser.parse_args_into_dataclasses()[1]

    def snapshots(self, arguments: TrainingArguments) -> Path:
        """Where this command keeps its progress. With other data or arguments it is another folder."""
        settings = {name: value for name, value in arguments.to_dict().items() if name not in OF_ONE_PROCESS}
        return self.progress / fingerprint([settings, arguments.world_size])

    def finish(self, trainer: EHRBertTrainer) -> None:
        """Calibrate and score a forecasting model. Then write the checkpoint into the output folder, and push it."""
        model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
        trainer.accelerator.wait_for_everyone()
        trainer.accelerator.end_training()  # the rest is the main process's, however long it takes
        if self.plan is None or self.study is None:
            return
        with scratch_folder(self.out) as work:
            new = work / "new"
            if hasattr(model, "mlm_decoder"):
                self.plan.save(model, self.task.processor, new / "model")
            else:
                self.task.calibrate(model)
                ranks = trainer.args.world_size  # each takes a batch in a step, so their number changes the result
                launch = ["--multi_gpu", "--num_processes", str(ranks)] if ranks > 1 else ["--num_processes", "1"]
                self.plan.script = ["accelerate", "launch", *launch, *(self.plan.script or ())]
                fitted = Fitted(model, self.task.processor, loss_curves(trainer.state.log_history, "fine-tuning"))
                log_results(self.plan.write(self.study, fitted, new))
            model.card = (new / "model" / CARD).read_text(encoding="utf-8")
            for path in list((new / "model").iterdir()):
                path.rename(new / path.name)
            (new / "model").rmdir()
            move_in(work, RESULT)
        log.info("Wrote %s", self.out)
        if trainer.args.push_to_hub:
            log.info("Pushed it to %s, as commit %s", trainer.hub_model_id, trainer.push_to_hub().oid)


@contextmanager
def open_script(name: str) -> Iterator[Script]:
    """Parse the command line, prepare the data on the main process, and send the result to the other ranks."""
    parser = HfArgumentParser((ScriptArguments, TrainingArguments))
    parser.set_defaults(seed=0, num_train_epochs=None, use_cpu=not torch.cuda.is_available())
    given = parser.parse_args()
    state = PartialState(cpu=given.use_cpu, timeout=timedelta(seconds=given.ddp_timeout))
    # Like the demo's, the default folder of a run on simulated people is replaced unasked.
    is_demo = given.data is None and given.output_dir is None
    out = Path(given.output_dir or f"ehrbert-{name}{'-simulated' if is_demo else ''}").expanduser()
    plan, study, shared, held = None, None, list[Any]([None]), ExitStack()
    try:
        with held:
            if state.is_main_process:
                log.addHandler(logging.StreamHandler(sys.stdout))
                log.setLevel(logging.INFO)
                log.info("Training on %s, with a world size of %d", state.device.type, state.num_processes)
                try:
                    plan, study, task = _prepare(name, parser, out, held, renew=is_demo)
                    shared[0] = task, plan.training_folder(out / PROGRESS, study, name, asdict(plan.recipe))
                except (EHRBertError, OSError) as error:  # the other ranks are waiting, and must stop too
                    shared[0] = EHRBertError(str(error))
            (sent,) = broadcast_object_list(shared)
            if isinstance(sent, EHRBertError):
                raise sent
            yield Script(parser, out, sent[0], plan, study, sent[1])
    except KeyboardInterrupt as error:
        print(last_message("interrupted", error), file=sys.stderr)
        sys.exit(130)
    except (EHRBertError, CheckpointError, OSError) as error:
        sys.exit(last_message(f"error: {' '.join(str(error).split())}", error))
    finally:
        state.destroy_process_group()
        if state.num_processes > 1:  # a gloo thread that frees its last tensors while Python exits aborts the process
            time.sleep(1)


def _arguments_given(parser: HfArgumentParser) -> list[str]:
    """The command line's options by their full names, with no secret or local path."""
    words = sys.argv[1:]
    if (file := Path(sys.argv[0]).with_suffix(".args")).exists():  # which `HfArgumentParser` reads too
        words = file.read_text().split() + words
    flags = re.findall(r"--\w+", parser.format_usage())
    shown, flag = [], ""
    for word in words:
        if word.startswith("--"):
            name, _, word = word.partition("=")
            name = name.replace("-", "_").replace("__", "--", 1)
            flag = name if name in flags else next((full for full in flags if full.startswith(name)), name)
            shown += [flag] * (flag not in NOT_SHOWN)
        if word and flag not in NOT_SHOWN:
            shown.append(_without_place(flag, word))
    return [*shown, "--output_dir", "DIR"]


def _without_place(flag: str, value: str) -> str:
    if flag == "--model_name_or_path":
        return model_name(value)
    return base_name(value) if flag == "--data" or re.search(r"^(~|\.\.?)?/|://", value) else value


def _prepare(
    name: str, parser: HfArgumentParser, out: Path, held: ExitStack, *, renew: bool
) -> tuple[Plan, Study, Task]:
    """`held` keeps other runs out of the folder until the script ends."""
    given = parser.parse_args()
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
    if not given.overwrite and (taken := [file for file in own if not renew or is_changed(out, file, own)]):
        raise EHRBertError(f"{out}: already holds {taken[0]}; name another --output_dir or pass --overwrite")
    plan = plan_training(given.preset, given.cohort, given.model_name_or_path, given.model_revision, given.seed, {})
    plan.script = [f"examples/run_{name}.py", *_arguments_given(parser)]
    source = given.data
    if source is None:
        log.info("No --data was given, so these people are simulated, and the model is of no use for real ones.")
        simulate(source := workdir / "synthetic", patients=SIMULATED_PEOPLE)
    return plan, *plan.prepare(source, workdir, progress=workdir)
