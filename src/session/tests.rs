//! The scheduler against an executor that only remembers which token lies in which cell of which page.

use std::collections::{HashMap, VecDeque};

use super::*;
use crate::step::IN_FLIGHT;

/// The "model": the next token is a hash of all before it.
fn successor(tokens: impl Iterator<Item = u32>) -> u32 {
    tokens.fold(1, |hash, token| mix(hash ^ token)) % 1000
}

fn execute(step: &Step, sizes: Sizes, pool: &mut [u32], cells: &mut [u32; CELLS]) {
    assert!(step.tokens.len() <= if step.role == Role::Decode { sizes.width } else { sizes.batch });
    assert!(step.draws.len() <= sizes.width && step.pages.len() <= sizes.pages);
    let before = *cells;
    for run in &step.runs {
        let place = |position: usize| step.pages[run.pages.clone()][position / PAGE] as usize * PAGE + position % PAGE;
        for (row, position) in run.tokens.clone().zip(run.position..) {
            pool[place(position)] = match step.tokens[row] {
                Token::Known(id) => id,
                Token::Drawn(cell) => before[cell as usize],
            };
            for draw in step.draws.iter().filter(|draw| draw.row == row) {
                cells[draw.cell as usize] = successor((0..=position).map(|position| pool[place(position)]));
            }
        }
    }
}

#[test]
fn every_request_gets_its_own_reply_whatever_the_crowding() {
    for seed in 0..150 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (context, parallel, batch): (usize, usize, usize) = (rng.usize(2..400), rng.usize(1..12), rng.usize(1..90));
        let pages = context.div_ceil(PAGE) + parallel - 1;
        let sizes = Sizes { context, batch, parallel, width: parallel.min(8).min(batch), pages, threads: 1 };
        let mut scheduler = Scheduler::new(sizes, 1000);
        let (mut pool, mut cells) = (vec![u32::MAX; pages * PAGE], [0; CELLS]);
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
                execute(&step, sizes, &mut pool, &mut cells);
                in_flight.push_back((shares.clone(), cells));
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
