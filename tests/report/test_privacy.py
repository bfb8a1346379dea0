"""The pages are read as an outsider would read them, and checked against the true counts."""

import itertools
import re

import numpy as np
import pandas as pd
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ehrbert.commands.results import write_results
from tests.report.conftest import findings_of

SMALL = range(1, 21)
SIZES = st.integers(1, 24) | st.integers(25, 400)
STUDIES = {
    "white": st.integers(1, 700),
    "black": SIZES,
    "rare": st.integers(1, 20),
    "men": SIZES,
    "unscored": SIZES,
    "width": st.sampled_from([3, 7, 12]),
}


def build(make_experiment, white, black, rare, **others):
    return make_experiment({"white": white, "black": black, "Zorblatt": rare}, **others)


@settings(max_examples=5)
@given(**STUDIES)
@example(white=2, black=1, rare=1, men=1, unscored=1, width=7)
@example(white=611, black=37, rare=3, men=9, unscored=13, width=7)
def test_no_page_or_figure_shows_an_id_or_gives_back_a_small_count(
    make_experiment, read_tables, tmp_path_factory, **study
):
    folder = tmp_path_factory.mktemp("report")
    write_results(build(make_experiment, **study), folder)
    page = (folder / "report.html").read_text(encoding="utf-8")
    text = re.sub(r"base64,[^\"]+", "", page) + "".join(path.read_text("utf-8") for path in folder.glob("*/*.svg"))
    assert not re.search(r"MRN\d|zorblatt", text, re.IGNORECASE)

    counts = re.findall(r"(?<![\d,;])(\d[\d,]*) people", text) + re.findall(r"Left out: ([\d,]+)", text)
    for title, table in read_tables(page).items():
        if title.startswith("Characteristics"):
            shown = table[table["section"].isin(["", "Sex", "Race", "Ethnicity"])].iloc[:, 2:]
        else:
            shown = table.filter(regex="^(People|Rows|Scored|Training|Tuning)")
        counts += [cell.split()[0] for cell in shown.to_numpy().ravel() if cell != "<25"]
    numbers = np.array([0, *(int(count.replace(",", "")) for count in counts)])
    assert len(counts) > 5 or study["white"] < 25
    assert np.gcd.reduce(numbers) not in SMALL  # so that no sum or difference of them is


@given(**STUDIES)
def test_no_percentage_stands_for_a_small_group_or_leaves_one_behind(make_experiment, **study):
    experiment = build(make_experiment, **study)
    found, cohort, forecast = findings_of(experiment), experiment.study.cohort, experiment.forecasts["ehrbert"]
    label = cohort.labels[:, 0]
    missed = (label < forecast.lower[:, 0]) | (label > forecast.upper[:, 0])

    def check(sets):
        """What is in each published set, outside all of them, and between any two that nest."""
        sizes = [members.sum() for members in sets] + [(~np.any(sets, axis=0)).sum()] * bool(sets)
        sizes += [(a & ~b).sum() for a, b in itertools.permutations(sets, 2) if (a >= b).all()]
        assert not set(sizes) & set(SMALL)

    covered = found.subgroups.query("target == 'sbp'").dropna(subset="coverage")
    if len(covered) or found.metrics["coverage"].notna().any():
        check([missed, ~missed])
    for name in ("sex", "race"):
        answers = getattr(cohort.records, name)[cohort.windows.person]
        groups = [answers == group for group in covered["group"][covered["heading"] == name.capitalize()]]
        check([group[missed] for group in groups])
        check([group[~missed] for group in groups])

    rows = list(found.thresholds.itertuples())
    check([side for row in rows for side in (label >= row.value, label < row.value)])
    assert len(found.calibration) <= len(label) // 21
    for value, points in found.threshold_points.groupby("value"):
        assert len(points) <= min((label >= value).sum(), (label < value).sum()) // 21
    shares = pd.concat([covered["coverage"], found.thresholds["observed"], found.threshold_points["observed"]])
    assert (shares.astype(float).round(2) == shares).all()  # more digits would give the exact total


def test_a_large_study_withholds_none_of_those(make_experiment):
    found = findings_of(make_experiment({"white": 1500, "black": 1500}, men=1500))
    assert found.subgroups["coverage"].notna().all()
    assert len(found.thresholds) == 3
    assert len(found.calibration) == 10


def test_coverage_over_all_targets_does_not_give_back_a_small_target(make_experiment):
    experiment = make_experiment({"white": 1000})
    cohort, forecast = experiment.study.cohort, experiment.forecasts["ehrbert"]
    cohort.labels[:40, 1] = cohort.labels[:40, 0]
    for values in (forecast.mean, forecast.lower, forecast.upper):
        values[:, 1] = values[:, 0]
    given = findings_of(experiment).subgroups.query("group == 'Everyone'").set_index("target")["coverage"].notna()
    assert given.to_dict() == {"sbp": True, "dbp": False, "all targets": False}
