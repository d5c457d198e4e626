//! The CPU executor's memory. One list of buffers is both the estimate and what the executor allocates.

use crate::graph::{Graph, Heads, Memories, Op, State, TAPS, Weight, WeightId};
use crate::quant::GROUP;
use crate::simd::MAX_LANES;
use crate::step::{PAGE, WIDTH};

/// Matrix rows in one task. Matrices are padded to whole strips.
pub(crate) const STRIP: usize = 2 * MAX_LANES;
/// Columns that a product takes at a time: a whole number of blocks in every format.
pub(crate) const CHUNK: usize = 8 * GROUP;
/// Bytes in a group of 8-bit activations, with their scale and sums.
pub(crate) const QUANTIZED_GROUP: usize = GROUP + 16;
/// A multiple of the tokens that any product kernel takes at once, and so a bound on how far it overruns the last.
pub(crate) const TOKEN_STEP: usize = 12;
/// The most tokens in one task of a product.
pub(crate) const TASK_TOKENS: usize = 22 * TOKEN_STEP;
/// Queries in one task of prefill attention.
pub(crate) const TASK_QUERIES: usize = 48;
/// The most parts into which decode attention cuts a sequence's keys.
pub(crate) const SPLITS: usize = 8;
/// Channels in one task of a convolution.
pub(crate) const CHANNELS: usize = 16 * MAX_LANES;
/// Columns of a head's memory in one task of a recurrence.
pub(crate) const COLUMNS: usize = 2 * MAX_LANES;
/// Floats that a recurrence works out ahead, for each head of each token.
pub(crate) const FACTORS: usize = 4;
/// Bytes in one token's choice of one expert.
pub(crate) const CHOICE: usize = 12;

/// What an executor is sized for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sizes {
    /// The most tokens in a step.
    pub batch: usize,
    /// KV pages in each layer's pool.
    pub pages: usize,
    /// The same, for layers with a sliding window.
    pub window_pages: usize,
    /// Copies of each recurrent state.
    pub slots: usize,
    pub threads: usize,
}

/// Bytes of host memory, by use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Footprint {
    pub weights: u64,
    pub cache: u64,
    pub state: u64,
    pub scratch: u64,
}

/// The bytes of every buffer.
pub(crate) struct Buffers {
    /// One for each of the graph's weights.
    pub weights: Vec<u64>,
    /// For each layer: `[pages, kv_heads]` of [`Heads::page_parts`].
    pub caches: Vec<u64>,
    /// f32, for each recurrent op: `[slots]` of [`State::pieces`].
    pub states: Vec<u64>,
    /// f32 `[batch, width]`, one for each of [`Graph::registers`].
    pub registers: Vec<u64>,
    /// The input of a product with float weights, `[chunks, tokens, CHUNK]`.
    pub floats: u64,
    /// The same in 8 bits, for the other formats.
    pub quantized: u64,
    /// f32 `[batch, 2, pairs]`: the cosines and sines of the step's positions.
    pub turns: u64,
    /// f32, within one op: a decoded token's attention before its splits are joined, `[kv_heads, SPLITS, group,
    /// state]`; a recurrence's `[batch, heads, FACTORS]`; or the experts' hidden rows, `[batch * used, rows]`.
    pub interim: u64,
    /// `[batch * used]`: the step's choices of experts.
    pub choices: u64,
    /// u32 `[batch * used]`: where each expert's choices end.
    pub ends: u64,
    /// f32 `[WIDTH, vocabulary]`.
    pub logits: u64,
    /// f32 `[vocabulary]`: the logits that pass the filters.
    pub candidates: u64,
    /// f32 `[threads, ..]`: the sums, the queries or the row of one task.
    pub workspaces: u64,
}

impl Heads {
    /// A head's size in whole vectors.
    pub(crate) fn padded_size(self) -> usize {
        self.size.next_multiple_of(MAX_LANES)
    }

    /// The bytes at which the keys, the values and the scales end, in one KV head's part of a page.
    pub(crate) fn page_parts(self) -> [usize; 3] {
        let row = self.size * self.format.code_bits() / 8;
        let values = PAGE * (row + (self.padded_size() * self.format.code_bits() / 8).next_multiple_of(MAX_LANES));
        [PAGE * row, values, values + 4 * PAGE * self.blocks()]
    }

    /// Floats that such a part is decoded into, if it is quantized.
    pub(crate) fn page_floats(self) -> usize {
        if self.is_quantized() { PAGE * (self.size + self.padded_size()) } else { 0 }
    }

    /// Floats in one query's running softmax: its weighted values, a vector of weights, and its largest score.
    pub(crate) fn state_floats(self) -> usize {
        self.padded_size() + 2 * MAX_LANES
    }
}

impl State {
    /// How many pieces one slot has, each of which is one task, and the floats in each.
    pub(crate) fn pieces(self) -> [usize; 2] {
        match self {
            Self::Inputs(channels) => [channels.div_ceil(CHANNELS), (TAPS - 1) * CHANNELS],
            Self::Memories(Memories { heads, key_size, value_size, .. }) => {
                [heads * value_size.div_ceil(COLUMNS), key_size * COLUMNS]
            }
        }
    }
}

/// For each weight, the most rows of input that one token brings to it. Vectors get none, and the others are tiled.
pub(crate) fn inputs_a_token(graph: &Graph) -> Vec<usize> {
    let mut inputs = vec![0; graph.weights.len()];
    let mut mark = |id: WeightId, rows: usize| inputs[id.0] = rows.max(inputs[id.0]);
    mark(graph.head.matrix.weight, 1);
    for op in &graph.ops {
        match op {
            Op::Embed { table, .. } => mark(*table, 1),
            Op::Linear { matrices, .. } => matrices.iter().for_each(|matrix| mark(matrix.weight, 1)),
            Op::GatedLinear { gate, up, .. } => [gate, up].iter().for_each(|matrix| mark(matrix.weight, 1)),
            Op::Experts(op) => op.gate.iter().chain([&op.up, &op.down]).for_each(|matrix| mark(matrix.weight, op.used)),
            Op::RopeStore(_) | Op::Attention(_) | Op::Blend(_) | Op::Conv(_) | Op::Recur(_) | Op::Route(_) => {}
        }
    }
    inputs
}

/// A product that saturates, so that absurd sizes are refused instead of wrapping.
fn bytes(factors: &[usize]) -> u64 {
    factors.iter().fold(1, |product, &factor| product.saturating_mul(factor as u64))
}

/// A sum that saturates.
pub(crate) fn total<'a>(sizes: impl IntoIterator<Item = &'a u64>) -> u64 {
    sizes.into_iter().fold(0, |sum, &size| sum.saturating_add(size))
}

impl Buffers {
    pub(crate) fn new(graph: &Graph, Sizes { batch, pages, window_pages, slots, threads }: Sizes) -> Self {
        let weights = || graph.weights.iter().zip(inputs_a_token(graph));
        let weight = |(Weight { tensor, format }, inputs): (&Weight, usize)| {
            let rows = if inputs > 0 { tensor.rows.next_multiple_of(STRIP) } else { 1 };
            bytes(&[rows, tensor.cols.div_ceil(format.spec().block), format.block_bytes()])
        };
        let input = |floats: bool, group_bytes: usize| {
            let users = weights().filter(|&(weight, inputs)| inputs > 0 && weight.format.is_float() == floats);
            let size = |(weight, inputs): (&Weight, usize)| {
                let rows = batch.max(WIDTH).saturating_mul(inputs).saturating_add(TOKEN_STEP);
                bytes(&[weight.tensor.cols.div_ceil(CHUNK), rows, CHUNK / GROUP, group_bytes])
            };
            users.map(size).max().unwrap_or(0)
        };
        let cache = |heads: &Heads| {
            bytes(&[if heads.window.is_some() { window_pages } else { pages }, heads.kv_heads, heads.page_parts()[2]])
        };
        let most = |floats: fn(Heads) -> usize| graph.caches.iter().copied().map(floats).max().unwrap_or(0);
        let mut workspace =
            (2 * TASK_TOKENS * STRIP).max(most(|heads| TASK_QUERIES * heads.state_floats() + heads.page_floats()));
        let (mut interim, mut used) = (bytes(&[SPLITS, most(|heads| heads.heads * heads.state_floats()), 4]), 0);
        for op in &graph.ops {
            match op {
                Op::Embed { .. } | Op::Blend(_) => {
                    workspace = workspace.max(graph.widths[op.values().1.0].next_multiple_of(STRIP))
                }
                Op::Recur(op) => interim = interim.max(bytes(&[batch, op.rates.count, FACTORS, 4])),
                Op::Experts(op) => {
                    interim = interim.max(bytes(&[batch, op.used, graph.weight(op.down.weight).tensor.cols, 4]));
                    used = used.max(op.used);
                }
                _ => {}
            }
        }
        Self {
            weights: weights().map(weight).collect(),
            caches: graph.caches.iter().map(cache).collect(),
            states: graph
                .states
                .iter()
                .map(|state| bytes(&state.pieces()).saturating_mul(bytes(&[slots, 4])))
                .collect(),
            registers: graph.registers().1.iter().map(|&width| bytes(&[batch, width, 4])).collect(),
            floats: input(true, 4 * GROUP),
            quantized: input(false, QUANTIZED_GROUP),
            turns: bytes(&[batch, most(|heads| heads.size), 4]),
            interim,
            choices: bytes(&[batch, used, CHOICE]),
            ends: bytes(&[batch, used, 4]),
            logits: bytes(&[WIDTH, graph.vocabulary(), 4]),
            candidates: bytes(&[graph.vocabulary(), 4]),
            workspaces: bytes(&[threads.max(1), workspace, 4]),
        }
    }
}

/// The memory that the CPU executor takes while loading, and never exceeds.
pub(crate) fn footprint(graph: &Graph, sizes: Sizes) -> Footprint {
    let Buffers {
        weights,
        caches,
        states,
        registers,
        floats,
        quantized,
        turns,
        interim,
        choices,
        ends,
        logits,
        candidates,
        workspaces,
    } = Buffers::new(graph, sizes);
    let others = [floats, quantized, turns, interim, choices, ends, logits, candidates, workspaces];
    Footprint {
        weights: total(&weights),
        cache: total(&caches),
        state: total(&states),
        scratch: total(registers.iter().chain(&others)),
    }
}
