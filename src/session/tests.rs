//! The scheduler against an executor that only remembers which token lies in which cell of which page.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use super::*;
use crate::step::IN_FLIGHT;

/// The "model": the next token is a hash of all before it.
fn successor(tokens: impl Iterator<Item = u32>) -> u32 {
    tokens.fold(1, |hash, token| mix(hash ^ token)) % 1000
}

/// The device: each layer's pool of tokens, and each slot's hash of the tokens so far.
struct Device {
    pool: Vec<u32>,
    window_pool: Vec<u32>,
    states: Vec<u32>,
    cells: [u32; CELLS],
}

impl Device {
    fn execute(&mut self, step: &Step, sizes: Sizes) {
        assert!(step.tokens.len() <= if step.role == Role::Decode { sizes.width } else { sizes.batch });
        assert!(!step.tokens.is_empty() && step.draws.len() <= sizes.width);
        assert!(step.pages.len() <= sizes.pages * if sizes.seat_pages > 0 { 2 } else { 1 });
        let before = self.cells;
        for run in &step.runs {
            let place =
                |list: &Range<usize>, at: usize| step.pages[list.clone()][at / PAGE] as usize * PAGE + at % PAGE;
            let rows = || run.tokens.clone().zip(run.position..);
            for (row, position) in rows() {
                let token = match step.tokens[row] {
                    Token::Known(id) => id,
                    Token::Drawn(cell) => before[cell as usize],
                };
                self.pool[place(&run.pages, position)] = token;
                self.window_pool[place(&run.window_pages, position)] = token;
            }
            let mut state = if run.position == 0 { 1 } else { self.states[run.slots.source as usize] };
            for (row, position) in rows() {
                let token = |at: usize| self.pool[place(&run.pages, at)];
                let oldest = (position + 1).saturating_sub(sizes.window);
                assert!((oldest..=position).all(|at| self.window_pool[place(&run.window_pages, at)] == token(at)));
                state = mix(state ^ token(position));
                for draw in step.draws.iter().filter(|draw| draw.row == row) {
                    self.cells[draw.cell as usize] = successor((0..=position).map(token));
                    assert!(!sizes.recurrent || state % 1000 == self.cells[draw.cell as usize]);
                }
            }
            self.states[run.slots.destination as usize] = state;
        }
    }
}

#[test]
fn every_request_gets_its_own_reply_whatever_the_crowding() {
    for seed in 0..150 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (context, parallel, batch): (usize, usize, usize) = (rng.usize(2..700), rng.usize(1..12), rng.usize(1..90));
        let pages = context.div_ceil(PAGE) + parallel - 1;
        let (window, recurrent) = if rng.bool() { (rng.usize(1..100), rng.bool()) } else { (0, rng.bool()) };
        let seat_pages = if window == 0 { 0 } else { Sizes::pages_for_window(window, batch) };
        let width = parallel.min(8).min(batch);
        let sizes = Sizes { context, batch, parallel, width, pages, window, seat_pages, recurrent, threads: 1 };
        let mut scheduler = Scheduler::new(sizes, 1000);
        let [pool, window_pool] = [pages, pages.max(seat_pages * parallel)].map(|pages| vec![u32::MAX; pages * PAGE]);
        let mut device = Device { pool, window_pool, states: vec![0; 2 * parallel], cells: [0; CELLS] };
        let (mut step, mut in_flight) = (Step::default(), VecDeque::new());
        // For each request, its tokens so far and the length at which it stops, which the scheduler does not know.
        let mut requests = HashMap::new();
        let mut submitted = 0;

        while submitted < 20 || !requests.is_empty() {
            if submitted < 20 && (requests.is_empty() || rng.u8(..8) == 0) {
                // Prompts often begin alike.
                let (length, fork) = (rng.usize(1..context), rng.usize(..context));
                let prompt: Vec<u32> =
                    (0..length).map(|at| if at < fork { at as u32 } else { rng.u32(..1000) }).collect();
                let end = rng.usize(length + 1..=context);
                scheduler.add(Sequence::new(RequestId(submitted), &prompt, end, Sampling::GREEDY, 0));
                requests.insert(RequestId(submitted), (prompt, end.min(rng.usize(length + 1..2 * context))));
                submitted += 1;
            }
            let mut shares = Vec::new();
            while in_flight.len() < IN_FLIGHT && scheduler.next(&mut step, &mut shares, |_, _| {}) {
                device.execute(&step, sizes);
                in_flight.push_back((shares.clone(), device.cells));
            }
            let (shares, cells) = in_flight.pop_front().expect("there is work while a request is open");
            for share in shares {
                let (Some((tokens, stop)), Some(cell)) = (requests.get_mut(&share.id), share.cell) else { continue };
                assert_eq!(
                    (share.fed, cells[cell as usize]),
                    (tokens.len(), successor(tokens.iter().copied())),
                    "seed {seed}"
                );
                scheduler.accept(share, cells[cell as usize]);
                tokens.push(cells[cell as usize]);
                if tokens.len() == *stop {
                    requests.remove(&share.id);
                    scheduler.remove(share.id);
                }
            }
        }
        assert_eq!(scheduler.pages.available(), pages, "seed {seed} leaked a page");
    }
}
