"""How long each preset takes, from the file, to reach the paper preset's best error on the held-out people of `nafld`.

The paper preset runs its full schedule, which takes a quarter of an hour or more on a CPU. Its time ends at its best
epoch. The default's is that of its whole training, though it passes that error sooner.
"""

import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import print_table, public

from ehrbert.cohort.design import Design
from ehrbert.cohort.splits import HELD_OUT
from ehrbert.readers import read
from ehrbert.study import open_study
from ehrbert.training.presets import PRESETS
from ehrbert.training.stages import fit, forecast_cohort
from ehrbert.training.task import build_task


def run(source: Path, preset: str) -> dict[str, object]:
    began, log, said = time.time(), logging.getLogger("ehrbert"), []
    log.setLevel(logging.INFO)
    log.filters = [said.append]
    study = open_study(read(source), Design())
    with tempfile.TemporaryDirectory() as folder:
        fitted = fit(build_task(study, study.split, PRESETS[preset], seed=0), Path(folder))
    ended, curves = time.time(), fitted.curves.dropna(subset="tuning_loss")
    seconds, tuning = ended - began, curves[curves["stage"] == "fine-tuning"].set_index("step")["tuning_loss"]
    if preset == "paper":
        tuning_began = next(record.created for record in said if record.getMessage().startswith("Fine-tuning"))
        seconds -= (ended - tuning_began) * (1 - tuning.idxmin() / tuning.index.max())
    epochs = " + ".join(f"{count:.3g}" for count in curves.groupby("stage", sort=False)["epoch"].max())

    rows = np.flatnonzero(study.split[study.cohort.windows.person] == HELD_OUT)
    labels, row = study.cohort.labels[rows], {"Preset": preset, "Epochs": epochs, "Seconds": seconds}
    means = [forecast_cohort(fitted.model, fitted.processor, study, rows, preset)[preset].mean]
    fitted.model.config.forecasts_in_bf16 = False
    means.append(forecast_cohort(fitted.model, fitted.processor, study, rows, preset)[preset].mean)
    for name in fitted.processor.target_names:
        column = study.cohort.target_names.index(name)
        usual, exact = (np.sqrt(np.nanmean((mean - labels)[:, column] ** 2)) for mean in means)
        moved = np.abs(means[0] - means[1])[:, column].max()
        row |= {f"{name} RMSE": f"{usual:.3f}", f"{name}, in fp32": f"{exact:.3f} (at most {moved:.2f} apart)"}
    return row


if __name__ == "__main__":
    default, paper = (run(public("nafld/events.csv.gz"), preset) for preset in ("forecast", "paper"))
    reached = all(float(default[name]) <= float(paper[name]) for name in paper if name.endswith("RMSE"))
    verdict = f"{paper['Seconds'] / default['Seconds']:.1f} times sooner" if reached else "never"
    print_table(f"The default reaches that error {verdict} (threads: {torch.get_num_threads()})", [paper, default])
