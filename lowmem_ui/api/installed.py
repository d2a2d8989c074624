"""Lists the models that are already on this machine, and says whether each fits it."""

from functools import partial
from typing import TypedDict

from lowmem_ui.errors import InputError
from lowmem_ui.models.facts import read_facts
from lowmem_ui.models.formats import stored_quantisation
from lowmem_ui.plan.catalogue import DOES_NOT_FIT, fit_in_words
from lowmem_ui.plan.forecast import this_machine
from lowmem_ui.settings.schema import Budget


class InstalledModel(TypedDict):
    name: str  # What `train` takes as its model.
    title: str
    place: str  # Ollama, LM Studio, text-generation-webui or Hub cache.
    size_bytes: int | None  # None, as is the type, for a model that cannot be trained.
    type: str | None
    fits: bool
    note: str  # How it fits a step of eight short examples, or why it cannot be trained.


def models() -> list[InstalledModel]:
    """Return the models in Ollama, LM Studio, text-generation-webui and the Hub's cache. It needs no network."""
    from lowmem_ui.models.installed import all_installed

    machine, found = this_machine(Budget()), []
    for model in all_installed():
        entry = InstalledModel(
            name=model.name, title=model.title, place=model.place, size_bytes=None, type=None, fits=False, note=""
        )
        try:
            contents = model.contents()
            facts = partial(read_facts, contents.config, contents.tensors)
            note = fit_in_words(facts, machine, is_quantised=bool(stored_quantisation(contents.config)))
            entry |= {"size_bytes": contents.size_bytes, "type": contents.type_name, "note": note}
            entry["fits"] = note != DOES_NOT_FIT
        except (InputError, OSError, ValueError, KeyError, TypeError) as error:  # One odd file must not hide the rest.
            entry["note"] = str(error) if isinstance(error, InputError) else f"{model.name} cannot be read ({error})."
        found.append(entry)
    return sorted(found, key=lambda entry: entry["type"] is None)
