"""Writes a GGUF file of any family with random weights, which llama.cpp loads and llama-quantize takes.

Run it with $PEER/venv/bin/python.
"""

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from random_weights import Tensor, around

TAPS = 4
Shapes = Iterator[tuple[str, tuple[int, ...]]]


@dataclass(frozen=True)
class Shape:
    """The defaults all differ, so that no size can stand in for another."""

    family: str
    # A letter a layer: Attention, Windowed attention, Delta-net, Mamba-2, Feed-forward alone, or Prediction head.
    layers: str = "AAA"
    embed: int = 160
    ff: int = 352
    heads: int = 6
    kv_heads: int = 2
    head: int = 64
    vocabulary: int = 500
    tied: bool = False
    experts: int = 0
    used: int = 3
    expert_ff: int = 96
    shared_ff: int = 224
    # Whether the experts' gate and up matrices are one tensor.
    fused: bool = False
    # A scale beside each matrix of a layer, as in a file made from an NVFP4 checkpoint.
    scaled: bool = False
    # Qwen3.5's projections of one input in as few tensors as the converter can write.
    merged: bool = False
    latent: int = 0
    state: int = 32
    state_groups: int = 2
    state_heads: int = 6
    state_head: int = 32
    # Gemma 4's: the heads of its windowed layers, its last layers that keep no cache, and its embeddings a layer.
    window_head: int = 0
    window_kv_heads: int = 0
    sharing: int = 0
    layer_embed: int = 0
    keys: dict[str, Any] = field(default_factory=dict)

    @property
    def is_delta(self) -> bool:
        return "D" in self.layers

    @property
    def is_nemotron(self) -> bool:
        return self.family.startswith("nemotron")

    def heads_of(self, kind: str) -> tuple[int, int]:
        """A layer's KV heads and their size."""
        if kind == "W" and self.window_head:
            return self.window_kv_heads or self.kv_heads, self.window_head
        return self.kv_heads, self.head

    def ff_of(self, index: int) -> int:
        if self.is_nemotron:
            return (self.expert_ff if self.experts else self.ff) * (self.layers[index] == "F")
        return self.ff * (2 if index >= len(self.layers) - self.sharing else 1)


def yarn(factor: float, original: int) -> dict[str, Any]:
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original,
        "context_length": int(factor * original),
    }


def long_rope(original: int) -> dict[str, Any]:
    return {"rope.scaling.original_context_length": original, "rope.scaling.attn_factor": 1.19}


MINISTRAL = {"attention.temperature_scale": 0.3, "rope.scaling.yarn_log_multiplier": 1.0}
MINISTRAL |= {"rope.scaling.yarn_beta_fast": 32.0, "rope.scaling.yarn_beta_slow": 1.0}
GEMMA = {"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4}
GEMMA4 = Shape("gemma4", "WWA", tied=True, window_head=32, keys=GEMMA | {"final_logit_softcapping": 3.0})
NEMOTRON = Shape("nemotron_h", "MFMAF", state=48, state_heads=12, state_groups=3, state_head=16)
CASES = {
    "qwen35": Shape("qwen35", "DDDA", embed=320, ff=1792, head=256, state=128, state_head=128, tied=True),
    "qwen35-nextn": Shape("qwen35", "DADAP", state_groups=3, state_heads=6),
    "qwen35moe": Shape("qwen35moe", "DDA", experts=40),
    "qwen35moe-fused": Shape("qwen35moe", "DA", experts=10, fused=True),
    "qwen35-merged": Shape("qwen35", "DA", merged=True),
    "qwen35moe-scaled": Shape("qwen35moe", "DA", experts=10, scaled=True),
    "qwen3": Shape("qwen3", head=128, tied=True),
    "qwen3moe": Shape("qwen3moe", experts=10),
    "gemma4": replace(GEMMA4, head=512, window_head=256, kv_heads=1, window_kv_heads=3),
    "gemma4-per-layer": replace(GEMMA4, layers="WAWAWA", sharing=2, layer_embed=32),
    "gemma4-experts": replace(GEMMA4, experts=10, fused=True, kv_heads=1, window_kv_heads=3),
    "gpt-oss": Shape("gpt-oss", "WAWA", experts=10, keys=yarn(32.0, 4096) | {"rope.freq_base": 150000.0}),
    "nemotron_h": NEMOTRON,
    "nemotron_h_moe": replace(NEMOTRON, family="nemotron_h_moe", experts=10),
    "nemotron_h_moe-latent": replace(NEMOTRON, family="nemotron_h_moe", experts=20, used=5, latent=64),
    "qwen3next": Shape("qwen3next", "DDDA", experts=10),
    "gemma3": Shape(
        "gemma3", "WWWWWA", tied=True, keys=GEMMA | {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    ),
    "qwen2": Shape("qwen2", embed=192, head=32),
    "mistral3": Shape("mistral3", keys=yarn(128.0, 32) | MINISTRAL),
    "phi3-short": Shape("phi3", embed=288, head=48, keys=long_rope(512)),
    "phi3-long": Shape("phi3", embed=384, tied=True, keys=long_rope(64) | {"rope.dimension_count": 48}),
}


def enlarged(s: Shape) -> Shape:
    """From 40M to 170M weights, in rows of whole blocks of every format."""
    layers = s.layers.replace("P", "") * (1 if s.sharing else max(1, 8 // len(s.layers)))
    head = 256 if s.is_delta else 512 if s.window_head else 64 if s.family == "gpt-oss" else 128
    return replace(
        s,
        layers=layers,
        embed=1024,
        ff=512 if s.experts else 2560,
        heads=max(4, 1024 // head),
        kv_heads=2,
        head=head,
        vocabulary=8192,
        experts=s.experts and 16,
        used=4,
        expert_ff=256,
        shared_ff=512,
        latent=s.latent and 512,
        state=128,
        state_groups=4,
        state_heads=32 if s.is_nemotron else 8,
        state_head=64 if s.is_nemotron else 128,
        window_head=s.window_head and 256,
        window_kv_heads=s.window_kv_heads and 4,
        layer_embed=s.layer_embed and 256,
        keys=s.keys | ({"attention.sliding_window": 512} if "W" in layers else {}),
    )


def settings(s: Shape) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "block_count": len(s.layers),
        "context_length": 8192,
        "embedding_length": s.embed,
        "feed_forward_length": [s.ff_of(i) for i in range(len(s.layers))] if s.is_nemotron or s.sharing else s.ff,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": s.head,
        "attention.value_length": s.head,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 5000.0,
    }
    if s.is_nemotron or s.window_kv_heads:
        keys["attention.head_count_kv"] = [s.heads_of(kind)[0] * (kind in "AW") for kind in s.layers]
    if "W" in s.layers:
        keys["attention.sliding_window"] = 24
    if "P" in s.layers:
        keys["nextn_predict_layers"] = 1
    if s.experts:
        keys |= {"expert_count": s.experts, "expert_used_count": s.used, "expert_feed_forward_length": s.expert_ff}
    if s.is_delta or s.is_nemotron:
        keys |= {"ssm.conv_kernel": TAPS, "ssm.state_size": s.state, "ssm.group_count": s.state_groups}
        keys |= {"ssm.inner_size": s.state_heads * s.state_head, "ssm.time_step_rank": s.state_heads}
        keys |= {"expert_shared_feed_forward_length": s.shared_ff} if s.experts else {}
    if s.is_delta:
        keys |= {"rope.dimension_count": s.head // 4, "full_attention_interval": s.layers.index("A") + 1}
    if s.family.startswith("qwen35"):
        keys["rope.dimension_sections"] = [(s.head // 8 + 2 - axis) // 3 for axis in range(3)] + [0]
    if s.is_nemotron:
        keys["attention.layer_norm_epsilon"] = 1e-6
    if s.family == "nemotron_h_moe":
        keys |= {"expert_shared_count": 1, "expert_weights_norm": True, "expert_weights_scale": 2.5}
        keys |= {"expert_group_count": 1, "expert_group_used_count": 1}
        keys |= {"moe_latent_size": s.latent} if s.latent else {}
    if s.family == "gemma4":
        keys |= {"attention.key_length_swa": s.window_head, "attention.value_length_swa": s.window_head}
        keys |= {"rope.dimension_count": s.head, "rope.dimension_count_swa": s.window_head}
        keys |= {"attention.shared_kv_layers": s.sharing, "embedding_length_per_layer_input": s.layer_embed}
        keys["attention.sliding_window_pattern"] = [kind == "W" for kind in s.layers]
    return {"general.architecture": s.family} | {f"{s.family}.{key}": value for key, value in (keys | s.keys).items()}


def norms(size: int, *names: str) -> Shapes:
    return ((f"{name}.weight", (size,)) for name in names)


def attention(s: Shape, kind: str) -> Shapes:
    kv_heads, head = s.heads_of(kind)
    q, kv = s.heads * head, kv_heads * head
    rows = {"q": 2 * q if s.is_delta else q, "k": kv, "v": kv}
    if s.family == "phi3" or s.merged:
        rows = {"qkv": sum(rows.values())}
    if s.window_kv_heads and kind == "A":
        del rows["v"]
    for name, count in rows.items():
        yield f"attn_{name}.weight", (count, s.embed)
        if s.family in ("gpt-oss", "qwen2"):
            yield f"attn_{name}.bias", (count,)
    yield "attn_output.weight", (s.embed, q)
    if s.family.startswith(("qwen3", "gemma")):
        yield from norms(head, "attn_q_norm", "attn_k_norm")
    if s.family == "gpt-oss":
        yield from [("attn_output.bias", (s.embed,)), ("attn_sinks.weight", (s.heads,))]


def recurrence(s: Shape) -> Shapes:
    heads, inner = s.state_heads, s.state_heads * s.state_head
    channels = 2 * s.state * s.state_groups + inner
    yield from [("ssm_conv1d.weight", (channels, TAPS)), ("ssm_dt.bias", (heads,))]
    yield "ssm_out.weight", (s.embed, inner)
    if s.is_nemotron:
        yield from [("ssm_in.weight", (channels + inner + heads, s.embed)), ("ssm_conv1d.bias", (channels,))]
        yield from [("ssm_a", (heads, 1)), ("ssm_d", (heads, 1))]
        yield "ssm_norm.weight", (s.state_groups, inner // s.state_groups)
        return
    rates = {"ssm_ba": 2 * heads} if s.family == "qwen3next" else {"ssm_beta": heads, "ssm_alpha": heads}
    apart = {"attn_qkv": channels, "attn_gate": inner} | rates
    for name, rows in ({"attn_qkv_gate": channels + inner, "ssm_beta_alpha": 2 * heads} if s.merged else apart).items():
        yield f"{name}.weight", (rows, s.embed)
    yield from [("ssm_a", (heads,)), ("ssm_norm.weight", (s.state_head,))]


def mlp(s: Shape, suffix: str, hidden: int) -> Shapes:
    stack, width = ((s.experts,), s.latent or s.embed) if suffix == "_exps" else ((), s.embed)
    rows = {"gate": hidden, "up": hidden}
    if s.is_nemotron or s.family == "phi3":
        rows = {"up": hidden if s.is_nemotron else 2 * hidden}
    if stack and s.fused:
        rows = {"gate_up": 2 * hidden}
    for name, count in rows.items():
        yield f"ffn_{name}{suffix}.weight", (*stack, count, width)
    yield f"ffn_down{suffix}.weight", (*stack, width, hidden)


def feed_forward(s: Shape, index: int) -> Shapes:
    if not s.experts or s.family == "gemma4":
        yield from mlp(s, "", s.ff_of(index))
    if not s.experts:
        return
    for name, shape in [("ffn_gate_inp.weight", (s.experts, s.embed)), *mlp(s, "_exps", s.expert_ff)]:
        yield name, shape
        if s.family == "gpt-oss":
            yield name.replace("weight", "bias"), shape[:-1]
    if s.is_delta or s.is_nemotron:
        yield from mlp(s, "_shexp", s.shared_ff)
        yield ("ffn_gate_inp_shexp.weight", (s.embed,)) if s.is_delta else ("exp_probs_b.bias", (s.experts,))
    if s.latent:
        yield from [("ffn_latent_down.weight", (s.latent, s.embed)), ("ffn_latent_up.weight", (s.embed, s.latent))]
    if s.family == "gemma4":
        yield from [("ffn_gate_inp.scale", (s.embed,)), ("ffn_down_exps.scale", (s.experts,))]
        yield from norms(s.embed, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")


def layer(s: Shape, index: int, kind: str) -> Shapes:
    yield from norms(s.embed, "attn_norm")
    yield from feed_forward(s, index) if kind == "F" else recurrence(s) if kind in "DM" else attention(s, kind)
    if s.is_nemotron:
        return
    yield from norms(s.embed, "post_attention_norm" if s.is_delta or s.family == "gpt-oss" else "ffn_norm")
    yield from feed_forward(s, index)
    if s.family.startswith("gemma"):
        yield from norms(s.embed, "post_attention_norm", "post_ffw_norm")
    if s.family == "gemma4":
        yield "layer_output_scale.weight", (1,)
    if s.layer_embed:
        yield from [("inp_gate.weight", (s.layer_embed, s.embed)), ("proj.weight", (s.embed, s.layer_embed))]
        yield from norms(s.embed, "post_norm")
    if kind == "P":
        yield "nextn.eh_proj.weight", (s.embed, 2 * s.embed)
        yield from norms(s.embed, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")


def shapes(s: Shape) -> Shapes:
    yield "token_embd.weight", (s.vocabulary, s.embed)
    yield from norms(s.embed, "output_norm")
    if not s.tied:
        yield "output.weight", (s.vocabulary, s.embed)
    if s.family == "gemma4":
        yield "rope_freqs.weight", (s.head // 2,)
    if s.family == "phi3":
        yield from norms(s.keys.get("rope.dimension_count", s.head) // 2, "rope_factors_long", "rope_factors_short")
    if s.layer_embed:
        width = s.layer_embed * len(s.layers)
        yield "per_layer_token_embd.weight", (s.vocabulary, width)
        yield from [("per_layer_model_proj.weight", (width, s.embed)), ("per_layer_proj_norm.weight", (s.layer_embed,))]
    for index, kind in enumerate(s.layers):
        for name, shape in layer(s, index, kind):
            yield f"blk.{index}.{name}", shape
            if s.scaled and shape[1:] and not any(part in name for part in ("conv", "gate_inp", "attn_k")):
                yield f"blk.{index}.{name}".replace("weight", "scale"), shape[:-2] or (1,)


def ranges(s: Shape, name: str, cols: int) -> tuple[tuple[float, float], ...]:
    """Keeps activations near unit size, attention sharp and memories long, so that any fault moves the logits."""
    unit = 1 / math.sqrt(cols)
    # Gemma 4 does not scale its scores, and gpt-oss's experts should reach their clamp.
    query, clamped = 2 * unit if s.family == "gemma4" else 2, s.family == "gpt-oss"
    rules = {
        "rope_freqs": ((1, 1),) + ((1e30, 1e30),) * 3,
        "rope_factors_long": ((2, 8),),
        "rope_factors_short": ((1, 2),),
        "ssm_dt": ((-4, 0),),
        "ssm_alpha": around(0, unit),
        "ssm_a": ((-1, -0.01),),
        "ssm_d": ((0, 1),),
        "sinks": ((0, 6),),
        "q_norm": around(query, query / 5),
        "norm": around(1, 0.2),
        "scale": around(1, 0.2),
        "exp_probs_b": around(0, 0.1),
        "bias": around(0, 0.3),
        "attn_q.": around(0, 2 * unit),
        "down_exps": around(0, unit * (0.2 if clamped else 1)),
        "_exps": around(0, unit * (3 if clamped else 1)),
        "token_embd": around(0, unit if s.tied else 1),
    }
    return next((rule for part, rule in rules.items() if part in name), around(0, unit))


def tensors(s: Shape) -> list[Tensor]:
    def dtype(name: str, shape: tuple[int, ...]) -> str:
        is_matrix = shape[1:] and name.endswith("weight") and not any(p in name for p in ("norm", "conv", "gate_inp"))
        return "F16" if is_matrix else "F32"

    return [Tensor(name, dtype(name, shape), shape, ranges(s, name, shape[-1])) for name, shape in shapes(s)]


def write(s: Shape, path: Path) -> None:
    writer = gguf.GGUFWriter(path, s.family)
    for key, value in list(settings(s).items())[1:]:
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    words = [f"▁w{index}" for index in range(s.vocabulary - 259)]
    types = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words])
    writer.add_token_scores([0.0] * s.vocabulary)
    writer.add_token_types([types.UNKNOWN] + [types.CONTROL] * 2 + [types.BYTE] * 256 + [types.NORMAL] * len(words))
    for tensor in tensors(s):
        writer.add_tensor(tensor.name, tensor.values().astype(np.float16 if tensor.dtype == "F16" else np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--large", action="store_true", help="about 100M weights, for benchmarks")
    args = parser.parse_args()
    write(enlarged(CASES[args.case]) if args.large else CASES[args.case], args.out)
