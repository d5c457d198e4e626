"""Checks that snugfit renders each *.jinja chat template in a folder as transformers does, byte for byte.

usage: check_templates.py FOLDER [SNUGFIT]

Each template gets a tokenizer with a token for every byte, and for every tag that the template spells, so that equal
ids mean equal text and equal control tokens. It runs on several conversations, with thinking on, off and left open.
A conversation that transformers refuses must be refused too. Needs `pip install jinja2 transformers`.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

ROOT = Path(__file__).parents[2]
TAG = re.compile(r"<[|｜][^\s<>]+>|<[^\s<>]+\|>|</?think>|\[/?[A-Z_]{3,}\]")
CONVERSATIONS = [
    [("user", "Hi")],
    [("system", 'Be "brief" & <é>'), ("user", "  a < b\n")],
    [("system", "Rules /no_think"), ("user", "One"), ("assistant", " Two "), ("user", "\nThree 🦀")],
    [("user", "One"), ("assistant", "Two"), ("user", "Three"), ("assistant", "Four"), ("user", "Five")],
    [("user", "Ask"), ("assistant", "Wait"), ("tool", '{"a": "é<"}')],
    [("system", ""), ("user", "")],
    [("user", "Ask"), ("assistant", "The start of an answer")],
]
SWITCHES = {"": {}, "on": {"enable_thinking": True}, "off": {"enable_thinking": False}}

Messages = list[dict[str, str]]


def save_model(template: str, folder: Path) -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(sorted(set(TAG.findall(template))))
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = template
    wrapped.save_pretrained(folder)
    for name in ("config.json", "model.safetensors"):
        shutil.copy(ROOT / "tests/data/files" / name, folder)
    return wrapped


def theirs(tokenizer: PreTrainedTokenizerFast, messages: Messages, think: str) -> list[int] | str:
    """The prompt, or why there is none."""
    try:
        return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, **SWITCHES[think])["input_ids"])
    except Exception as error:  # noqa: BLE001 (a template can raise anything)
        return repr(error)


def ours(snugfit: str, folder: str, messages: Messages, think: str) -> list[int] | str:
    command = [snugfit, "tokenize", folder, "--chat", *(["--think", think] if think else [])]
    ran = subprocess.run(command, input=json.dumps(messages), capture_output=True, encoding="utf-8", check=False)
    return list(json.loads(ran.stdout)) if ran.returncode == 0 else ran.stderr


def check(path: Path, snugfit: str) -> bool:
    agreed, refused, first_difference = 0, 0, ""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = save_model(path.read_text(encoding="utf-8"), Path(folder))
        for turns in CONVERSATIONS:
            messages = [{"role": role, "content": content} for role, content in turns]
            for think in SWITCHES:
                both = theirs(tokenizer, messages, think), ours(snugfit, folder, messages, think)
                if all(isinstance(each, str) for each in both):
                    refused += 1
                elif both[0] == both[1]:
                    agreed += 1
                elif not first_difference:
                    expected, found = (each if isinstance(each, str) else tokenizer.decode(each) for each in both)
                    first_difference = f"\n  {turns} {think}\n  transformers: {expected!r}\n  snugfit:      {found!r}"
    differ = len(CONVERSATIONS) * len(SWITCHES) - agreed - refused
    print(f"{path.name}: {agreed} equal, {refused} refused by both, {differ} differ{first_difference}", flush=True)
    return differ == 0


def main() -> None:
    paths = sorted(Path(sys.argv[1]).glob("*.jinja")) if len(sys.argv) in (2, 3) else []
    if not paths:
        sys.exit(__doc__)
    snugfit = sys.argv[2] if len(sys.argv) == 3 else str(ROOT / "target/debug/snugfit")
    passed = sum(check(path, snugfit) for path in paths)
    print(f"{passed} of {len(paths)} templates agree")
    sys.exit(passed < len(paths))


if __name__ == "__main__":
    main()
