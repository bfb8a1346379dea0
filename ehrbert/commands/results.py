"""What `train`, `compare` and `evaluate` leave behind: tables, a report, a card, and scores on the screen."""

import logging
from pathlib import Path

from ehrbert.evaluation.attrition import followup_table
from ehrbert.evaluation.crossing import crossing_tables, crossings_of
from ehrbert.evaluation.experiment import Experiment
from ehrbert.evaluation.findings import gather_findings
from ehrbert.evaluation.sensitivity import sensitivity_scores
from ehrbert.report.card import write_card
from ehrbert.report.page import write_report
from ehrbert.report.terminal import scores_table
from ehrbert.spreadsheet import write_csv

log = logging.getLogger("ehrbert")


def write_results(experiment: Experiment, folder: Path) -> None:
    crossings = crossings_of(experiment)
    tables = crossing_tables(crossings) | {
        "metrics": experiment.metrics,
        "cohort": experiment.study.cohort.flow,
        "followup": followup_table(experiment),
        "sensitivity": sensitivity_scores(experiment),
    }
    if experiment.command == "compare":
        tables["folds"] = experiment.folds
    for name, table in (tables | {"audit": experiment.study.audit}).items():
        write_csv(table, folder / f"{name}.csv")
    checkpoint = folder / "model" if (folder / "model").is_dir() else None
    findings = gather_findings(experiment, tables["sensitivity"], crossings, checkpoint)
    write_report(findings, folder)
    if checkpoint:
        write_card(findings, checkpoint)


def log_results(experiment: Experiment) -> None:
    targets, paper_layout = experiment.study.cohort.targets, experiment.command == "compare"
    metrics = experiment.metrics[experiment.metrics["people"] >= (fewest := experiment.disclosure.fewest)]
    if metrics.empty:
        log.info("No scores are shown, since no target has a label from %d of the people scored.", fewest)
    else:
        log.info("%s", scores_table(metrics, targets, paper_layout=paper_layout, held_out=experiment.is_held_out))
