"""What `train`, `compare` and `evaluate` leave behind: tables, a report, a card, and scores on the screen."""

import logging
from pathlib import Path

from ehrbert.evaluation.experiment import Experiment
from ehrbert.evaluation.findings import gather_findings
from ehrbert.report.card import write_card
from ehrbert.report.page import write_report
from ehrbert.report.terminal import scores_table
from ehrbert.spreadsheet import write_csv

log = logging.getLogger("ehrbert")


def write_results(experiment: Experiment, folder: Path) -> None:
    tables = {
        "metrics": experiment.metrics,
        "thresholds": experiment.thresholds,
        "cohort": experiment.study.cohort.flow,
    }
    if experiment.command == "compare":
        tables["folds"] = experiment.folds
    for name, table in (tables | {"audit": experiment.study.audit}).items():
        write_csv(table, folder / f"{name}.csv")
    checkpoint = folder / "model" if (folder / "model").is_dir() else None
    findings = gather_findings(experiment, checkpoint)
    write_report(findings, folder)
    if checkpoint:
        write_card(findings, checkpoint)


def log_results(experiment: Experiment) -> None:
    targets, paper_layout = experiment.study.cohort.targets, experiment.command == "compare"
    log.info(
        "%s", scores_table(experiment.metrics, targets, paper_layout=paper_layout, held_out=experiment.is_held_out)
    )
