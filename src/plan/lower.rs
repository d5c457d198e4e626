//! Turns a placed graph into programs of dispatches.

use std::collections::HashMap;

use super::memory::Memory;
use super::place::{Placed, Placement, Product};
use super::program::Access::{Read, Uniform, Update, Write};
use super::program::{Axis, Binding, Cost, Count, Dispatch, Layout, Program, Slice, Stage};
use super::shard::{Pool, Shard, page_bytes, pieces};
use crate::graph::{CacheId, Graph, Op, Rope};
use crate::kernel::{Finish, Kernel, Linear, Part, SAMPLE_BLOCK, SAMPLE_CHUNKS, Target};
use crate::quant::GROUP;
use crate::step::{PAGE, Role};

/// The most keys that one prefill dispatch attends to, which bounds its time at any depth.
pub(super) const KEY_WINDOW: usize = 4096;

pub(super) fn lower(graph: &Graph, memory: Memory, target: Target, placed: &Placement) -> Layout {
    let mut lowering = Lowering { graph, target, placed, memory, layout: Layout::default(), known: HashMap::new() };
    lowering.stamp();

    let (batch, width) = (placed.sizes.batch, placed.sizes.width);
    let widths = || (0..=width.next_power_of_two().ilog2()).map(|power| 1 << power);
    for tokens in widths() {
        lowering.program(Stage::Body(Role::Decode), tokens.min(width), |this| this.body(Form::Matvec(tokens)));
    }
    let narrow = target.narrow_tokens().min(batch);
    lowering.program(Stage::Body(Role::Prefill), narrow, |this| this.body(Form::Matmul { narrow: true }));
    if narrow < batch {
        lowering.program(Stage::Body(Role::Prefill), batch, |this| this.body(Form::Matmul { narrow: false }));
    }
    for rows in widths().filter(|&rows| rows < placed.logit_rows).chain([placed.logit_rows]) {
        lowering.program(Stage::Head, rows, |this| this.head(rows));
    }
    lowering.program(Stage::Sample, width, Lowering::sample);

    let Lowering { memory, layout, .. } = lowering;
    Layout {
        buffers: memory.buffers,
        contents: memory.contents,
        staging: placed.staging.clone(),
        values: placed.values.clone(),
        logits: placed.logits.clone(),
        logit_rows: placed.logit_rows,
        ..layout
    }
}

/// Which kernels multiply matrices in a program.
#[derive(Clone, Copy)]
enum Form {
    Matvec(usize),
    Matmul { narrow: bool },
}

/// Where a product is read from and written to.
#[derive(Clone, Copy)]
struct Ends {
    input: Slice,
    output: Slice,
    /// The column that `output` starts at, and its elements a row.
    first: usize,
    stride: usize,
    head: bool,
}

struct Lowering<'a> {
    graph: &'a Graph,
    target: Target,
    placed: &'a Placement,
    memory: Memory,
    layout: Layout,
    known: HashMap<Kernel, usize>,
}

fn fixed(count: usize, tile: usize) -> Axis {
    Axis(Count::Fixed(count), tile)
}

const EACH_TOKEN: Axis = Axis(Count::Tokens, 1);

impl Lowering<'_> {
    fn program(&mut self, stage: Stage, limit: usize, fill: impl FnOnce(&mut Self)) {
        let start = self.layout.dispatches.len();
        fill(self);
        self.layout.programs.push(Program { stage, limit, dispatches: start..self.layout.dispatches.len() });
    }

    /// Adds a dispatch, with the two bindings that all kernels have.
    fn emit(&mut self, kernel: Kernel, part: Part, own: &[Binding], grid: [Axis; 3], cost: Cost) {
        let kernels = &mut self.layout.kernels;
        let kernel = *self.known.entry(kernel).or_insert_with_key(|kernel| {
            kernels.push(kernel.clone());
            kernels.len() - 1
        });
        let common = [Binding(0, Uniform, self.memory.part(part)), Binding(1, Read, self.placed.staging.batch)];
        self.layout.dispatches.push(Dispatch { kernel, part, bindings: [&common, own].concat(), grid, cost });
    }

    fn results(&self) -> Binding {
        Binding(2, Update, self.placed.staging.results)
    }

    fn stamp(&mut self) {
        self.emit(Target::stamp(), Part::default(), &[self.results()], [Axis::ONE; 3], Cost::default());
    }

    fn body(&mut self, form: Form) {
        let (graph, placed) = (self.graph, self.placed);
        for (op, kept) in graph.ops.iter().zip(&placed.ops) {
            let ([input, _], output) = op.values();
            let stride = graph.widths[output.0];
            let (input, output) = (placed.values[input.unwrap_or(output).0], placed.values[output.0]);
            match (op, kept, form) {
                (_, Placed::Table(shards), _) => shards.iter().for_each(|shard| self.embed(shard, output)),
                (_, Placed::Product(product), _) => {
                    self.product(product, form, Ends { input, output, first: 0, stride, head: false });
                }
                (Op::RopeStore(crate::graph::RopeStore { rope, cache, .. }), Placed::Turns(turns), _) => {
                    self.rope_store(rope, *cache, *turns, output);
                }
                (&Op::Attention(crate::graph::Attention { cache, scale, .. }), _, Form::Matvec(_)) => {
                    self.decode(cache, scale, input, output)
                }
                (&Op::Attention(crate::graph::Attention { cache, scale, .. }), ..) => {
                    self.prefill(cache, scale, input, output)
                }
                _ => unreachable!("every op is placed by its kind"),
            }
        }
    }

    fn embed(&mut self, shard: &Shard, output: Slice) {
        let part = Part { first: shard.columns.start as u32, count: shard.columns.len() as u32, ..Part::default() };
        let bindings = [self.results(), Binding(3, Read, shard.weights), Binding(6, Write, output)];
        let grid = [fixed(shard.cols, GROUP * Target::THREADS), EACH_TOKEN, Axis::ONE];
        self.emit(Target::embed(shard.format, shard.cols), part, &bindings, grid, Cost::default());
    }

    fn product(&mut self, product: &Product, form: Form, ends: Ends) {
        // Whether the prepared buffer holds this input, and if so whether as bytes.
        let mut prepared = None;
        for (shard, finish) in &product.shards {
            let mut ends = ends;
            let integer = self.target.multiplies_bytes(shard.format);
            if matches!(form, Form::Matmul { .. }) && (integer || product.norm.is_some()) {
                if prepared.replace(integer) != Some(integer) {
                    self.prepare(shard.cols, product.norm, integer, ends.input);
                }
                ends.input = self.placed.scratch.prepared;
            }
            self.multiply(shard, *finish, product.norm, form, ends);
        }
    }

    fn prepare(&mut self, cols: usize, norm: Option<(Slice, f32)>, integer: bool, input: Slice) {
        let mut bindings = vec![Binding(4, Read, input), Binding(6, Write, self.placed.scratch.prepared)];
        bindings.extend(norm.map(|(weights, _)| Binding(5, Read, weights)));
        let part = Part { scalar: norm.map_or(0.0, |(_, epsilon)| epsilon), ..Part::default() };
        let kernel = self.target.prepare(cols, norm.is_some(), integer);
        self.emit(kernel, part, &bindings, [EACH_TOKEN, Axis::ONE, Axis::ONE], Cost::default());
    }

    fn multiply(&mut self, shard: &Shard, finish: Finish, norm: Option<(Slice, f32)>, form: Form, ends: Ends) {
        let norm = norm.filter(|_| matches!(form, Form::Matvec(_)));
        let &Shard { format, cols, stack_rows, bias, .. } = shard;
        let linear = Linear {
            format,
            rows: stack_rows,
            cols,
            norm: norm.is_some(),
            bias: bias.is_some(),
            finish,
            head: ends.head,
        };
        let rows = shard.columns.len().next_multiple_of(8) << usize::from(matches!(finish, Finish::Paired(_)));
        let kernel = match form {
            Form::Matvec(tokens) => self.target.matvec(linear, tokens),
            Form::Matmul { narrow } => self.target.matmul(linear, narrow),
        };
        let across = fixed(rows, kernel.constant("LANES") * kernel.constant("ROWS"));
        let tokens = kernel.constant("TOKENS");
        let grid = match form {
            Form::Matvec(_) => [across, Axis(if ends.head { Count::Draws } else { Count::Tokens }, tokens), Axis::ONE],
            Form::Matmul { .. } => [Axis(Count::Tokens, tokens * kernel.constant("TEAMS")), across, Axis::ONE],
        };
        let access = if matches!(finish, Finish::Residual | Finish::Gate(_)) { Update } else { Write };
        let mut bindings =
            vec![Binding(3, Read, shard.weights), Binding(4, Read, ends.input), Binding(6, access, ends.output)];
        bindings.extend(norm.map(|(weights, _)| Binding(5, Read, weights)));
        bindings.extend(bias.map(|bias| Binding(7, Read, bias)));
        let part = Part {
            first: (shard.columns.start - ends.first) as u32,
            count: shard.columns.len() as u32,
            stride: ends.stride as u32,
            scalar: norm.map_or(0.0, |(_, epsilon)| epsilon),
            ..Part::default()
        };
        let cost = Cost { products: rows as u64 * cols as u64, bytes: shard.weights.size, keys: None };
        self.emit(kernel, part, &bindings, grid, cost);
    }

    fn pool_part(pool: &Pool, scalar: f32) -> Part {
        Part {
            first: pool.heads.start as u32,
            count: pool.heads.len() as u32,
            first_page: pool.pages.start as u32,
            pages: pool.pages.len() as u32,
            resume: (pool.pages.start > 0).into(),
            scalar,
            ..Part::default()
        }
    }

    fn rope_store(&mut self, rope: &Rope, cache: CacheId, turns: Slice, qkv: Slice) {
        let (heads, pairs) = (self.graph.caches[cache.0], rope.frequencies.len());
        for pool in &self.placed.pools[cache.0] {
            let bindings = [Binding(3, Write, pool.slice), Binding(4, Update, qkv), Binding(5, Read, turns)];
            let threads = pool.heads.len() * (heads.size / 8 + heads.heads / heads.kv_heads * pairs);
            let grid = [fixed(threads, Target::THREADS), EACH_TOKEN, Axis::ONE];
            let kernel = Target::rope_store(heads, pairs, rope.pairs);
            self.emit(kernel, Self::pool_part(pool, rope.magnitude), &bindings, grid, Cost::default());
        }
    }

    /// The bindings and cost of either attention kernel over one pool.
    fn attend(&self, cache: CacheId, pool: &Pool, part: Part, qkv: Slice, means: Slice) -> ([Binding; 4], Cost) {
        let heads = self.graph.caches[cache.0];
        let access = if part.resume == 0 { Write } else { Update };
        let bindings = [
            Binding(3, Read, pool.slice),
            Binding(4, Read, qkv),
            Binding(6, access, means),
            Binding(7, access, self.placed.scratch.log_weights),
        ];
        let products = (2 * pool.heads.len() * heads.heads / heads.kv_heads * heads.size) as u64;
        let bytes = pool.heads.len() as u64 * page_bytes(heads) / PAGE as u64;
        let keys = (pool.pages.len() * PAGE).min((part.end_key - part.first_key) as usize);
        (bindings, Cost { products, bytes, keys: Some(keys) })
    }

    fn decode(&mut self, cache: CacheId, scale: f32, qkv: Slice, output: Slice) {
        let (heads, splits, scratch) = (self.graph.caches[cache.0], self.placed.splits[cache.0], &self.placed.scratch);
        for pool in &self.placed.pools[cache.0] {
            let kernel = self.target.attention_decode(heads, splits);
            let bundles = (heads.heads / heads.kv_heads).div_ceil(kernel.constant("QUERIES"));
            let grid = [Axis(Count::Pages(splits), 1), fixed(pool.heads.len() * bundles, 1), EACH_TOKEN];
            let part = Part { end_key: u32::MAX, ..Self::pool_part(pool, scale) };
            let (bindings, cost) = self.attend(cache, pool, part, qkv, scratch.means);
            self.emit(kernel, part, &bindings, grid, cost);
        }
        let bindings =
            [Binding(4, Read, scratch.means), Binding(5, Read, scratch.log_weights), Binding(6, Write, output)];
        let grid = [fixed(heads.heads * heads.size / 4, Target::THREADS), EACH_TOKEN, Axis::ONE];
        self.emit(Target::attention_merge(heads, splits), Part::default(), &bindings, grid, Cost::default());
    }

    fn prefill(&mut self, cache: CacheId, scale: f32, qkv: Slice, output: Slice) {
        let (heads, pools) = (self.graph.caches[cache.0], &self.placed.pools[cache.0]);
        for pool in pools {
            // A small pool bounds a dispatch's keys by itself.
            let window = if pool.pages.len() * PAGE > KEY_WINDOW { KEY_WINDOW } else { usize::MAX };
            for keys in pieces(0..self.placed.sizes.pages * PAGE, window) {
                let kernel = self.target.attention_prefill(heads);
                let rows = Axis(Count::LongestRun(heads.heads / heads.kv_heads), 4 * kernel.constant("TEAMS"));
                let mut part = Self::pool_part(pool, scale);
                (part.first_key, part.end_key) = (keys.start as u32, keys.end as u32);
                part.resume |= u32::from(keys.start > 0);
                let (bindings, cost) = self.attend(cache, pool, part, qkv, output);
                self.emit(kernel, part, &bindings, [rows, fixed(pool.heads.len(), 1), Axis(Count::Runs, 1)], cost);
            }
        }
    }

    fn head(&mut self, rows: usize) {
        let placed = self.placed;
        for (shard, finish) in &placed.head.shards {
            let chunk = &placed.logits[shard.columns.start / placed.logits[0].stride];
            let input = placed.values[self.graph.head.input.0];
            let ends =
                Ends { input, output: chunk.slice, first: chunk.columns.start, stride: chunk.stride, head: true };
            self.multiply(shard, *finish, placed.head.norm, Form::Matvec(rows), ends);
        }
    }

    fn sample(&mut self) {
        let (chunks, peaks, vocabulary) = (&self.placed.logits, self.placed.scratch.peaks, self.graph.vocabulary());
        let (each_draw, stride) = (Axis(Count::Draws, 1), chunks[0].stride as u32);
        for chunk in chunks {
            let part = Part { first: chunk.columns.start as u32, stride, ..Part::default() };
            let bindings = [self.results(), Binding(4, Update, chunk.slice), Binding(6, Write, peaks)];
            let grid = [fixed(chunk.columns.len(), SAMPLE_BLOCK), each_draw, Axis::ONE];
            self.emit(self.target.sample_peaks(vocabulary), part, &bindings, grid, Cost::default());
        }
        let mut bindings = vec![self.results(), Binding(3, Read, peaks)];
        bindings.extend(
            (4..).zip(chunks.iter().cycle().take(SAMPLE_CHUNKS)).map(|(at, chunk)| Binding(at, Read, chunk.slice)),
        );
        let kernel = self.target.sample(vocabulary, chunks.len());
        self.emit(
            kernel,
            Part { stride, ..Part::default() },
            &bindings,
            [each_draw, Axis::ONE, Axis::ONE],
            Cost::default(),
        );
    }
}
