//! What a sequence holds that cannot be rewound: its recurrent state, and the pages of its sliding windows.
//!
//! A seat keeps one checkpoint, which costs no copy: the state moves on to the seat's other slot, and the window's
//! pages stay pinned.

use std::ops::Range;

use crate::plan::Sizes;
use crate::step::{CHUNK, PAGE, Slots, Step};

/// A checkpoint lies at least this far before a prompt's end, where the next turn of a chat may differ:
/// templates end a prompt with the opening of a reply, and write that reply otherwise once it is history.
const MARGIN: usize = 16;

pub(super) struct Seat {
    index: usize,
    /// The position that the sequence can return to.
    pub checkpoint: usize,
    /// The slot that holds the state there.
    kept: u32,
    /// For each page of the sequence, its page in the window pools. Those before `held` are given up, unless pinned.
    window: Vec<u32>,
    held: usize,
    spare: Vec<u32>,
}

impl Seat {
    pub(super) fn new(index: usize, sizes: Sizes) -> Self {
        let kept = 2 * index as u32;
        let mut seat = Self { index, checkpoint: 0, kept, window: Vec::new(), held: 0, spare: Vec::new() };
        seat.rewind(0, sizes);
        seat
    }

    /// Where a prompt of this length should leave its checkpoint.
    pub(super) fn checkpoint_for(prompt: usize) -> usize {
        prompt.saturating_sub(MARGIN) / CHUNK * CHUNK
    }

    /// The pages that a token at `position` needs of those before it.
    fn behind(position: usize, sizes: Sizes) -> Range<usize> {
        (position + 1).saturating_sub(sizes.window).min(position) / PAGE..position.div_ceil(PAGE)
    }

    /// Returns to `position`: zero, the checkpoint, or a new checkpoint. All pages but those behind it become spare.
    pub(super) fn rewind(&mut self, position: usize, sizes: Sizes) {
        self.checkpoint = position;
        if sizes.seat_pages > 0 {
            let pinned = Self::behind(position, sizes);
            self.window.truncate(pinned.end);
            self.held = pinned.end;
            let own = (self.index * sizes.seat_pages..(self.index + 1) * sizes.seat_pages).map(|page| page as u32);
            self.spare.clear();
            self.spare.extend(own.rev().filter(|page| !self.window[pinned.clone()].contains(page)));
        }
    }

    /// Makes the present `position` the checkpoint.
    pub(super) fn keep(&mut self, position: usize, sizes: Sizes) {
        self.kept ^= 1;
        self.rewind(position, sizes);
    }

    /// Gives the step's last run, which covers these positions, its slots and window pages.
    pub(super) fn serve(&mut self, positions: Range<usize>, step: &mut Step, sizes: Sizes) {
        if sizes.seat_pages > 0 {
            let needed = Self::behind(positions.start, sizes).start.max(self.held);
            self.spare.extend(&self.window[self.held..needed]);
            self.held = needed;
            let missing = positions.end.div_ceil(PAGE) - self.window.len();
            self.window.extend(self.spare.drain(self.spare.len() - missing..).rev());
        }
        let destination = self.kept ^ 1;
        let source = if positions.start == self.checkpoint { self.kept } else { destination };
        step.seat_run(Slots { source, destination }, &self.window);
    }
}

/// Gives the step's last run a seat outside the scheduler, with no checkpoint: its window pages go round.
pub(crate) fn lend_seat(index: usize, step: &mut Step, sizes: Sizes) {
    let count = step.runs.last().map_or(0, |run| run.pages.len());
    let ring = (index * sizes.seat_pages..(index + 1) * sizes.seat_pages).map(|page| page as u32);
    let slot = 2 * index as u32;
    step.seat_run(Slots { source: slot, destination: slot }, &Vec::from_iter(ring.cycle().take(count)));
}
