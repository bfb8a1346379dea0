import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ehrbert.evaluation.disclosure import Disclosure, Ledger
from ehrbert.report.table import Table

SMALL, RULES = range(1, 21), Disclosure()
rounded_share, share_floor, true_share = RULES.rounded_share, RULES.share_floor, RULES.true_share


def round_count(count):
    return np.maximum(RULES.count(count), 0)


def test_no_difference_of_shown_counts_is_small():
    shown = np.unique(round_count(np.arange(2000)))
    assert not np.isin(shown[:, None] - shown, SMALL).any()
    assert np.abs(round_count(np.arange(25, 2000)) - np.arange(25, 2000)).max() <= 12


@settings(max_examples=300)
@given(st.sampled_from(SMALL), st.lists(st.integers(25, 140), min_size=1, max_size=3))
def test_a_total_and_its_other_parts_leave_a_small_part_uncertain(small, parts):
    every = np.arange(700)
    possible = [every[round_count(every) == round_count(part)] for part in parts]
    rest = np.arange(sum(map(min, possible)), sum(map(max, possible)) + 1)
    fits = (round_count(rest[:, None] + np.arange(25)) == round_count(small + sum(parts))).any(axis=0)
    assert fits[small]
    assert fits.sum() > 1


def test_no_share_times_its_shown_total_is_small():
    for whole, share_of in itertools.product(range(1, 160), (rounded_share, true_share)):
        for part in range(whole + 1):
            if not np.isnan(share := share_of(part, whole)) and part not in (0, whole):
                assert min(part, whole - part) > 20
                assert min(share, 1 - share) * round_count(whole) > 20
    assert (true_share(270, 300), rounded_share(110, 190)) == (0.9, 0.5)


def test_a_floor_is_true_and_the_same_for_every_small_rest():
    for whole in range(50, 400):
        floors = {share_floor(whole - rest, whole) for rest in range(25)}
        assert len(floors) == 1
        assert 0 <= floors.pop() < (whole - 24) / whole


@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 300)), max_size=6))
def test_admitted_sets_leave_no_small_group_between_them(spans):
    ledger, people = Ledger(300, RULES), np.arange(300)
    sets = [(min(span) <= people) & (people < max(span)) for span in spans]
    admitted = [members for members in sets if ledger.admit(members)]
    for sides in itertools.product([True, False], repeat=len(admitted)):
        cell = np.all([people >= 0, *(members == side for members, side in zip(admitted, sides, strict=True))], axis=0)
        assert cell.sum() not in SMALL


def test_a_refused_set_is_forgotten():
    ledger, people = Ledger(300, RULES), np.arange(300)
    assert [ledger.admit(people < edge) for edge in (100, 115, 130)] == [True, False, True]


def test_zero_is_said_unless_it_tells_of_a_few_and_the_step_can_be_chosen():
    assert (RULES.count(0, whole=300), RULES.count(0, whole=3), RULES.count(3)) == (0, -25, -25)
    assert (rounded_share(300, 300), rounded_share(0, 300)) == (1, 0) and np.isnan(rounded_share(3, 3))
    assert Disclosure.of(10).count([9, 14, 15]).tolist() == [-10, 10, 20]
    assert Disclosure.of(0).count([0, 1, 37], whole=38).tolist() == [0, 1, 37]
    assert np.isnan(Disclosure.of(0).mean_and_sd(np.ones(4))[0])


def test_a_column_of_dashes_is_left_out():
    table = Table.of("", ["Row", "A", "B", "C"], [["", "x", "–", "– / –", "−1.5"], ["", "y", "", "– / –", "–"]])
    assert table.to_frame().to_dict("list") == {"Row": ["x", "y"], "C": ["-1.5", "–"]}
