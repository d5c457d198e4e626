"""Records what the `gguf` package decodes and encodes, in tests/data/quants.json.

Run it with a Python that has `numpy`, and a `gguf` recent enough to decode Q1_0.
"""

import json
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

DECODED = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
DECODED += ["IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M"]
DECODED += ["TQ1_0", "TQ2_0", "Q1_0"]
ENCODED = ["F32", "F16", "BF16", "Q4_0", "Q8_0"]


def decoding(name: str, rng: np.random.Generator) -> dict[str, str]:
    """Random bits that decode to finite weights."""
    kind = GGMLQuantizationType[name]
    block, size = GGML_QUANT_SIZES[kind]
    blocks = {1: 37, 32: 4, 64: 2, 128: 2, 256: 2}[block]
    while True:
        data = rng.integers(0, 256, blocks * size, dtype=np.uint8)
        with np.errstate(all="ignore"):
            values = quants.dequantize(data, kind).astype("<f4")
        if np.isfinite(values).all():
            return {"format": name, "bytes": data.tobytes().hex(), "values": values.tobytes().hex()}


def digest(name: str) -> int:
    """A weighted sum of the bits of 2^18 weights, as far as they are finite, from bytes that a hash makes."""
    kind = GGMLQuantizationType[name]
    block, size = GGML_QUANT_SIZES[kind]
    mix = np.uint64(0x9E3779B97F4A7C15)
    mixed = np.arange(2**18 // block * size, dtype=np.uint64) * mix
    data = ((mixed ^ mixed >> 32) * mix >> 56).astype(np.uint8)
    with np.errstate(all="ignore"):
        values = quants.dequantize(data, kind).astype("<f4")
    terms = values.view("<u4") * np.arange(1, 2**19, 2, dtype=np.uint64)
    return int(terms[np.isfinite(values)].sum())


def encoding(name: str, rng: np.random.Generator) -> dict[str, str]:
    """Blocks of noise, zeros, rounding ties, and extremes that tie with opposite signs."""
    ties = np.append(np.arange(31) - 15.5, 127)
    extremes = np.append([-8, 8], np.arange(30) / 2 - 7.5)
    values = np.concatenate([rng.normal(0, 0.02, 64), np.zeros(32), ties, extremes]).astype("<f4")
    data = quants.quantize(values, GGMLQuantizationType[name])
    return {"format": name, "bytes": data.tobytes().hex(), "values": values.tobytes().hex()}


def main() -> None:
    rng = np.random.default_rng(1)
    record = {
        "decode": [decoding(name, rng) for name in DECODED],
        "digests": {name: digest(name) for name in DECODED},
        "encode": [encoding(name, rng) for name in ENCODED],
    }
    (Path(__file__).parent.parent / "data" / "quants.json").write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
