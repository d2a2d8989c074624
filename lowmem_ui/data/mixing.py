"""How much of each file a run learns: its weight, and for large data an estimate from the beginnings of some files."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lowmem_ui.data.readers.data_file import DataFile

_MOST_SAMPLED_FILES = 30


def sample_of(files: Sequence[DataFile]) -> dict[DataFile, float]:
    """Choose the files by which to judge all, in their order. Each comes with how many times its size it stands for.

    Files of another kind or with other settings are sampled apart, so that one table is not lost among many books.
    """
    groups: dict[object, list[DataFile]] = defaultdict(list)
    for file in files:
        groups[file.path.suffix.lower(), file.recipe].append(file)
    stands_for: dict[DataFile, float] = {}
    for group in groups.values():
        chosen = group[:: len(group) // max(_MOST_SAMPLED_FILES // len(groups), 1) + 1]
        chosen = group if len(files) <= _MOST_SAMPLED_FILES else chosen
        whole, part = (max(sum(file.num_bytes for file in each), 1) for each in (group, chosen))
        stands_for |= dict.fromkeys(chosen, whole / part)
    return {file: stands_for[file] for file in files if file in stands_for}


def repeated(numbers: Sequence[int], factors: NDArray[np.float64]) -> list[int]:
    """Repeat each number by its factor. Fractions are spread evenly: at 0.5 every second number is kept."""
    totals = np.floor(np.cumsum(factors) + 0.5 + 1e-9).astype(int)
    return list(np.repeat(numbers, np.diff(totals, prepend=0)).tolist()) or list(numbers[:1])
