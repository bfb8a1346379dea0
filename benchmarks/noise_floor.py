"""Squared error above the noise floor, for a comparison that was run on a simulated export.

    python benchmarks/noise_floor.py EXPORT COMPARISON

The floor is the error of someone who knows the true values on the days of each label.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from ehrbert.cohort.design import COHORTS
from ehrbert.cohort.labels import Labels
from ehrbert.readers import read
from ehrbert.simulation.truth import load_truth
from ehrbert.study import open_study
from ehrbert.timeline.windows import timeline_key


def noise_floor(export: Path) -> pd.DataFrame:
    study = open_study(read(export), COHORTS["paper"])
    cohort, records, truth = study.cohort, study.cohort.records, load_truth(export)
    person = pd.Index(study.person_ids).get_indexer(truth["person_id"].astype(str))
    visits = pd.Index(timeline_key(person, truth["date"].to_numpy().astype("datetime64[D]").astype(np.int64)))
    codes = [target["code"] for target in cohort.targets]
    target = cohort.labeller.target_of_item[records.item]
    values = truth[cohort.target_names].to_numpy()[visits.get_indexer(records.keys), target]
    true_labels = Labels(replace(records, value=values), codes, cohort.design.window_years)(cohort.windows)
    floor = np.nanmean((true_labels - cohort.labels) ** 2, axis=0)
    return pd.DataFrame({"floor": floor, "n": (~np.isnan(cohort.labels)).sum(axis=0)}, index=cohort.target_names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("export", type=Path)
    parser.add_argument("comparison", type=Path, help="what `ehrbert compare EXPORT --cohort paper` wrote")
    given = parser.parse_args()
    metrics = pd.read_csv(given.comparison / "metrics.csv")
    ours = metrics[metrics["model"] == "ehrbert"].set_index("target")
    table = noise_floor(given.export).loc[ours.index]
    if not table["n"].equals(ours["n"]):
        raise SystemExit("the comparison was not run on this export's paper cohort")
    best = ours["rmse"] - ours["difference"]
    ratio = (ours["rmse"] ** 2 - table["floor"]) / (best**2 - table["floor"])
    print("| Target | Labels | Floor | Best baseline | `ehrbert` | RMSE ratio | Ratio above the floor | Coverage |")
    print("|---" * 8 + "|")
    for target, row in ours.iterrows():
        rmses = f"{table['floor'][target] ** 0.5:.3f} | {best[target]:.3f} ({row['best_baseline']}) | {row['rmse']:.3f}"
        ratios = f"{row['ratio']:.3f} | {ratio[target]:.2f}"
        print(f"| `{target}` | {row['n']:,} | {rmses} | {ratios} | {row['coverage']:.1%} |")
    print(f"| Mean | | | | | {ours['ratio'].mean():.3f} | {ratio.mean():.2f} | |")


if __name__ == "__main__":
    main()
