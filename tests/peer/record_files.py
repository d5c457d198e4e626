"""Records what other programs write and compute, for the tests of model files.

usage: record_files.py [OUT_FOLDER]

Needs the gguf, safetensors, numpy and transformers packages. PyTorch is not needed: transformers' RoPE
functions are lent the few array operations that they use.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gguf
import numpy as np
import safetensors.numpy
from transformers import LlamaConfig, modeling_rope_utils

SIZES = {"hidden_size": 64, "num_attention_heads": 2, "max_position_embeddings": 32768}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPES: list[dict[str, Any]] = [
    {"rope_theta": 100000, "rope_scaling": {"type": "linear", "factor": 2.5}},
    {"rope_theta": 500000.0, "rope_scaling": {**LLAMA3, "original_max_position_embeddings": 8192}},
    {"rope_parameters": {**LLAMA3, "rope_theta": 50000.0, "original_max_position_embeddings": 256}},
    {"rope_scaling": YARN},
    {"rope_scaling": {"type": "yarn", "factor": 2.0}},
    {"rope_parameters": {**YARN, "rope_theta": 1e6, "attention_factor": 1.5, "beta_fast": 16, "beta_slow": 2}},
    {"rope_parameters": {**YARN, "rope_theta": 150000, "truncate": False, "mscale": 1.0, "mscale_all_dim": 0.707}},
    {"rope_parameters": {**YARN, "factor": None, "original_max_position_embeddings": 64}},
]


class Array(np.ndarray):
    """An array that ignores requests to change its device or precision."""

    def to(self, *_args: object, **_kwargs: object) -> "Array":
        return self

    float = to


def record_rope(out: Path) -> None:
    modeling_rope_utils.torch = SimpleNamespace(
        arange=lambda *bounds, **_: np.arange(*bounds, dtype=np.float64).view(Array),
        clamp=np.clip,
        where=np.where,
        float=None,
        float32=None,
        int64=None,
    )
    lines = []
    for rope in ROPES:
        config = LlamaConfig(**SIZES, **json.loads(json.dumps(rope)))
        compute = modeling_rope_utils.ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]]
        frequencies, magnitude = compute(config)
        rounded = [float(f"{each:.10g}") for each in frequencies]
        lines.append(json.dumps({"config": {**SIZES, **rope}, "magnitude": magnitude, "frequencies": rounded}))
    (out / "rope.jsonl").write_text("\n".join(lines) + "\n")


def record_gguf(out: Path) -> None:
    """Three shards, the first with a value of every type. Tensor N holds 100 N, 100 N + 1 and so on."""
    writer = gguf.GGUFWriter(out / "split.gguf", "test", split_max_tensors=1)
    for kind in ["uint8", "uint16", "uint32", "uint64"]:
        getattr(writer, f"add_{kind}")(kind, 200)
    for kind in ["int8", "int16", "int32", "int64"]:
        getattr(writer, f"add_{kind}")(kind, -100)
    writer.add_float32("float32", 0.5)
    writer.add_float64("float64", 0.1)
    writer.add_bool("bool", True)
    writer.add_string("string", "naïve")
    for key, items in {"integers": [1, -2], "floats": [1.5], "strings": ["a", ""], "nested": [[1], [2, 3]]}.items():
        writer.add_array(key, items)
    for name, values in tensors().items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tensors() -> dict[str, np.ndarray]:
    return {
        "t0": np.arange(0, 5, dtype=np.float32),
        "t1": np.arange(100, 124, dtype=np.float16).reshape(2, 3, 4),
        "t2": np.arange(200, 203, dtype=np.int32),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "data" / "files"
    folder.mkdir(parents=True, exist_ok=True)
    record_rope(folder)
    record_gguf(folder)
    safetensors.numpy.save_file(tensors(), folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps({"model_type": "test", "a": {"b": [1, 2], "c": None}}) + "\n")
