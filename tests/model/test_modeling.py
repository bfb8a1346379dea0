import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ehrbert import EHRBertConfig, EHRBertForMultiTargetRegression, EHRBertModel
from ehrbert.features.gaussian_process import GaussianProcess, pool
from ehrbert.model.layers import Dropout
from ehrbert.model.objectives import masked_mse

SMALL = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
SMALL |= {"targets": ["a", "b"], "initializer_range": 0.3}


def batch(length, seed=0):
    torch.manual_seed(seed)
    return {
        "input_ids": torch.randint(6, 30, (1, length)),
        "age_ids": torch.randint(400, (1, length)),
        "visit_ids": torch.arange(length)[None] // 2,
        "values": torch.randn(1, length),
        "times": torch.rand(1, length),
        "attention_mask": torch.ones(1, length, dtype=torch.long),
        "summaries": torch.randn(1, 5),
    } | {f"{name}_ids": torch.tensor([1]) for name in ("sex", "race", "ethnicity")}


@pytest.fixture(scope="module", params=["mtr", "linear", "correction"])
def model(request):
    torch.manual_seed(0)
    config = EHRBertConfig(**SMALL, head=request.param, use_values=True, num_summaries=5)
    return EHRBertForMultiTargetRegression(config).eval()


@given(length=st.integers(2, 20), padding=st.integers(1, 20))
def test_padding_changes_nothing(model, length, padding):
    padded = batch(length + padding)
    padded["attention_mask"][:, length:] = 0
    plain = {
        name: value[:, :length] if value.ndim == 2 and name != "summaries" else value for name, value in padded.items()
    }
    torch.testing.assert_close(model(**padded).logits, model(**plain | {"attention_mask": None}).logits)


def test_the_fast_path_agrees_with_plain_attention_over_every_token(model):
    plain = model(**batch(9), output_attentions=True)
    assert plain.attentions[-1].shape == (1, 2, 9, 9)
    torch.testing.assert_close(model(**batch(9)).logits, plain.logits)


@pytest.mark.parametrize(
    "name", ["input_ids", "age_ids", "visit_ids", "sex_ids", "race_ids", "ethnicity_ids", "values", "times"]
)
def test_every_embedding_reaches_the_output(name):
    torch.manual_seed(0)
    encoder, inputs = EHRBertModel(EHRBertConfig(**SMALL, use_values=True)).eval(), batch(6)
    changed = inputs | {name: torch.ones_like(inputs[name]) * 2}
    assert not torch.allclose(encoder(**inputs).pooler_output, encoder(**changed).pooler_output, atol=1e-4)


def test_the_default_shape_is_the_papers():
    with torch.device("meta"):
        model = EHRBertForMultiTargetRegression(EHRBertConfig(targets=list("abcdefghijk")))
    assert [tuple(layer.weight.shape) for layer in model.head.shared] == [(500, 288), (500, 100), (500, 100)]
    specific = [*model.head.specific, model.head.output]
    assert [tuple(layer.weight.shape) for layer in specific] == [(11, 100, 100), (11, 100, 100), (11, 100, 1)]
    assert len(model.ehrbert.layers) == 6


def test_equation_2_weighs_each_target_alike_and_keeps_a_label_of_zero():
    labels = torch.tensor([[0.0, torch.nan, torch.nan], [2.0, 5.0, torch.nan]])
    predictions = torch.ones(2, 3, requires_grad=True)
    loss = masked_mse(predictions, labels)
    loss.backward()
    assert loss.item() == pytest.approx((1 + 16 + 0) / 3)
    assert (predictions.grad[labels.isnan()] == 0).all()


def test_dropout_keeps_the_mean_and_follows_torchs_seed():
    dropout, ones = Dropout(0.2), torch.ones(200_001)
    torch.manual_seed(0)
    first, second = dropout(ones), dropout(ones)
    torch.manual_seed(0)
    assert torch.equal(dropout(ones), first)
    assert not torch.equal(first, second)
    assert [(first == 0).float().mean().item(), first.mean().item()] == pytest.approx([0.2, 1], abs=0.005)


def test_the_gaussian_process_shrinks_as_the_textbook_says_and_borrows_from_a_correlated_target():
    # One lasting part with variance 1 and correlation 0.6, and noise of variance 1: one reading counts for half.
    loadings = torch.tensor([[[1.0, 0.0], [0.6, 0.8]]])
    process = GaussianProcess(loadings, torch.tensor([20.0]), torch.zeros(2), torch.zeros(2), torch.zeros(2, 7))
    cells = pool(np.array([0]), np.array([0]), np.array([1.0]), np.array([2.0]), (2, 2))
    mean, variance, _ = process.forecast(cells, torch.zeros(2, 3), torch.ones(2))
    np.testing.assert_allclose(mean, [[1, 0.6], [0, 0]], atol=1e-3)
    np.testing.assert_allclose(variance, [[1.5, 1.82], [2, 2]], atol=1e-3)
