"""The programs that an export can be meant for: the format that each takes, and where it looks for it."""

from dataclasses import dataclass
from pathlib import Path

from lowmem_ui import folders, remembered
from lowmem_ui.errors import InputError
from lowmem_ui.models import lm_studio
from lowmem_ui.settings.schema import Target

PROGRAMS = {
    "ollama": "Ollama",
    "lm-studio": "LM Studio",
    "textgen": "text-generation-webui",
    "transformers": "transformers, merged",
    "peft": "PEFT, as an adapter",
    "hub": "The Hugging Face Hub",
}


@dataclass(frozen=True)
class Destination:
    to: Target
    parent: Path
    hint: str
    lists_everything: bool = False  # The program would list even an unfinished export in `parent`.


def destination(program: str | None, to: Target | None) -> Destination:
    """Return the format, the folder and a usage hint for a program. `to` is the format that the user chose, if any."""
    if program in ("ollama", "lm-studio") and to not in (None, "gguf"):
        raise InputError(f"{PROGRAMS[program]} takes only GGUF. Leave the format alone, or export for transformers.")
    match program:
        case None | "transformers" | "hub":
            return Destination(to or "merged", folders.exports(), "Its README.md says how to load it.")
        case "peft":
            return Destination(to or "adapter", folders.exports(), "Load it with PEFT's AutoPeftModelForCausalLM.")
        case "ollama":
            return Destination("gguf", folders.exports(), "Where Ollama is installed, run `ollama create NAME` in it.")
        case "lm-studio":
            if models := lm_studio.models_folder():
                return Destination("gguf", models / "lowmem_ui", "It is under My Models in LM Studio.")
            return Destination("gguf", folders.exports(), "LM Studio was not found. Add the file with `lms import`.")
        case "textgen":
            return _textgen(to)
    raise InputError(f"There is no program {program!r} to export for. Choose from {', '.join(PROGRAMS)}.")


def _textgen(to: Target | None) -> Destination:
    host = remembered.read("textgen")
    if not host or not Path(host["models"]).is_dir():
        hint = "Move it to user_data/models. After `lowmem install-extension`, exports go there by themselves."
        return Destination(to or "gguf", folders.exports(), hint)
    to = to or ("gguf" if host["runs_only_gguf"] else "adapter")
    if to == "adapter":
        return Destination(to, Path(host["loras"]), "On the Model tab, load its base and choose it as a LoRA.", True)
    return Destination(to, Path(host["models"]), "On the Model tab, refresh the list and choose it.", True)
