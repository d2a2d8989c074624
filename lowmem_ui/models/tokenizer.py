"""A model's tokenizer, and the tokens that end its answers. This imports transformers, so only jobs use it."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from lowmem_ui import failures, system
from lowmem_ui.errors import InputError
from lowmem_ui.models.base import read_json
from lowmem_ui.models.formats import is_from_gguf

MARK = "\U0010fffd"  # A private-use character that stands in for a message's text in a rendered chat.


def load_tokenizer(folder: Path, name: Path | None = None) -> Any:
    name = name or folder
    # For some families AutoTokenizer rebuilds the splitting, which for a GGUF must stay llama.cpp's.
    is_rebuilt = (config := folder / "config.json").exists() and is_from_gguf(read_json(config))
    try:
        tokenizer = (PreTrainedTokenizerFast if is_rebuilt else AutoTokenizer).from_pretrained(
            folder, trust_remote_code=False
        )
    except Exception as error:  # Each tokenizer class fails in a way of its own.
        if failures.is_broken_library(error) or failures.lacking_memory(error):
            raise  # The model is not to blame, and the job's caller names the real cause.
        problem = str(error).strip().partition("\n")[0]
        raise InputError(f"The tokenizer in {name} cannot be read ({problem}). Download the model again.") from None
    if not tokenizer.is_fast or not tokenizer.encode("text", add_special_tokens=False) or tokenizer.eos_token is None:
        raise InputError(f"{name} has no usable tokenizer. Copy the original model's tokenizer files into it.")
    if not tokenizer.chat_template and (of_processor := folder / "chat_template.json").is_file():
        tokenizer.chat_template = read_json(of_processor).get("chat_template")  # Only a processor reads this file.
    return tokenizer


def tokenizer_from(model_folder: Path, companions: Mapping[str, Path]) -> Any:
    """Load a tokenizer from the `companions` files as if they were beside the model's config, as in an export."""
    with system.scratch_folder() as folder:
        for name, path in {"config.json": model_folder / "config.json", **companions}.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
        return load_tokenizer(folder, model_folder)


def special_ids(tokenizer: Any) -> set[int]:
    added = tokenizer.added_tokens_decoder
    return {number for number, token in added.items() if token.special} | {tokenizer.eos_token_id}


def turn_end(tokenizer: Any) -> int:
    """Return the token that ends an answer in the chat template. In a base model it often differs from EOS.

    Where the template ends no turn, as GLM's, it is the token that opens the next question.
    """
    if not tokenizer.chat_template:
        return int(tokenizer.eos_token_id)
    question, answer = ({"role": role, "content": MARK} for role in ("user", "assistant"))

    def specials_after(*messages: dict[str, str], number: int) -> list[int]:
        text = "".join(tokenizer.apply_chat_template(list(messages), tokenize=False).split(MARK)[number:][:1])
        return [token for token in tokenizer.encode(text, add_special_tokens=False) if token in special]

    special = special_ids(tokenizer)
    try:
        closing = (
            specials_after(question, answer, number=-1) or specials_after(question, answer, question, number=2)[:1]
        )
        # A token that also closes the reasoning would stop the model before its answer.
        reasoned = [question, answer | {"reasoning_content": MARK}]
        has_reasoning = tokenizer.apply_chat_template(reasoned, tokenize=False).count(MARK) == 3
        too_early = specials_after(*reasoned, number=2) if has_reasoning else []
    except Exception as error:  # A template is a program, and can fail as any can.
        raise InputError(f"The model's chat template fails on a plain chat ({error}). Choose another model.") from None
    return int(next((token for token in closing if token not in too_early), tokenizer.eos_token_id))


def end_tokens(tokenizer: Any, generation_settings: Mapping[str, Any]) -> list[int]:
    stated = generation_settings.get("eos_token_id")
    stated = [stated] if isinstance(stated, int) else stated or []
    return list(dict.fromkeys([*stated, tokenizer.eos_token_id, turn_end(tokenizer)]))
