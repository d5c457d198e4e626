//! Attention, with everything that some family adds to it.

use super::{Branch, Input, Layers, blend};
use crate::error::Result;
use crate::graph::{Activation, Attention, Blend, CacheId, Columns, Gate, Heads, Map, Matrix, Op, Rope, RopeStore};
use crate::models::names::{CAUSAL, Name};

const FUSED: Name = Name("#attn_qkv", "#self_attn.qkv_proj");
const QUERY: Name = Name("#attn_q", "#self_attn.q_proj|#mixer.q_proj|#attention.self.query");
const KEY: Name = Name("#attn_k", "#self_attn.k_proj|#mixer.k_proj|#attention.self.key");
const VALUE: Name = Name("#attn_v", "#self_attn.v_proj|#mixer.v_proj|#attention.self.value");
const OUTPUT: Name = Name("#attn_output", "#self_attn.o_proj|#mixer.o_proj|#attention.output.dense");
const QUERY_NORM: Name = Name("#attn_q_norm", "#self_attn.q_norm");
const KEY_NORM: Name = Name("#attn_k_norm", "#self_attn.k_norm");
const SINKS: Name = Name("#attn_sinks.weight", "#self_attn.sinks");

/// Where a layer's keys and values come from.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::models) enum Keys {
    /// A matrix for each.
    Own,
    /// The same, or else one matrix for both, if the layer has none for values. They go into this cache.
    Into(CacheId),
    /// An earlier layer's, which has the same heads.
    From(CacheId),
}

/// One kind of attention layer.
#[derive(Clone, Copy)]
pub(in crate::models) struct Attend<'a> {
    pub heads: Heads,
    pub rope: &'a Rope,
    pub scale: f32,
    pub keys: Keys,
    /// Whether each head of queries and of keys is normed.
    pub head_norms: bool,
    /// Whether each head of values is, without weights.
    pub value_norm: bool,
    /// Whether the queries' matrix has, after each head, a gate for that head's output.
    pub gated: bool,
    pub sinks: bool,
    /// As in [`RopeStore`].
    pub warmth: Option<(f32, usize)>,
    pub causal: bool,
}

impl<'a> Attend<'a> {
    /// Llama's.
    pub(in crate::models) fn new(heads: Heads, rope: &'a Rope) -> Self {
        Self {
            heads,
            rope,
            scale: 1.0 / (heads.size as f32).sqrt(),
            keys: Keys::Own,
            head_norms: false,
            value_norm: false,
            gated: false,
            sinks: false,
            warmth: None,
            causal: true,
        }
    }
}

impl Layers<'_> {
    /// `output · attention(rope(query · n), rope(key · n), value · n)`, for the input `n`.
    pub(in crate::models) fn attention(&mut self, input: Input, attend: Attend) -> Result<Branch> {
        let Attend { heads, scale, warmth, causal, .. } = attend;
        let other = if causal { "attention that is not causal" } else { "causal attention" };
        self.settings.allow(self.settings.flag(CAUSAL)? != Some(!causal), CAUSAL, other)?;
        let queries = heads.heads * heads.size;
        let (matrices, stored) = self.projections(input.width, attend)?;
        let query_norm = attend.head_norms.then(|| self.norm(QUERY_NORM, heads.size)).transpose()?;
        let key_norm = (attend.head_norms && stored.is_some()).then(|| self.norm(KEY_NORM, heads.size)).transpose()?;
        let value_norm = (attend.value_norm && stored.is_some()).then_some(self.epsilon);
        let sinks = attend.sinks.then(|| self.offset_vector(SINKS, heads.heads, Map::Same)).transpose()?;
        let cache = match attend.keys {
            Keys::Own => self.graph.cache(heads),
            Keys::Into(cache) | Keys::From(cache) => cache,
        };

        let (qkv, rope) = (self.linear(input, &matrices), attend.rope.clone());
        let mut output = self.graph.value(queries);
        self.graph.push(Op::RopeStore(RopeStore {
            qkv,
            cache,
            stored,
            rope,
            query_norm,
            key_norm,
            value_norm,
            warmth,
        }));
        self.graph.push(Op::Attention(Attention { qkv, cache, scale, cap: None, sinks, causal, output }));
        if attend.gated {
            let columns = Columns { value: qkv, first: self.graph.whole(qkv).count - queries, count: queries };
            let gate = Some(Gate { columns, activation: Activation::Sigmoid, before_norm: false });
            let attended = self.graph.whole(output);
            output = self.graph.value(queries);
            self.graph.push(Op::Blend(Blend { gate, ..blend(attended, output) }));
        }
        Ok(Branch { input: output, matrix: self.matrix(OUTPUT, input.width, queries)? })
    }

    /// The matrices of queries, keys, values and gates, and the columns at which keys and values will start.
    fn projections(&mut self, width: usize, attend: Attend) -> Result<(Vec<Matrix>, Option<[usize; 2]>)> {
        let Heads { heads, kv_heads, size, .. } = attend.heads;
        let (queries, keys) = (heads * size, kv_heads * size);
        let apart = Some([queries, queries + keys]);
        Ok(match attend.keys {
            Keys::From(_) => {
                [KEY, VALUE, KEY_NORM].into_iter().for_each(|name| self.excuse(name));
                (vec![self.matrix(QUERY, queries, width)?], None)
            }
            _ if attend.gated => {
                let [both, key, value] = if self.has(FUSED, ".weight") {
                    self.projection(FUSED, 2 * (queries + keys), width)?.split([2 * queries, keys, keys])
                } else {
                    let both = self.projection(QUERY, 2 * queries, width)?;
                    [both, self.projection(KEY, keys, width)?, self.projection(VALUE, keys, width)?]
                };
                let [query, gate] = both.split([size; 2]);
                ([query, key, value, gate].map(|part| self.place(part)).to_vec(), apart)
            }
            _ if self.has(FUSED, ".weight") => (vec![self.matrix(FUSED, queries + 2 * keys, width)?], apart),
            Keys::Into(_) if !self.has(VALUE, ".weight") => {
                (vec![self.matrix(QUERY, queries, width)?, self.matrix(KEY, keys, width)?], Some([queries; 2]))
            }
            Keys::Own | Keys::Into(_) => {
                let shapes = [(QUERY, queries), (KEY, keys), (VALUE, keys)].into_iter();
                (shapes.map(|(name, rows)| self.matrix(name, rows, width)).collect::<Result<_>>()?, apart)
            }
        })
    }
}
