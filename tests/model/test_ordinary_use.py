"""What people do with any Transformers model."""

import json
import pickle
import warnings

import pandas as pd
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForSequenceClassification, Trainer, TrainingArguments

import ehrbert
from ehrbert import (
    EHRBertConfig,
    EHRBertError,
    EHRBertForMaskedLM,
    EHRBertForMultiTargetRegression,
    EHRBertForSequenceClassification,
    EHRBertModel,
)
from tests.model.test_kernels import problem

pytestmark = pytest.mark.filterwarnings("ignore:.*RANDOM", "ignore::FutureWarning")
EVENTS = pd.DataFrame({"person_id": ["b", "b", "a"], "age": [30, 32, 35], "code": "sbp", "value": [120, 131, 140]})
KINDS = ["mlm", "mtr", "linear", "correction", "blend", "classes"]
BLEND = {"head": "blend", "positions": "visits", "num_summaries": 3, "target_token_ids": [6, 7], "horizons": [1, 5]}


def model_and_batch(kind):
    changes = {"head": kind, "num_summaries": 3} if kind in ("linear", "correction") else {}
    model, batch = problem(kind, tokens=12, **BLEND if kind == "blend" else changes)
    batch = {name: value for name, value in batch.items() if name != "places"} | {"summaries": torch.randn(16, 3)}
    if kind == "classes":
        model.config.num_labels = 3
        return EHRBertForSequenceClassification(model.config), batch | {"labels": torch.arange(16) % 3}
    return model, batch


@pytest.mark.parametrize("kind", KINDS)
def test_lora_on_all_linear_layers_trains_merges_saves_and_loads(kind, tmp_path):
    model, batch = model_and_batch(kind)
    model.save_pretrained(tmp_path / "base")
    task = "SEQ_CLS" if kind == "classes" else None
    lora = peft.get_peft_model(
        type(model).from_pretrained(tmp_path / "base"), peft.LoraConfig(target_modules="all-linear", task_type=task)
    )
    before = lora.eval()(**batch).loss
    rows = [{name: column[row] for name, column in batch.items()} for row in range(16)]
    arguments = TrainingArguments(tmp_path, max_steps=15, learning_rate=1e-2, use_cpu=True, save_strategy="no")
    Trainer(lora, arguments, train_dataset=rows).train()
    trained = lora.eval()(**batch)
    assert trained.loss < 0.9 * before
    unused = {name for name, weight in lora.named_parameters() if "lora_B" in name and not weight.any()}
    assert all(kind == "mlm" and "pooler" in name for name in unused), unused

    lora.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(type(model).from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    auto = transformers.AutoModelForMaskedLM if kind == "mlm" else AutoModelForSequenceClassification
    lora.merge_and_unload().save_pretrained(tmp_path / "merged")
    for other in (loaded, auto.from_pretrained(tmp_path / "adapter"), auto.from_pretrained(tmp_path / "merged")):
        torch.testing.assert_close(other.eval()(**batch).logits, trained.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_embeddings_in_place_of_ids_a_tuple_and_gradient_checkpointing_change_nothing(kind):
    model, batch = model_and_batch(kind)
    expected = model.train()(**batch)
    embedded = batch | {"input_ids": None, "inputs_embeds": model.get_input_embeddings()(batch["input_ids"])}
    torch.testing.assert_close(model(**embedded, return_dict=False), (expected.loss, expected.logits))

    calls = []
    model.ehrbert.layers[0].qkv.register_forward_pre_hook(lambda *_: calls.append(1))
    model.gradient_checkpointing_enable()
    model(**batch).loss.backward()
    assert len(calls) == 2
    weight = model.get_input_embeddings().weight
    torch.testing.assert_close(weight.grad, torch.autograd.grad(expected.loss, weight)[0])


def test_a_resized_model_reads_new_tokens_and_is_still_a_whole_checkpoint(run, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(run / "model")
    size, batch = model.config.vocab_size, model.processor(EVENTS)
    model.resize_token_embeddings(size + 5)
    assert model(**batch | {"input_ids": torch.full_like(batch["input_ids"], size + 4)}).logits.isfinite().all()
    model.save_pretrained(tmp_path)
    pd.testing.assert_frame_equal(ehrbert.predict(tmp_path, EVENTS), ehrbert.predict(run / "model", EVENTS))
    pretrained = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path)
    pretrained.resize_token_embeddings(size + 9)
    assert pretrained(**batch).logits.shape[-1] == size + 9
    assert pretrained.mlm_decoder.weight is pretrained.get_input_embeddings().weight


def test_a_batch_keeps_its_people_through_pickle_and_to(run):
    batch = transformers.AutoProcessor.from_pretrained(run / "model")(EVENTS)
    again = pickle.loads(pickle.dumps(batch)).to("cpu")
    assert sorted(again.person_ids) == ["a", "b"] and again.person_ids == batch.person_ids
    torch.testing.assert_close(dict(again), dict(batch))


def test_the_tokenizer_encodes_as_the_processor_does(run):
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    ids = transformers.AutoProcessor.from_pretrained(run / "model")(EVENTS[:2])["input_ids"][0].tolist()
    _, first, separator, second, _ = tokenizer.convert_ids_to_tokens(ids)
    assert tokenizer(first, second)["input_ids"] == ids
    assert tokenizer([first, separator, second], is_split_into_words=True)["input_ids"] == ids


@pytest.mark.parametrize("labels", [{"num_labels": 2}, {"num_labels": 1}, {"id2label": {0: "a", 1: "b", 2: "c"}}])
def test_labels_ask_the_auto_class_for_the_classifier(run, labels, tmp_path):
    size, config = labels.get("num_labels", 3), AutoConfig.from_pretrained(run / "model", **labels)
    models = [
        AutoModelForSequenceClassification.from_pretrained(run / "model", config=config),
        AutoModelForSequenceClassification.from_config(config),
        model := AutoModelForSequenceClassification.from_pretrained(run / "model", **labels),
    ]
    assert {type(one) for one in models} == {EHRBertForSequenceClassification}
    model.classifier.bias.data += 1
    model.save_pretrained(tmp_path)
    with warnings.catch_warnings(action="error", category=UserWarning):
        loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    batch = loaded.processor(EVENTS)
    assert loaded(**batch).logits.shape == (2, size)
    torch.testing.assert_close(loaded(**batch).logits, model(**batch).logits)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["auto_map"]["AutoModelForSequenceClassification"].endswith("EHRBertForSequenceClassification")
    assert "unrecorded" in saved["fitted_on"]  # it has learnt from people who are not in its sums
    for forecast in (lambda: ehrbert.predict(tmp_path, EVENTS), lambda: transformers.pipeline(model=str(tmp_path))):
        with pytest.raises(EHRBertError, match="holds no forecasting head"):
            forecast()


@pytest.mark.parametrize(
    ("size", "labels", "stock"),
    [
        (3, torch.arange(16) % 3, F.cross_entropy),
        (1, torch.linspace(0, 1, 16), lambda logits, labels: F.mse_loss(logits[:, 0], labels)),
        (4, torch.eye(4).repeat(4, 1), F.binary_cross_entropy_with_logits),
    ],
    ids=["classes", "number", "several"],
)
def test_the_classifier_has_the_usual_losses(size, labels, stock):
    model, batch = problem("mtr", num_labels=size)
    found = EHRBertForSequenceClassification(EHRBertConfig(**model.config.to_dict() | {"num_labels": size}))(
        **batch | {"labels": labels}
    )
    torch.testing.assert_close(found.loss, stock(found.logits, labels))


@pytest.mark.parametrize(
    ("kind", "labels"),
    [
        ("mtr", torch.ones(16, 1)),
        ("mtr", torch.ones(2)),
        ("mtr", torch.ones(16, dtype=torch.long)),
        ("mlm", torch.ones(16, dtype=torch.long)),
        ("classes", torch.ones(16, 2)),
        ("classes", torch.ones(16, 3, dtype=torch.long)),
        ("classes", torch.rand(16)),
    ],
)
def test_labels_of_the_wrong_shape_are_refused(kind, labels):
    model, batch = model_and_batch(kind)
    with pytest.raises(EHRBertError, match="labels must"):
        model(**batch | {"labels": labels})


def test_a_misspelt_or_missing_keyword_is_refused(run):
    model, batch = model_and_batch("mtr")
    for one in (model.ehrbert, *(model_and_batch(kind)[0] for kind in KINDS)):
        with pytest.raises(TypeError, match="attention_masks"):
            one(attention_masks=batch["attention_mask"])
    with pytest.raises(EHRBertError, match="needs `age_ids`"):
        model(**batch | {"age_ids": None})
    with pytest.raises(EHRBertError, match="labels of each target"):
        model(**batch, num_items_in_batch=torch.tensor(32))
    with pytest.raises(TypeError, match="hiden_size"):
        EHRBertConfig(hiden_size=8)
    for auto in (AutoConfig, AutoModelForSequenceClassification):
        with pytest.raises(TypeError, match="num_lables"):
            auto.from_pretrained(run / "model", num_lables=3)
    with pytest.raises(TypeError, match="num_labels is for"):
        EHRBertForMultiTargetRegression.from_pretrained(run / "model", num_labels=3)


def test_shards_and_variants_are_written_checked_and_replaced(run, tmp_path):
    model = EHRBertModel.from_pretrained(run / "model")
    model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, max_shard_size="150KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2 and all("-of-" in shard.name for shard in shards)
    model.save_pretrained(tmp_path, variant="copy")
    for variant in (None, "copy"):
        loaded = EHRBertForMaskedLM.from_pretrained(tmp_path, variant=variant)
        torch.testing.assert_close(loaded.all_weights(), load_file(run / "model" / "model.safetensors"))
    shards[1].write_bytes(shards[1].read_bytes()[:-4] + b"abcd")
    with pytest.raises(EHRBertError, match=f"{shards[1].name}: is damaged"):
        EHRBertModel.from_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    assert {path.name for path in tmp_path.glob("model.*")} == {"model.safetensors", "model.copy.safetensors"}
    assert not list(tmp_path.glob("model-*"))


def test_a_new_head_is_one_class_and_one_registration(run, export, tmp_path, monkeypatch):
    monkeypatch.setattr("ehrbert.model.base.HEADS", dict(ehrbert.model.base.HEADS))

    class Counts(ehrbert.Objective):
        def loss(self, logits, labels, count=None):
            return F.poisson_nll_loss(logits[:, 0], labels, reduction="sum") / (count or len(labels))

    @ehrbert.register_head("AutoModelForSequenceClassification")
    class EHRBertForCounts(ehrbert.EHRBertPreTrainedModel):
        objective = Counts()

        def __init__(self, config):
            super().__init__(config)
            self.ehrbert, self.rate = EHRBertModel(config), nn.Linear(config.hidden_size, 1)
            self.post_init()

        def forward(self, labels=None, num_items_in_batch=None, **inputs):
            logits = self.rate(self.ehrbert(**inputs).pooler_output)
            return {"loss": self.objective.loss(logits, labels, num_items_in_batch), "logits": logits}

    model = EHRBertForCounts.from_pretrained(run / "model")
    dataset = ehrbert.build_dataset(model.processor, export).select(range(200)).remove_columns("labels")
    dataset = dataset.add_column("labels", [9] * 200)  # integers, on records long enough to be taken in parts
    arguments = TrainingArguments(tmp_path, max_steps=8, learning_rate=0.02, per_device_train_batch_size=200)
    collator = ehrbert.EHRBertCollator(model.processor)
    trainer = ehrbert.EHRBertTrainer(model, arguments, collator, dataset, dataset)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 5
    trainer.save_model(tmp_path / "counts")
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path / "counts")
    torch.testing.assert_close(loaded.rate.state_dict(), model.rate.cpu().state_dict())
