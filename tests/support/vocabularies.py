"""Small tokenizers with real merges, of both kinds that GGUF knows, trained on the spot."""

import json
import random

import gguf
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from lowmem_ui.folders import SAMPLE_DATA
from lowmem_ui.models.gguf.vocabulary import Vocabulary

SIZE = 768
AWKWARD = (
    "Hello  world!\n\n\nIt's 1234567 o'clock, I'LL say: naïve café…\t\ttabs   and spaces \r\n"
    "नमस्ते 模型です 🙂👍🏽 Привет, camelCaseWord 3.14159 </b> the captain's ship\n"
)
_SPECIALS = ["<|bos|>", "<|end|>", "<|start|>", "<|header|>", "<|turn|>"]
_CORPUS = [AWKWARD.replace("🙂👍🏽", "")] * 40 + SAMPLE_DATA.read_text(encoding="utf-8").splitlines()
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN = _LLAMA3.replace("{1,3}", "")
_QWEN35 = _QWEN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_GPT4O = _TEKKEN.replace(r"{M}]+|", rf"{{M}}]+{_ENDING}|").replace(r"{M}]*|\p{N}", rf"{{M}}]*{_ENDING}|\p{{N}}{{1,3}}")
_PATTERNS = {
    "llama3": _LLAMA3,
    "whole-words": _LLAMA3,
    "qwen": _QWEN,
    "qwen3.5": _QWEN35,
    "tekken": _TEKKEN,
    "gpt-4o": _GPT4O,
    "unknown": r"\w+|\W",
}
KINDS = [
    "gpt2",
    "digits",
    "llama3",
    "whole-words",
    "qwen",
    "qwen3.5",
    "tekken",
    "sentencepiece",
    "sentencepiece-unspaced",
]
_PIECES = [
    *" \t\n'.,/$<>`_▁aI1²٣—“", "  ", " " * 17, " " * 40, "\n\n", "\n" * 35, "\r\n", "'s", "'LL", "...", "+=", "23",
    "4567890", "the", "ing", "captain", "camelCase", "HTTPServer", "éCole", "Привет", "МИР", "模型", "です",
    "🙂", "👍🏽", "\u200d",
]  # fmt: skip
MARKED = ["e\u0301", "नमस्ते", "สวัสดี"]
WIDE_SPACES = ["\u00a0", "\u3000", "\x85"]


def awkward_text(*more, seed=0):
    """A long jumble of the pieces of text at whose edges tokenizers disagree, and of `more`."""
    pieces = [*_PIECES, *more, *AWKWARD.replace("नमस्ते", "").split(" ")]
    return "".join(random.Random(seed).choices(pieces, k=4000))


def trained_tokenizer(kind, template=None):
    inner = _sentencepiece(kind == "sentencepiece") if kind.startswith("sentencepiece") else _byte_level(kind)
    if kind not in ("gpt2", "digits", "qwen"):
        inner.post_processor = processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", 0)])
    inner.add_tokens(["<think>", "</think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<|bos|>", eos_token="<|end|>", chat_template=template
    )


def _byte_level(kind):
    inner = Tokenizer(models.BPE(ignore_merges=kind == "whole-words"))
    # Merges are learned across all boundaries, so that a wrong way of splitting gives other ids.
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": _SPECIALS, "initial_alphabet": alphabet, "max_token_length": 6}
    inner.train_from_iterator(_CORPUS, trainers.BpeTrainer(vocab_size=SIZE - 20, show_progress=False, **options))
    first = [pre_tokenizers.Split(Regex(_PATTERNS[kind]), "isolated")] if kind in _PATTERNS else []
    first += [pre_tokenizers.Digits(individual_digits=True)] * (kind == "digits")
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind not in _PATTERNS)
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Sequence([*first, last]), decoders.ByteLevel()
    return inner


def _sentencepiece(adds_space):
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(_CORPUS, trainers.BpeTrainer(vocab_size=SIZE - 300, show_progress=False))
    pieces = sorted(json.loads(learner.to_str())["model"]["vocab"].items(), key=lambda item: item[1])
    tokens = [*_SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *(piece for piece, _ in pieces)]
    # As in a converted SentencePiece model, every way to join two pieces into a third is a merge.
    known = set(tokens)
    merges = [(p[:at], p[at:]) for p, _ in pieces for at in range(1, len(p)) if p[:at] in known and p[at:] in known]
    inner = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges, byte_fallback=True))
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * adds_space + [normalizers.Replace(" ", "▁")])
    inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    inner.add_special_tokens(_SPECIALS)
    return inner


def vocabulary_file(path, tokenizer, architecture="llama", name="Tiny", **changes):
    """Writes a GGUF with no tensors. `changes` replace values under tokenizer.ggml, and None removes one."""
    writer = gguf.GGUFWriter(path, architecture)
    Vocabulary(tokenizer, {}).describe(writer, len(tokenizer), name)
    for key, value in changes.items():
        key = key if "." in key else f"tokenizer.ggml.{key}"
        writer.kv_data[0].pop(key, None)
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path
