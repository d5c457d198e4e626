//! The scheduler: turns sequences into steps, ahead of their results. It knows nothing of devices or of text.
//!
//! A full pool is never a failure. A new sequence waits; a growing one takes the pages of the youngest, whose tokens
//! are recomputed later, each by the kernels of its own role, so that its reply stays the same.

mod pages;
mod seat;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use self::pages::{Holding, Pages};
use self::seat::Seat;
pub(crate) use self::seat::lend_seat;
use crate::plan::Sizes;
use crate::step::{CELLS, CHUNK, Draw, PAGE, RECENT, Role, Sampling, Step, Token, mix};

/// Tells one request's events from another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(pub(crate) u64);

/// A prompt, and the tokens generated after it.
pub(crate) struct Sequence {
    id: RequestId,
    /// Ends with the tokens that are drawn and not yet read back.
    tokens: Vec<Token>,
    prompt: usize,
    /// The length at which nothing more is drawn.
    end: usize,
    /// Tokens that have been submitted.
    fed: usize,
    holding: Holding,
    sampling: Sampling,
    seed: u64,
}

impl Sequence {
    pub(crate) fn new(id: RequestId, prompt: &[u32], end: usize, sampling: Sampling, seed: u64) -> Self {
        let tokens = prompt.iter().copied().map(Token::Known).collect();
        Self { id, tokens, prompt: prompt.len(), end, fed: 0, holding: Holding::default(), sampling, seed }
    }

    fn known(&self, count: usize) -> impl Iterator<Item = u32> + Clone {
        self.tokens[..count].iter().map_while(|token| if let Token::Known(id) = token { Some(*id) } else { None })
    }

    /// The role of the tokens that it has ready, and where they end.
    fn ready(&self) -> Option<(Role, usize)> {
        match self.tokens.len() {
            length if length >= self.end => None,
            _ if self.fed < self.prompt => Some((Role::Prefill, self.prompt)),
            length => Some((Role::Decode, length)),
        }
    }

    /// Where its next run ends, if it has one for a step of this role with room for so many tokens.
    fn next_run(&self, role: Role, room: usize, sizes: Sizes) -> Option<usize> {
        let (_, mut end) = self.ready().filter(|ready| ready.0 == role)?;
        if role == Role::Prefill && !sizes.rewinds() && self.fed < Seat::checkpoint_for(self.prompt) {
            end = Seat::checkpoint_for(self.prompt);
        }
        if end > self.fed + room {
            // A recurrence is cut only between its chunks, so that its sums do not depend on the crowd.
            let grain = if role == Role::Prefill && sizes.recurrent { CHUNK.min(1 << sizes.batch.ilog2()) } else { 1 };
            end = (self.fed + room) / grain * grain;
        }
        (end > self.fed).then_some(end)
    }
}

/// What a step does for one sequence.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Share {
    pub id: RequestId,
    /// The sequence's tokens that are computed after this step.
    pub fed: usize,
    /// The cell that holds its next token.
    pub cell: Option<u32>,
}

pub(crate) struct Scheduler {
    sizes: Sizes,
    /// Token ids from here up are padding.
    limit: u32,
    pages: Pages,
    /// Oldest first, and all older than those that wait.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
    last_role: Role,
    /// Where the next step starts its round of the running sequences.
    turn: usize,
    next_cell: u32,
}

impl Scheduler {
    pub(crate) fn new(sizes: Sizes, limit: u32) -> Self {
        let (pages, running, waiting) = (Pages::new(sizes), Vec::new(), VecDeque::new());
        Self { sizes, limit, pages, running, waiting, last_role: Role::Decode, turn: 0, next_cell: 0 }
    }

    /// Forgets every sequence, and what the pages hold.
    pub(crate) fn reset(&mut self) {
        *self = Self::new(self.sizes, self.limit);
    }

    pub(crate) fn add(&mut self, sequence: Sequence) {
        self.waiting.push_back(sequence);
    }

    /// Ends a sequence. Steps in flight may still write to its pages, but before any later step does.
    pub(crate) fn remove(&mut self, id: RequestId) {
        self.waiting.retain(|sequence| sequence.id != id);
        if let Some(index) = self.running.iter().position(|sequence| sequence.id == id) {
            let sequence = self.running.remove(index);
            self.pages.retire(sequence.known(sequence.fed).collect(), sequence.holding);
        }
    }

    /// Records a token that was read back: the one that follows the sequence's first `fed`.
    pub(crate) fn accept(&mut self, share: Share, token: u32) {
        if let Some(sequence) =
            self.running.iter_mut().chain(&mut self.waiting).find(|sequence| sequence.id == share.id)
        {
            sequence.tokens[share.fed] = Token::Known(token);
        }
    }

    /// Fills `step` and `shares` with the next work; false if there is none until a result comes back.
    /// `on_reuse` hears of each prompt's tokens that were found in the pages.
    pub(crate) fn next(
        &mut self,
        step: &mut Step,
        shares: &mut Vec<Share>,
        on_reuse: impl FnMut(RequestId, usize),
    ) -> bool {
        self.make_room();
        self.admit(on_reuse);
        let wants =
            |role: Role| self.running.iter().any(|sequence| sequence.ready().is_some_and(|ready| ready.0 == role));
        // Roles take turns, so that a long prompt does not stall the replies under way.
        let preferred = if self.last_role == Role::Decode { Role::Prefill } else { Role::Decode };
        let Some(role) = [preferred, self.last_role].into_iter().find(|&role| wants(role)) else { return false };
        self.last_role = role;
        step.reset(role);
        shares.clear();

        let (count, decoding) = (self.running.len(), role == Role::Decode);
        let (room, first) = if decoding { (self.sizes.width, self.turn) } else { (self.sizes.batch, 0) };
        for index in (first..first + count).map(|index| index % count) {
            if step.tokens.len() == room || step.draws.len() == self.sizes.width {
                break;
            }
            if let Some(end) = self.running[index].next_run(role, room - step.tokens.len(), self.sizes) {
                shares.push(self.feed(index, end, step));
                self.turn = if decoding { index + 1 } else { self.turn };
            }
        }
        true
    }

    /// Gives each running sequence pages for all its tokens, oldest first.
    fn make_room(&mut self) {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.ready().is_none() || self.pages.grow(&mut sequence.holding.pages, sequence.tokens.len()) {
                index += 1;
            } else if let Some(mut youngest) = self.running.pop() {
                self.pages.release(std::mem::take(&mut youngest.holding));
                youngest.fed = 0;
                self.waiting.push_front(youngest);
            }
        }
    }

    fn admit(&mut self, mut on_reuse: impl FnMut(RequestId, usize)) {
        while self.running.len() < self.sizes.parallel
            && let Some(mut sequence) =
                self.waiting.pop_front_if(|sequence| sequence.tokens.len().div_ceil(PAGE) <= self.pages.available())
        {
            // The last token of the prompt is always computed, for its logits.
            (sequence.fed, sequence.holding) = self.pages.resume(sequence.known(sequence.prompt - 1));
            self.pages.grow(&mut sequence.holding.pages, sequence.tokens.len());
            on_reuse(sequence.id, sequence.fed);
            self.running.push(sequence);
        }
    }

    /// Adds a running sequence's tokens up to `end` to the step, and a draw if that is all of them.
    fn feed(&mut self, index: usize, end: usize, step: &mut Step) -> Share {
        let sequence = &mut self.running[index];
        step.push_run(sequence.tokens[sequence.fed..end].iter().copied(), sequence.fed, &sequence.holding.pages);
        if let Some(seat) = &mut sequence.holding.seat {
            if sequence.fed == Seat::checkpoint_for(sequence.prompt) && sequence.fed > seat.checkpoint {
                seat.keep(sequence.fed, self.sizes);
            }
            seat.serve(sequence.fed..end, step, self.sizes);
        }
        sequence.fed = end;
        if end < sequence.tokens.len() {
            return Share { id: sequence.id, fed: end, cell: None };
        }
        // Cells go round, and there are more than all the steps in flight can draw.
        let cell = self.next_cell;
        self.next_cell = (cell + 1) % CELLS as u32;
        let first_recent = step.recent.len();
        if sequence.sampling.repeat_penalty != 1.0 {
            step.recent.extend(&sequence.tokens[end.saturating_sub(RECENT)..]);
        }
        step.draws.push(Draw {
            row: step.tokens.len() - 1,
            cell,
            sampling: sequence.sampling,
            limit: self.limit,
            noise: mix(mix(mix(sequence.seed as u32) ^ (sequence.seed >> 32) as u32).wrapping_add(end as u32)),
            recent: first_recent..step.recent.len(),
        });
        sequence.tokens.push(Token::Drawn(cell));
        Share { id: sequence.id, fed: end, cell: Some(cell) }
    }
}
