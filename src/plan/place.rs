//! Decides where everything lives on a GPU: weights, cache, state, scratch and staging.

use std::collections::HashMap;
use std::ops::Range;

use super::Sizes;
use super::lower::KEY_WINDOW;
use super::memory::Memory;
use super::program::{Axis, Content, Count, Extent, Logits, MAX_GRID, Purpose, Slice, Source, Staging, total};
use super::shard::{self, Pool, Shard, Stack};
use crate::error::Result;
use crate::graph::{Activation, Experts, Graph, Matrix, Op, Rule, Then, WeightId};
use crate::kernel::{Finish, Inputs, Results, SAMPLE_BLOCK, TILING, Target, batch_bytes};
use crate::step::{CELLS, IN_FLIGHT};

/// Bytes in each buffer of the ring that weights go up through, and how many there are.
/// Firefox takes 100 ms to hand a buffer back, so browsers get more of them, and more steps in flight.
const RING: (u64, usize) = (4 << 20, if cfg!(target_family = "wasm") { 12 } else { 3 });

/// The shards of a linear op, in the order that they run.
pub(super) type Product = Vec<(Shard, Finish)>;

/// What one op of the graph keeps on the device, besides vectors.
pub(super) enum Placed {
    Table(Vec<Shard>),
    Product(Product),
    Experts { up: Product, down: Product },
    Turns(Slice),
    Nothing,
}

/// Scratch that is no value of the graph.
pub(super) struct Scratch {
    /// A matmul's input, normed or as bytes.
    pub prepared: Slice,
    /// What attention leaves for each query and split of the keys.
    pub means: Slice,
    pub log_weights: Slice,
    /// The pairs of a token and an expert, sorted into tiles; and what each pair computes.
    pub tiles: Slice,
    pub expert_hidden: Slice,
    pub expert_outputs: Slice,
    pub peaks: Slice,
}

pub(super) struct Placement {
    /// What was asked for, lowered to the device's limits.
    pub sizes: Sizes,
    pub ops: Vec<Placed>,
    pub head: Product,
    pub vectors: HashMap<WeightId, Slice>,
    pub pools: Vec<Vec<Pool>>,
    pub states: Vec<Vec<(Range<usize>, Slice)>>,
    /// Ways that decoding splits the keys of each cache.
    pub splits: Vec<usize>,
    pub values: Vec<Slice>,
    pub scratch: Scratch,
    pub logit_rows: usize,
    pub logits: Vec<Logits>,
    pub staging: Staging,
}

pub(super) fn place(graph: &Graph, memory: &mut Memory, target: Target, sizes: Sizes) -> Result<Placement> {
    let (registers, widths) = graph.registers();
    let (logit_rows, logits) = shard::logits(memory, graph.vocabulary())?;
    let sizes = sizes.within(graph, most_tokens(graph, memory, target, &widths)?, logit_rows);

    let head_shards = Stack::new(&[graph.head.matrix], 1).place(graph, memory, logits[0].stride)?;
    let ops = graph.ops.iter().map(|op| place_op(graph, memory, op, &head_shards)).collect::<Result<Vec<_>>>()?;
    let head =
        head_shards.into_iter().map(|shard| (shard, graph.head.cap.map_or(Finish::Store, Finish::Cap))).collect();
    let vectors = place_vectors(graph, memory)?;
    let pools =
        graph.caches.iter().map(|&heads| shard::pools(memory, heads, sizes.pages_of(heads))).collect::<Result<_>>()?;
    let states = graph.states.iter().map(|&state| shard::state(memory, state, sizes.slots())).collect::<Result<_>>()?;

    let mut scratch = |label: &str, size: usize| memory.whole(Purpose::Scratch, label, size as u64);
    let buffers: Vec<Slice> = widths.iter().map(|width| scratch("activations", 4 * width * sizes.batch)).collect();
    let values = registers.iter().map(|&register| buffers[register]).collect();
    let (splits, scratch) = place_scratch(graph, memory, target, sizes, &ops)?;
    let staging = place_staging(memory, sizes, graph.vocabulary(), logits[0].slice.size)?;
    Ok(Placement { sizes, ops, head, vectors, pools, states, splits, values, scratch, logit_rows, logits, staging })
}

fn experts(graph: &Graph) -> impl Iterator<Item = &Experts> {
    graph.ops.iter().filter_map(|op| if let Op::Experts(op) = op { Some(op) } else { None })
}

/// Elements that one token's experts compute together: in their hidden layers, and in their outputs.
fn expert_widths(graph: &Graph, op: &Experts) -> [usize; 2] {
    [graph.weight(op.down.weight).tensor.cols, graph.widths[op.output.0]].map(|width| width * op.used)
}

/// The largest batch whose activations fit a binding, whose workgroups fit a grid, and whose longest dispatch stays
/// clear of the driver's watchdog.
fn most_tokens(graph: &Graph, memory: &Memory, target: Target, widths: &[usize]) -> Result<usize> {
    let widest = experts(graph).flat_map(|op| expert_widths(graph, op)).chain(widths.iter().copied()).max();
    // Prefill attention has a workgroup for at least each 8 queries of a KV head.
    let queries = graph.caches.iter().map(|heads| (heads.heads / heads.kv_heads).div_ceil(8));
    let workgroups = queries.chain(experts(graph).map(|op| op.used)).max().unwrap_or(1);
    let size = |matrix: &Matrix| {
        graph.weight(matrix.weight).tensor.rows as u64 * graph.weight(matrix.weight).tensor.cols as u64
    };
    let products = graph.ops.iter().map(|op| match op {
        Op::Linear { matrices, .. } => matrices.iter().map(size).sum(),
        Op::GatedLinear { gate, up, .. } => size(gate) + size(up),
        Op::Experts(op) => 2 * size(&op.up) / op.count as u64 * op.used as u64,
        Op::Attention(op) => (2 * graph.widths[op.output.0] * KEY_WINDOW) as u64,
        _ => 1,
    });
    let in_time = (10 * target.submission_work / products.max().unwrap_or(1)).clamp(1, MAX_GRID as u64) as usize;
    Ok(memory
        .how_many(4 * widest.unwrap_or(0) as u64, "a token's activations")?
        .min(MAX_GRID / workgroups)
        .min(in_time))
}

fn place_op(graph: &Graph, memory: &mut Memory, op: &Op, head: &[Shard]) -> Result<Placed> {
    let mut product = |stacks: Vec<(Stack, Finish)>| -> Result<Product> {
        let mut shards = Vec::new();
        for (stack, finish) in stacks {
            shards.extend(stack.place(graph, memory, usize::MAX)?.into_iter().map(|shard| (shard, finish)));
        }
        Ok(shards)
    };
    Ok(match *op {
        Op::Embed { table, .. } if table == graph.head.matrix.weight => Placed::Table(head.to_vec()),
        Op::Embed { table, .. } => {
            Placed::Table(Stack::new(&[Matrix::from(table)], 1).place(graph, memory, usize::MAX)?)
        }
        Op::Linear { ref matrices, then, .. } => {
            let finish = match then {
                Then::Store => Finish::Store,
                Then::Add => Finish::Residual,
                Then::Activate(activation) => Finish::Activate(activation),
            };
            Placed::Product(product(
                Stack::side_by_side(graph, matrices).into_iter().map(|stack| (stack, finish)).collect(),
            )?)
        }
        Op::GatedLinear { gate, up, activation, .. } => {
            Placed::Product(product(gated(graph, &[gate, up], activation, 1))?)
        }
        Op::Experts(Experts { gate, up, down, activation, count, .. }) => {
            let up = match gate {
                Some(gate) => product(gated(graph, &[gate, up], activation, count))?,
                None => product(vec![(Stack::new(&[up], count), Finish::Activate(activation))])?,
            };
            Placed::Experts { up, down: product(vec![(Stack::new(&[down], count), Finish::Store)])? }
        }
        Op::RopeStore(ref op) => {
            Placed::Turns(memory.constant(8 * op.rope.frequencies.len() as u64, Content::Turns(op.rope.clone())))
        }
        Op::Attention(_) | Op::Blend(_) | Op::Conv(_) | Op::Recur(_) | Op::Route(_) => Placed::Nothing,
    })
}

/// A gate and an up matrix of one format run as one; otherwise the up matrix finds the gate's products in place.
fn gated<'a>(graph: &Graph, both: &'a [Matrix; 2], activation: Activation, experts: usize) -> Vec<(Stack<'a>, Finish)> {
    if shard::alike(graph, &both[0], &both[1]) {
        return vec![(Stack { paired: true, ..Stack::new(both, experts) }, Finish::Paired(activation))];
    }
    vec![(Stack::new(&both[..1], experts), Finish::Store), (Stack::new(&both[1..], experts), Finish::Gate(activation))]
}

/// Places every vector that a kernel binds whole. Biases of matrices go with their shards instead.
fn place_vectors(graph: &Graph, memory: &mut Memory) -> Result<HashMap<WeightId, Slice>> {
    let of_op = |op: &Op| match *op {
        Op::Embed { .. } => [None; 3],
        Op::Linear { norm, .. } | Op::GatedLinear { norm, .. } | Op::Experts(Experts { norm, .. }) => {
            [norm.map(|norm| norm.weight), None, None]
        }
        Op::RopeStore(ref op) => [op.query_norm, op.key_norm, None].map(|norm| norm.map(|norm| norm.weight)),
        Op::Attention(op) => [op.sinks, None, None],
        Op::Blend(op) => [op.norm.map(|norm| norm.weight), op.norm.and_then(|norm| norm.bias), op.factor],
        Op::Conv(op) => [Some(op.taps), op.bias, None],
        Op::Recur(op) => {
            [Some(op.rate_bias), Some(op.decay), if let Rule::Mamba { skip } = op.rule { Some(skip) } else { None }]
        }
        Op::Route(op) => [op.preference, op.scales, None],
    };
    let mut vectors = HashMap::new();
    for weight in graph.ops.iter().flat_map(of_op).chain([graph.head.norm.map(|norm| norm.weight)]).flatten() {
        let tensor = &graph.weight(weight).tensor;
        memory.how_many(4 * tensor.cols as u64, &tensor.name)?;
        let source = Source { weight, rows: 0..tensor.cols, first_tile: 0, stride: 1 };
        vectors.entry(weight).or_insert_with(|| memory.constant(4 * tensor.cols as u64, Content::Vector(vec![source])));
    }
    Ok(vectors)
}

fn place_scratch(
    graph: &Graph,
    memory: &mut Memory,
    target: Target,
    sizes: Sizes,
    ops: &[Placed],
) -> Result<(Vec<usize>, Scratch)> {
    let mut prepared = 0;
    let mut prepare = |product: &Product, normed: bool, rows: usize| {
        for (shard, _) in product {
            let integer = target.multiplies_bytes(shard.format);
            if integer || normed {
                prepared = prepared.max(rows * Target::prepared_bytes(shard.cols, integer));
            }
        }
    };
    let (mut tiles, mut hidden, mut outputs) = (0, 0, 0);
    for (op, placed) in graph.ops.iter().zip(ops) {
        match (op, placed) {
            (Op::Linear { norm, .. } | Op::GatedLinear { norm, .. }, Placed::Product(product)) => {
                prepare(product, norm.is_some(), sizes.batch);
            }
            (Op::Experts(op), Placed::Experts { up, down }) => {
                prepare(up, op.norm.is_some(), sizes.batch);
                prepare(down, false, sizes.batch * op.used);
                let [own_hidden, own_outputs] = expert_widths(graph, op).map(|width| 4 * width * sizes.batch);
                (hidden, outputs) = (hidden.max(own_hidden), outputs.max(own_outputs));
                for tokens in [target.narrow_tokens().min(sizes.batch), sizes.batch] {
                    let (used, experts) = (op.used, op.count);
                    let tile = target.tile_tokens(Inputs::Pairs { used, experts, fan: 1 }, tokens);
                    let count = Axis(Count::Tiles { used, experts, tile }, 1)
                        .workgroups(&Extent { tokens, ..Extent::default() });
                    tiles = tiles.max(4 * count * (tile + 1));
                }
            }
            _ => {}
        }
    }
    let (mut splits, mut means, mut log_weights) = (Vec::new(), 0, 0);
    for &heads in &graph.caches {
        let split_bytes = 4 * sizes.width * heads.heads * heads.size;
        let count = target.key_splits(heads).min(memory.how_many(split_bytes as u64, "attention's output")?);
        means = means.max(count * split_bytes);
        log_weights = log_weights.max(4 * heads.heads * sizes.batch.max(count * sizes.width));
        splits.push(count);
    }
    memory.how_many(tiles as u64, "the list of each expert's tokens")?;
    let mut whole = |label: &str, size: usize| memory.whole(Purpose::Scratch, label, size as u64);
    let scratch = Scratch {
        prepared: whole("prepared input", prepared),
        means: whole("attention splits", means),
        log_weights: whole("attention weights", log_weights),
        tiles: whole("expert tiles", tiles),
        expert_hidden: whole("expert activations", hidden),
        expert_outputs: whole("expert outputs", outputs),
        peaks: whole("logit peaks", 4 * sizes.width * graph.vocabulary().div_ceil(SAMPLE_BLOCK)),
    };
    Ok((splits, scratch))
}

pub(super) fn place_staging(memory: &mut Memory, sizes: Sizes, vocabulary: usize, logit_bytes: u64) -> Result<Staging> {
    // The least that an upload can be cut into: the tiles of one band of rows, or a whole vector.
    let least = memory.contents.iter().map(|(slice, content)| match content {
        Content::Tiles { format, cols, sources } => (TILING.tile_bytes(*format, *cols) * sources[0].stride) as u64,
        _ => slice.size,
    });
    let ring = RING.0.min(total(&memory.buffers, &[Purpose::Weights]).max(1 << 20)).min(memory.max_buffer);
    let ring = ring.max(least.max().unwrap_or(0));
    let lists = if sizes.seat_pages > 0 { 2 } else { 1 };
    let batch = batch_bytes(sizes.batch, lists * sizes.pages, sizes.width, vocabulary);
    let results = size_of::<Results>() as u64;
    memory.how_many(batch, "a step's list of tokens and pages")?;
    let frame =
        |_| (memory.whole(Purpose::Upload, "batch", batch), memory.whole(Purpose::Readback, "results", results));
    let frames = if cfg!(target_family = "wasm") { CELLS / sizes.width.max(1) - 1 } else { IN_FLIGHT };
    Ok(Staging {
        frames: (0..frames).map(frame).collect(),
        ring: (0..RING.1).map(|_| memory.whole(Purpose::Upload, "weights ring", ring)).collect(),
        serials: (0..RING.1).map(|_| memory.whole(Purpose::Upload, "serial number", 4)).collect(),
        batch: memory.whole(Purpose::Exchange, "batch", batch),
        results: memory.whole(Purpose::Exchange, "results", results),
        readback: memory.whole(Purpose::Readback, "logits", logit_bytes),
        timestamps: memory.whole(Purpose::Exchange, "timestamps", 1024),
    })
}
