"""Where each of a model's tensors lies in a checkpoint, by transformers' own rules for renaming and joining them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lowmem_ui.errors import InputError
from lowmem_ui.models.formats import is_companion
from lowmem_ui.worker.compat import LoadingRules
from lowmem_ui.worker.weights.assembled import Experts, Joined, with_experts_apart
from lowmem_ui.worker.weights.stored import EncodedStack, Weight

# The conversions that can be done without reading the weights, as lists of (operation name, dimension).
_JOINING = [("Concatenate", 0)]
_STACKING = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


@dataclass(frozen=True)
class Placement:
    """The checkpoint keys that hold each of a model's tensors. Every mapping is keyed by the model's own names."""

    keys: dict[str, str]  # Tensors that are stored as they are used.
    joined: dict[str, list[str]]  # Tensors whose rows are stored under several keys.
    stacked: dict[str, list[list[str]]]  # Stacks of experts, with a list of keys for each expert.

    @classmethod
    def of(cls, model: Any, keys: Iterable[str]) -> "Placement":
        """Match a checkpoint's keys to the model's tensors. Raises InputError if a tensor is missing."""
        state = model.state_dict(keep_vars=True)
        rules = LoadingRules(model, state)
        found: dict[str, str] = {}
        sources: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for key in (key for key in keys if not is_companion(key)):
            name, pattern = rules.target_of(key)
            if pattern is not None and name in state:
                sources[name][pattern].append(key)
            else:
                found[name if name in state else key] = key

        placement = cls({}, {}, {})
        for name, by_pattern in sources.items():
            placement._add(name, by_pattern, rules)
        tied = {id(state[name]): key for name, key in found.items() if name in state}
        for name, tensor in state.items():
            if name in found or id(tensor) in tied:
                placement.keys[name] = found.get(name) or tied[id(tensor)]
            elif name not in sources and tensor.is_meta:
                raise _lacking(name)
        return placement

    def weights(self, by_key: Mapping[str, Weight]) -> dict[str, Weight]:
        """Assemble the model's weights, by its own names, from the checkpoint's weights by key."""

        def joined(keys: list[str]) -> Weight:
            return Joined.of([by_key[key] for key in keys])

        return {
            **{name: _apart(by_key[key]) for name, key in self.keys.items()},
            **{name: joined(keys) for name, keys in self.joined.items()},
            **{name: Experts.of([joined(keys) for keys in experts]) for name, experts in self.stacked.items()},
        }

    def _add(self, name: str, by_pattern: Mapping[str, list[str]], rules: LoadingRules) -> None:
        conversion = rules.conversion_with(min(by_pattern))
        operations = conversion.operations
        if operations != _JOINING and operations not in _STACKING:
            raise InputError(
                f"This model's files store {name} in a form that must be reworked whole before use "
                f"({operations[0][0]}), so it cannot be streamed. Choose another model."
            )
        parts = [sorted(by_pattern.get(each, []), key=rules.natural_order) for each in conversion.patterns]
        if len({len(keys) for keys in parts}) > 1:
            raise _lacking(f"a part of {name}")
        if operations == _JOINING:
            self.joined[name] = [key for keys in parts for key in keys]
        else:
            self.stacked[name] = [list(keys) for keys in zip(*parts, strict=True)]


def _apart(weight: Weight) -> Weight:
    return Experts.of(weight.experts) if isinstance(weight, EncodedStack) else with_experts_apart(weight)


def _lacking(what: str) -> InputError:
    return InputError(f"The model's files lack {what}, which its config.json calls for. Download it again.")
