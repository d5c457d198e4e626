//! Variants of the kernels around attention.

use super::{Kernel, Target};
use crate::graph::{Attention, Heads, Pairs, RopeStore};
use crate::quant::spread_size;
use crate::step::PAGE;

/// An attention layer, and the elements a token in the value that holds its queries.
#[derive(Clone, Copy)]
pub(crate) struct Layer {
    pub heads: Heads,
    pub stride: usize,
}

impl Layer {
    fn kernel(self, source: &'static str) -> Kernel {
        let Heads { heads, kv_heads, size, window, .. } = self.heads;
        let shape = [("HEADS", heads), ("KV_HEADS", kv_heads), ("SIZE", size), ("QKV", self.stride)];
        Kernel::new(source, &shape).with(&[
            ("WINDOW", window.unwrap_or(0)),
            ("PACK", self.pack()),
            ("BLOCKS", self.heads.blocks()),
        ])
    }

    /// Tokens that share 16 bytes of the cache.
    fn pack(self) -> usize {
        16 / self.heads.format.code_bits()
    }
}

impl Target {
    pub(crate) fn rope_store(self, layer: Layer, op: &RopeStore) -> Kernel {
        let [keys_at, values_at] = op.stored.unwrap_or_default();
        let epsilons = [op.query_norm.map(|norm| norm.epsilon), op.key_norm.map(|norm| norm.epsilon), op.value_norm];
        let [query, key, value] = epsilons.map(|epsilon| epsilon.unwrap_or(0.0).to_bits() as usize);
        self.reducing(layer.kernel("rope_store")).with(&[
            ("THREADS", if self.software { 8 } else { (layer.heads.size / 2).next_multiple_of(32) }),
            ("SPREAD", if layer.heads.is_quantized() { spread_size(layer.heads.size) } else { 1 }),
            ("TRIALS", layer.heads.format.trials()),
            ("PAIRS", op.rope.frequencies.len()),
            ("ADJACENT", (op.rope.pairs == Pairs::Adjacent).into()),
            ("STORES", op.stored.is_some().into()),
            ("KEYS_AT", keys_at),
            ("VALUES_AT", values_at),
            ("QUERY_NORM", op.query_norm.is_some().into()),
            ("KEY_NORM", op.key_norm.is_some().into()),
            ("VALUE_NORM", op.value_norm.is_some().into()),
            ("QUERY_EPSILON", query),
            ("KEY_EPSILON", key),
            ("VALUE_EPSILON", value),
            ("PERIOD", op.warmth.map_or(0, |(_, period)| period)),
        ])
    }

    /// How many ways decoding splits its keys at most: enough for some hundreds of workgroups.
    pub(crate) fn key_splits(self, heads: Heads) -> usize {
        if self.software { 4 } else { (1024 / heads.kv_heads).clamp(16, 64) }
    }

    pub(crate) fn attention_decode(self, layer: Layer, op: &Attention, splits: usize) -> Kernel {
        let Heads { heads, kv_heads, size, .. } = layer.heads;
        let (group, most) = (heads / kv_heads, if size > 256 { 2 } else { 4 });
        self.reducing(layer.kernel("attention_decode")).with(&[
            ("SPLITS", splits),
            ("QUERIES", group.div_ceil(group.div_ceil(most))),
            ("KEY_UNITS", (size / 8).div_ceil(layer.pack())),
            ("LOADS", (PAGE / layer.pack()).div_ceil(PAGE / (size / 8)).min(4)),
            ("CAP", op.cap.is_some().into()),
        ])
    }

    pub(crate) fn attention_merge(layer: Layer, op: &Attention, splits: usize) -> Kernel {
        let constants = [("THREADS", Self::THREADS), ("SPLITS", splits), ("SINKS", op.sinks.is_some().into())];
        layer.kernel("attention_merge").with(&constants)
    }

    pub(crate) fn attention_prefill(self, layer: Layer, op: &Attention) -> Kernel {
        let units = layer.heads.size / 8;
        // Larger heads would not stay in registers.
        let tensor = layer.pack() == 1 && units <= 16 && self.has_tensor_cores("attention_prefill", None);
        let (lanes, teams, keys, stride) = match (self.software, units) {
            _ if tensor => (8, 16, 4, 4),
            (true, ..=16) => (1, 8, 16, 1),
            (true, _) => (8, 2, 4, 1),
            (false, ..=8) => (8, 16, 4, 4),
            (false, ..=32) => (16, 8, 4, 4),
            (false, _) => (32, 4, 2, 4),
        };
        layer.kernel("attention_prefill").with(&[
            ("LANES", lanes),
            ("TEAMS", teams),
            ("KEYS", keys),
            ("HELD", layer.pack().min(keys)),
            ("KEY_PACKS", keys.div_ceil(layer.pack())),
            ("LOADS", usize::div_ceil(stride, layer.pack())),
            ("OWN_UNITS", units.div_ceil(lanes)),
            ("CAP", op.cap.is_some().into()),
            ("SINKS", op.sinks.is_some().into()),
            ("CAUSAL", op.causal.into()),
            ("TENSOR", tensor.into()),
        ])
    }
}
