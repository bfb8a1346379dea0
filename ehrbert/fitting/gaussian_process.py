"""Fit the Gaussian process by maximum likelihood on training windows: their histories and their labels."""

import numpy as np
import torch

from ehrbert.features.gaussian_process import FADED, JITTER, NUM_BINS, NUM_MEAN_TERMS, Cells, GaussianProcess
from ehrbert.features.outliers import damp_outliers
from ehrbert.features.summaries import Summariser
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import Windows

LASTING_YEARS = (50.0, 4.0, 0.2)
SHARES = (0.5, 0.2, 0.1)  # of the variance at the start; the rest is noise
STEPS, BATCH, MAX_WINDOWS = 400, 128, 40_000


def fit_gaussian_process(
    summariser: Summariser,
    records: Records,
    windows: Windows,
    labels: np.ndarray,
    seed: int,
    old: GaussianProcess | None = None,
) -> GaussianProcess:
    """Fit to `windows` of `records` and their `labels` [windows, targets], which are in clinical units.

    The parameters of `old`, where they are not NaN, are both the first guess and the centre of the prior.
    """
    rng, targets = np.random.default_rng(seed), labels.shape[1]
    chosen = rng.permutation(len(windows))[:MAX_WINDOWS]
    windows = windows[chosen]
    history, future = _histories(summariser, records, windows), summariser.scale.labels(labels[chosen], windows)
    person = torch.from_numpy(summariser.covariates(records, windows))

    start = torch.tensor(SHARES).sqrt()[:, None, None] * torch.eye(targets)
    noise = torch.full((targets,), 1 - sum(SHARES)).log()
    process = GaussianProcess(
        start.clone(),
        torch.tensor(LASTING_YEARS).log(),
        noise.clone(),
        noise.clone(),
        torch.zeros(targets, NUM_MEAN_TERMS),
    )
    for name, values in vars(old).items() if old else ():
        setattr(process, name, torch.where(values.isnan(), getattr(process, name), values))
    start, curves = process.loadings.clone(), process.mean_weights.clone()
    parameters = [tensor.requires_grad_() for tensor in vars(process).values()]
    optimiser = torch.optim.Adam(parameters, lr=0.03, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, STEPS)
    people = len(np.unique(windows.person))
    # Windows of like size share a batch, so that little of each factorisation is padding.
    batches = (history.count > 0).sum(1).argsort(stable=True).tensor_split(max(len(windows) // (BATCH // 4), 1))
    quarters = np.array_split(np.arange(len(batches)), min(4, len(batches)))
    for _ in range(STEPS):
        rows = torch.cat([batches[rng.choice(quarter)] for quarter in quarters])
        # The prior keeps a small cohort from finding correlations and age curves in noise.
        prior = (
            10 * (process.loadings - start).square().sum() + 10 * (process.mean_weights - curves)[:, 1:].square().sum()
        )
        loss = (
            likelihood_loss(process, history.take(rows), Cells(*(c[rows] for c in vars(future).values())), person[rows])
            + prior / people
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return process


def _histories(summariser: Summariser, records: Records, windows: Windows) -> Cells:
    shape = len(windows), len(summariser.columns.targets) * NUM_BINS
    cells = Cells(torch.zeros(shape, dtype=torch.long), *torch.zeros(3, *shape))
    for rows, part, own in records.histories(windows):
        readings = damp_outliers(summariser.of_targets(summariser.concepts.read(part)), summariser.concepts.jump)
        for name, column in vars(summariser.scale.history(readings, own)).items():
            getattr(cells, name)[rows, : column.shape[1]] = column
    return cells


def likelihood_loss(process: GaussianProcess, history: Cells, future: Cells, person: torch.Tensor) -> torch.Tensor:
    """A loss with the gradient of the negative log-likelihood of these windows' histories and labels.

    The likelihood's slope in the covariance K is (K^-1 - aa') / 2, where a = K^-1 residual. Taking it from there costs
    much less than going back through the factorisation.
    """
    cells = Cells(*(torch.cat(pair, 1) for pair in zip(vars(history).values(), vars(future).values(), strict=True)))
    noise = torch.cat([process.noise(history), process.log_label_noise.exp()[future.target] + JITTER], 1)
    real = cells.count > 0
    residual = (cells.value - process.mean(cells.target, cells.time, person)) * real
    parts, rates = process.loadings @ process.loadings.mT, (-process.log_years).exp()
    with torch.no_grad():
        marks = torch.nn.functional.one_hot(cells.target, parts.shape[1]).float() * real[..., None]
        lag = (cells.time[:, :, None] - cells.time[:, None]).abs_()
        fadings = [(lag * -rate).clamp_(min=FADED).exp_() for rate in rates]
        terms = [(marks @ part @ marks.mT).mul_(fading) for part, fading in zip(parts, fadings, strict=True)]
        factor = torch.linalg.cholesky(sum(terms, torch.diag_embed(torch.where(real, noise, 1))))
        root = torch.linalg.solve_triangular(factor, torch.eye(lag.shape[1]), upper=False)
        inverse = root.mT @ root
        pull = inverse @ residual[..., None]
        slope = inverse.addcmul_(pull, pull.mT, value=-1).div_(2)
        by_part = torch.stack(
            [marks.flatten(0, 1).T @ (fading.mul_(slope) @ marks).flatten(0, 1) for fading in fadings]
        )
        lag *= slope
        by_rate = -torch.stack([term.mul_(lag).sum() for term in terms])
        by_noise = slope.diagonal(dim1=1, dim2=2) * real
    pairs = ((parts, by_part), (rates, by_rate), (noise, by_noise), (residual, pull[..., 0]))
    return torch.stack([(value * gradient).sum() for value, gradient in pairs]).sum() / len(person)
