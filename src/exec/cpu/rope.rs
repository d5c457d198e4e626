//! Norms and rotates queries and keys, and stores keys and values in their pages.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::Context;
use super::math::normalise;
use super::memory::Divided;
use super::pool::Pool;
use crate::graph::{Heads, Norm, Pairs, Rope, RopeStore};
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
    pub(super) fn rope_store(self, pool: &mut Pool, op: &RopeStore, turns: &[f32], qkv: &mut [f32], cache: &mut [f16]) {
        let (heads, width) = (self.graph.caches[op.cache.0], self.graph.widths[op.qkv.0]);
        let (size, turn, cache) = (heads.size, 2 * op.rope.frequencies.len(), Divided::new(cache));
        pool.run_on(qkv, TASK * width, |task, rows, workspace| {
            let (floats, halves) = workspace.split_at_mut(size);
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
                }
                let Some([keys, values]) = op.stored else { continue };
                let (page, cell) = (pages(self.step, run, heads)[position / PAGE] as usize, position % PAGE);
                for head in 0..heads.kv_heads {
                    let first = (page * heads.kv_heads + head) * heads.page_halves();
                    floats.copy_from_slice(&row[keys + head * size..][..size]);
                    if let Some(Norm { weight, epsilon }) = op.key_norm {
                        normalise(simd, floats, Some(self.vector(weight)), epsilon);
                    }
                    rotate(op.rope.pairs, turns, floats);
                    narrow(floats, halves);
                    for (element, &half) in halves.iter().enumerate() {
                        // SAFETY: no two tokens of a step stand in the same cell.
                        unsafe { cache.part(first + element * PAGE + cell, 1)[0] = half };
                    }
                    floats.copy_from_slice(&row[values + head * size..][..size]);
                    if let Some(epsilon) = op.value_norm {
                        normalise(simd, floats, None, epsilon);
                    }
                    // SAFETY: as above.
                    narrow(floats, unsafe { cache.part(first + size * PAGE + cell * heads.padded_size(), size) });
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

/// Saturates, but keeps NaN.
#[inline(always)]
fn narrow(floats: &mut [f32], halves: &mut [f16]) {
    for value in &mut *floats {
        *value = value.clamp(f16::MIN.to_f32_const(), f16::MAX.to_f32_const());
    }
    halves.convert_from_f32_slice(floats);
}
