"""Builds the tokenizer for prompting a trained adapter. This imports transformers, so only jobs use it."""

from typing import Any

from lowmem_ui.data.tokens.adaptations import with_default_system
from lowmem_ui.models.tokenizer import tokenizer_from
from lowmem_ui.runs.trained import Trained


def tokenizer_of(trained: Trained) -> Any:
    """Return the adapter's tokenizer. If all training chats shared a system prompt, its template defaults to that."""
    tokenizer = tokenizer_from(trained.base.folder, trained.companions())
    if (prompt := trained.system_prompt()) and tokenizer.chat_template:
        tokenizer.chat_template = with_default_system(tokenizer.get_chat_template(), prompt)
    return tokenizer
