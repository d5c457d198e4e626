//! The host's side of `wgsl/lib/step.wgsl` and `wgsl/lib/results.wgsl`. A test compares both sides field by field.

use bytemuck::{Pod, Zeroable};

use crate::step::{CELLS, MAX_BANNED, RECENT, Step, Token, WIDTH};

/// Marks a token as the index of a cell.
const DRAWN: u32 = 1 << 31;
/// Stands in a cell when the logits held NaN or infinity.
pub(crate) const NOT_FINITE: u32 = u32::MAX;

/// The share of an op that one dispatch covers.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Part {
    pub first: u32,
    pub count: u32,
    pub stride: u32,
    pub first_page: u32,
    pub pages: u32,
    pub first_key: u32,
    pub end_key: u32,
    pub resume: u32,
    pub first_expert: u32,
    pub experts: u32,
    pub input_at: u32,
    pub gate_at: u32,
    pub scalar: f32,
    pub scale: f32,
    pub cap: f32,
}

impl Part {
    pub(crate) fn over(range: &std::ops::Range<usize>) -> Self {
        Self { first: range.start as u32, count: range.len() as u32, ..Self::default() }
    }
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Draw {
    pub row: u32,
    pub cell: u32,
    pub limit: u32,
    pub noise: u32,
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub repeat_penalty: f32,
    pub recent_at: u32,
    pub recent_count: u32,
}

/// The fixed start of the batch; its words follow.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Batch {
    /// First, so that an upload can replace it alone.
    pub serial: u32,
    pub token_count: u32,
    pub draw_count: u32,
    pub runs_at: u32,
    pub banned_at: u32,
    pub banned_count: u32,
    pub draws: [Draw; WIDTH],
}

/// What is read back after a step.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Results {
    pub proof: u32,
    pub cells: [u32; CELLS],
}

/// Room for any step of at most `tokens` tokens, whose page lists have `pages` entries in all.
pub(crate) fn batch_bytes(tokens: usize, pages: usize) -> u64 {
    size_of::<Batch>() as u64 + 4 * (8 * tokens + pages + WIDTH * RECENT + MAX_BANNED) as u64
}

/// Replaces `out` with the step as kernels read it.
pub(crate) fn write_batch(step: &Step, serial: u32, out: &mut Vec<u32>) {
    let runs_at = 4 * step.tokens.len();
    let pages_at = runs_at + 4 * step.runs.len();
    let recent_at = pages_at + step.pages.len();
    let mut draws = [Draw::default(); WIDTH];
    for (out, draw) in draws.iter_mut().zip(&step.draws) {
        *out = Draw {
            row: draw.row as u32,
            cell: draw.cell,
            limit: draw.limit,
            noise: draw.noise,
            temperature: draw.sampling.temperature,
            top_k: draw.sampling.top_k,
            top_p: draw.sampling.top_p,
            min_p: draw.sampling.min_p,
            repeat_penalty: draw.sampling.repeat_penalty,
            recent_at: (recent_at + draw.recent.start) as u32,
            recent_count: draw.recent.len() as u32,
        };
    }
    let (token_count, draw_count) = (step.tokens.len() as u32, step.draws.len() as u32);
    out.clear();
    out.extend(bytemuck::cast_slice::<Batch, u32>(&[Batch {
        serial,
        token_count,
        draw_count,
        runs_at: runs_at as u32,
        banned_at: (recent_at + step.recent.len()) as u32,
        banned_count: step.banned.len() as u32,
        draws,
    }]));

    let word = |token: &Token| match *token {
        Token::Known(id) => id,
        Token::Drawn(cell) => DRAWN | cell,
    };
    for run in &step.runs {
        for (token, position) in step.tokens[run.tokens.clone()].iter().zip(run.position..) {
            let [pages, window_pages] = [&run.pages, &run.window_pages].map(|list| (pages_at + list.start) as u32);
            out.extend([word(token), position as u32, pages, window_pages]);
        }
    }
    out.extend(
        step.runs.iter().flat_map(|run| {
            [run.tokens.start as u32, run.tokens.len() as u32, run.slots.source, run.slots.destination]
        }),
    );
    out.extend(&step.pages);
    out.extend(step.recent.iter().map(word));
    out.extend(&step.banned);
}
