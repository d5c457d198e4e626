//! The CPU executor's memory. One list of buffers is both the estimate and what the executor allocates.

use super::split::{Site, Split};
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
/// Bytes that one task tiles for a GPU, where rows are short enough: a thread's workspace always has that much.
pub(crate) const STREAM_BYTES: usize = 64 << 10;
/// Floats at the start of a workspace that a product's sums take.
pub(crate) const SUMS: usize = 2 * TASK_TOKENS * STRIP;
const _: () = assert!(STREAM_BYTES <= 4 * SUMS);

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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
    /// Beside a GPU, matrices are not among those: these stay as the files have them, and are tiled as they are used.
    pub kept: Vec<WeightId>,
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

/// The ops that the host runs: all of them, unless it shares the graph with GPUs. The last is true if it has the head.
fn own_ops<'a>(graph: &'a Graph, split: Option<&'a Split>) -> (impl Iterator<Item = &'a Op> + Clone, bool) {
    let is_own = move |at: usize| split.is_none_or(|split| split.visits(Site::Host, at));
    (graph.ops.iter().enumerate().filter(move |&(at, _)| is_own(at)).map(|(_, op)| op), is_own(graph.ops.len()))
}

/// For each weight, the most rows of input that one token brings to it. Vectors get none, and the others are tiled.
pub(crate) fn inputs_a_token(graph: &Graph, split: Option<&Split>) -> Vec<usize> {
    let (mut inputs, (ops, has_head)) = (vec![0; graph.weights.len()], own_ops(graph, split));
    inputs[graph.head.matrix.weight.0] = has_head.into();
    for op in ops {
        let rows = if let Op::Experts(op) = op { op.used } else { 1 };
        op.matrices().for_each(|matrix| inputs[matrix.weight.0] = rows.max(inputs[matrix.weight.0]));
    }
    inputs
}

/// Beside GPUs, the host needs only some of the graph's vectors and values.
fn needed(graph: &Graph, split: &Split) -> [Vec<bool>; 2] {
    let (ops, has_head) = own_ops(graph, Some(split));
    let head = has_head.then_some(&graph.head);
    let matrices = ops.clone().flat_map(Op::matrices).chain(head.map(|head| head.matrix));
    let of_matrices = matrices.flat_map(|matrix| [matrix.scale, matrix.bias]).flatten();
    let [mut vectors, mut values] = [graph.weights.len(), graph.widths.len()].map(|count| vec![false; count]);
    let others = ops.clone().flat_map(Op::vectors).chain(head.and_then(|head| Some(head.norm?.weight)));
    of_matrices.chain(others).for_each(|vector| vectors[vector.0] = true);

    let passing = split.tours().flat_map(|tour| &tour.legs).flat_map(|leg| &leg.gives).copied();
    let written = ops.map(|op| op.values().1);
    passing.chain(written).for_each(|value| values[value.0] = true);
    [vectors, values]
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
    pub(crate) fn new(
        graph: &Graph,
        Sizes { batch, pages, window_pages, slots, threads }: Sizes,
        split: Option<&Split>,
    ) -> Self {
        let (ops, has_head) = own_ops(graph, split);
        let weights = || graph.weights.iter().zip(inputs_a_token(graph, split));
        let needed = split.map(|split| needed(graph, split));
        let needs = |kind: usize, at: usize| needed.as_ref().is_none_or(|needed| needed[kind][at]);
        let kept = weights().enumerate().filter(|(_, (_, inputs))| *inputs > 0 && split.is_some());
        let kept = Vec::from_iter(kept.map(|(at, _)| WeightId(at)));
        let (places, widths) = graph.registers();
        let mut registers = vec![0; widths.len()];
        for (value, &register) in places.iter().enumerate().filter(|&(value, _)| needs(1, value)) {
            registers[register] = bytes(&[batch, graph.widths[value], 4]).max(registers[register]);
        }
        let [mut caches, mut states] = [graph.caches.len(), graph.states.len()].map(|count| vec![0; count]);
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
        let layers = || ops.clone().filter_map(Op::cache).map(|cache| graph.caches[cache.0]);
        let most = |floats: fn(Heads) -> usize| layers().map(floats).max().unwrap_or(0);
        let strips = kept.iter().map(|&id| graph.weight(id));
        let strips =
            strips.map(|Weight { tensor, format }| tensor.cols.div_ceil(format.spec().block) * format.block_bytes());
        let products = SUMS + (strips.max().unwrap_or(0) * STRIP / 4).next_multiple_of(MAX_LANES);
        let mut workspace = products.max(most(|heads| TASK_QUERIES * heads.state_floats() + heads.page_floats()));
        let (mut interim, mut used) = (bytes(&[SPLITS, most(|heads| heads.heads * heads.state_floats()), 4]), 0);
        for op in ops.clone() {
            op.cache().into_iter().for_each(|id| caches[id.0] = cache(&graph.caches[id.0]));
            if let Some(id) = op.state() {
                states[id.0] = bytes(&graph.states[id.0].pieces()).saturating_mul(bytes(&[slots, 4]));
            }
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
        let vocabulary = if has_head { graph.vocabulary() } else { 0 };
        Self {
            weights: weights().enumerate().map(|(at, each)| if needs(0, at) { weight(each) } else { 0 }).collect(),
            kept,
            caches,
            states,
            registers,
            floats: input(true, 4 * GROUP),
            quantized: input(false, QUANTIZED_GROUP),
            turns: bytes(&[batch, most(|heads| heads.size), 4]),
            interim,
            choices: bytes(&[batch, used, CHOICE]),
            ends: bytes(&[batch, used, 4]),
            logits: bytes(&[WIDTH, vocabulary, 4]),
            candidates: bytes(&[vocabulary, 4]),
            workspaces: bytes(&[threads.max(1), workspace, 4]),
        }
    }
}

/// The memory that the CPU executor takes while loading, and never exceeds.
pub(crate) fn footprint(graph: &Graph, sizes: Sizes, split: Option<&Split>) -> Footprint {
    let Buffers {
        weights,
        kept,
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
    } = Buffers::new(graph, sizes, split);
    let others = [floats, quantized, turns, interim, choices, ends, logits, candidates, workspaces];
    Footprint {
        weights: kept.iter().map(|&id| graph.weight(id).bytes()).fold(total(&weights), u64::saturating_add),
        cache: total(&caches),
        state: total(&states),
        scratch: total(registers.iter().chain(&others)),
    }
}
