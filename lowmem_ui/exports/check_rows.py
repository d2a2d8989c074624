"""The few examples by which an export is checked. This imports transformers, so only a job uses it."""

from itertools import islice

from lowmem_ui import folders
from lowmem_ui.data.findings import Findings
from lowmem_ui.data.shapes.examples import Examples
from lowmem_ui.data.tokens.encode import Encoder
from lowmem_ui.data.tokens.rows import IGNORED, TRAINING, Row, RowFile
from lowmem_ui.exports.prompting import tokenizer_of
from lowmem_ui.models.facts import context_length
from lowmem_ui.runs.folder import RunFolder
from lowmem_ui.runs.trained import Trained
from lowmem_ui.settings.schema import Recipe

_NUM_CANDIDATES = 16
_MOST_ANSWER_TOKENS = 128
_MOST_PADDED_TOKENS = 512


def rows_to_check(trained: Trained) -> list[Row]:
    """Return rows from the run's training data, or else the sample data: enough for one short pass, at least one."""
    rows = sorted(map(_shortened, _candidates(trained)), key=lambda row: len(row.input_ids))
    return [row for count, row in enumerate(rows, 1) if count == 1 or count * len(row.input_ids) <= _MOST_PADDED_TOKENS]


def _candidates(trained: Trained) -> list[Row]:
    if trained.run:
        run = RunFolder(trained.run)
        file = RowFile(run.data / TRAINING, run.record.recipe.objective.rows_each)
        rows = list(file.stream(range(0, len(file), max(len(file) // _NUM_CANDIDATES, 1))))
        return rows[:: file.rows_each]  # For preference pairs, take only the chosen answer.
    length = min(context_length(trained.base.config) or _MOST_PADDED_TOKENS, _MOST_PADDED_TOKENS)
    encoder = Encoder(tokenizer_of(trained), trained.generation_settings(), length, Findings())
    examples = islice(Examples([folders.SAMPLE_DATA], Recipe(), Findings()), _NUM_CANDIDATES)
    return [Row(each["input_ids"], each["labels"]) for example in examples for each in encoder.encode(*example)]


def _shortened(row: Row) -> Row:
    stop = next(place for place, label in enumerate(row.labels) if label != IGNORED) + _MOST_ANSWER_TOKENS
    return Row(row.input_ids[:stop], row.labels[:stop])
