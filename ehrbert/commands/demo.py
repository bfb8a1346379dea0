"""The main job on simulated people: simulate, train, score and forecast."""

import logging
import os
import shutil
from pathlib import Path

import pandas as pd

from ehrbert.commands.predict import predict
from ehrbert.commands.risks import risks
from ehrbert.commands.simulate import simulate
from ehrbert.commands.train import train
from ehrbert.output import progress_folder, staged_folder
from ehrbert.ownership import Result
from ehrbert.simulation.truth import VALUES_FILE

log = logging.getLogger("ehrbert")
PATIENTS = 4000
RESULT = Result(f"synthetic/{VALUES_FILE}")
SYNTHETIC = "The demo's data is synthetic: these people are simulated, and its model is of no use for real ones."


def demo(out: str | os.PathLike[str] = "ehrbert-demo", *, patients: int = PATIENTS, seed: int = 0) -> pd.DataFrame:
    """Simulate an export, train on it and forecast, and return the held-out metrics.

    Args:
        out: The folder to write. An earlier demo there is replaced, unless its files were changed.
        patients: How many people to simulate.
        seed: Of the people and of the training.
    """
    out = Path(out).expanduser()
    log.info(SYNTHETIC)
    with staged_folder(out, RESULT, renew=True) as folder, progress_folder(out) as progress:
        kept = progress / f"demo-{patients}-{seed}"
        export, run = kept / "synthetic", kept / "run"

        def name_final_place(record: logging.LogRecord) -> bool:
            record.msg, record.args = record.getMessage(), ()
            for place in (folder, run, kept):
                record.msg = record.msg.replace(str(place), str(out))
            return True

        log.addFilter(name_final_place)
        try:
            if not (export / VALUES_FILE).exists():
                simulate(export, patients=patients, seed=seed)
            metrics = train(export, run, seed=seed, overwrite=True)
            predict(run / "model", export, folder / "forecasts.csv")
            risks(run / "model", export, folder / "risks.csv")
        finally:
            log.removeFilter(name_final_place)
        shutil.copytree(run, folder, dirs_exist_ok=True)
        shutil.copytree(export, folder / export.name)
    log.info("%s\nThe model, metrics.csv, forecasts.csv and risks.csv are in %s", SYNTHETIC, out)
    log.info("To see who will cross, open %s", out / "report.html")
    return metrics
