"""Records tests/data/text.json: small vocabularies and chat templates, and what other programs make of them.

Needs `pip install gguf jinja2 sentencepiece transformers`, and llama.cpp's `llama-tokenize` on the path.
"""

import io
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import sentencepiece
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

Json = dict[str, Any]

TEXT = (
    " The cat's hat, I'M sure, isn't camelCase or a/b.\n\n\tIt costs $1234567.89 (or 42+7=49)!!!\r\n"
    "  two  spaces,     five; x<y|z `q` ...\n/next  \n"
    "naïve cafe\u0301 привет, мир 日本語のテスト。한국어 ไทยที่ 123 ½ 👩‍👧 \ufdd0\ufdd1"
    "<|im_start|>user\n<think> a</think><b>c <|im_end|> <s>d</s> end"
)
UNSEEN = " Ωμέγα 🦀 hat's cats"
CONTROL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
USER_DEFINED = ["<think>", "</think>", "<b>"]
PRE_TOKENIZERS = """default gpt-2 phi-2 mpt olmo jais gigachat mellum trillion exaone4 smollm starcoder refact
    command-r codeshell exaone minerva-7b llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 tekken pixtral dbrx
    smaug-bpe qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan qwen35 gpt-4o llama4 falcon deepseek-coder deepseek-llm
    deepseek-v3 poro-chat bloom gpt3-finnish viking"""

TEMPLATES = {
    "turns": """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'tool' %}{% continue %}{% endif %}
<|im_start|>{{ message['role'] }}
{{ message.content | trim }}<|im_end|>
{% endfor %}
{% if add_generation_prompt and tools is none %}
<|im_start|>assistant
{% endif %}
""",
    "reasoning": """{{- bos_token }}{%- for message in messages %}
    {%- set text = message.content %}
    {%- if message.role == 'assistant' and '</think>' in text %}
        {%- set text = text.split('</think>')[-1].lstrip('\\n') %}
    {%- endif %}
    {{- '<|im_start|>' + message.role.upper() + ' ' + text.replace('/quiet', '') + eos_token }}
{%- endfor %}<|im_start|><think>{{ '\\n' }}""",
    "training": "{{ bos_token }}{% for m in messages %}\r\n  {%- generation -%}\r\n {{ m.content }}\r\n"
    "  {% endgeneration %}\r\n{% if loop.index == 3 %}{% break %}{% endif %}{% endfor %}",
    "python": """{{ bos_token }}{% set data = {'z': [1, 2.0, 1e-7, 1e22, none, true], 'a': {}, 'é': "<'&\\t>😀"} %}
{{ messages | tojson }} {{ data | tojson }} {{ data | tojson(indent=2) }}
{{ data | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}
{% for key, value in data.items() %}{{ key }}{% endfor %} {{ data.get('b', 'none') }} {{ none }} {{ 1 < 2 }}
{{ none is iterable }} {{ 'a' is sequence }} {{ messages[-1].content.strip().startswith(('a', 'H')) }}
{% set state = namespace(count=0) %}{% for m in messages[::-1] %}{% set state.count = state.count + 1 %}{% endfor %}
{{ state.count }} {{ messages[0].content | length }} {{ strftime_now('%d %b %Y') | length }} \
{{ missing is defined }}""",
}
# These are recorded with thinking on, off and left open, and have the constructs of the templates that reason.
SWITCHED = {
    "opt-out": r"""{%- macro text(content, tidy=true) %}
    {%- if content is string %}{{ content | trim if tidy else content }}
    {%- elif content is iterable and content is not mapping %}{{ raise_exception('Text only.') }}{% endif %}
{%- endmacro %}
{%- set seen = namespace(question=messages | length - 1, found=false) %}
{%- for turn in messages[::-1] %}
    {%- if not seen.found and turn.role == 'user' and not text(turn.content).startswith('[result]') %}
        {%- set seen.found = true %}{% set seen.question = messages | length - 1 - loop.index0 %}
    {%- endif %}
{%- endfor %}{{ bos_token }}
{%- for turn in messages %}
    {%- set thought = turn.reasoning_content if turn.reasoning_content is string else '' %}
    {%- if not (loop.previtem and loop.previtem.role == turn.role) %}{{ '<|im_start|>' ~ turn.role ~ '\n' }}{% endif %}
    {{- thought.rstrip('\n') + text(turn.content, tidy=loop.index0 < seen.question) }}
    {%- if loop.last or loop.nextitem.role != turn.role %}{{ '<|im_end|>\n' }}{% endif %}
{%- endfor %}
{{- '<|im_start|><think>\n' }}{% if enable_thinking is defined and enable_thinking is false %}</think>{% endif %}""",
    "opt-in": r"""{%- macro answer(content) -%}
    {%- set kept = namespace(text='') -%}
    {%- for part in content.split('</think>') -%}
        {%- set kept.text = kept.text + part.split('<think>')[0] -%}
    {%- endfor -%}
    {{- kept.text | trim -}}
{%- endmacro -%}
{#- The switch goes into the system turn. -#}
{{- bos_token -}}{%- if enable_thinking or tools or messages[0]['role'] in ['system', 'developer'] -%}
    {{- 'rules: ' ~ ('ponder' if enable_thinking is defined and enable_thinking) -}}
{%- endif -%}
{%- for turn in messages -%}
    {%- set before = namespace(role=None) -%}
    {%- for at in range(loop.index0 - 1, -1, -1) -%}
        {%- set before.role = before.role or messages[at].role -%}
    {%- endfor -%}
    {%- set body -%}{{ answer(turn['content']) }}{{ turn.get('reasoning') or turn.get('notes', '') }}{%- endset -%}
    <|im_start|>{{ before.role }} {{ body }}{{ '!' if turn['tool_calls'] }}<|im_end|>
{%- endfor -%}
{%- if not enable_thinking | default(false) -%}<think></think>{%- endif -%}""",
    "rebound": r"""{%- set enable_thinking = enable_thinking if enable_thinking is defined else True %}
{%- if effort is not defined %}{% set effort = "medium" %}{% endif %}
{%- set messages = messages[1:] if messages[0].role == "system" else messages %}
{{- bos_token + effort }}
{%- for turn in messages %}
    {%- if "thinking" in turn or "tool_calls" in turn %}{{ raise_exception("Unexpected field.") }}{% endif %}
    {{- messages[loop.index:] | length }}{{ (turn.content | default('-', true)).strip() | string }}<|im_end|>
{%- endfor %}
{{- '<think>\n' if enable_thinking else '<think></think>' }}""",
}
CONVERSATIONS = [
    [("user", "Hi")],
    [("system", 'Be "brief" /quiet'), ("user", "  a < b, <b>é\n"), ("assistant", " 12 <"), ("user", "\nThe cat")],
    [("user", ""), ("assistant", "x"), ("tool", '{"a": 1}'), ("user", "\ufdd0\ufdd1")],
]


def train_byte_level() -> Json:
    """Merges run across word boundaries here, so that each way of cutting words gives other ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=480, special_tokens=CONTROL, initial_alphabet=alphabet)
    plain = TEXT.partition("<|im_start|>")[0]
    tokenizer.train_from_iterator([plain[start : start + 5] for start in range(len(plain))], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    # No merge reaches the last word, so only tiktoken's rule finds it.
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), "Ġcats", *USER_DEFINED]
    merges = [" ".join(pair) for pair in model["merges"]]
    return {"model": "gpt2", "tokens": tokens, "merges": merges}


def train_sentencepiece() -> Json:
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.partition("<|im_start|>")[0].split("\n")),
        model_writer=file,
        model_type="bpe",
        vocab_size=440,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        control_symbols=CONTROL[3:],
        user_defined_symbols=USER_DEFINED,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    tokens = [model.id_to_piece(id) for id in range(len(model))]
    # Llama's runs of spaces all have one score.
    scores = [-1e9 if set(token) == {"▁"} else model.get_score(id) for id, token in enumerate(tokens)]
    return {"model": "llama", "tokens": tokens, "scores": scores}


def cuts(tokens: list[str]) -> list[tuple[str, str]]:
    """A merge for each way to join two tokens into a third."""
    pairs = [(token[:at], token[at:]) for token in tokens if token[0] != "<" for at in range(1, len(token))]
    return [(left, right) for left, right in pairs if left in tokens and right in tokens]


def gemma4(sentencepiece: Json) -> Json:
    tokens = [*sentencepiece["tokens"], "\n", "\n\n"]
    return {"model": "gemma4", "tokens": tokens, "merges": [" ".join(pair) for pair in cuts(tokens)]}


def wordpiece() -> tuple[Tokenizer, Json]:
    """A tokenizer, and its vocabulary as GGUF spells it."""
    tokenizer = Tokenizer(models.WordPiece())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    words = sorted(
        word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(TEXT))
    )
    control = ["[UNK]", "[CLS]", "[SEP]"]
    pieces = [piece for word in words for piece in (word[:3], *(f"##{letter}" for letter in word[3:]))]
    tokens = list(dict.fromkeys(control + pieces))
    tokenizer.model = models.WordPiece({token: id for id, token in enumerate(tokens)})
    tokenizer.add_special_tokens(control)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    # Published files carry both, and neither may be applied.
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=512)
    spelled = control + [token[2:] if token.startswith("##") else f"▁{token}" for token in tokens[3:]]
    ids = {"unknown_token_id": 0, "bos_token_id": 1, "seperator_token_id": 2}
    return tokenizer, {"model": "bert", "tokens": spelled, "token_type": [3] * 3 + [1] * len(tokens[3:]), **ids}


def record_wordpiece() -> Json:
    tokenizer, vocabulary = wordpiece()
    document = json.loads(tokenizer.to_str())
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return {"tokenizer": document, "gguf": vocabulary, "ids": tokenizer.encode(TEXT + UNSEEN).ids}


def complete(vocabulary: Json) -> Json:
    types = {**dict.fromkeys(CONTROL, 3), **dict.fromkeys(USER_DEFINED, 4), "<unk>": 2}
    token_type = [types.get(token, 6 if token.startswith("<0x") else 1) for token in vocabulary["tokens"]]
    return {**vocabulary, "token_type": token_type, "bos_token_id": 1, "eos_token_id": 2}


def llama_cpp(keys: Json, special: bool, omit: str) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        model, prompt = Path(folder, "vocabulary.gguf"), Path(folder, "prompt")
        writer = gguf.GGUFWriter(model, "llama")
        for key, value in keys.items():
            kind = gguf.GGUFValueType.UINT32 if key.endswith("_id") else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"tokenizer.ggml.{key}", value, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        prompt.write_bytes("".join(character for character in TEXT + UNSEEN if character not in omit).encode())
        command = ["llama-tokenize", "-m", str(model), "-f", str(prompt), "--ids", "--no-escape", "--log-disable"]
        return list(json.loads(subprocess.check_output(command + ([] if special else ["--no-parse-special"]))))


def record_gguf(vocabularies: Json) -> list[Json]:
    """Settings that give the same ids share an entry."""
    cases: list[tuple[str, Json, bool]] = [("gpt2", {"pre": name}, True) for name in PRE_TOKENIZERS.split()]
    cases += [("gpt2", {"pre": "smollm", "add_bos_token": True}, False)]
    cases += [("llama", {}, True), ("llama", {}, False)]
    cases += [("llama", {"add_space_prefix": False, "add_bos_token": False}, True)]
    cases += [("gemma4", {}, True), ("gemma4", {"add_bos_token": False}, True)]
    entries: dict[str, Json] = {}
    for model, keys, special in cases:
        # Pixtral has Tekken's tokenizer, but older builds of llama.cpp split it as Llama 3.
        asked = {"pre": "tekken"} if keys.get("pre") == "pixtral" else keys
        # They also end a word at a combining mark, where these models' own patterns do not.
        omit = "\u0301\u0e35\u0e48" if asked.get("pre") in ("tekken", "gpt-4o", "llama4") else ""
        ids = llama_cpp(vocabularies[model] | asked, special, omit)
        entry = {"model": model, "special": special, "omit": omit, "ids": ids}
        entries.setdefault(json.dumps(entry), entry | {"settings": []})["settings"].append(keys)
    return list(entries.values())


def hugging_face(vocabulary: Json, style: str) -> Tokenizer:
    tokens = vocabulary["tokens"]
    vocab = {token: id for id, token in enumerate(tokens)}
    if style == "byte-level":
        del vocab["<think>"], vocab["</think>"], vocab["<b>"]
        tokenizer = Tokenizer(models.BPE(vocab, [tuple(merge.split(" ")) for merge in vocabulary["merges"]]))
        tokenizer.normalizer = normalizers.NFC()
        steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    else:
        tokenizer = Tokenizer(models.BPE(vocab, cuts(tokens), unk_token="<unk>", byte_fallback=True))
        if style == "metaspace":
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        elif style == "gemma":
            tokenizer.normalizer = normalizers.Replace(" ", "▁")
            tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
        else:
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens([AddedToken(token, rstrip=token == "</s>", normalized=False) for token in CONTROL])
    tokenizer.add_tokens([AddedToken(token, normalized=style == "byte-level") for token in USER_DEFINED])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def record_folder(vocabulary: Json, style: str) -> Json:
    tokenizer = hugging_face(vocabulary, style)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    chats = []
    cases: list[tuple[str, Json]] = [(name, {}) for name in TEMPLATES | SWITCHED]
    cases += [(name, {"enable_thinking": on}) for name in SWITCHED for on in (True, False)]
    for name, switch in cases:
        for turns in CONVERSATIONS if style == "byte-level" or name == "turns" else []:
            messages = [{"role": role, "content": content} for role, content in turns]
            options = {"chat_template": (TEMPLATES | SWITCHED)[name], "add_generation_prompt": True, **switch}
            text = wrapped.apply_chat_template(messages, tokenize=False, **options)
            ids = wrapped.apply_chat_template(messages, **options)["input_ids"]
            chats.append({"template": name, "messages": messages, "text": text, "ids": ids, **switch})
    return {"tokenizer": json.loads(tokenizer.to_str()), "ids": tokenizer.encode(TEXT + UNSEEN).ids, "chats": chats}


def main() -> None:
    vocabularies = {"gpt2": complete(train_byte_level()), "llama": complete(train_sentencepiece())}
    vocabularies["gemma4"] = complete(gemma4(vocabularies["llama"]))
    styles = {"byte-level": "gpt2", "metaspace": "llama", "prepend": "llama", "gemma": "gemma4"}
    record = {
        "text": TEXT + UNSEEN,
        "templates": TEMPLATES | SWITCHED,
        "vocabularies": vocabularies,
        "gguf": record_gguf(vocabularies),
        "folders": {style: record_folder(vocabularies[model], style) for style, model in styles.items()},
        "wordpiece": record_wordpiece(),
    }
    text = json.dumps(record, ensure_ascii=False, separators=(",", ":"))
    Path(__file__).parents[1].joinpath("data", "text.json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
