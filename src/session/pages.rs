//! Who holds which page of the KV pools, and what finished sequences left in theirs.

use std::collections::VecDeque;

use crate::step::PAGE;

/// Tokens whose keys and values are still in their pages.
struct Remnant {
    tokens: Vec<u32>,
    pages: Vec<u32>,
}

pub(super) struct Pages {
    /// Sorted, highest first. Low pages go out first, so that the pools' later pieces often need no dispatch.
    free: Vec<u32>,
    /// Oldest first.
    remnants: VecDeque<Remnant>,
    most_remnants: usize,
}

impl Pages {
    pub(super) fn new(count: usize, most_remnants: usize) -> Self {
        Self { free: (0..count as u32).rev().collect(), remnants: VecDeque::new(), most_remnants }
    }

    /// Pages that no running sequence holds.
    pub(super) fn available(&self) -> usize {
        self.free.len() + self.remnants.iter().map(|remnant| remnant.pages.len()).sum::<usize>()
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
            let kept = oldest.pages.len().saturating_sub(missing - self.free.len());
            self.shrink(&mut oldest.pages, kept * PAGE);
            oldest.tokens.truncate(kept * PAGE);
            if kept > 0 {
                self.remnants.push_front(oldest);
            }
        }
        pages.extend(self.free.drain(self.free.len() - missing..).rev());
        true
    }

    /// Frees the pages beyond the first `tokens` tokens.
    pub(super) fn shrink(&mut self, pages: &mut Vec<u32>, tokens: usize) {
        self.free.extend(pages.drain(tokens.div_ceil(PAGE)..));
        self.free.sort_unstable_by(|a, b| b.cmp(a));
    }

    /// Keeps a finished sequence's pages, for a later prompt that begins with the same tokens.
    pub(super) fn retire(&mut self, tokens: Vec<u32>, mut pages: Vec<u32>) {
        self.shrink(&mut pages, tokens.len());
        if !pages.is_empty() {
            self.remnants.push_back(Remnant { tokens, pages });
        }
        if self.remnants.len() > self.most_remnants
            && let Some(mut oldest) = self.remnants.pop_front()
        {
            self.shrink(&mut oldest.pages, 0);
        }
    }

    /// Takes over the remnant that shares the longest prefix with `prompt`; returns that length and its pages.
    pub(super) fn resume(&mut self, prompt: impl Iterator<Item = u32> + Clone) -> (usize, Vec<u32>) {
        let shared =
            |remnant: &Remnant| remnant.tokens.iter().zip(prompt.clone()).take_while(|(a, b)| **a == *b).count();
        // While there is room for another remnant, a long one is not given up for a few tokens.
        let crowded = self.remnants.len() >= self.most_remnants;
        let matches = self.remnants.iter().map(|remnant| (shared(remnant), remnant.tokens.len())).enumerate();
        let best =
            matches.filter(|&(_, (shared, all))| crowded || 2 * shared >= all).max_by_key(|&(_, (shared, _))| shared);
        let Some((Remnant { mut pages, .. }, shared)) =
            best.and_then(|(index, (shared, _))| Some((self.remnants.remove(index)?, shared)))
        else {
            return (0, Vec::new());
        };
        self.shrink(&mut pages, shared);
        (shared, pages)
    }
}
