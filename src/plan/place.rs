//! Decides where everything lives on a GPU: weights, cache, scratch and staging.

use super::Sizes;
use super::memory::Memory;
use super::program::{Content, Logits, MAX_GRID, Purpose, Slice, Source, Staging, total};
use super::shard::{self, Pool, Shard, Stack};
use crate::error::Result;
use crate::graph::{Graph, Matrix, Norm, Op};
use crate::kernel::{Finish, Results, SAMPLE_BLOCK, TILING, Target, batch_bytes};
use crate::step::IN_FLIGHT;

/// Bytes in each buffer of the ring that weights go up through, and how many there are.
const RING: (u64, usize) = (4 << 20, 3);

/// A linear op's weights, placed.
#[derive(Default)]
pub(super) struct Product {
    /// The norm's weights and epsilon.
    pub norm: Option<(Slice, f32)>,
    pub shards: Vec<(Shard, Finish)>,
}

/// What one op of the graph keeps on the device.
pub(super) enum Placed {
    Table(Vec<Shard>),
    Product(Product),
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
    pub peaks: Slice,
}

pub(super) struct Placement {
    /// What was asked for, lowered to the device's limits.
    pub sizes: Sizes,
    pub ops: Vec<Placed>,
    pub head: Product,
    pub pools: Vec<Vec<Pool>>,
    /// Ways that decoding splits the keys of each cache.
    pub splits: Vec<usize>,
    pub values: Vec<Slice>,
    pub scratch: Scratch,
    pub logit_rows: usize,
    pub logits: Vec<Logits>,
    pub staging: Staging,
}

pub(super) fn place(graph: &Graph, memory: &mut Memory, target: Target, mut sizes: Sizes) -> Result<Placement> {
    let (registers, widths) = graph.registers();
    let widest = widths.iter().max().map_or(0, |&width| 4 * width as u64);
    // Prefill attention has a workgroup for at least each 8 queries of a KV head.
    let group = graph.caches.iter().map(|heads| heads.heads / heads.kv_heads).max().unwrap_or(1);
    let most_tokens = memory.how_many(widest, "a token's activations")?.min(MAX_GRID / group.div_ceil(8));
    let (logit_rows, logits) = shard::logits(memory, graph.vocabulary())?;
    sizes.batch = sizes.batch.min(most_tokens);
    sizes.width = sizes.width.min(sizes.batch).min(logit_rows);

    let head_stack = Stack { matrices: &[graph.head.matrix], paired: false, first: 0 };
    let head_shards = head_stack.place(graph, memory, logits[0].stride)?;
    let ops = graph.ops.iter().map(|op| place_op(graph, memory, op, &head_shards)).collect::<Result<Vec<_>>>()?;
    let shards = head_shards.into_iter().map(|shard| (shard, Finish::Store)).collect();
    let head = Product { norm: place_norm(graph, memory, graph.head.norm), shards };
    let pools = graph.caches.iter().map(|&heads| shard::pools(memory, heads, sizes.pages)).collect::<Result<_>>()?;

    let mut scratch = |label: &str, size: usize| memory.whole(Purpose::Scratch, label, size as u64);
    let buffers: Vec<Slice> = widths.iter().map(|width| scratch("activations", 4 * width * sizes.batch)).collect();
    let values = registers.iter().map(|&register| buffers[register]).collect();
    let (splits, scratch) = place_scratch(graph, memory, target, sizes, &ops)?;
    let staging = place_staging(memory, sizes, logits[0].slice.size)?;
    Ok(Placement { sizes, ops, head, pools, splits, values, scratch, logit_rows, logits, staging })
}

fn place_op(graph: &Graph, memory: &mut Memory, op: &Op, head: &[Shard]) -> Result<Placed> {
    let mut product = Product::default();
    let mut add = |memory: &mut Memory, stack: Stack, finish: Finish| -> Result<()> {
        product.shards.extend(stack.place(graph, memory, usize::MAX)?.into_iter().map(|shard| (shard, finish)));
        Ok(())
    };
    let norm = match *op {
        Op::Embed { table, .. } if table == graph.head.matrix.weight => return Ok(Placed::Table(head.to_vec())),
        Op::Embed { table, .. } => {
            let stack = Stack { matrices: &[Matrix { weight: table, bias: None }], paired: false, first: 0 };
            return Ok(Placed::Table(stack.place(graph, memory, usize::MAX)?));
        }
        Op::RopeStore(crate::graph::RopeStore { ref rope, .. }) => {
            return Ok(Placed::Turns(memory.constant(8 * rope.frequencies.len() as u64, Content::Turns(rope.clone()))));
        }
        Op::Attention(_) => return Ok(Placed::Nothing),
        Op::Blend(_) | Op::Conv(_) | Op::Recur(_) | Op::Route(_) | Op::Experts(_) => todo!(),
        Op::Linear { norm, ref matrices, then, .. } => {
            for stack in Stack::side_by_side(graph, matrices) {
                add(memory, stack, if then == crate::graph::Then::Add { Finish::Residual } else { Finish::Store })?;
            }
            norm
        }
        Op::GatedLinear { norm, gate, up, activation, .. } => {
            if graph.weight(gate.weight).format == graph.weight(up.weight).format {
                add(memory, Stack { matrices: &[gate, up], paired: true, first: 0 }, Finish::Paired(activation))?;
            } else {
                add(memory, Stack { matrices: &[gate], paired: false, first: 0 }, Finish::Store)?;
                add(memory, Stack { matrices: &[up], paired: false, first: 0 }, Finish::Gate(activation))?;
            }
            norm
        }
    };
    Ok(Placed::Product(Product { norm: place_norm(graph, memory, norm), ..product }))
}

fn place_norm(graph: &Graph, memory: &mut Memory, norm: Option<Norm>) -> Option<(Slice, f32)> {
    let Norm { weight, epsilon } = norm?;
    let cols = graph.weight(weight).tensor.cols;
    let source = Source { weight, rows: 0..cols, first_tile: 0, stride: 1 };
    Some((memory.constant(4 * cols as u64, Content::Vector(vec![source])), epsilon))
}

fn place_scratch(
    graph: &Graph,
    memory: &mut Memory,
    target: Target,
    sizes: Sizes,
    ops: &[Placed],
) -> Result<(Vec<usize>, Scratch)> {
    let mut prepared = 0;
    for op in ops {
        let Placed::Product(product) = op else { continue };
        for (shard, _) in &product.shards {
            let integer = target.multiplies_bytes(shard.format);
            if integer || product.norm.is_some() {
                prepared = prepared.max(sizes.batch * Target::prepared_bytes(shard.cols, integer));
            }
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
    let mut whole = |label: &str, size: usize| memory.whole(Purpose::Scratch, label, size as u64);
    let scratch = Scratch {
        prepared: whole("prepared input", prepared),
        means: whole("attention splits", means),
        log_weights: whole("attention weights", log_weights),
        peaks: whole("logit peaks", 4 * sizes.width * graph.vocabulary().div_ceil(SAMPLE_BLOCK)),
    };
    Ok((splits, scratch))
}

pub(super) fn place_staging(memory: &mut Memory, sizes: Sizes, logit_bytes: u64) -> Result<Staging> {
    // The least that an upload can be cut into: the tiles of one band of rows, or a whole vector.
    let least = memory.contents.iter().map(|(slice, content)| match content {
        Content::Tiles { format, cols, sources } => (TILING.tile_bytes(*format, *cols) * sources[0].stride) as u64,
        _ => slice.size,
    });
    let ring = RING
        .0
        .min(total(&memory.buffers, &[Purpose::Weights]).max(1 << 20))
        .min(memory.max_buffer)
        .max(least.max().unwrap_or(0));
    let (batch, results) = (batch_bytes(sizes.batch, sizes.pages), size_of::<Results>() as u64);
    memory.how_many(batch, "a step's list of tokens and pages")?;
    let frame =
        |_| (memory.whole(Purpose::Upload, "batch", batch), memory.whole(Purpose::Readback, "results", results));
    Ok(Staging {
        frames: (0..IN_FLIGHT).map(frame).collect(),
        ring: (0..RING.1).map(|_| memory.whole(Purpose::Upload, "weights ring", ring)).collect(),
        batch: memory.whole(Purpose::Exchange, "batch", batch),
        results: memory.whole(Purpose::Exchange, "results", results),
        readback: memory.whole(Purpose::Readback, "logits", logit_bytes),
        timestamps: memory.whole(Purpose::Exchange, "timestamps", 1024),
    })
}
