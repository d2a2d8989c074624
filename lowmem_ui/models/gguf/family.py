"""What must be known about a family to write its GGUFs and to read them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from lowmem_ui.models.gguf.rope import Rope
from lowmem_ui.models.gguf.rules import IgnoredWindow, Rule, Values

_Rule = TypeVar("_Rule", bound=Rule)
# These are stated for every family by the tensors' shapes and by `Family.rope`.
_ALWAYS_STATED = {"rope_parameters", "tie_word_embeddings", "vocab_size"}


@dataclass(frozen=True)
class Family:
    architecture: str  # llama.cpp's name.
    rules: tuple[Rule, ...]  # Where two state the same key, the later one holds.
    rope: Rope = field(default_factory=Rope)
    # GGUF names that the gguf package's table lacks, by the tensor's name within its layer.
    names: Mapping[str, str] = field(default_factory=dict)
    marker: str | None = None  # A header key that tells this family from an earlier one of the same architecture.
    head: Literal["optional", "required", "tied"] = "optional"  # What llama.cpp expects of `output.weight`.
    shifts_norms: bool = False  # Whether transformers stores a norm's weight less 1.
    # Whether transformers stores an expert as inputs x outputs, with the gate's and the up projection's alternating.
    turns_experts: bool = False
    spare_tensors: tuple[str, ...] = ()  # Other writers keep these in layers that do not use them.
    keys_by_layer: tuple[str, ...] = ()  # The config keys that may differ from layer to layer.
    text_families: tuple[str, ...] = ()  # Set if the model also sees, and its `text_config` is of one of these.

    @property
    def config_keys(self) -> set[str]:
        """The config keys that are written, fixed or harmless."""
        return _ALWAYS_STATED.union(*(rule.config_keys for rule in self.rules))

    def rule(self, kind: type[_Rule]) -> _Rule | None:
        return next((rule for rule in self.rules if isinstance(rule, kind)), None)

    def obstacles(self, config: Values) -> Iterator[str]:
        """Yield each config setting that a GGUF cannot represent, as text such as "key = value"."""
        text = config
        if self.text_families:  # transformers builds the text model from `text_config` alone.
            text = config.get("text_config") or {}
            if text.get("model_type") not in (None, *self.text_families):
                yield f"a text model of the family {text['model_type']}"
            if config.get("is_causal") is False:
                yield "is_causal = False"
        for rule in self.rules:
            yield from rule.obstacles(text)
        by_layer = set().union(*(text.get("per_layer_config") or {}).values())
        yield from (f"{key} in per_layer_config" for key in sorted(by_layer - set(self.keys_by_layer)))
        yield from self.rope.obstacles(text)

    def ignored_window(self, text: Values) -> int | None:
        """Return the size of a sliding window that transformers applies and llama.cpp ignores, or None."""
        size = rule.size(text) if (rule := self.rule(IgnoredWindow)) else None
        return size if size and size < text.get("max_position_embeddings", math.inf) else None
