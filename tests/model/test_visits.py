"""The default model: a causal transformer over visits, trained at many cut-offs at once."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import ehrbert
from ehrbert import EHRBertCollator, EHRBertError
from ehrbert.cohort.design import Design
from ehrbert.commands.train import plan_training
from ehrbert.features.tokens import FIRST_CODE
from ehrbert.model.visits import Visits
from ehrbert.readers import read
from ehrbert.study import open_study
from ehrbert.timeline.windows import YEAR, Windows
from ehrbert.training.optimizer import orthogonalise
from ehrbert.training.presets import FORECAST, RECIPES, adjust, capped, scaled_to
from ehrbert.training.task import build_task


@pytest.fixture(scope="module")
def study(export):
    return open_study(read(export), Design())


@pytest.fixture(scope="module")
def task(study):
    return build_task(study, study.split, FORECAST, 0)


def windows_of(task, places):
    """A batch of whole records, and each of its cut-offs as a window of its own, with its place in the batch."""
    data = task.finetuning_data()[0]
    batch, rows = data.__getitems__(places), data.rows[places]
    row, place = np.nonzero(np.arange(batch["cutoffs"].shape[1]) < np.diff(data.bounds)[rows, None])
    labelled = ~batch["labels"].isnan().flatten(2).all(2).numpy()[row, place]
    row, place = row[labelled], place[labelled]
    day = data.encoded.sequences.cutoff[rows][row] - np.rint(batch["cutoffs"].numpy()[row, place] * YEAR).astype(int)
    person = task.timelines.people[rows][row]
    return batch, Windows(person, day, np.full(len(day), 2.0)), (row, place)


def test_each_cut_off_in_training_has_the_forecast_and_the_label_of_the_record_cut_there(task, study):
    """So no cut-off sees what follows it, and what is trained is what forecasts."""
    batch, windows, places = windows_of(task, list(range(5, 400, 20)))
    model, processor = task.finetuning_model().eval(), task.processor
    model.head.share.fill_(1)
    alone = model(**processor.encode(study.cohort.records, windows).batch(np.arange(len(windows)))).logits
    together = model(**batch).logits[places][:, model.config.horizons.index(2)]
    assert len(windows) > 200 and alone.std(0).min() > 0.05
    # Age is given in quarter years at the record's own cut-off.
    torch.testing.assert_close(together, alone, atol=0.02, rtol=0)
    columns = [study.cohort.target_names.index(name) for name in processor.target_names]
    labels = processor.scale(study.cohort.labeller(windows)[:, columns])
    np.testing.assert_allclose(batch["labels"][places][:, 1], labels, atol=5e-3)


def test_the_quick_sums_of_a_forecast_are_those_of_training(task):
    model, batch = task.finetuning_model().eval(), task.encoded.batch(np.arange(40))
    batch["attention_mask"][::2, 5:9] = 0
    usual = model.ehrbert(**batch).last_hidden_state.detach()
    with torch.inference_mode():
        torch.testing.assert_close(model.ehrbert(**batch).last_hidden_state, usual, atol=1e-4, rtol=1e-4)


def test_no_forecast_moves_with_what_follows_its_cut_off(task):
    batch, model = task.finetuning_data()[0].__getitems__(list(range(300, 320))), task.finetuning_model().eval()
    batch["cutoffs"] = torch.full((20, 1), 2.0)
    later = (batch["times"] < 1.99) & (batch["input_ids"] > 5)
    other = {"input_ids": torch.where(later, 6, batch["input_ids"]), "values": batch["values"] + later}
    first, second = (model(**batch | change | {"labels": None}).logits for change in ({}, other))
    assert later.any(1).all()
    torch.testing.assert_close(first, second, atol=1e-6, rtol=0)


def test_only_training_and_tuning_people_have_cut_offs(task, study):
    splits = study.split[task.timelines.people]
    assert set(splits[task.timelines.is_train]) == {"train"} and set(splits[~task.timelines.is_train]) == {"tuning"}


def test_a_dataset_of_records_collates_to_the_batches_of_the_command(task):
    data = task.finetuning_data()[0]
    batch = EHRBertCollator(task.processor)(data.to_dataset().select([3, 90, 200]).to_list())
    direct = data.__getitems__([3, 90, 200])
    direct |= {name: direct[name] * direct["attention_mask"] for name in ("age_ids", "visit_ids")}  # padding differs
    torch.testing.assert_close(batch, direct, equal_nan=True)


def test_a_cut_off_before_the_part_of_a_record_that_fits_has_no_label(study):
    task = build_task(study, study.split, replace(FORECAST, max_tokens=30), 0)
    batch = task.finetuning_data()[0].__getitems__(list(range(300, 340)))
    too_early = batch["cutoffs"] > batch["times"].amax(1, keepdim=True) + 1e-3
    assert too_early.any() and batch["labels"][too_early].isnan().all()


def test_the_first_visit_of_a_long_record_and_all_of_a_crowded_one_count(run):
    model = ehrbert.EHRBertModel.from_pretrained(run / "model")
    codes = [entry["members"][0] for entry in model.processor.codes]
    events = pd.DataFrame({"person_id": "a", "age": 31 + np.arange(2000) / 100, "code": "sbp", "value": 120.0})
    crowd = pd.DataFrame({"person_id": "a", "age": 30, "code": codes})
    batch = model.processor(pd.concat([crowd, events]))
    assert len(codes) > 64 and (batch["visit_ids"] == 0).sum() > len(codes) and batch["visit_ids"].max() == 2000
    found = model(**batch)
    assert found.last_hidden_state.shape[:2] == batch["input_ids"].shape
    assert torch.equal(found.last_hidden_state[:, 0], found.pooler_output)


def test_one_wild_reading_moves_a_forecast_little_and_a_second_is_believed(run):
    steady = [118, 121, 119, 122, 120, 118, 121, 120]

    def forecast(values):
        events = pd.DataFrame(
            {"person_id": "a", "age": 30 + np.arange(len(values)) / 2, "code": "sbp", "value": values}
        )
        return ehrbert.predict(run / "model", events).set_index("target")["forecast"]["sbp"]

    usual = forecast(steady)
    assert abs(forecast([*steady[:-1], 240]) - usual) < 1.5
    assert abs(forecast([*steady[:4], 240, *steady[5:]]) - usual) < 1.5
    assert forecast([*steady[:-2], 190, 192]) - usual > 5


def test_size_and_steps_grow_with_the_cohort_unless_they_are_chosen():
    few, many = (scaled_to(FORECAST, people, is_trained=False) for people in (2_000, 500_000))
    assert few.config["hidden_size"] < many.config["hidden_size"]
    assert few.finetuning.max_steps < many.finetuning.max_steps
    assert few.finetuning.weight_decay > many.finetuning.weight_decay
    chosen = scaled_to(adjust(FORECAST, size="Large", learning_rate=1e-4, epochs=3), 2_000, is_trained=True)
    assert (chosen.config["hidden_size"], chosen.finetuning.learning_rate) == (256, 1e-4)
    assert (chosen.finetuning.epochs, chosen.finetuning.max_steps) == (3, None)
    in_comparison = scaled_to(capped(FORECAST, adjust(FORECAST, max_steps=10**6)), 2_000, is_trained=False)
    assert in_comparison.finetuning == few.finetuning
    assert adjust(RECIPES["retain"], size="large") == RECIPES["retain"]


@pytest.mark.parametrize(
    ("preset", "options"),
    [
        (None, {"size": "huge"}),
        (None, {"learning_rate": 0}),
        (None, {"learning_rate": np.nan}),
        ("paper", {"size": "base"}),
    ],
)
def test_a_size_or_a_rate_that_cannot_be_is_refused(preset, options):
    with pytest.raises(EHRBertError, match=r"--size|--learning-rate"):
        plan_training(preset, "all", None, None, 0, options)


def test_muon_keeps_a_matrix_s_axes_and_evens_out_their_lengths():
    matrix = torch.randn(8, 20, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -1.5, 8)[:, None]
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    lengths = left.T @ orthogonalise(matrix[None])[0] @ right.T
    torch.testing.assert_close(lengths, torch.eye(8), atol=0.35, rtol=0)


def test_the_embeddings_can_be_called_alone(run):
    model = ehrbert.EHRBertModel.from_pretrained(run / "model")
    batch = model.processor(pd.DataFrame({"person_id": "a", "age": [30, 31], "code": "sbp", "value": [120, 131]}))
    inputs = {name: value for name, value in batch.items() if name not in ("attention_mask", "summaries")}
    assert torch.equal(model.embeddings(**inputs), model(**batch, output_hidden_states=True).hidden_states[0])
    with pytest.raises(EHRBertError, match="needs `values`"):
        model.embeddings(**inputs | {"values": None})


def test_each_visit_counts_and_sums_the_readings_of_each_target():
    first, second, other = FIRST_CODE + 3, FIRST_CODE, FIRST_CODE + 1
    ids = torch.tensor([[first, first, other, second, first, second]])
    visit, mask = torch.tensor([[0, 0, 0, 1, 1, 1]]), torch.tensor([[1, 1, 1, 1, 1, 0]])
    visits = Visits.of(ids, visit, visit, mask, torch.tensor([[1.0, 2, 4, 8, 16, 32]]), 1.0 - visit)
    count, total = visits.readings(torch.tensor([first, second, -1]), FIRST_CODE + 4)
    assert count.tolist() == [[[2, 0, 0], [1, 1, 0]]]
    assert total.tolist() == [[[3, 0, 0], [16, 8, 0]]]
