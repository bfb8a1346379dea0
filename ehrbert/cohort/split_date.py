"""Who is held out when a study is split by time."""

import numpy as np

from ehrbert.cohort.design import Design
from ehrbert.cohort.labels import days
from ehrbert.cohort.selection import Entries, design_cutoffs
from ehrbert.cohort.splits import HELD_OUT, assign_splits
from ehrbert.timeline.records import Records


def split_by_date(
    records: Records, design: Design, entries: Entries | None, person_ids: np.ndarray, split: np.ndarray
) -> np.ndarray:
    """Each person's split. Where people have cut-offs of their own, those decide.

    Someone who can be both fitted by the date and scored after it keeps their usual `split`. Anyone without an earlier
    cut-off is held out, or who is fitted would depend on what happened later.
    """
    if entries is not None:
        person, cutoff = entries.person[entries.person >= 0], entries.cutoff[entries.person >= 0]
    elif design.index_visit is not None:
        person, cutoff = np.arange(len(records)), design_cutoffs(records, design, records.span()[1], dated=True)
    else:
        return split
    end, day = cutoff + days(design.gap_years + design.window_years), design.split_day
    earlier, fits, later = (
        np.bincount(person, has, len(split)) > 0 for has in (cutoff < day, end <= day, cutoff >= day)
    )
    return assign_splits(person_ids, ~earlier | (later & ((split == HELD_OUT) | ~fits)))
