"""How much of what codes tell each model misses, on simulated records whose best forecast is known.

"Missed" is a model's squared error above the best forecast's, over that of `no_transformer` when it is given no
codes. It is 0 for a model that learnt everything, and 1 for one that learnt nothing from them. It shows what a model
can learn, and says nothing of its accuracy on people.
"""

import argparse
import tempfile
import time

import pandas as pd
from common import print_table

import ehrbert
from ehrbert.cohort.splits import HELD_OUT, assign_splits
from ehrbert.simulation.known_best import INDEX_DATE, known_best

MODELS = ("ehrbert", "no_transformer", "ridge", "trees")


def missed(people: int, seed: int, **options: object) -> dict[str, object]:
    events, truth = known_best(people, seed)
    truth = truth[assign_splits(truth["person_id"]) == HELD_OUT]
    floor = ((truth["label"] - truth["best"]) ** 2).groupby(truth["target"]).mean()

    def above_floor(**options: object) -> pd.DataFrame:
        with tempfile.TemporaryDirectory() as folder:
            metrics = ehrbert.train(events, folder, index_date=INDEX_DATE, **options)
        return metrics.pivot(index="model", columns="target", values="rmse") ** 2 - floor

    start, found = time.perf_counter(), above_floor(**options)
    row: dict[str, object] = {"People": f"{people:,}", "Seconds": time.perf_counter() - start}
    blind = above_floor(without="conditions,drugs,procedures", max_steps=1).loc["no_transformer"]
    return row | (found / blind).mean(axis=1)[list(MODELS)].to_dict()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", type=int, default=[3_000, 10_000, 30_000], metavar="PEOPLE")
    parser.add_argument("--seed", type=int, default=0, help="draws the causes and the people")
    parser.add_argument("--pretraining-epochs", type=float)
    given = parser.parse_args()
    rows = (missed(people, given.seed, pretraining_epochs=given.pretraining_epochs) for people in given.sizes)
    print_table("The share missed, on the held-out fifth", rows)
