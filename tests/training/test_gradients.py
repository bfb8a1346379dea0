"""One optimiser step has the full batch's gradient, however the batch is split."""

import os
import socket
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
from transformers import TrainerCallback, TrainingArguments

import ehrbert

PEOPLE, TOKENS, VOCABULARY = 16, 9, 30
KINDS = ("mtr", "cutoffs", "mlm", "classes")
BLEND = {
    "head": "blend",
    "positions": "visits",
    "use_values": True,
    "num_summaries": 4,
    "horizons": [1, 3],
    "target_token_ids": [6, 7, 8, 9],
}


def problem(kind):
    """Labels are spread unevenly, so that a mean of the parts' means is not the mean."""
    torch.manual_seed(0)
    config = ehrbert.EHRBertConfig(
        vocab_size=VOCABULARY, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16,
        head_size=8, **(BLEND if kind == "cutoffs" else {}),
        hidden_dropout_prob=0, attention_probs_dropout_prob=0, head_dropout_prob=0, targets=list("abcd"),
    )  # fmt: skip
    tokens, person = torch.randint(6, VOCABULARY, (PEOPLE, TOKENS)), torch.ones(PEOPLE, dtype=torch.long)
    batch = {"input_ids": tokens, "age_ids": tokens, "visit_ids": tokens % 3}
    batch |= {"attention_mask": (torch.arange(TOKENS) < 6 + torch.arange(PEOPLE)[:, None] % 4).long()}
    batch |= {"sex_ids": person, "race_ids": person, "ethnicity_ids": person}
    if kind == "mlm":
        masked = torch.rand(PEOPLE, TOKENS) < torch.linspace(0, 1, PEOPLE)[:, None] ** 3
        masked &= batch["attention_mask"].bool()
        return ehrbert.EHRBertForMaskedLM(config), batch | {"labels": torch.where(masked, tokens, -100)}
    if kind == "classes":
        return ehrbert.EHRBertForSequenceClassification(config), batch | {"labels": (torch.arange(PEOPLE) < 3).long()}
    labels = torch.where(torch.arange(PEOPLE)[:, None] < torch.tensor([16, 7, 1, 0]), torch.randn(PEOPLE, 4), torch.nan)
    model = ehrbert.EHRBertForMultiTargetRegression(config)
    if kind == "cutoffs":
        model.head.linear.requires_grad_(False)  # as in training, where it is solved for
        labels = labels[:, None, None] + torch.randn(PEOPLE, 3, 2, 4)
        batch |= {
            "values": torch.randn(PEOPLE, TOKENS),
            "times": 2.0 - tokens % 3,
            "cutoffs": 2 * torch.rand(PEOPLE, 3),
        }
    return model, batch | {"labels": labels}


def gradients(model):
    return {name: weight.grad.cpu().clone() for name, weight in model.named_parameters() if weight.requires_grad}


def full_batch(kind):
    model, batch = problem(kind)
    loss = model.train()(**batch).loss
    loss.backward()
    return gradients(model), loss.item()


def one_step(kind, batch_size, accumulation, graphs, folder, on_gpu=False):
    """The second step's gradient, the evaluation loss and the world size."""
    model, batch = problem(kind)
    found = []

    class Record(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            found.append(gradients(model))

    arguments = TrainingArguments(
        str(folder), use_cpu=not on_gpu, max_steps=2, learning_rate=0, max_grad_norm=0, save_strategy="no",
        per_device_train_batch_size=batch_size, gradient_accumulation_steps=accumulation, per_device_eval_batch_size=3,
        ddp_find_unused_parameters=False, disable_tqdm=True, report_to="none", logging_steps=1,
    )  # fmt: skip
    rows = [{name: column[row] for name, column in batch.items()} for row in range(PEOPLE)]
    data = {"train_dataset": rows, "eval_dataset": rows}
    trainer = ehrbert.EHRBertTrainer(model, arguments, graphs=graphs, callbacks=[Record()], **data)
    assert trainer.graphs == (graphs and kind != "cutoffs")
    # Some batches are split, and not alike on each rank.
    with mock.patch("ehrbert.training.shapes.PART_CELLS", 200 if kind == "cutoffs" else 1000):
        loss = trainer.train().training_loss
    assert loss == pytest.approx(full_batch(kind)[1], rel=1e-4)
    return found[1], trainer.evaluate()["eval_loss"], arguments.world_size


def assert_as_full_batch(kind, gradient, eval_loss):
    expected, loss = full_batch(kind)
    assert max(value.abs().max() for value in expected.values()) > 1e-2
    torch.testing.assert_close(gradient, expected, atol=1e-6, rtol=1e-4)
    assert kind == "mlm" or eval_loss == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("accumulation", [1, 8])
@pytest.mark.parametrize("graphs", [False, True])
def test_accumulation(kind, accumulation, graphs, tmp_path):
    """Where there is a GPU it is used, and the graphs are then real ones."""
    found = one_step(kind, PEOPLE // accumulation, accumulation, graphs, tmp_path, torch.cuda.device_count() == 1)
    assert_as_full_batch(kind, *found[:2])


def test_two_ranks_with_accumulation(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}  # the package may not be installed
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__, tmp_path],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"},
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in "01":
        for (kind, _), (gradient, eval_loss, world_size) in torch.load(tmp_path / f"{rank}.pt").items():
            assert world_size == 2
            assert_as_full_batch(kind, gradient, eval_loss)


if __name__ == "__main__":
    steps = {(kind, graphs): one_step(kind, 2, 4, graphs, sys.argv[1]) for kind in KINDS for graphs in (False, True)}
    torch.save(steps, f"{sys.argv[1]}/{os.environ['RANK']}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    time.sleep(1)  # for gloo's threads, as in `training_run`
