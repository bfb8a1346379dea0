"""Every fast path against plain PyTorch: a stock `BertModel` with the same weights, padded, under SDPA."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from benchmarks.peer import StockEncoder
from ehrbert import EHRBertConfig, EHRBertForMaskedLM, EHRBertForMultiTargetRegression
from ehrbert.forecast import inference
from ehrbert.model.kernels import attention, causal_attention, linear
from ehrbert.training import shapes
from ehrbert.training.graphs import GraphedSteps
from ehrbert.training.shapes import FixedShapes, bucket, split_by_length
from tests.commands.test_train import PAPER, task_of
from tests.records import cohort_table

SHAPE = {"vocab_size": 40, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 48}
SHAPE |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "head_dropout_prob": 0}
SHAPE |= {"targets": ["a", "b"], "initializer_range": 0.15, "use_values": True}


def problem(kind, people=16, tokens=45, **changes):
    torch.manual_seed(0)
    mask = torch.arange(tokens) < torch.linspace(3, tokens, people)[:, None]
    ids, person = torch.randint(6, 40, mask.shape) * mask, torch.ones(people, dtype=torch.long)
    batch = {"input_ids": ids, "attention_mask": mask.long(), "age_ids": ids, "visit_ids": ids % 3}
    batch |= {"values": torch.randn(mask.shape), "times": torch.rand(mask.shape)}
    batch |= {"sex_ids": person, "race_ids": person, "ethnicity_ids": person}
    config = EHRBertConfig(**SHAPE | changes)
    if kind != "mlm":
        return EHRBertForMultiTargetRegression(config), batch | {"labels": torch.randn(people, 2)}
    masked = (torch.rand(mask.shape) < 0.2) & mask & (torch.arange(tokens) > 0)
    places = masked.argsort(dim=1, descending=True, stable=True)[:, : masked.sum(1).max()]
    return EHRBertForMaskedLM(config), batch | {"labels": torch.where(masked, ids, -100), "places": places}


def loss_and_gradient(model, batch, bf16=False):
    """The gradient of the embeddings, which every layer's lies behind."""
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        loss = model.train()(**batch).loss
    return loss, torch.autograd.grad(loss, model.ehrbert.embeddings.code_embeddings.weight)[0]


@pytest.mark.parametrize("kind", ["mlm", "mtr"])
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-4), (True, 0.15)], ids=["fp32", "bf16"])
def test_the_loss_and_its_gradient_are_those_of_stock_bert(kind, bf16, tolerance):
    model, batch = problem(kind, head="linear")
    stock = copy.deepcopy(model)
    stock.ehrbert = StockEncoder(stock.ehrbert)
    (loss, gradient), (expected, expected_gradient) = (
        loss_and_gradient(model, batch, bf16),
        loss_and_gradient(stock, batch),
    )
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    assert (gradient - expected_gradient).norm() < tolerance * expected_gradient.norm()


def test_masked_places_alone_give_every_gradient_of_all_places():
    model, batch = problem("mlm")
    few, every = (model(**batch | {"places": places}).loss for places in (batch["places"], None))
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in (few, every)))


@given(rows=st.integers(1, 40), bias=st.booleans())
def test_linear_is_torchs(rows, bias):
    torch.manual_seed(rows)
    tensors = [torch.randn(shape) for shape in [(rows, 33, 7), (5, 7), (5,)][: 2 + bias]]
    with torch.no_grad():
        torch.testing.assert_close(linear(*tensors), F.linear(*tensors))


@pytest.mark.parametrize("length", [1, 7, 16, 21])
@torch.no_grad()
def test_keys_that_fill_a_vector_are_never_seen(length):
    torch.manual_seed(0)
    parts, mask = torch.randn(3, 2, 2, length, 4), torch.arange(length) < torch.tensor([1, length]).view(2, 1, 1, 1)
    torch.testing.assert_close(causal_attention(*parts, 0), F.scaled_dot_product_attention(*parts, is_causal=True))
    for seen in (mask, None):
        torch.testing.assert_close(attention(*parts, seen, 0), F.scaled_dot_product_attention(*parts, seen))


def test_attention_with_dropout_is_sdpa_on_average():
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 2, 5, 4).expand(-1, 20_000, -1, -1, -1)
    mask = torch.tensor([True, True, True, True, False]).view(1, 1, 1, 5)
    dropped = attention(query, key, value, mask, 0.2)
    expected = F.scaled_dot_product_attention(query, key, value, mask, dropout_p=0.2)
    torch.testing.assert_close(torch.std_mean(dropped, 0), torch.std_mean(expected, 0), atol=0.03, rtol=0)


@pytest.mark.parametrize("bf16", [False, True])
def test_batch_companions_do_not_move_a_forecast(bf16, monkeypatch):
    monkeypatch.setattr(inference, "has_bf16", lambda *_: bf16)
    task = task_of(cohort_table(200).sample(frac=0.7, random_state=0), PAPER)
    config = task.config(None)
    config.head, config.num_hidden_layers = "linear", 2
    model, rows = EHRBertForMultiTargetRegression(config), np.arange(40)[::-1]
    together = inference.run_model(model, task.encoded, rows)
    alone = np.concatenate([inference.run_model(model, task.encoded, row) for row in rows[:, None]])
    exact = model(**task.encoded.batch(rows)).logits.detach().numpy()
    assert np.abs(together - alone).max() < 0.01 * together.std(0).min()
    assert np.abs(together - exact).max() < (0.05 if bf16 else 1e-4) * together.std(0).min()


def test_there_are_few_shapes_and_little_padding():
    sizes = np.array([bucket(length) for length in range(1, 513)])
    assert len(set(sizes)) == 48
    assert (np.arange(1, 513) <= sizes).all()
    assert (sizes[16:] / np.arange(17, 513)).max() < 1.125


@pytest.mark.parametrize("kind", ["mlm", "mtr"])
def test_fixed_shapes_change_no_gradient(kind):
    model, batch = problem(kind)
    padded = FixedShapes(lambda _: batch, model.objective)(None)
    assert padded["input_ids"].shape == (16, 48)
    torch.testing.assert_close(loss_and_gradient(model, padded), loss_and_gradient(model, batch))


@pytest.mark.parametrize("kind", ["mlm", "mtr"])
def test_parts_without_padding_add_up_to_the_padded_batch(kind, monkeypatch):
    monkeypatch.setattr(shapes, "PART_CELLS", 30_000)
    model, batch = problem(kind)
    count = {"num_items_in_batch": (batch["labels"] != -100).sum(None if kind == "mlm" else 0)}
    parts = list(split_by_length(batch, model.config, model.objective))
    assert sum(part["input_ids"].numel() for part in parts) < 0.7 * batch["input_ids"].numel()
    totals = tuple(map(sum, zip(*(loss_and_gradient(model, part | count) for part in parts), strict=True)))
    torch.testing.assert_close(totals, loss_and_gradient(model, batch))


@pytest.mark.parametrize("kind", ["mlm", "mtr", "correction"])
def test_a_step_never_waits_for_a_value(kind):
    """A graph cannot hold such a wait. Tensors on the meta device have no values, so one would raise."""
    changes = {"head": "correction", "num_summaries": 3} if kind == "correction" else {}
    model, batch = problem(kind, hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1, **changes)
    batch |= {"summaries": torch.ones(16, 3)}
    steps = GraphedSteps(model.to("meta").train(), compiled=False)
    assert steps({name: tensor.to("meta") for name, tensor in batch.items()}).shape == ()


def test_a_step_compiles_whole_and_once_for_all_lengths(monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **options: compile_(f, **options, fullgraph=True, backend=backend))
    model = problem("mtr", num_hidden_layers=2)[0].train()
    steps = GraphedSteps(model, compiled=True)
    for tokens in (24, 56):
        batch = problem("mtr", tokens=tokens)[1]
        model.zero_grad()
        found = steps(batch), model.ehrbert.embeddings.code_embeddings.weight.grad
        torch.testing.assert_close(found, loss_and_gradient(model, batch))
    assert len(graphs) == 1
