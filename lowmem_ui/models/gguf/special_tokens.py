"""Which tokens of a GGUF llama.cpp treats as special. It goes by their text as well as by the header."""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from lowmem_ui.models.gguf.header import BrokenFile, Header

_ENDS = (
    "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<|flush|>", "<|calls|>",
    "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>", "</s>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]",
    "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>", "<\uff5cend▁of▁sentence\uff5c>",
)  # fmt: skip
# These roles in completing code also end a text. Each is looked for by its text unless the header names it.
_CODE_ENDS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


def token_numbers(header: Header) -> dict[str, int]:
    """Return the id of each token, in the order of the ids."""
    tokens = header.strings("tokenizer.ggml.tokens")
    if not tokens:
        raise BrokenFile("it holds no vocabulary")
    numbers = {token or f"[EMPTY_{number}]": number for number, token in enumerate(tokens)}
    if len(numbers) < len(tokens):
        raise BrokenFile("its vocabulary holds a token twice")
    return numbers


def per_token(header: Header, name: str, num_tokens: int, default: float) -> list[Any]:
    values = header.values.get(f"tokenizer.ggml.{name}", [default] * num_tokens)
    if not isinstance(values, list) or len(values) < num_tokens:
        raise BrokenFile(f"its vocabulary is damaged: tokenizer.ggml.{name} does not cover every token")
    return values


def stated_id(header: Header, role: str, num_tokens: int) -> int | None:
    """Return the id that the header gives a role such as "bos". Like llama.cpp, pass over one that is out of range."""
    number = header.values.get(f"tokenizer.ggml.{role}_token_id")
    if isinstance(number, int) and 0 <= number < num_tokens:
        return number
    assumed = _SENTENCEPIECE_IDS.get(role) if header.values.get("tokenizer.ggml.model") == "llama" else None
    return assumed if assumed is not None and assumed < num_tokens else None


def ends(header: Header, numbers: Mapping[str, int]) -> list[int]:
    """Return the ids that end an answer, EOS first."""
    found = [stated_id(header, role, len(numbers)) for role in ("eos", "eot", "eom", *_CODE_ENDS)]
    of_ollama = header.values.get("tokenizer.ggml.eos_token_ids")
    found += [int(number) for number in of_ollama if 0 <= number < len(numbers)] if isinstance(of_ollama, list) else []
    found += _ends_by_text(header, numbers)
    # gpt-oss closes its reasoning with <|end|>, and goes on to the answer.
    goes_on = {"<|return|>", "<|call|>"} <= numbers.keys() or {"<|calls|>", "<|flush|>"} <= numbers.keys()
    passed = {None, numbers.get("<|end|>") if goes_on else None, _html_tag(numbers)}
    return [number for number in dict.fromkeys(found) if number is not None and number not in passed]


def matched_whole(header: Header, numbers: Mapping[str, int]) -> dict[str, bool]:
    """Return the tokens that are cut out of a text before it is merged, each with whether it is a control token."""
    kinds = per_token(header, "token_type", len(numbers), TokenType.NORMAL)
    by_text, tag = set(_ends_by_text(header, numbers)), _html_tag(numbers)
    whole = {TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED}
    return {
        token: number in by_text or kinds[number] != TokenType.USER_DEFINED
        for token, number in numbers.items()
        if (kinds[number] in whole or number in by_text) and number != tag
    }


def _ends_by_text(header: Header, numbers: Mapping[str, int]) -> list[int]:
    unnamed = [texts for role, texts in _CODE_ENDS.items() if stated_id(header, role, len(numbers)) is None]
    return [numbers[text] for texts in (_ENDS, *unnamed) for text in texts if text in numbers]


def _html_tag(numbers: Mapping[str, int]) -> int | None:
    """Return the id of </s> in Gemma 4, where it is ordinary text."""
    return numbers.get("</s>") if "<|tool_response>" in numbers else None
