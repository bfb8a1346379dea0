import numpy as np
import pytest

from ehrbert.features.tokens import Concepts, Sequences
from ehrbert.fitting.vocabulary import build_tokenizer
from ehrbert.timeline.windows import Windows
from tests.records import records_of

SBP = {
    "code": "sbp",
    "unit": "",
    "aliases": [],
    "target": True,
    "mean": 120,
    "std": 10,
    "edges": list(range(100, 190, 10)),
}
CODES = [{"token": f"c{number}", "members": [f"c{number}"]} for number in range(300)]


@pytest.fixture(scope="module")
def tokenizer():
    return build_tokenizer([SBP], CODES)


def encode(tokenizer, rows, cutoff, max_tokens=512):
    records, concepts = records_of(rows, birth=-7305), Concepts([SBP], CODES, tokenizer.get_vocab())
    windows = Windows(np.array([0]), np.array([cutoff]), np.array([3.0]))
    batch = Sequences.from_readings(concepts.read(records), concepts, records.birth, windows, max_tokens).batch(
        np.array([0])
    )
    return {name: row[0].tolist() for name, row in batch.items()} | {
        "tokens": tokenizer.convert_ids_to_tokens(batch["input_ids"][0].tolist())
    }


def test_a_record_reads_as_in_the_paper(tokenizer):
    rows = [
        (1, 0, "c1", None),
        (1, 0, "sbp", 125),
        (1, 365, "c2", None),
        (1, 365, "unknown", None),
        (1, 731, "c3", None),
    ]
    found = encode(tokenizer, rows, cutoff=730)
    assert found["tokens"] == ["[CLS]", "sbp 30", "c1", "[SEP]", "c2", "[END]"]
    assert found["visit_ids"] == [0, 0, 0, 0, 1, 1]
    assert found["age_ids"] == [88, 80, 80, 80, 84, 88]
    assert found["values"] == [0, 0.5, 0, 0, 0, 0]
    assert found["times"] == pytest.approx([0, 2, 2, 2, 1, 0], abs=0.01)


def test_a_long_record_keeps_its_most_recent_whole_visits(tokenizer):
    rows = [(1, 10 * visit, f"c{2 * visit + part}", None) for visit in range(20) for part in range(2)]
    assert encode(tokenizer, rows, 999, max_tokens=9)["tokens"] == [
        "[CLS]",
        "c36",
        "c37",
        "[SEP]",
        "c38",
        "c39",
        "[END]",
    ]


@pytest.mark.parametrize("visit_id", [7, None])
def test_a_stay_of_50_000_events_leaves_room_for_the_history(tokenizer, visit_id):
    stay = [(1, 1000 + number % 25, f"c{number % 299}", None, visit_id) for number in range(50_000)]
    tokens = encode(tokenizer, [(1, 0, "sbp", 185), *stay, (1, 1020, "sbp", 105, visit_id)], 2000, max_tokens=128)[
        "tokens"
    ]
    assert {"sbp 90", "sbp 10"} <= set(tokens)


def test_a_code_spelt_like_a_special_token_gets_its_own():
    tokenizer = build_tokenizer([], [{"token": "[MASK]", "members": ["[MASK]"]}])
    assert len(tokenizer) == 7
