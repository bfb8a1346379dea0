"""How far each measurement can change between readings before `features/outliers.py` doubts it."""

import numpy as np
import pandas as pd

from ehrbert.features.outliers import in_series
from ehrbert.fitting.vocabulary import MIN_PEOPLE, TAIL_PEOPLE, rounded
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.timeline.arrays import ColumnBuffer
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import Windows

JUMP_PEOPLE, JUMP_QUANTILE = 20_000, 0.98


def add_jumps(processor: EHRBertProcessor, records: Records, windows: Windows) -> None:
    """Give each measurement that lacks it a `jump`: a change between readings that few people's latest exceeds."""
    concepts, latest = processor.concepts, ColumnBuffer()
    for _, part, _ in records.histories(windows[:: len(windows) // JUMP_PEOPLE + 1]):
        readings = concepts.read(part)
        rows, earlier = in_series(readings, readings.concept < concepts.num_measurements)
        last = np.flatnonzero((earlier > 0) & (np.roll(earlier, -1) == 0))
        change = np.abs(readings.value[rows[last]] - readings.value[rows[last - 1]])
        latest.add(concept=readings.concept[rows[last]], change=change)
    for concept, changes in pd.DataFrame(latest.columns()).groupby("concept")["change"]:
        if len(changes) >= 2 * MIN_PEOPLE and "jump" not in processor.measurements[concept]:
            level = min(JUMP_QUANTILE, 1 - TAIL_PEOPLE / len(changes))
            if jump := rounded(changes.quantile(level), 2):
                processor.measurements[concept]["jump"] = concepts.jump[concept] = jump
