"""A model's tokenizer, and the tokens that end its answers. This imports transformers, so only jobs use it."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from lowmem_ui import failures, system
from lowmem_ui.errors import InputError

MARK = "\U0010fffd"  # A private-use character that stands in for a message's text in a rendered chat.


def load_tokenizer(folder: Path, name: Path | None = None) -> Any:
    name = name or folder
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each tokenizer class fails in a way of its own.
        if failures.is_broken_library(error) or failures.lacking_memory(error):
            raise  # The model is not to blame, and the job's caller names the real cause.
        problem = str(error).strip().partition("\n")[0]
        raise InputError(f"The tokenizer in {name} cannot be read ({problem}). Download the model again.") from None
    if not tokenizer.is_fast or not tokenizer.encode("text", add_special_tokens=False) or tokenizer.eos_token is None:
        raise InputError(f"{name} has no usable tokenizer. Copy the original model's tokenizer files into it.")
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
    """Return the token that ends an answer in the chat template. In a base model it often differs from EOS."""
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": MARK}]
        try:
            closing = tokenizer.apply_chat_template(chat, tokenize=False).rpartition(MARK)[2].strip()
        except Exception as error:  # A template is a program, and can fail as any can.
            raise InputError(
                f"The model's chat template fails on a plain chat ({error}). Choose another model."
            ) from None
        for number in tokenizer.encode(closing, add_special_tokens=False)[:1]:
            if number in special_ids(tokenizer):
                return int(number)
    return int(tokenizer.eos_token_id)


def end_tokens(tokenizer: Any, generation_settings: Mapping[str, Any]) -> list[int]:
    stated = generation_settings.get("eos_token_id")
    stated = [stated] if isinstance(stated, int) else stated or []
    return list(dict.fromkeys([*stated, tokenizer.eos_token_id, turn_end(tokenizer)]))
