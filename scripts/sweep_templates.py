"""Puts seven kinds of chat through real chat templates: python -m scripts.sweep_templates [--folder F]

It takes every .jinja file in the given folders, or else in the installed TRL and axolotl. A template comes without
its tokenizer, so each gets a small one in which its tags are special tokens, and whose only stated stop token is EOS.
"""

import argparse
import collections
import copy
import importlib.util
import re
import sys
from pathlib import Path
from typing import Any

from lowmem_ui.data.findings import Findings
from lowmem_ui.data.tokens import template_check
from lowmem_ui.data.tokens.encode import Encoder
from lowmem_ui.errors import InputError
from tests.support.vocabularies import trained_tokenizer

_TAG = re.compile(r"""<[^<>\s'"{}=\\]{1,40}>|\[\|?/?[A-Za-z_]{3,30}\|?\]|\[e~\[|\]~b\]""")
_NOT_FOR_CHAT = ("-tts", "-ASR", "_training")  # Speech models, and TRL's own rewritings of the others.


def templates_in(folders: list[Path]) -> dict[str, str]:
    """Return each distinct template by its file's name."""
    paths = (path for folder in folders for path in sorted(folder.rglob("*.jinja")))
    names = {path.read_text("utf-8").strip(): path for path in paths if not path.stem.endswith(_NOT_FOR_CHAT)}
    return {f"{path.parent.name}/{path.stem}": path.read_text("utf-8") for path in names.values()}


def problems_of(template: str, plain_tokenizer: Any, thinking: Any = None) -> dict[str, list[str]]:
    tokenizer = copy.deepcopy(plain_tokenizer)
    tokenizer.add_tokens(sorted(set(_TAG.findall(template))), special_tokens=True)
    tokenizer.chat_template = tokenizer.init_kwargs["chat_template"] = template
    try:
        encoder = Encoder(tokenizer, {}, 4096, Findings(), thinking=thinking)
    except InputError as refusal:
        return {"refused": [str(refusal)]}
    return {kind: found for kind in template_check.CHATS if (found := template_check.problems(encoder, kind))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, action="append", help="A folder of .jinja files. May be repeated.")
    parser.add_argument("--thinking", choices=["on", "off"])
    options = parser.parse_args()
    packages = filter(None, map(importlib.util.find_spec, ("trl", "axolotl")))
    templates = templates_in(options.folder or [Path(each.origin).parent for each in packages if each.origin])
    if not templates:
        sys.exit("No templates were found. Install trl, or give --folder, such as llama.cpp's models/templates.")
    tokenizer, counts = trained_tokenizer("qwen"), collections.Counter[str]()
    tokenizer.add_special_tokens({"eos_token": "<|eos|>"})  # Its own is a tag with another meaning to some templates.
    for name, template in templates.items():
        problems = problems_of(template, tokenizer, options.thinking)
        counts["refused" if "refused" in problems else "train with a warning" if problems else "pass every check"] += 1
        for kind, found in problems.items():
            print(f"{name}, {kind}: {'; '.join(found)}")
    print(
        f"Of {len(templates)} templates, {', '.join(f'{count} {verdict}' for verdict, count in counts.most_common())}."
    )


if __name__ == "__main__":
    main()
