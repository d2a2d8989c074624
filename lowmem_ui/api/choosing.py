"""What a user chooses before a run: a preset, settings and a model."""

import os
from typing import Any

from lowmem_ui.errors import InputError
from lowmem_ui.folders import PathLike
from lowmem_ui.plan import presets as preset_files
from lowmem_ui.plan.base import Base, find_base
from lowmem_ui.plan.facts import context_length, stored_quantisation
from lowmem_ui.plan.settings import Budget, Recipe, parse_both


def presets() -> dict[str, dict[str, Any]]:
    """The settings of each preset by name: ours, and those that the user has saved."""
    return {name: preset_files.load(name) for name in preset_files.paths()}


def save_preset(name: str, *, preset: str | None = None, **settings: Any) -> str:
    """Keep settings under a name, in place of any saved under it before. Returns the file."""
    return str(preset_files.save(name, _together(preset, settings)))


def parse_settings(preset: str | None, given: dict[str, Any]) -> tuple[Recipe, Budget]:
    return parse_both(_together(preset, given))


def _together(preset: str | None, given: dict[str, Any]) -> dict[str, Any]:
    chosen = {name: value for name, value in given.items() if value is not None}
    return {**(preset_files.load(preset) if preset else {}), **chosen}


def base_for(model: PathLike, recipe: Recipe) -> Base:
    base = find_base(os.fspath(model))
    context = context_length(base.config)
    if context and recipe.max_length and recipe.max_length > context:
        raise InputError(f"{base.name} reads at most {context} tokens at a time. Set max_length to that or less.")
    if (stored := stored_quantisation(base.config)) and recipe.quant not in ("none", stored):
        raise InputError(f"{base.name} is already quantised, and trains as it is. Leave quant out.")
    return base
