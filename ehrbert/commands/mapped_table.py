"""A large DataFrame that is built in parts, and whose numbers stay on disk until they are read."""

from dataclasses import dataclass, field
from typing import IO

import numpy as np
import pandas as pd


@dataclass
class MappedTable:
    """`file` is an empty temporary file. The table keeps its contents alive after it is closed."""

    file: IO[bytes]
    columns: list[str] = field(default_factory=list)
    others: list[pd.DataFrame] = field(default_factory=list)  # each part's columns that are no floats

    def add(self, part: pd.DataFrame) -> None:
        self.columns = list(part)
        self.file.write(np.ascontiguousarray(part.select_dtypes("float64").to_numpy()).data)
        self.others.append(part.select_dtypes(exclude="float64").copy())

    def table(self) -> pd.DataFrame:
        """It can be changed like any other, since the mapping copies a page when it is written to."""
        others = pd.concat(self.others, ignore_index=True)
        floats = [name for name in self.columns if name not in others]
        self.file.flush()
        numbers = np.asarray(np.memmap(self.file, np.float64, "c", shape=(len(others), len(floats))))
        table = pd.DataFrame(numbers, columns=floats, copy=False)
        for name in others:
            table.insert(self.columns.index(name), name, others[name])
        return table
