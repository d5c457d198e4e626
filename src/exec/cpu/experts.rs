//! A mixture of experts: the step's choices are sorted by expert, and then go through the usual product kernels.
//!
//! Only chosen experts' rows are read, once for all the tokens that chose them. A token's experts are added to its
//! output in the order of their numbers, whatever else is in the step.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::Core;
use super::linear::divide;
use super::math::{activate, put_scaled};
use super::memory::{Divided, Memory};
use super::product::prefetch;
use super::registers::{Registers, Rows};
use crate::graph::{Experts, Graph};
use crate::plan::host::{CHOICE, STRIP, TASK_TOKENS};
use crate::simd::with_simd;
use crate::step::Step;

/// Tasks for each thread in the last product. They are few, as each jumps from one expert's weights to the next's.
const TASKS: usize = 2;

/// One of a token's experts.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Choice {
    expert: u32,
    token: u32,
    weight: f32,
}

const _: () = assert!(size_of::<Choice>() == CHOICE);

/// Room for [`Routing`].
pub(super) struct Router {
    pub choices: Memory,
    pub ends: Memory,
}

/// The step's choices, in groups that share an expert and fit in one task.
#[derive(Clone, Copy)]
struct Routing<'a> {
    choices: &'a [Choice],
    /// Of each group.
    ends: &'a [u32],
}

impl Router {
    fn sort(&mut self, routes: Rows, tokens: usize, used: usize) -> Routing<'_> {
        let choices = &mut self.choices.view_mut::<Choice>()[..tokens * used];
        for (at, choice) in choices.iter_mut().enumerate() {
            let route = &routes.row(at / used)[at % used..];
            *choice = Choice { expert: route[0] as u32, token: (at / used) as u32, weight: route[used] };
        }
        choices.sort_unstable_by_key(|choice| (choice.expert, choice.token));
        let (ends, mut end, mut groups) = (self.ends.view_mut(), 0, 0);
        for group in choices.chunk_by(|a, b| a.expert == b.expert).flat_map(|same| same.chunks(TASK_TOKENS)) {
            end += group.len() as u32;
            ends[groups] = end;
            groups += 1;
        }
        Routing { choices, ends: &ends[..groups] }
    }
}

impl Routing<'_> {
    /// A group's expert, and its part of the choices.
    fn group(self, index: usize) -> (usize, Range<usize>) {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before] as usize);
        (self.choices[start].expert as usize, start..self.ends[index] as usize)
    }
}

/// Cuts rows where strips end, since an expert may start or end within one. Yields each strip with its part of them.
fn strips(rows: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    (rows.start / STRIP..rows.end.div_ceil(STRIP))
        .map(move |strip| (strip, rows.start.max(strip * STRIP)..rows.end.min((strip + 1) * STRIP)))
}

impl Core {
    pub(super) fn experts(
        &mut self,
        (graph, step): (&Graph, &Step),
        op: &Experts,
        registers: &mut Registers,
        router: &mut Router,
        hidden: &mut [f32],
    ) {
        let (level, job) = (self.level, (graph, step.role));
        let routing = router.sort(registers.read(op.routes), step.tokens.len(), op.used);
        let (choices, groups) = (routing.choices, routing.ends.len());
        let [inner, width] = [op.up, op.down].map(|matrix| graph.weight(matrix.weight).tensor.rows / op.count);

        let input = registers.read(op.input);
        let rows = |choice: usize| input.row(choices[choice].token as usize);
        let (linear, pool) = self.linear(job, choices.len(), rows, op.norm, &[op.gate.unwrap_or(op.up), op.up]);
        let (across, out) = (inner.div_ceil(STRIP), Divided::new(hidden));
        pool.run(groups * across, |task, workspace| {
            let ((expert, group), first) = (routing.group(task / across), task % across * STRIP);
            let ((sums, room), start) = (divide(workspace), expert * inner);
            for (strip, rows) in strips(start + first..start + inner.min(first + STRIP)) {
                if let Some(gate) = &op.gate {
                    linear.gated_strip([gate, &op.up], op.activation, strip, group.clone(), (sums, room));
                } else {
                    linear.strip(&op.up, strip, group.clone(), (sums, room));
                    activate(level, op.activation, sums[..group.len()].as_flattened_mut());
                }
                for (choice, sums) in group.clone().zip(&*sums) {
                    // SAFETY: one task has these columns of these choices.
                    let out = unsafe { out.part(choice * inner + rows.start - start, rows.len()) };
                    out.copy_from_slice(&sums[rows.start % STRIP..][..rows.len()]);
                }
            }
        });

        let rows = |choice: usize| &hidden[choice * inner..][..inner];
        let (linear, pool) = self.linear(job, choices.len(), rows, None, &[op.down]);
        let out = registers.write(op.output, step.tokens.len());
        if !op.residual {
            out.fill(0.0);
        }
        let (span, out) = (width.div_ceil(TASKS * pool.threads()).next_multiple_of(STRIP), Divided::new(out));
        pool.run(width.div_ceil(span), |task, workspace| {
            let (sums, room) = divide(workspace);
            for (expert, group) in (0..groups).map(|index| routing.group(index)) {
                let start = expert * width;
                for (strip, rows) in strips(start + task * span..start + width.min((task + 1) * span)) {
                    let place = |choice: &Choice| choice.token as usize * width + rows.start - start;
                    with_simd!(level, simd => for choice in &choices[group.clone()] {
                        prefetch(simd, out.address(place(choice)), 4 * STRIP);
                    });
                    linear.strip(&op.down, strip, group.clone(), (sums, room));
                    with_simd!(level, _simd => for (choice, sums) in choices[group.clone()].iter().zip(&*sums) {
                        // SAFETY: one task has these columns of every token.
                        let out = unsafe { out.part(place(choice), rows.len()) };
                        put_scaled(out, &sums[rows.start % STRIP..], choice.weight, true);
                    });
                }
            }
        });
    }
}
