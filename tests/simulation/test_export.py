"""The files are valid OMOP 5.4, and the command that writes them behaves."""

import pandas as pd
import pytest
import typer
from typer.testing import CliRunner

from ehrbert.cli.simulate import simulate as simulate_command
from ehrbert.commands.simulate import simulate
from ehrbert.errors import EHRBertError
from ehrbert.simulation.catalogue import LOCAL_VOCABULARY
from ehrbert.simulation.truth import load_truth

REQUIRED = {
    "person": "person_id gender_concept_id year_of_birth race_concept_id ethnicity_concept_id",
    "observation_period": "observation_period_id person_id observation_period_start_date observation_period_end_date "
    "period_type_concept_id",
    "visit_occurrence": "visit_occurrence_id person_id visit_concept_id visit_start_date visit_end_date "
    "visit_type_concept_id",
    "condition_occurrence": "condition_occurrence_id person_id condition_concept_id condition_start_date "
    "condition_type_concept_id",
    "drug_exposure": "drug_exposure_id person_id drug_concept_id drug_exposure_start_date drug_exposure_end_date "
    "drug_type_concept_id",
    "measurement": "measurement_id person_id measurement_concept_id measurement_date measurement_type_concept_id",
    "cdm_source": "cdm_source_name cdm_source_abbreviation cdm_holder source_release_date cdm_release_date "
    "cdm_version_concept_id vocabulary_version",
    "concept": "concept_id concept_name domain_id vocabulary_id concept_class_id concept_code valid_start_date "
    "valid_end_date",
    "concept_relationship": "concept_id_1 concept_id_2 relationship_id valid_start_date valid_end_date",
    "concept_ancestor": "ancestor_concept_id descendant_concept_id min_levels_of_separation max_levels_of_separation",
}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("name", REQUIRED)
def test_required_columns_and_keys(omop, name):
    table = omop(name)
    assert table[REQUIRED[name].split()].notna().all(axis=None)
    assert table.get(f"{name}_id", table.index).is_unique
    for column in table.filter(like="concept_id"):
        assert table[column].isin(omop("concept")["concept_id"]).all(), column
        assert table[column].max() < 2**31


@pytest.mark.parametrize(
    ("name", "concept", "date", "domain"),
    [
        ("condition_occurrence", "condition_concept_id", "condition_start_date", "Condition"),
        ("drug_exposure", "drug_concept_id", "drug_exposure_start_date", "Drug"),
        ("measurement", "measurement_concept_id", "measurement_date", "Measurement"),
    ],
)
def test_an_event_belongs_to_its_visit_and_its_domain(omop, name, concept, date, domain):
    events = omop(name)
    visits = omop("visit_occurrence").set_index("visit_occurrence_id").loc[events["visit_occurrence_id"]]
    assert (visits["person_id"].to_numpy() == events["person_id"]).all()
    assert (visits["visit_start_date"].to_numpy() == events[date]).all()
    assert set(omop("concept").set_index("concept_id").loc[events[concept].unique(), "domain_id"]) == {domain}


def test_visits_lie_in_the_observation_period_of_a_known_person(omop):
    visits = omop("visit_occurrence").merge(omop("observation_period"), how="left", validate="many_to_one")
    assert set(visits["person_id"]) == set(omop("person")["person_id"])
    assert visits.eval("observation_period_start_date <= visit_start_date <= observation_period_end_date").all()


def test_invented_concepts_are_local(omop):
    concept = omop("concept")
    assert (concept["vocabulary_id"] == LOCAL_VOCABULARY).equals(concept["concept_id"] > 2_000_000_000)
    assert not concept.duplicated(["vocabulary_id", "concept_code"]).any()


def test_real_concepts_agree_with_a_public_vocabulary(omop, public_data):
    public = pd.read_csv(public_data / "omop_synthea27nj" / "CONCEPT.csv", dtype={"concept_code": str})
    both = omop("concept").merge(public, on="concept_id")
    assert len(both) > 70
    assert both["concept_code_x"].tolist() == both["concept_code_y"].tolist()


def test_conditions_have_parents_and_products_have_ingredients(omop):
    is_a = omop("concept_relationship").query("relationship_id == 'Is a'")
    assert omop("condition_occurrence")["condition_concept_id"].isin(is_a["concept_id_1"]).all()
    ingredients = omop("concept").query("concept_class_id == 'Ingredient'")["concept_id"]
    links = omop("concept_ancestor").query("min_levels_of_separation > 0")
    links = links[links["ancestor_concept_id"].isin(ingredients)]
    assert omop("drug_exposure")["drug_concept_id"].isin(links["descendant_concept_id"]).all()
    assert links["ancestor_concept_id"].value_counts().min() >= 2


def test_chunks_hold_different_people(birth_dates):
    assert (birth_dates.to_numpy()[:5000] == birth_dates.to_numpy()[5000:10_000]).mean() < 0.01


def test_the_seed_decides_every_byte(tmp_path):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        simulate(tmp_path / name, patients=30, seed=seed)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert not load_truth(tmp_path / "a").equals(load_truth(tmp_path / "c"))


@pytest.mark.parametrize("patients", [1, 25])
def test_the_result_counts_the_rows_of_every_file(tmp_path, patients):
    written = simulate(tmp_path, patients=patients)
    assert set(written["file"]) == {path.as_posix() for path in contents(tmp_path)}
    assert written.set_index("table").loc["person", "rows"] == patients
    for file, rows in zip(written["file"], written["rows"], strict=True):
        assert len((pd.read_csv if file.endswith(".csv") else pd.read_parquet)(tmp_path / file)) == rows


@pytest.mark.parametrize(("name", "value"), [("patients", 0), ("patients", 2.5), ("patients", 10**9), ("seed", -1)])
def test_a_bad_number_is_refused_and_nothing_is_written(tmp_path, name, value):
    with pytest.raises(EHRBertError, match=f"^{name}: must be"):
        simulate(tmp_path / "out", **{"patients": 5, name: value})
    assert not list(tmp_path.iterdir())


def test_only_an_earlier_simulation_is_overwritten(tmp_path):
    simulate(tmp_path / "simulated", patients=2)
    with pytest.raises(EHRBertError, match="--overwrite"):
        simulate(tmp_path / "simulated", patients=3)
    simulate(tmp_path / "simulated", patients=3, overwrite=True)
    assert load_truth(tmp_path / "simulated")["person_id"].nunique() == 3

    (tmp_path / "person.csv").write_text("real records")
    with pytest.raises(EHRBertError, match="not empty"):
        simulate(tmp_path, patients=3, overwrite=True)
    assert (tmp_path / "person.csv").read_text() == "real records"


def test_a_folder_without_truth_is_named(tmp_path):
    with pytest.raises(EHRBertError, match=r"values\.parquet: not found"):
        load_truth(tmp_path)


def test_command_line(tmp_path):
    app = typer.Typer()
    app.command()(simulate_command)
    result = CliRunner().invoke(app, [str(tmp_path / "typed"), "--patients", "4", "--seed", "7"])
    assert "4 synthetic people" in result.output
    simulate(tmp_path / "called", patients=4, seed=7)
    assert contents(tmp_path / "typed") == contents(tmp_path / "called")
