import html
import re

import numpy as np
import pandas as pd
import pytest

from ehrbert.cohort.design import Design
from ehrbert.evaluation.crossing import crossings_of
from ehrbert.evaluation.experiment import Experiment
from ehrbert.evaluation.findings import gather_findings
from ehrbert.evaluation.sensitivity import sensitivity_scores
from ehrbert.forecast.forecasts import Forecasts, thresholds_of
from ehrbert.readers import read
from ehrbert.study import open_study

NOISE = {"ehrbert": 4, "recalibrated": 4, "ridge": 8}  # any other model has 12


@pytest.fixture(scope="session")
def make_experiment():
    """An experiment with no training: a forecast is the label plus noise, three times as much for men."""

    def make(races, *, men=0, unscored=0, models=("ehrbert", "ridge"), code="sbp", width=7, seed=0, **options):
        rng, size = np.random.default_rng(seed), sum(races.values())
        people = pd.DataFrame(
            {
                "person_id": [f"MRN{7_000_000 + number}" for number in range(size)],
                "race": np.repeat(list(races), list(races.values())),
                "sex": np.where(rng.permutation(size) < men, "male", "female"),
                "age": rng.uniform(30, 70, size),
                "code": code,
                "value": rng.normal(128, 12, size).round(),
            }
        )
        later = people.assign(
            age=people["age"] + rng.uniform(5, 12, size), value=people["value"] + rng.normal(0, 8, size)
        )
        extra = people[:unscored].assign(person_id=people["person_id"] + "X")
        study = open_study(read(pd.concat([people, later, extra]), **options), Design())
        cohort, forecasts = study.cohort, {}
        male = cohort.records.sex[cohort.windows.person] == "male"
        for model in models:
            mean = cohort.labels + (rng.normal(0, NOISE.get(model, 12), size) * (1 + 2 * male))[:, None]
            forecasts[model] = Forecasts(mean)
            if model in ("ehrbert", "recalibrated"):
                chances = {
                    limit.key(entry["name"]): 0.5 + np.tanh((own - limit.value) / 5) / (2 if limit.high else -2)
                    for entry, own in zip(cohort.targets, mean.T, strict=True)
                    for limit in thresholds_of(entry)
                }
                forecasts[model] = Forecasts(mean, mean - width, mean + width, chances)
        return Experiment(
            "compare", {"seed": 7}, study, np.arange(size), np.arange(size) % 2, forecasts, pd.DataFrame()
        )

    return make


@pytest.fixture(scope="session")
def read_tables():
    """A page's tables by title, as the text that a reader sees. `section` is the heading above a row."""

    def cells(markup):
        return [html.unescape(cell) for cell in re.findall(r"<t[hd]\b[^>]*>(.*?)</t[hd]>", markup)]

    def parse(page):
        tables = {}
        for title, head, body in re.findall(
            r"Table \d+\.</b> (.*?)</figc.*?<thead>(.*?)</thead>(.*?)</table>", page, re.S
        ):
            rows = []
            for part in body.split("<tbody")[1:]:
                lines = list(map(cells, re.findall(r"<tr>(.*?)</tr>", part)))
                section = lines.pop(0)[0] if "rowgroup" in part else ""
                rows += [[section, *line] for line in lines]
            tables[html.unescape(title)] = pd.DataFrame(rows, columns=["section", *cells(head)])
        return tables

    return parse


def findings_of(experiment):
    return gather_findings(experiment, sensitivity_scores(experiment), crossings_of(experiment))
