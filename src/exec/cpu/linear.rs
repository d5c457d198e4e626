//! Linear ops: cuts products into tasks, and finishes their sums with a bias, a gate or a residual.

use std::ops::Range;

use super::input::Input;
use super::load::Loaded;
use super::math::{self, add};
use super::memory::Divided;
use super::pool::Pool;
use super::product::{Strip, Sums, prefetch};
use crate::graph::{Activation, Graph, Matrix, Then};
use crate::plan::host::{STRIP, SUMS, TASK_TOKENS, TOKEN_STEP};
use crate::simd::{Level, with_simd};
use crate::step::Role;

/// Products with one prepared input.
pub(super) struct Linear<'a> {
    pub level: Level,
    pub role: Role,
    pub graph: &'a Graph,
    pub weights: &'a Loaded,
    pub input: &'a Input,
}

/// Divides a thread's workspace into two sets of sums, and room for a strip of weights.
pub(super) fn divide(workspace: &mut [f32]) -> (&mut [Sums], &mut [u8]) {
    let (sums, room) = workspace.split_at_mut(SUMS);
    (sums.as_chunks_mut().0, bytemuck::cast_slice_mut(room))
}

impl Linear<'_> {
    /// Writes the products side by side to `out`.
    pub(super) fn plain(&self, pool: &mut Pool, matrices: &[Matrix], then: Then, out: &mut [f32]) {
        let rows = |matrix| self.rows(matrix);
        let out = self.output(out, matrices.iter().map(rows).sum(), then == Then::Add);
        let strips = matrices.iter().map(|matrix| rows(matrix).div_ceil(STRIP)).sum();
        self.each_task(pool, strips, |mut strip, tokens, (sums, room)| {
            let mut first = 0;
            for matrix in matrices {
                let Some(later) = strip.checked_sub(rows(matrix).div_ceil(STRIP)) else {
                    let done = self.strip(matrix, strip, tokens.clone(), (sums, room));
                    if let Then::Activate(activation) = then {
                        math::activate(self.level, activation, sums[..tokens.len()].as_flattened_mut());
                    }
                    return out.put(self.level, first + done.start..first + done.end, tokens, sums);
                };
                (strip, first) = (later, first + rows(matrix));
            }
        });
    }

    pub(super) fn gated(&self, pool: &mut Pool, [gate, up]: [&Matrix; 2], activation: Activation, out: &mut [f32]) {
        let rows = self.rows(gate);
        let out = self.output(out, rows, false);
        self.each_task(pool, rows.div_ceil(STRIP), |strip, tokens, (sums, room)| {
            let rows = self.gated_strip([gate, up], activation, strip, tokens.clone(), (sums, room));
            out.put(self.level, rows, tokens, sums);
        });
    }

    /// Like [`Self::strip`], with room in `sums` for two.
    pub(super) fn gated_strip(
        &self,
        [gate, up]: [&Matrix; 2],
        activation: Activation,
        index: usize,
        tokens: Range<usize>,
        (sums, room): (&mut [Sums], &mut [u8]),
    ) -> Range<usize> {
        let (count, (ups, gates)) = (tokens.len(), sums.split_at_mut(TASK_TOKENS));
        self.strip(gate, index, tokens.clone(), (gates, room));
        let rows = self.strip(up, index, tokens, (ups, room));
        math::gate(self.level, activation, gates[..count].as_flattened(), ups[..count].as_flattened_mut());
        rows
    }

    /// Zeroes the padding that follows the first `columns` of each row.
    fn output<'o>(&self, out: &'o mut [f32], columns: usize, residual: bool) -> Output<'o> {
        let width = out.len() / self.input.tokens;
        if columns < width && !residual {
            out.chunks_exact_mut(width).for_each(|row| row[columns..].fill(0.0));
        }
        Output { values: Divided::new(out), width, residual }
    }

    fn rows(&self, matrix: &Matrix) -> usize {
        self.graph.weight(matrix.weight).tensor.rows
    }

    /// Calls `work(strip, tokens, workspace)` for every strip and every block of tokens.
    fn each_task(
        &self,
        pool: &mut Pool,
        strips: usize,
        work: impl Fn(usize, Range<usize>, (&mut [Sums], &mut [u8])) + Sync,
    ) {
        let tokens = self.input.tokens;
        let size = tokens.div_ceil(tokens.div_ceil(TASK_TOKENS)).next_multiple_of(TOKEN_STEP);
        pool.run(strips * tokens.div_ceil(size), |task, workspace| {
            let first = task / strips * size;
            work(task % strips, first..tokens.min(first + size), divide(workspace));
        });
    }

    /// Computes one strip with its scale and bias, and returns which of the matrix's rows it holds.
    pub(super) fn strip(
        &self,
        matrix: &Matrix,
        index: usize,
        tokens: Range<usize>,
        (sums, room): (&mut [Sums], &mut [u8]),
    ) -> Range<usize> {
        let strip =
            Strip { matrix: self.weights.strip(self.graph, matrix.weight, index, room), input: self.input, tokens };
        with_simd!(self.level, simd => strip.multiply(simd, self.role, sums));
        let rows = index * STRIP..self.rows(matrix).min((index + 1) * STRIP);
        if let Some(scale) = matrix.scale {
            let scale = &self.weights.vector(self.graph, scale)[rows.clone()];
            for sums in &mut sums[..strip.tokens.len()] {
                sums.iter_mut().zip(scale).for_each(|(sum, scale)| *sum *= scale);
            }
        }
        if let Some(bias) = matrix.bias {
            let bias = &self.weights.vector(self.graph, bias)[rows.clone()];
            sums[..strip.tokens.len()].iter_mut().for_each(|sums| add(sums, bias));
        }
        rows
    }
}

/// `[tokens, width]`.
struct Output<'a> {
    values: Divided<'a, f32>,
    width: usize,
    residual: bool,
}

impl Output<'_> {
    fn put(&self, level: Level, columns: Range<usize>, tokens: Range<usize>, sums: &[Sums]) {
        with_simd!(level, simd => for (token, sums) in tokens.zip(sums) {
            // Tokens lie too far apart for the processor to see this coming.
            prefetch(simd, self.values.address((token + 16) * self.width + columns.start), size_of::<Sums>());
            // SAFETY: one task has these columns of these tokens.
            let out = unsafe { self.values.part(token * self.width + columns.start, columns.len()) };
            match (<&mut Sums>::try_from(&mut *out), self.residual) {
                (Ok(whole), false) => *whole = *sums,
                (Ok(whole), true) => add(whole, sums),
                (Err(_), false) => out.copy_from_slice(&sums[..columns.len()]),
                (Err(_), true) => add(out, sums),
            }
        });
    }
}
