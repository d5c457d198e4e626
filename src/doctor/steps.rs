//! The steps of the kernel cases.

use std::ops::Range;

use super::graphs::Bench;
use super::subject::BATCH;
use crate::step::{Draw, Extras, MAX_TOP, PAGE, Role, Sampling, Slots, Step, Token, Tweak, WIDTH};

impl Bench {
    /// A step of random tokens at these positions, of sequences with these pages.
    pub(super) fn step(&mut self, role: Role, runs: &[(Range<usize>, &[u32])]) -> Step {
        let mut step = Step { role, ..Step::default() };
        for (positions, pages) in runs {
            let tokens = positions.clone().map(|_| Token::Known(self.rng.u32(..self.inputs as u32)));
            step.push_run(tokens, positions.start, pages);
            // A sequence is known by its first page. Some steps leave a checkpoint behind.
            let slot = self.slots.entry(pages[0]).or_insert(2 * (pages[0] % WIDTH as u32));
            let source = *slot;
            *slot ^= u32::from(self.rng.bool());
            step.seat_run(Slots { source, destination: *slot }, &[]);
        }
        step
    }

    /// Steps that reach every width of the matvec, and with `prefill` both tiles of the matmul.
    pub(super) fn widening_steps(&mut self, prefill: bool) -> Vec<Step> {
        let decodes = [1, 2, 3, 7].map(|count| (Role::Decode, count));
        let prefills = [8, 13, BATCH - 11].map(|count| (Role::Prefill, count));
        let sizes = decodes.into_iter().chain(prefills.into_iter().filter(|_| prefill));
        sizes.map(|(role, count)| self.step(role, &[(0..count, &[0, 1, 2])])).collect()
    }

    /// Two sequences whose pages are shuffled together, read in ragged batches and then continued.
    pub(super) fn attention_steps(&mut self, depth: usize, batch: usize) -> Vec<Step> {
        let mut pages: Vec<u32> = (0..depth.div_ceil(PAGE) as u32 + 2).collect();
        pages.rotate_left(2);
        self.rng.shuffle(&mut pages[3..]);
        pages.swap(0, 2);
        let (short, long) = pages.split_at(2);
        let mut steps = vec![
            self.step(Role::Decode, &[(0..1, long)]),
            self.step(Role::Prefill, &[(0..3, short), (1..6, long)]),
            self.step(Role::Prefill, &[(6..13, long), (3..batch.min(70), short)][..if batch > 80 { 2 } else { 1 }]),
        ];
        let short_end = if batch > 80 { 70 } else { 3 };
        for positions in crate::plan::pieces(13..depth - 6, batch - 3) {
            steps.push(self.step(Role::Prefill, &[(positions, long)]));
        }
        steps.push(self.step(Role::Decode, &[(depth - 6..depth - 5, long)]));
        steps.push(self.step(Role::Decode, &[(short_end..short_end + 2, short), (depth - 5..depth, long)]));
        steps
    }

    /// Three pages stand in turn for all before `depth`, so that losing any part of the keys changes the answer.
    pub(super) fn deep_steps(&mut self, depth: usize) -> Vec<Step> {
        let count = depth / PAGE;
        let pages: Vec<u32> = (0..count).map(|page| (3 * page / count) as u32).chain([3]).collect();
        let filling =
            [0..2 * PAGE, 2 * PAGE..3 * PAGE].map(|positions| self.step(Role::Prefill, &[(positions, &[0, 1, 2])]));
        let start = count * PAGE;
        let deep = [(Role::Prefill, start..start + 3), (Role::Decode, start + 3..start + 5)];
        filling.into_iter().chain(deep.map(|(role, positions)| self.step(role, &[(positions, &pages)]))).collect()
    }

    /// Draws under every kind of filter. Some tokens, and some recent ones, are the previous step's draws.
    pub(super) fn sampling_steps(&mut self, vocabulary: usize, count: usize, width: usize) -> Vec<Step> {
        // The ids that are banned and penalised.
        let few = vocabulary.min(300) as u32;
        let steps = (0..count).map(|index| {
            let mut step = self.step(Role::Decode, &[(0..width - index % width.min(3), &[0])]);
            let (cells, earlier) = ((index % 2 * WIDTH) as u32, ((index + 1) % 2 * WIDTH) as u32);
            step.banned.extend((1..few).step_by(2).filter(|_| index % 4 == 1));
            for row in 0..step.tokens.len() {
                let rng = &mut self.rng;
                let sampling = Sampling {
                    temperature: [0.0, 0.5, 0.8, 1.0, 3.0][rng.usize(..5)],
                    top_k: [0, 0, 1, 5, 40, 40, 190, 2000][rng.usize(..8)],
                    top_p: [1.0, 0.95, 0.5, 0.0][rng.usize(..4)],
                    min_p: [0.0, 0.05, 0.001][rng.usize(..3)],
                    repeat_penalty: [1.0, 2.5][rng.usize(..2)],
                };
                let first = step.recent.len();
                if sampling.repeat_penalty != 1.0 {
                    step.recent.extend((0..rng.usize(1..60)).map(|_| Token::Known(rng.u32(..few))));
                    step.recent.extend((index > 0).then_some(Token::Drawn(earlier)));
                }
                let (limit, noise) = (vocabulary.saturating_sub(9 * (row % 2)).max(1) as u32, rng.u32(..));
                let recent = first..step.recent.len();
                let extras = if index % 4 == 2 && limit > 270 {
                    self.extras(&mut step, limit, earlier)
                } else {
                    Extras::default()
                };
                step.draws.push(Draw { row, cell: cells + row as u32, sampling, limit, noise, recent, extras });
            }
            step
        });
        steps.collect()
    }

    /// Tweaks, a mask and scores for a draw. `earlier` is a cell that has been drawn into.
    fn extras(&mut self, step: &mut Step, limit: u32, earlier: u32) -> Extras {
        let rng = &mut self.rng;
        let starts = (step.tweaks.len(), step.recent.len(), step.masks.len());
        let tweak = |id| Tweak { id, count: rng.u32(..4), bias: 20.0 * rng.f32() - 10.0 };
        step.tweaks.extend((0..limit.min(900)).filter(|id| id % 7 < 5).map(tweak));
        step.recent.extend([Token::Drawn(earlier); 2]);
        // No mask, a wide one, and one that leaves only a few tokens.
        match rng.u8(..3) {
            0 => {}
            1 => step.masks.extend((0..limit.div_ceil(32)).map(|_| rng.u32(..))),
            _ => step.masks.extend((0..limit.div_ceil(32)).map(|word| if word == 8 { 0xf1 } else { 0 })),
        }
        Extras {
            tweaks: starts.0..step.tweaks.len(),
            uncounted: starts.1..step.recent.len(),
            frequency: 0.7,
            presence: 1.5,
            mask: starts.2..step.masks.len(),
            given: (rng.u8(..4) == 0).then_some(256),
            top: Some(rng.u32(..=MAX_TOP as u32)),
        }
    }
}
