import numpy as np
import pandas as pd
import pytest

from ehrbert.commands.options import sort_options
from ehrbert.readers import read
from tests.records import cohort_table


@pytest.fixture(scope="session")
def events():
    """600 people with a visit in the first half of each year from 2005 to 2014."""
    return cohort_table(600)


@pytest.fixture(scope="session")
def index():
    """Two rows each for the first 500 of them, and three ids that they lack."""
    number = np.arange(500).repeat(2)
    rows = {"person_id": [f"p{n}" for n in number], "index_date": ["2006-12-31", "2009-12-31"] * 500}
    rows |= {"split": np.select([number < 300, number < 360], ["train", "validation"], "test")}
    rows = pd.DataFrame(rows | {"Site": np.where(number % 2, "North", np.where(number % 10, "South", "SOUTH "))})
    strangers = rows[-3:].assign(person_id=["secret1", "secret2", "secret3"])
    return pd.concat([rows, strangers]).sample(frac=1, random_state=0).reset_index(drop=True)


def study_of(source, cohort="all", **options):
    chosen = sort_options(cohort, options)
    return chosen.open_study(read(source, None, chosen.people, **chosen.reading))


def shown(folder, name):
    """A table of the report, from its CSV file."""
    (path,) = folder.glob(f"tables/*-{name}*.csv")
    return pd.read_csv(path, dtype=str, keep_default_na=False)
