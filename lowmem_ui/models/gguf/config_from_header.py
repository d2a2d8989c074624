"""Builds the transformers config of the model that llama.cpp would build from a GGUF's header.

It takes nothing from any other file and assumes llama.cpp's defaults. So if an export omits a setting, the export's
check sees a different model.
"""

from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig

from lowmem_ui.models.gguf.dialects import in_llama_cpps_terms
from lowmem_ui.models.gguf.families import FAMILIES
from lowmem_ui.models.gguf.header import BrokenFile, Header
from lowmem_ui.models.gguf.rules import Values, num_layers, stated_head_size

_LARGEST_HEAD = 2**14  # RoPE's frequencies are allocated before any tensor's shape is checked.


def config_of(header: Header) -> Any:
    """Return the text model's config. Raises BrokenFile if the header describes no model that is known here."""
    try:
        header = in_llama_cpps_terms(header)
        name = _family_name(header)
        return AutoConfig.for_model(name, **_settings(header, name))
    except (ValueError, TypeError, LookupError, ArithmeticError, StrictDataclassError) as error:
        cause = " ".join(str(error).split())
        raise BrokenFile(f"its header describes a model that cannot be built here: {cause}") from error


def _family_name(header: Header) -> str:
    names = [name for name, family in FAMILIES.items() if family.architecture == header.architecture]
    if not names:
        raise BrokenFile(f"its header names no known architecture ({header.architecture[:40]})")
    return next((name for name in names if (marker := FAMILIES[name].marker) and header.get(marker)), names[0])


def _settings(header: Header, name: str) -> Values:
    if not header.values.get("tokenizer.ggml.tokens"):
        raise BrokenFile("its header lacks the tokens")
    if not 0 < num_layers(header) <= len(header.tensors):
        raise BrokenFile(f"its header is damaged: it claims {num_layers(header):,} layers")
    if not 0 < stated_head_size(header) <= _LARGEST_HEAD:
        raise BrokenFile(f"its header is damaged: it claims heads of size {stated_head_size(header):,}")
    family, table = FAMILIES[name], header.entry("token_embd.weight").shape
    if table[1:] != (header["embedding_length"],):
        raise BrokenFile("token_embd.weight is not of the size that its header's settings call for")
    settings = {
        "vocab_size": table[0],  # Ollama may list more tokens than there are rows.
        # A head that repeats the embedding may have been rounded differently, and llama.cpp uses it as it is.
        "tie_word_embeddings": family.head == "tied" or "output.weight" not in header.tensors,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }
    for rule in family.rules:
        settings |= rule.read(header)
    return settings | family.rope.read(header)
