import json

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import ehrbert
from ehrbert import EHRBertError
from ehrbert.checkpoint import open_checkpoint, save_checkpoint
from ehrbert.cohort.design import Design
from ehrbert.commands.train import plan_training
from ehrbert.readers import read
from ehrbert.study import open_study


def site(targets, codes, race, people=160):
    rng, ids = np.random.default_rng(len(codes)), np.arange(people)
    levels = {"sbp": 125, "hdl": 50, "bmi": 27}
    rows = [
        pd.DataFrame({"person_id": ids, "age": age + ids / 10, "code": name})
        .assign(value=levels[name] * (1 + 0.1 * np.sin(ids) + rng.normal(0, 0.03, people)))
        for name in targets
        for age in (30, 31, 35.5)
    ]  # fmt: skip
    rows += [
        pd.DataFrame({"person_id": ids[:held], "age": 30 + ids[:held] / 10, "code": code})
        for code, held in codes.items()
    ]
    return pd.concat(rows).assign(sex="F", race=race)


OLD = site(["sbp", "hdl"], {"gone": 150, "fading": 120, "shared": 90}, "white")
NEW = site(["hdl", "bmi"], {"fresh": 150, "shared": 100, "fading": 3, "rare": 20}, "asian")


@pytest.fixture(scope="module", params=["forecast", "paper"])
def old(request, tmp_path_factory):
    out = tmp_path_factory.mktemp(request.param)
    ehrbert.train(OLD, out, preset=request.param, max_steps=2)
    return out / "model"


@pytest.fixture(scope="module")
def task(old, tmp_path_factory):
    return plan_training(None, "all", old, None, 1, {}).prepare(NEW, *[tmp_path_factory.mktemp("work")] * 2)[1]


def test_the_vocabulary_grows_and_old_meanings_stay(task):
    before, after = task.start.processor, task.processor
    assert after.target_names == ["hdl", "bmi"]
    assert after.targets[0] == before.targets[1]
    assert after.measurements[0] == before.measurements[1]
    assert [entry["token"] for entry in after.codes] == ["fresh", "shared", "gone", "fading"]
    assert before.tokenizer.get_vocab().keys() < after.tokenizer.get_vocab().keys()
    assert after.categories["race"] == ["white", "asian"]
    assert after.summaries is None or after.summaries["codes"] == 2  # a mean of "fading" would be a count of 3


def test_the_encoder_starts_out_reading_the_old_site_as_before(task):
    models = [(task.start.model, task.start.processor), (task.finetuning_model().eval(), task.processor)]
    before, after = (model.ehrbert(**processor(OLD[OLD["code"] != "sbp"])).pooler_output for model, processor in models)
    torch.testing.assert_close(after, before)


def test_a_shared_target_keeps_its_own_part_of_the_head(task):
    layer = "future" if task.recipe.summaries else "output"
    before, after = (getattr(one.head, layer).weight.view(2, -1) for one in (task.start.model, task.finetuning_model()))
    torch.testing.assert_close(after[0], before[1])
    assert not any(torch.equal(after[1], own) for own in before)


@pytest.mark.parametrize("old", ["forecast"], indirect=True)
def test_summary_columns_of_one_name_hold_the_same_numbers(task):
    cohort, tables = open_study(read(OLD), Design()).cohort, []
    for processor in (task.start.processor, task.processor):
        summaries = processor.encode(cohort.records, cohort.windows).columns["summaries"]
        tables.append(dict(zip(processor.summary_columns.names, summaries.T, strict=True)))
    shared = [
        name for name in tables[0].keys() & tables[1].keys() if name[0] not in ("process", "bends", "setting", "person")
    ]
    assert {name[0] for name in shared} == {"series", "codes", "sex", "race"}
    for name in shared:
        np.testing.assert_allclose(tables[0][name], tables[1][name], atol=1e-6, err_msg=str(name))


@pytest.mark.parametrize("old", ["forecast"], indirect=True)
def test_the_old_gaussian_process_is_the_start_of_the_new_one(task):
    before, start = task.start.processor.filter, vars(task.start.process_for(task.processor))
    variance = torch.tensor(before["loadings"])[:, 1].square().sum(-1)
    torch.testing.assert_close(start["loadings"][:, 0, 0].square(), variance)
    assert start["mean_weights"][0].tolist() == pytest.approx(before["mean_weights"][1])
    assert start["log_noise"][1].isnan()
    assert task.processor.filter["log_noise"][0] != pytest.approx(before["log_noise"][1])


def test_train_fine_tunes_on_a_new_site(old, tmp_path):
    metrics = ehrbert.train(NEW, tmp_path, init=old, max_steps=2)
    assert set(metrics["target"]) == {"hdl", "bmi"}
    forecasts = ehrbert.predict(tmp_path / "model", NEW).groupby("target")["forecast"].mean().dropna()
    assert forecasts.to_dict() == pytest.approx({"hdl": 50, "bmi": 27}, rel=0.15)
    assert len(json.loads((tmp_path / "model" / "config.json").read_text())["fitted_people"]) == 2
    had, has = (transformers.AutoModel.from_pretrained(folder).other_heads for folder in (old, tmp_path / "model"))
    assert had.keys() == has.keys()


def test_a_model_that_was_only_pretrained_can_be_fine_tuned_but_not_used(task, tmp_path):
    save_checkpoint(task.pretraining_model(), task.processor, tmp_path / "mlm")
    with pytest.raises(EHRBertError, match="holds no forecasting head"):
        ehrbert.predict(tmp_path / "mlm", NEW)
    model = (
        plan_training(None, "all", tmp_path / "mlm", None, 2, {}).prepare(NEW, tmp_path, tmp_path)[1].finetuning_model()
    )
    pretrained = open_checkpoint(tmp_path / "mlm")
    torch.testing.assert_close(model.ehrbert.state_dict(), pretrained.ehrbert.cpu().state_dict())


@pytest.mark.parametrize("old", ["forecast"], indirect=True)
def test_another_preset_is_refused(old, tmp_path):
    with pytest.raises(EHRBertError, match="is of the preset forecast"):
        ehrbert.train(NEW, tmp_path, init=old, preset="paper")
