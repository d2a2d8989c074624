"""Renames an adapter's tensors to match the model that the installed transformers builds, so that PEFT loads all."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForImageTextToText

from lowmem_ui.errors import InputError
from lowmem_ui.models.base import Base
from lowmem_ui.models.layers import is_outside_text_model
from lowmem_ui.runs.changes import read_changes
from lowmem_ui.runs.renaming import AdapterFiles, match_names, needs_no_renaming, require_distinct
from lowmem_ui.runs.trained import Trained
from lowmem_ui.worker.model.placement import Placement
from lowmem_ui.worker.model.skeleton import Skeleton, read_config


def model_names(module: Any, base: Base, names: Collection[str]) -> dict[str, str]:
    """Map the tensor names in an adapter to the model's own, leaving out those that the model lacks."""
    by_key = {key: name for name, key in Placement.of(module, base.tensors()).keys.items()}
    as_stored = {name: by_key[key] for name, key in match_names(names, by_key).items()}
    matches = as_stored | match_names(names, module.state_dict())
    require_distinct(matches)
    return matches


def for_text(module: Any, trained: Trained) -> AdapterFiles:
    """Return the adapter renamed for a text-only model, which may have been built without its vision tower."""
    changes = read_changes(trained.adapter)
    names = model_names(module, trained.base, changes)
    if lost := [name for name in changes if name not in names and not is_outside_text_model(name)]:
        raise InputError(
            f"PEFT has no place for the adapter's {lost[0]} in {trained.base.name} as transformers builds it. "
            "If it was trained on another model, name that one with --base."
        )
    return AdapterFiles.of(trained.adapter).renamed({name: names.get(name) for name in changes})


def for_chat(module: Any, trained: Trained) -> AdapterFiles:
    """Return the adapter renamed as by `for_text`, unless PEFT can already load its names as they are."""
    adapter = AdapterFiles.of(trained.adapter) if needs_no_renaming(trained) else for_text(module, trained)
    if not adapter.tensors:
        raise InputError("This adapter changes only how the model sees or hears, which a chat in text cannot show.")
    return adapter


def for_export(trained: Trained) -> AdapterFiles:
    """Return the adapter renamed for the model class that it fits best, with that class named in its config.

    Of two classes that place equally many of its tensors, one that needs no renaming is preferred.
    """
    adapter, changes = AdapterFiles.of(trained.adapter), read_changes(trained.adapter)
    config = read_config(trained.base.folder)
    modules = [Skeleton(config, torch.float32).module]
    if MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), type(modules[0])) is not type(modules[0]):
        with torch.device("meta"):
            modules.append(AutoModelForImageTextToText.from_config(config))
    fits = [(module, model_names(module, trained.base, changes)) for module in modules]
    module, names = max(fits, key=lambda fit: (len(fit[1]), all(old == new for old, new in fit[1].items())))
    # Unmatched names are kept: PEFT converts them itself as it loads, as it does those of single experts.
    adapter = adapter.renamed({name: names.get(name, name) for name in changes})
    mapping = {"base_model_class": type(module).__name__, "parent_library": type(module).__module__}
    return replace(adapter, config={**adapter.config, "auto_mapping": mapping})
