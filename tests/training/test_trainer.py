import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers import Trainer, TrainerCallback, TrainingArguments

import ehrbert
from ehrbert import EHRBertCollator, EHRBertTrainer
from ehrbert.model import kernels
from ehrbert.training.arguments import stage_arguments
from ehrbert.training.presets import Stage
from tests.training.test_gradients import PEOPLE, problem


def rows_of(batch):
    return [{name: column[row] for name, column in batch.items()} for row in range(PEOPLE)]


def test_it_overrides_nothing_private_and_nothing_that_has_gone():
    inherited = {name for name in vars(EHRBertTrainer) if hasattr(Trainer, name) and not name.startswith("__")}
    assert inherited == {name for name in vars(EHRBertTrainer) if not name.startswith("_")}


def test_with_two_visible_gpus_it_stays_on_one(tmp_path, monkeypatch):
    monkeypatch.setattr(nn.DataParallel, "__init__", lambda *args, **kwargs: pytest.fail("DataParallel was used"))
    model, batch = problem("mtr")
    arguments = TrainingArguments(tmp_path, use_cpu=True, num_train_epochs=1, save_strategy="no")
    arguments._n_gpu = 2
    assert arguments.train_batch_size == 16
    assert EHRBertTrainer(model, arguments, train_dataset=rows_of(batch)).train().global_step == 2


def test_graphs_are_the_default_on_a_gpu_only_for_our_own_step(tmp_path, monkeypatch):
    class Changed(EHRBertTrainer):
        pass

    model, _ = problem("mtr")
    collator = EHRBertCollator.__new__(EHRBertCollator)
    arguments = TrainingArguments(tmp_path, use_cpu=True)
    trainers = [
        EHRBertTrainer(model, arguments, data_collator=collator),
        EHRBertTrainer(model, arguments),
        EHRBertTrainer(model, arguments, data_collator=collator, compute_loss_func=min),
        Changed(model, arguments, data_collator=collator),
    ]
    assert not any(trainer.graphs for trainer in trainers)
    monkeypatch.setattr(TrainingArguments, "device", torch.device("cuda"))
    assert [trainer._may_use_graphs() for trainer in trainers] == [True, False, False, False]
    monkeypatch.setenv("EHRBERT_FAST_GPU", "0")
    assert not trainers[0]._may_use_graphs()


@pytest.mark.parametrize(("ranks", "steps"), [(1, 600), (4, 254)])
def test_more_ranks_take_fewer_steps_and_no_more_epochs(ranks, steps):
    stage = Stage(epochs=2, learning_rate=1, batch_size=256, max_steps=600, evaluations=2)
    found = stage_arguments(stage, examples=130_000, width=64, seed=0, batches_a_step=ranks)
    assert (found["max_steps"], found["logging_steps"]) == (600 if ranks == 1 else -1, steps // 2)


def test_attention_on_a_gpu_does_without_cudnn(monkeypatch):
    class OnGpu:
        is_cuda, is_cpu = True, False

    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *args, **kwargs: torch.backends.cuda.cudnn_sdp_enabled()
    )
    assert kernels.attention(OnGpu(), None, None, None, 0.1) is False
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("keeps", ["nothing", "snapshots", "its own saves"])
def test_it_stops_early_and_ends_on_the_best_weights(keeps, tmp_path):
    model, batch = problem("mtr")
    seen, losses = [], iter([3, 1, 2, 2, 0])

    class Record(TrainerCallback):
        def on_evaluate(self, *args, **kwargs):
            seen.append(copy.deepcopy(model.state_dict()))

    saving = {"save_strategy": "steps", "save_steps": 3} if keeps == "its own saves" else {"save_strategy": "no"}
    arguments = TrainingArguments(
        tmp_path / "out", use_cpu=True, max_steps=9, eval_strategy="steps", eval_steps=1, **saving
    )
    EHRBertTrainer(
        model,
        arguments,
        None,
        rows_of(batch),
        rows_of(batch),
        compute_metrics=lambda _: {"loss": next(losses)},
        callbacks=[Record()],
        patience=2,
        snapshots=tmp_path / "snapshots" if keeps == "snapshots" else None,
    ).train()
    assert len(seen) == 4 and not torch.equal(seen[1]["head.output.bias"], seen[3]["head.output.bias"])
    torch.testing.assert_close(model.state_dict(), seen[1], rtol=0, atol=0)
    assert keeps == "its own saves" or not list((tmp_path / "out").glob("*"))


def test_grouping_by_length_leaves_predictions_in_order(run, export, tmp_path):
    model = ehrbert.EHRBertForMultiTargetRegression.from_pretrained(run / "model")
    dataset, collator = (
        ehrbert.build_dataset(model.processor, export).select(range(40)),
        ehrbert.EHRBertCollator(model.processor),
    )
    arguments = TrainingArguments(tmp_path, use_cpu=True, train_sampling_strategy="group_by_length")
    trainer = EHRBertTrainer(model, arguments, collator, dataset, dataset)
    expected = model(**collator(dataset.to_list()))
    np.testing.assert_allclose(trainer.predict(dataset).predictions, expected.logits.detach(), atol=1e-4)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.predict(dataset).metrics["test_loss"])
    lengths = [batch["attention_mask"].sum(1) for batch in trainer.get_train_dataloader()]
    assert (
        sorted(torch.cat(lengths).tolist()) == torch.cat(sorted((part.sort()[0] for part in lengths), key=sum)).tolist()
    )
