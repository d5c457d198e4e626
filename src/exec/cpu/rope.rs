//! Norms and rotates queries and keys, and stores keys and values in their pages.

use half::f16;

use super::Context;
use super::cache::Cell;
use super::math::normalise;
use super::memory::Divided;
use super::pool::Pool;
use crate::graph::{Heads, Norm, Pairs, Rope, RopeStore};
use crate::quant::spread;
use crate::simd::with_simd;
use crate::step::{PAGE, Run, Step};

/// Tokens in one task. Their keys share cache lines.
const TASK: usize = 32;

/// A token's position, and its run.
pub(super) fn place(step: &Step, token: usize) -> (usize, &Run) {
    let run = &step.runs[step.runs.partition_point(|run| run.tokens.end <= token)];
    (run.position + token - run.tokens.start, run)
}

/// A run's pages in the pool of a layer.
pub(super) fn pages<'a>(step: &'a Step, run: &Run, heads: Heads) -> &'a [u32] {
    &step.pages[if heads.window.is_some() { run.window_pages.clone() } else { run.pages.clone() }]
}

/// Fills `turns` with each token's cosines, then its sines. Angles are f64, and so exact at any position.
pub(super) fn tabulate(pool: &mut Pool, step: &Step, rope: &Rope, turns: &mut [f32]) {
    let pairs = rope.frequencies.len();
    pool.run_on(&mut turns[..step.tokens.len() * 2 * pairs], 2 * pairs, |token, turns, _| {
        let position = place(step, token).0 as f64;
        for (pair, frequency) in rope.frequencies.iter().enumerate() {
            let (sine, cosine) = (position * frequency).sin_cos();
            (turns[pair], turns[pairs + pair]) = (cosine as f32 * rope.magnitude, sine as f32 * rope.magnitude);
        }
    });
}

impl Context<'_> {
    pub(super) fn rope_store(self, pool: &mut Pool, op: &RopeStore, turns: &[f32], qkv: &mut [f32], cache: &mut [u8]) {
        let (heads, width) = (self.graph.caches[op.cache.0], self.graph.widths[op.qkv.0]);
        let (size, turn, cache) = (heads.size, 2 * op.rope.frequencies.len(), Divided::new(cache));
        let page_bytes = heads.page_parts()[2];
        pool.run_on(qkv, TASK * width, |task, rows, workspace| {
            let (key, rest) = workspace.split_at_mut(size);
            let (value, halves) = rest.split_at_mut(size);
            let halves: &mut [f16] = &mut bytemuck::cast_slice_mut(halves)[..size];
            with_simd!(self.level, simd => for (token, row) in (task * TASK..).zip(rows.chunks_exact_mut(width)) {
                let ((position, run), turns) = (place(self.step, token), &turns[token * turn..][..turn]);
                let warmth = op.warmth.map(|(beta, period)| 1.0 + beta * ((position / period) as f32).ln_1p());
                for query in row.chunks_exact_mut(size).take(heads.heads) {
                    if let Some(Norm { weight, epsilon }) = op.query_norm {
                        normalise(simd, query, Some(self.vector(weight)), epsilon);
                    }
                    rotate(op.rope.pairs, turns, query);
                    if let Some(warmth) = warmth {
                        query.iter_mut().for_each(|value| *value *= warmth);
                    }
                    if heads.is_quantized() {
                        spread(query);
                    }
                }
                let Some([keys, values]) = op.stored else { continue };
                let (page, slot) = (pages(self.step, run, heads)[position / PAGE] as usize, position % PAGE);
                for head in 0..heads.kv_heads {
                    key.copy_from_slice(&row[keys + head * size..][..size]);
                    if let Some(Norm { weight, epsilon }) = op.key_norm {
                        normalise(simd, key, Some(self.vector(weight)), epsilon);
                    }
                    rotate(op.rope.pairs, turns, key);
                    if heads.is_quantized() {
                        spread(key);
                    }
                    value.copy_from_slice(&row[values + head * size..][..size]);
                    if let Some(epsilon) = op.value_norm {
                        normalise(simd, value, None, epsilon);
                    }
                    let start = (page * heads.kv_heads + head) * page_bytes;
                    // SAFETY: no two tokens of a step stand in the same cell.
                    unsafe { Cell { heads, pool: cache, start, slot }.store(key, value, halves) };
                }
            });
        });
    }
}

#[inline(always)]
fn rotate(pairs: Pairs, turns: &[f32], head: &mut [f32]) {
    let (cosines, sines) = turns.split_at(turns.len() / 2);
    let turn = |a: &mut f32, b: &mut f32, (cosine, sine): (&f32, &f32)| {
        (*a, *b) = (*a * cosine - *b * sine, *a * sine + *b * cosine);
    };
    let angles = cosines.iter().zip(sines);
    match pairs {
        Pairs::Adjacent => {
            for ([a, b], angle) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                turn(a, b, angle);
            }
        }
        Pairs::Halves => {
            let (first, second) = head.split_at_mut(cosines.len());
            for ((a, b), angle) in first.iter_mut().zip(second).zip(angles) {
                turn(a, b, angle);
            }
        }
    }
}
