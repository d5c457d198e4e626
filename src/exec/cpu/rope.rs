//! Rotates queries and keys, and stores keys and values in their pages.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::memory::Divided;
use super::pool::Pool;
use crate::graph::{Heads, Pairs, Rope};
use crate::simd::{Level, with_simd};
use crate::step::{PAGE, Step};

/// Tokens in one task. Their keys share cache lines.
const TASK: usize = 32;

/// A token's position, and its sequence's pages.
pub(super) fn place(step: &Step, token: usize) -> (usize, &[u32]) {
    let run = &step.runs[step.runs.partition_point(|run| run.tokens.end <= token)];
    (run.position + token - run.tokens.start, &step.pages[run.pages.clone()])
}

/// Fills `turns` with each token's cosines, then its sines. Angles are f64, and so exact at any position.
pub(super) fn tabulate(pool: &mut Pool, step: &Step, rope: &Rope, turns: &mut [f32]) {
    let pairs = rope.frequencies.len();
    pool.run_on(&mut turns[..step.tokens.len() * 2 * pairs], (2 * pairs).max(1), |token, turns, _| {
        let position = place(step, token).0 as f64;
        for (pair, frequency) in rope.frequencies.iter().enumerate() {
            let (sine, cosine) = (position * frequency).sin_cos();
            (turns[pair], turns[pairs + pair]) = (cosine as f32 * rope.magnitude, sine as f32 * rope.magnitude);
        }
    });
}

pub(super) fn rotate_and_store(
    (level, pool): (Level, &mut Pool),
    step: &Step,
    (rope, turns): (&Rope, &[f32]),
    heads: Heads,
    qkv: &mut [f32],
    cache: &mut [f16],
) {
    let (size, turn) = (heads.size, 2 * rope.frequencies.len());
    let (width, cache) = ((heads.heads + 2 * heads.kv_heads) * size, Divided::new(cache));
    pool.run_on(qkv, TASK * width, |task, rows, workspace| {
        let (floats, halves) = workspace.split_at_mut(size);
        let halves: &mut [f16] = &mut bytemuck::cast_slice_mut(halves)[..size];
        with_simd!(level, _simd => for (token, row) in (task * TASK..).zip(rows.chunks_exact_mut(width)) {
            let ((position, pages), turns) = (place(step, token), &turns[token * turn..][..turn]);
            let (queries, rest) = row.split_at_mut(heads.heads * size);
            for query in queries.chunks_exact_mut(size) {
                rotate(rope.pairs, turns, query);
            }
            let (keys, values) = rest.split_at(heads.kv_heads * size);
            for (head, (key, value)) in keys.chunks_exact(size).zip(values.chunks_exact(size)).enumerate() {
                let page = (pages[position / PAGE] as usize * heads.kv_heads + head) * heads.page_halves();
                floats.copy_from_slice(key);
                rotate(rope.pairs, turns, floats);
                narrow(floats, halves);
                for (element, &half) in halves.iter().enumerate() {
                    // SAFETY: no two tokens of a step stand in the same cell.
                    unsafe { cache.part(page + element * PAGE + position % PAGE, 1)[0] = half };
                }
                floats.copy_from_slice(value);
                // SAFETY: as above.
                narrow(floats, unsafe { cache.part(page + size * PAGE + position % PAGE * heads.padded_size(), size) });
            }
        });
    });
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
