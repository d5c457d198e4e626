//! Who holds which page of the KV pools and which seat, and what finished sequences left in theirs.

use std::collections::VecDeque;

use super::seat::{Seat, SlotPool};
use crate::plan::Sizes;
use crate::step::PAGE;

/// What a sequence holds on the device.
#[derive(Default)]
pub(super) struct Holding {
    pub pages: Vec<u32>,
    /// `None` for a model that can rewind.
    pub seat: Option<Seat>,
}

/// Tokens whose keys, values and state are still there.
struct Remnant {
    tokens: Vec<u32>,
    /// The length of the prompt that they began as.
    prompt: usize,
    holding: Holding,
}

impl Remnant {
    /// How much of a prompt it saves.
    fn reusable(&self, prompt: impl Iterator<Item = u32>, slots: &SlotPool) -> usize {
        let shared = self.tokens.iter().zip(prompt).take_while(|(a, b)| **a == *b).count();
        self.holding.seat.as_ref().map_or(shared, |seat| seat.deepest(shared, slots))
    }

    /// Whether to give up all but its first `saved` tokens, in order to save those. Its reply counts only against a
    /// prompt that shares a mere opening with it.
    fn is_worth_cutting(&self, saved: usize) -> bool {
        let is_repeated = saved > 0 && saved + 1 >= self.prompt;
        is_repeated || 2 * saved >= self.tokens.len().min(if saved < PAGE { usize::MAX } else { self.prompt })
    }
}

pub(super) struct Pages {
    sizes: Sizes,
    /// Sorted, highest first. Low pages go out first, so that the pools' later pieces often need no dispatch.
    free: Vec<u32>,
    seats: Vec<Seat>,
    pub slots: SlotPool,
    /// Oldest first.
    remnants: VecDeque<Remnant>,
}

impl Pages {
    pub(super) fn new(sizes: Sizes) -> Self {
        let seats = (0..sizes.parallel).filter(|_| !sizes.rewinds()).map(|index| Seat::new(index, sizes)).collect();
        Self {
            sizes,
            free: (0..sizes.pages as u32).rev().collect(),
            seats,
            slots: SlotPool::new(sizes),
            remnants: VecDeque::new(),
        }
    }

    /// Pages that no running sequence holds.
    pub(super) fn available(&self) -> usize {
        self.free.len() + self.remnants.iter().map(|remnant| remnant.holding.pages.len()).sum::<usize>()
    }

    /// Grows `pages` to hold `tokens` tokens, at the cost of the oldest remnants' tails. False if too few are left.
    pub(super) fn grow(&mut self, pages: &mut Vec<u32>, tokens: usize) -> bool {
        let missing = tokens.div_ceil(PAGE).saturating_sub(pages.len());
        if missing > self.available() {
            return false;
        }
        while self.free.len() < missing
            && let Some(mut oldest) = self.remnants.pop_front()
        {
            let kept = oldest.holding.pages.len().saturating_sub(missing - self.free.len());
            if kept == 0 || oldest.holding.seat.is_some() {
                self.release(oldest.holding);
            } else {
                self.shrink(&mut oldest.holding.pages, kept * PAGE);
                oldest.tokens.truncate(kept * PAGE);
                self.remnants.push_front(oldest);
            }
        }
        pages.extend(self.free.drain(self.free.len() - missing..).rev());
        true
    }

    /// Frees the pages beyond the first `tokens` tokens.
    fn shrink(&mut self, pages: &mut Vec<u32>, tokens: usize) {
        self.free.extend(pages.drain(tokens.div_ceil(PAGE)..));
        self.free.sort_unstable_by(|a, b| b.cmp(a));
    }

    pub(super) fn release(&mut self, mut holding: Holding) {
        self.shrink(&mut holding.pages, 0);
        holding.seat.iter_mut().for_each(|seat| seat.rest(0, &mut self.slots));
        self.seats.extend(holding.seat);
    }

    /// Where seats do not bound them, each client of a crowd may come back. A lone sequence has only its last.
    fn most_remnants(&self) -> usize {
        if self.sizes.parallel == 1 { 1 } else { 8 * self.sizes.parallel }
    }

    /// Keeps what a finished sequence computed, for a later prompt that begins with the same tokens.
    pub(super) fn retire(&mut self, mut tokens: Vec<u32>, prompt: usize, mut holding: Holding) {
        tokens.truncate(holding.seat.as_ref().map_or(usize::MAX, |seat| seat.checkpoint));
        if tokens.is_empty() {
            return self.release(holding);
        }
        self.shrink(&mut holding.pages, tokens.len());
        holding.seat.iter_mut().for_each(|seat| seat.rest(seat.checkpoint, &mut self.slots));
        self.remnants.push_back(Remnant { tokens, prompt, holding });
        if self.remnants.len() > self.most_remnants()
            && let Some(oldest) = self.remnants.pop_front()
        {
            self.release(oldest.holding);
        }
    }

    /// What a new sequence starts with, and how many of its tokens that covers. It takes over the remnant that
    /// saves the most; but a long one is not given up for a few tokens, unless it is the oldest and must make room.
    pub(super) fn resume(&mut self, prompt: impl Iterator<Item = u32> + Clone) -> (usize, Holding) {
        let crowded =
            if self.sizes.rewinds() { self.remnants.len() >= self.most_remnants() } else { self.seats.is_empty() };
        let savings = self.remnants.iter().map(|remnant| (remnant.reusable(prompt.clone(), &self.slots), remnant));
        let worthwhile = savings
            .enumerate()
            .filter(|&(index, (saved, remnant))| (crowded && index == 0) || remnant.is_worth_cutting(saved));
        let best = worthwhile.min_by_key(|&(_, (saved, remnant))| (std::cmp::Reverse(saved), remnant.tokens.len()));
        let best = best.map(|(index, (saved, _))| (index, saved));
        let taken = best.and_then(|(index, saved)| Some((saved, self.remnants.remove(index)?.holding)));
        let (saved, mut holding) = taken.unwrap_or_else(|| (0, Holding { pages: Vec::new(), seat: self.seats.pop() }));
        self.shrink(&mut holding.pages, saved);
        holding.seat.iter_mut().for_each(|seat| seat.resume(saved, self.sizes, &mut self.slots));
        (saved, holding)
    }
}
