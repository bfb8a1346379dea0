"""Count what a model does not know in the histories that it is given, and say so."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ehrbert.features.tokens import INPUT_OF_KIND, Concepts, category_ids
from ehrbert.timeline.records import DEMOGRAPHICS, Records
from ehrbert.timeline.windows import Windows

log = logging.getLogger("ehrbert")


@dataclass
class UnknownInputs:
    """`concepts` and `categories` are what a model knows, and `without` the inputs that it does not read."""

    concepts: Concepts
    categories: Mapping[str, Sequence[str]]
    without: Sequence[str]

    def by_item(self, records: Records, windows: Windows) -> tuple[np.ndarray, np.ndarray]:
        """Each item's events in these histories (0 for a kind that is no input), and whether the model knows it."""
        counts = sum(np.bincount(part.item, minlength=len(part.items)) for _, part, _ in records.histories(windows))
        used = np.array([INPUT_OF_KIND.get(kind, "") not in ("", *self.without) for *_, kind in records.items], bool)
        return counts * used, np.diff(self.concepts.lookup(records)[1]) > 0

    def count(self, records: Records, windows: Windows) -> dict[str, int]:
        """How many events of these histories, and how many of these people's categories, the model does not know."""
        counts, known = self.by_item(records, windows)
        found = {"events": int(counts.sum()), "unknown_events": int(counts[~known].sum())}
        for name, ids in category_ids(self.categories, records, windows).items():
            unknown = (ids == 0) & (records.demographic(name, windows) != "") & (name not in self.without)
            found[f"unknown_{name}"] = int(unknown.sum())
        return found | {"set_aside": records.set_aside}


def log_unknown(counts: Mapping[str, int]) -> None:
    """`counts` are those of `UnknownInputs.count`, or a sum of several."""
    if counts["unknown_events"]:
        message = "%s of %s events have a code or unit that the model does not know, and were left out."
        log.warning(message, f"{counts['unknown_events']:,}", f"{counts['events']:,}")
    if count := counts["set_aside"]:
        log.warning("Readings of inpatient and emergency visits, left out as in training: %s.", f"{count:,}")
    for name in DEMOGRAPHICS:
        if count := counts[f"unknown_{name}"]:
            log.warning("People whose %s the model does not know, treated as not recorded: %s.", name, f"{count:,}")
