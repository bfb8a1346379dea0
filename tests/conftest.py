import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import ehrbert

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("EHRBERT_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("EHRBERT_TEST_DATA does not name the folder of public data sets")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    """A small simulated OMOP export."""
    folder = tmp_path_factory.mktemp("export") / "omop"
    ehrbert.simulate(folder, patients=600, seed=1)
    return folder


@pytest.fixture(scope="session")
def run(export, tmp_path_factory):
    """What `train` writes for that export, after a few steps. Tests must not change it."""
    folder = tmp_path_factory.mktemp("run") / "run"
    ehrbert.train(export, folder, max_steps=20, pretraining_epochs=1)
    return folder
