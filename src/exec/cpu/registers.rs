//! Where the graph's values live during a step.

use super::memory::Memory;
use crate::graph::{Columns, Graph, ValueId};

/// A value, `[tokens, width]`.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub values: &'a [f32],
    pub width: usize,
}

impl<'a> Rows<'a> {
    #[inline(always)]
    pub(super) fn row(self, token: usize) -> &'a [f32] {
        &self.values[token * self.width..][..self.width]
    }

    #[inline(always)]
    pub(super) fn part(self, token: usize, columns: Columns) -> &'a [f32] {
        &self.row(token)[columns.first..][..columns.count]
    }
}

/// The buffers of [`Graph::registers`].
pub(super) struct Registers {
    pub buffers: Vec<Memory>,
    /// Each value's buffer and width.
    places: Vec<(usize, usize)>,
}

impl Registers {
    pub(super) fn new(graph: &Graph, buffers: Vec<Memory>) -> Self {
        Self { buffers, places: graph.registers().0.into_iter().zip(graph.widths.iter().copied()).collect() }
    }

    pub(super) fn read(&self, value: ValueId) -> Rows<'_> {
        let (buffer, width) = self.places[value.0];
        Rows { values: self.buffers[buffer].view(), width }
    }

    pub(super) fn write(&mut self, value: ValueId, tokens: usize) -> &mut [f32] {
        self.split([], value, tokens).1
    }

    /// Values to read, and another to write at the same time.
    pub(super) fn split<const N: usize>(
        &mut self,
        inputs: [ValueId; N],
        output: ValueId,
        tokens: usize,
    ) -> ([Rows<'_>; N], &mut [f32]) {
        let (target, width) = self.places[output.0];
        let (before, rest) = self.buffers.split_at_mut(target);
        let (own, after) = rest.split_at_mut(1);
        let (before, after) = (&*before, &*after);
        let read = |value: ValueId| {
            let (buffer, width) = self.places[value.0];
            let memory = if buffer > target { &after[buffer - target - 1] } else { &before[buffer] };
            Rows { values: memory.view(), width }
        };
        (inputs.map(read), &mut own[0].view_mut()[..tokens * width])
    }
}
