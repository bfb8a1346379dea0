"""Work that is done a few people at a time, or by a quicker route, gives what the plain way gives."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from ehrbert.cohort.design import Design
from ehrbert.features.gaussian_process import JITTER, NUM_MEAN_TERMS, Cells, GaussianProcess
from ehrbert.fitting import gaussian_process
from ehrbert.fitting.ridge import PENALTIES, solve_penalised
from ehrbert.readers import read
from ehrbert.study import open_study
from ehrbert.training.presets import FORECAST, PAPER
from ehrbert.training.task import build_task


@pytest.fixture(scope="module")
def data(export):
    return read(export)


@pytest.fixture(autouse=True)
def short_fit(monkeypatch):
    monkeypatch.setattr(gaussian_process, "STEPS", 3)


def everything(task):
    return task.encoded.batch(np.arange(len(task.windows))) | {
        "evidence": torch.from_numpy(task.encoded.evidence),
        "labels": torch.from_numpy(task.labels),
        "cutoff": torch.from_numpy(task.windows.cutoff),
    }


@pytest.mark.parametrize(("recipe", "design"), [(FORECAST, Design()), (PAPER, Design(index_visit=2))])
def test_a_task_is_the_same_in_many_parts_as_in_one(data, monkeypatch, recipe, design):
    found = []
    for size in (10**9, 9_000):
        monkeypatch.setattr("ehrbert.timeline.records.PART_SIZE", size)
        study = open_study(data, design)
        found.append((study, build_task(study, study.split, recipe, 0)))
    (whole, one), (study, many) = found
    assert len(list(study.cohort.records.split())) > 5
    assert whole.fingerprint == study.fingerprint
    assert (one.processor.measurements, one.processor.codes) == (many.processor.measurements, many.processor.codes)
    torch.testing.assert_close(
        everything(pickle.loads(pickle.dumps(many))), everything(one), equal_nan=True, atol=1e-4, rtol=0
    )


def test_windows_in_any_order_are_encoded_as_from_the_whole_records(data, monkeypatch):
    study = open_study(data, Design())
    task, records = build_task(study, study.split, replace(FORECAST, max_tokens=32), 0), study.cohort.records
    processor, windows = task.processor, task.windows[np.random.default_rng(0).permutation(len(task.windows))[:900]]
    rows = np.arange(len(windows))
    plain = processor.encode_readings(records, windows, processor.concepts.read(records)).batch(rows)
    monkeypatch.setattr("ehrbert.timeline.records.PART_SIZE", 9_000)
    torch.testing.assert_close(processor.encode(records, windows).batch(rows), plain, atol=1e-4, rtol=0)

    monkeypatch.setattr("ehrbert.features.encoded.MOST_EXACT_WINDOWS", 100)
    halved = processor.encode(records, windows)
    assert halved.columns["summaries"].itemsize == 2
    torch.testing.assert_close(halved.batch(rows), plain, atol=1e-4, rtol=1e-3)


@pytest.fixture
def process():
    """A process of three targets, five windows' histories and labels with gaps in both, and their covariates."""
    torch.manual_seed(0)
    shapes = [(3, 3, 3), (3,), (3,), (3,), (3, NUM_MEAN_TERMS)]
    count = torch.randint(1, 4, (5, 8)) * (torch.arange(8) < torch.tensor([8, 0, 3, 1, 6])[:, None])
    history = Cells(torch.randint(3, (5, 8)), -10 * torch.rand(5, 8), torch.randn(5, 8), count.float())
    labelled = (torch.rand(5, 3) < 0.7).float()
    future = Cells(torch.arange(3).expand(5, -1), torch.full((5, 3), 3.7), torch.randn(5, 3), labelled)
    return (
        GaussianProcess(*((torch.randn(shape) / 2).requires_grad_() for shape in shapes)),
        history,
        future,
        torch.randn(5, 3),
    )


def joint_normal(process, history, future, person, window):
    """The mean, covariance and values of one window's cells and then all its labels."""
    real = history.count[window] > 0
    target, time, value = (
        torch.cat([getattr(history, name)[window, real], getattr(future, name)[window]])
        for name in ("target", "time", "value")
    )
    noise = torch.cat([process.noise(history)[window, real], process.log_label_noise.exp() + JITTER])
    covariance = noise.diag() + sum(
        (loadings @ loadings.T)[target][:, target] * (-(time[:, None] - time).abs() / years).exp()
        for loadings, years in zip(process.loadings, process.log_years.exp(), strict=True)
    )
    return process.mean(target[None], time[None], person[window, None])[0], covariance, value


@torch.no_grad()
def test_the_gaussian_process_forecasts_the_conditional_normal(process):
    mean, variance, _ = process[0].forecast(process[1], process[3], torch.full((5,), 3.7))
    for window in range(5):
        usual, covariance, value = joint_normal(*process, window)
        gain = torch.linalg.solve(covariance[:-3, :-3], covariance[:-3, -3:]).T
        assert mean[window] == pytest.approx((usual[-3:] + gain @ (value - usual)[:-3]).numpy(), abs=1e-4)
        left = (covariance[-3:, -3:] - gain @ covariance[:-3, -3:]).diag() - JITTER
        assert variance[window] == pytest.approx(left.numpy(), abs=1e-4)


def test_the_gaussian_process_is_fitted_along_the_gradient_of_its_likelihood(process):
    surprise, parameters = 0, list(vars(process[0]).values())
    for window in range(5):
        usual, covariance, value = joint_normal(*process, window)
        seen = torch.cat([torch.ones(len(value) - 3), process[2].count[window]]) > 0
        normal = torch.distributions.MultivariateNormal(usual[seen], covariance[seen][:, seen])
        surprise -= normal.log_prob(value[seen]) / 5
    found = torch.autograd.grad(gaussian_process.likelihood_loss(*process), parameters)
    torch.testing.assert_close(found, torch.autograd.grad(surprise, parameters), atol=1e-4, rtol=1e-4)


def test_one_rotation_solves_the_ridge_for_every_penalty():
    table = np.random.default_rng(0).normal(size=(20, 31))
    gram, wanted = table[:, 1:].T @ table[:, 1:], table[:, 1:].T @ table[:, :1]
    for own in (np.arange(30) % 7 == 2, np.zeros(30, bool)):
        penalties = [penalty * np.diag(np.where(own, share, 1)) for share in (1, 0.1) for penalty in PENALTIES]
        expected = np.hstack([np.linalg.solve(gram + penalty, wanted) for penalty in penalties])
        np.testing.assert_allclose(solve_penalised(np.tril(gram), wanted, own, [0.1]), expected, atol=1e-12)
