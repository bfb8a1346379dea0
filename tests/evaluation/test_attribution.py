import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ehrbert.evaluation.attribution import LATEST, shapley_values, split_history
from ehrbert.features.tokens import Readings


def by_definition(play, parts):
    values = 0
    for order in itertools.permutations(range(parts)):
        turn = np.array(order)
        values = values + np.diff(play(turn < np.arange(parts + 1)[:, None]), axis=0)[turn]
    return values / math.factorial(parts)


@given(st.integers(1, 6), st.integers(0, 1000))
def test_few_parts_get_their_exact_shapley_values(parts, seed):
    table = np.random.default_rng(seed).normal(size=(2**parts, 2))

    def play(kept):
        return table[kept @ 2 ** np.arange(parts)]

    values, errors, baseline = shapley_values(play, parts, 256)
    assert values == pytest.approx(by_definition(play, parts))
    assert not errors.any()
    assert baseline == pytest.approx(table[0])


@given(st.integers(10, 40), st.integers(0, 1000))
def test_sampling_is_exact_when_parts_act_two_at_a_time(parts, seed):
    pairs = np.random.default_rng(seed).normal(size=(parts, parts))
    values, _, _ = shapley_values(lambda kept: ((kept @ pairs) * kept).sum(axis=1, keepdims=True), parts, 512)
    assert values[:, 0] == pytest.approx((pairs.sum(axis=0) + pairs.sum(axis=1)) / 2)


def test_parts_that_hide_each_other_share_their_effect():
    asked = []

    def play(kept):
        asked.append(len(kept))
        return 8.0 * kept[:, :4].any(axis=1, keepdims=True)

    values, errors, _ = shapley_values(play, 30, 4096)
    truth = np.where(np.arange(30) < 4, 2.0, 0.0)[:, None]
    assert sum(asked) <= 4096
    assert values.sum() == pytest.approx(8)
    assert values == pytest.approx(truth, abs=0.2)
    assert 0.5 < np.sqrt(np.mean(((values - truth) / errors) ** 2)) < 1.5


def test_a_repeated_code_is_one_part_and_the_latest_readings_stand_alone():
    day = np.arange(8).repeat(2)
    readings = Readings(np.zeros(16, int), day, np.tile([0, 1], 8), np.zeros(16), day)
    part = split_history(readings, np.array([True, False]))
    target, code = part[::2], part[1::2]
    assert len(set(code)) == 1
    assert len(set(target[:-LATEST])) == 1
    assert len({*target, *code}) == LATEST + 2
