"""Detects tokens that a base model was never trained to output, which an adapter cannot teach it to write."""

import gguf
import numpy as np

from lowmem_ui.models.base import Base
from lowmem_ui.models.headers import Span

_NEIGHBOURS = 24
_ALIKE = 0.02
_TYPES = gguf.GGMLQuantizationType.__members__.keys() - {"I8", "I16", "I32", "I64", "F64"}  # They include the floats.


def is_untrained(base: Base, token: int) -> bool:
    """Whether the token's row in the output head is almost identical to a nearby row or to one of the last rows.

    Tokens never seen in training get the same gradient at every step, so their rows end up alike.
    """
    tables = {key: span for key, span in base.tensors().items() if len(span.shape) == 2 and span.dtype in _TYPES}
    head = tables[max(tables, key=lambda key: (tables[key].shape[0], "head" in key or "embed_out" in key))]
    if token >= head.shape[0]:
        return True
    first, last = max(token - _NEIGHBOURS, 0), max(head.shape[0] - _NEIGHBOURS, token + _NEIGHBOURS)
    spans = [head.rows(first, token + _NEIGHBOURS)] + [head.rows(last, head.shape[0])] * (last < head.shape[0])
    rows = np.concatenate([_values(base, span) for span in spans])
    own, others = rows[token - first], np.delete(rows, token - first, 0)
    return bool(np.linalg.norm(others - own, axis=1).min() <= _ALIKE * np.linalg.norm(own))


def _values(base: Base, span: Span) -> np.ndarray:
    content = np.frombuffer(base.read(span), np.uint8).reshape(span.shape[0], -1)
    return np.asarray(gguf.dequantize(content, gguf.GGMLQuantizationType[span.dtype]))
