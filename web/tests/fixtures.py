"""Adds files to the browser tests' folder, with the `gguf` package: the tiny llama split in three, with half of
its tensors beyond 4 GiB, with a long tail, and with a token that calls a tool; and a link to an encoder from the hub.

usage: fixtures.py FOLDER
"""

import random
import sys
from pathlib import Path

import gguf
from huggingface_hub import snapshot_download

HOLE = 2**32
CALL = '<tool_call>{"name":"weather","arguments":{"city":"Oslo"}}</tool_call>'


def rewrite(source: Path, out: Path, shards: int = 1, last_token: str = "") -> None:
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(out, "llama", split_max_tensors=len(reader.tensors) // shards + 1)
    for field in reader.fields.values():
        value = field.contents()
        if last_token and field.name == "tokenizer.ggml.tokens":
            value[-1] = last_token
        if not field.name.startswith("GGUF.") and field.name != "general.architecture":
            writer.add_key_value(field.name, value, field.types[0], sub_type=field.types[-1])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def sparse(source: Path, out: Path) -> None:
    whole = source.read_bytes()
    out.write_bytes(whole)
    reader = gguf.GGUFReader(out, "r+")
    moved = sorted(reader.tensors, key=lambda tensor: tensor.data_offset)[len(reader.tensors) // 2 :]
    for tensor in moved:
        tensor.field.parts[-1][0] += HOLE
    reader.data.flush()
    cut = int(moved[0].data_offset)
    with out.open("r+b") as file:
        file.truncate(cut)
        file.seek(cut + HOLE)
        file.write(whole[cut:])


def main(folder: Path) -> None:
    rewrite(folder / "llama.gguf", folder / "split.gguf", shards=3)
    rewrite(folder / "llama.gguf", folder / "caller.gguf", last_token=CALL)
    sparse(folder / "llama.gguf", folder / "sparse.gguf")
    (folder / "long.gguf").write_bytes((folder / "llama.gguf").read_bytes() + random.Random(1).randbytes(30 << 20))
    link = folder / "minilm"
    link.unlink(missing_ok=True)
    patterns = ["*.json", "model.safetensors"]
    link.symlink_to(snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=patterns))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
