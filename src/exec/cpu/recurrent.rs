//! The ops that carry a state along a sequence. A lane is a channel, or a column of a head's memory.
//!
//! A task takes one piece of a state, small enough for the first cache, through all the tokens of a run. Every token
//! gets the same arithmetic, so no result depends on the role or on where runs are cut.

use std::ops::Range;

use super::Context;
use super::math::{activation, inverse_root, load_some, sigmoid, store_some};
use super::memory::Divided;
use super::pool::Pool;
use super::product::prefetch;
use super::registers::Rows;
use crate::graph::{Activation, Conv, Memories, Recur, Rule, State, TAPS};
use crate::plan::host::{CHANNELS, COLUMNS, FACTORS};
use crate::simd::{Floats, Simd, with_simd};

/// Tokens in one task that works out [`Factors`].
const TASK: usize = 8;
/// How many tokens ahead inputs are asked for: they lie too far apart for the processor to guess.
const AHEAD: usize = 3;
/// Smaller decays count as zero: they would make subnormal products, which are a hundred times slower.
const LEAST_DECAY: f32 = 1e-20;

/// For one head of one token: the decay, the strength of the write, and what scales the query and the key.
type Factors = [f32; FACTORS];

impl Context<'_> {
    /// Calls `work(tokens, index, piece)` for each run and each piece of its state, already in its destination slot.
    fn each_piece(
        self,
        pool: &mut Pool,
        (state, slots): (State, &mut [f32]),
        work: impl Fn(Range<usize>, usize, &mut [f32]) + Sync,
    ) {
        let ([pieces, size], slots) = (state.pieces(), Divided::new(slots));
        pool.run(self.step.runs.len() * pieces, |task, _| {
            let (run, index) = (&self.step.runs[task / pieces], task % pieces);
            // SAFETY: no two runs share a slot, one task has this piece of this run's, and the two below differ.
            let piece = |slot: u32| unsafe { slots.part((slot as usize * pieces + index) * size, size) };
            let own = piece(run.slots.destination);
            if run.position == 0 {
                own.fill(0.0);
            } else if run.slots.source != run.slots.destination {
                own.copy_from_slice(piece(run.slots.source));
            }
            work(run.tokens.clone(), index, own);
        });
    }

    pub(super) fn conv(self, pool: &mut Pool, op: &Conv, input: Rows, slots: &mut [f32], out: &mut [f32]) {
        let (width, out) = (self.graph.widths[op.output.0], Divided::new(out));
        self.each_piece(pool, (self.graph.states[op.state.0], slots), |tokens, index, earlier| {
            let channels = index * CHANNELS..op.input.count.min((index + 1) * CHANNELS);
            with_simd!(self.level, simd => {
                let mut filter = Filter { taps: [[0.0; CHANNELS]; TAPS], bias: [0.0; CHANNELS] };
                let taps = &self.vector(op.taps).as_chunks::<TAPS>().0[channels.clone()];
                for (channel, taps) in (0..CHANNELS).zip(taps) {
                    (0..TAPS).for_each(|tap| filter.taps[tap][channel] = taps[tap]);
                }
                if let Some(bias) = op.bias {
                    filter.bias[..channels.len()].copy_from_slice(&self.vector(bias)[channels.clone()]);
                }
                for token in tokens {
                    let row = &input.part(token, op.input)[channels.clone()];
                    prefetch(simd, row.as_ptr().wrapping_add(AHEAD * input.width).cast(), 4 * CHANNELS);
                    // SAFETY: one task has these channels of this token.
                    let out = unsafe { out.part(token * width + channels.start, channels.len()) };
                    filter.apply(simd, row, earlier.as_chunks_mut().0, out);
                }
            });
        });
    }

    pub(super) fn recur(
        self,
        pool: &mut Pool,
        op: &Recur,
        [input, rates]: [Rows; 2],
        [slots, scratch]: [&mut [f32]; 2],
        out: &mut [f32],
    ) {
        let state = self.graph.states[op.state.0];
        let State::Memories(shape) = state else { unreachable!("a recurrence keeps memories") };
        let layer = Layer { context: self, op, shape, input };
        let factors = &mut scratch.as_chunks_mut().0[..self.step.tokens.len() * shape.heads];
        pool.run_on(factors, TASK * shape.heads, |task, factors, _| {
            with_simd!(self.level, simd => for (at, factors) in factors.iter_mut().enumerate() {
                *factors = layer.factors(simd, rates, task * TASK + at / shape.heads, at % shape.heads);
            });
        });
        let (factors, out, across) = (&*factors, Divided::new(out), shape.value_size.div_ceil(COLUMNS));
        self.each_piece(pool, (state, slots), |tokens, index, memory| {
            let piece = Piece { layer, factors, head: index / across, first: index % across * COLUMNS, tokens, out };
            match op.rule {
                Rule::Delta { .. } => with_simd!(self.level, simd => piece.scan::<_, true>(simd, 0.0, memory)),
                Rule::Mamba { skip } => {
                    let skip = self.vector(skip)[piece.head];
                    with_simd!(self.level, simd => piece.scan::<_, false>(simd, skip, memory));
                }
            }
        });
    }
}

/// The weights of one piece of a convolution.
struct Filter {
    taps: [[f32; CHANNELS]; TAPS],
    bias: [f32; CHANNELS],
}

impl Filter {
    /// Takes one token, which pushes the oldest out of `earlier`.
    #[inline(always)]
    fn apply<S: Simd>(&self, simd: S, row: &[f32], earlier: &mut [[f32; CHANNELS]], out: &mut [f32]) {
        let earlier = &mut earlier[..TAPS - 1];
        for (index, (row, out)) in row.chunks(S::LANES).zip(out.chunks_mut(S::LANES)).enumerate() {
            let at = index * S::LANES % CHANNELS;
            let mut sum = Floats::load(simd, &self.bias[at..]);
            for tap in 0..TAPS {
                let x = if tap < TAPS - 1 { Floats::load(simd, &earlier[tap][at..]) } else { load_some(simd, row) };
                sum = x.mul_add(Floats::load(simd, &self.taps[tap][at..]), sum);
                if tap > 0 {
                    x.store(&mut earlier[tap - 1][at..]);
                }
            }
            store_some(activation(simd, Activation::Silu, sum), out);
        }
    }
}

/// One recurrence.
#[derive(Clone, Copy)]
struct Layer<'a> {
    context: Context<'a>,
    op: &'a Recur,
    shape: Memories,
    input: Rows<'a>,
}

impl Layer<'_> {
    /// The columns at which a head's query and key start.
    #[inline(always)]
    fn starts(self, head: usize) -> [usize; 2] {
        let Memories { heads, key_heads, tiled, key_size, .. } = self.shape;
        let first = if tiled { head % key_heads } else { head / (heads / key_heads) } * key_size;
        [self.op.starts[0] + first, self.op.starts[1] + first]
    }

    #[inline(always)]
    fn factors<S: Simd>(self, simd: S, rates: Rows, token: usize, head: usize) -> Factors {
        let Self { context, op, shape: Memories { key_size, .. }, input } = self;
        let rate = rates.part(token, op.rates)[head] + context.vector(op.rate_bias)[head];
        let step = rate.max(0.0) + (-rate.abs()).exp().ln_1p();
        let decay = (step * context.vector(op.decay)[head]).exp();
        let decay = if decay < LEAST_DECAY { 0.0 } else { decay };
        let Rule::Delta { beta_at, epsilon } = op.rule else { return [decay, step, 1.0, 1.0] };
        let ([query, key], row) = (self.starts(head), input.row(token));
        [
            decay,
            sigmoid(rates.row(token)[beta_at + head]),
            inverse_root(simd, &row[query..][..key_size], 1, epsilon) / (key_size as f32).sqrt(),
            inverse_root(simd, &row[key..][..key_size], 1, epsilon),
        ]
    }
}

/// [`COLUMNS`] columns of one head's memory, over one run.
struct Piece<'a> {
    layer: Layer<'a>,
    /// `[tokens, heads]`.
    factors: &'a [Factors],
    head: usize,
    first: usize,
    tokens: Range<usize>,
    out: Divided<'a, f32>,
}

impl Piece<'_> {
    /// `memory` is in bands of `[key_size, 2 vectors]`. A token passes over a band once: it decays it, writes to it,
    /// reads it with its query, and under the delta rule reads it with the next token's key.
    #[inline(always)]
    fn scan<S: Simd, const DELTA: bool>(&self, simd: S, skip: f32, memory: &mut [f32]) {
        let Layer { op, shape: Memories { heads, key_size, value_size, .. }, input, .. } = self.layer;
        let ([query, key], zero) = (self.layer.starts(self.head), Floats::splat(simd, 0.0));
        let bands = memory.chunks_exact_mut(key_size * 2 * S::LANES);
        for (first, band) in (self.first..value_size).step_by(2 * S::LANES).zip(bands) {
            let (column, count) = (self.head * value_size + first, (value_size - first).min(2 * S::LANES));
            let halves = [0, count.min(S::LANES)];
            let mut recalled = [zero; 2];
            if DELTA {
                for (cells, &key) in band.chunks_exact(2 * S::LANES).zip(&input.row(self.tokens.start)[key..]) {
                    for r in 0..2 {
                        let cell = Floats::load(simd, &cells[r * S::LANES..]);
                        recalled[r] = cell.mul_add(Floats::splat(simd, key), recalled[r]);
                    }
                }
            }
            for token in self.tokens.clone() {
                let (row, next) = (input.row(token), input.row((token + 1).min(self.tokens.end - 1)));
                for (start, len) in [(query, key_size), (key, key_size), (op.starts[2] + column, count)] {
                    prefetch(simd, row.as_ptr().wrapping_add(AHEAD * input.width + start).cast(), 4 * len);
                }
                let [decay, strength, query_scale, key_scale] = self.factors[token * heads + self.head];
                let (mut values, mut written, mut read) = ([zero; 2], [zero; 2], [zero; 2]);
                for r in 0..2 {
                    values[r] = load_some(simd, &row[op.starts[2] + column..][halves[r]..count]);
                    let news = if DELTA { values[r] - recalled[r] * (decay * key_scale) } else { values[r] };
                    (written[r], recalled[r]) = (news * (strength * key_scale), zero);
                }
                let scalars = row[query..].iter().zip(&row[key..]).zip(&next[key..]);
                for (cells, ((&query, &key), &next_key)) in band.chunks_exact_mut(2 * S::LANES).zip(scalars) {
                    for r in 0..2 {
                        let cells = &mut cells[r * S::LANES..];
                        let cell = written[r].mul_add(Floats::splat(simd, key), Floats::load(simd, cells) * decay);
                        cell.store(cells);
                        read[r] = cell.mul_add(Floats::splat(simd, query), read[r]);
                        if DELTA {
                            recalled[r] = cell.mul_add(Floats::splat(simd, next_key), recalled[r]);
                        }
                    }
                }
                // SAFETY: one task has these columns of this token.
                let out = unsafe { self.out.part(token * heads * value_size + column, count) };
                for r in 0..2 {
                    let result = if DELTA { read[r] * query_scale } else { read[r] + values[r] * skip };
                    store_some(result, &mut out[halves[r]..]);
                }
            }
        }
    }
}
