"""The ways in which llama.cpp splits text before byte-level merging, under their names in `tokenizer.ggml.pre`."""

from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, pre_tokenizers

_ENDINGS = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
# llama.cpp knows the case of ASCII letters only, and takes any other letter for either. Its older builds also
# end a word at a combining mark, which neither its newer ones nor the models' own tokenizers do.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+"
_CASED_WORDS = rf"(?:{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*)"
_MARKS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_SPACES}"
_QWEN35 = rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_CASED_WORDS}|\p{{N}}|{_MARKS}[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class Split:
    patterns: tuple[str, ...]  # Each one splits the pieces that the one before has made.
    keeps_known_words: bool = False  # Whether a piece that is a token is taken whole, whatever the merges say.
    adds_bos: bool = False  # What llama.cpp assumes where the file does not say.

    def pre_tokenizer(self) -> Any:
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


# Of several names for one split, the first is the one that is written.
_NAMED = {
    ("gpt-2", "phi-2", "olmo", "mpt"): Split((_GPT2,)),
    ("smollm", "refact", "starcoder", "command-r"): Split((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "lfm2", "falcon3"): Split((_LLAMA3,), keeps_known_words=True, adds_bos=True),
    ("dbrx", "smaug-bpe", "chatglm-bpe"): Split((_LLAMA3,)),
    ("glm4",): Split((_LLAMA3,), keeps_known_words=True),
    ("qwen2", "deepseek-r1-qwen", "stablelm2"): Split((rf"{_WORDS}|\p{{N}}|{_MARKS}[\r\n]*|{_SPACES}",)),
    ("qwen35",): Split((_QWEN35,)),
    ("tekken",): Split((_TEKKEN,), keeps_known_words=True, adds_bos=True),
    ("gpt-4o", "llama4"): Split((rf"{_CASED_WORDS}{_ENDINGS}?|\p{{N}}{{1,3}}|{_MARKS}[\r\n/]*|{_SPACES}",)),
    ("default",): Split((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
SPLITS = {name: split for names, split in _NAMED.items() for name in names}
