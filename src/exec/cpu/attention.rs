//! Attention over paged keys and values, a page at a time, with an online softmax.
//!
//! A page keeps its keys transposed, so that a lane is a key for the scores, and an element for the values. Queries
//! that share a KV head go through a page together, but each one's arithmetic depends only on its own position.

use std::ops::Range;

use super::cache::widen;
use super::math::soft_cap;
use super::memory::Divided;
use super::pool::Pool;
use super::product::{add_outer, prefetch};
use super::registers::Rows;
use super::rope::{pages, place};
use crate::graph::{Attention, Heads};
use crate::plan::host::{SPLITS, TASK_QUERIES};
use crate::simd::{Floats, Level, MAX_LANES, Simd, kernel, with_simd};
use crate::step::{PAGE, Role, Run, Step};

/// The fewest pages in a split.
const SPLIT_PAGES: usize = 2;

/// One layer's attention.
pub(super) struct Layer<'a> {
    pub level: Level,
    pub heads: Heads,
    pub op: &'a Attention,
    pub sinks: Option<&'a [f32]>,
    pub qkv: Rows<'a>,
    /// The bytes of the layer's pool.
    pub cache: &'a [u8],
}

impl Layer<'_> {
    pub(super) fn run(&self, pool: &mut Pool, step: &Step, splits: &mut [f32], out: &mut [f32]) {
        let width = self.heads.heads * self.heads.size;
        match step.role {
            Role::Prefill => step.runs.iter().for_each(|run| self.prefill(pool, step, run, out)),
            Role::Decode => {
                out.chunks_exact_mut(width)
                    .enumerate()
                    .for_each(|(token, out)| self.decode(pool, step, token, splits, out));
            }
        }
    }

    fn group(&self) -> usize {
        self.heads.heads / self.heads.kv_heads
    }

    /// The positions of the keys that a token of `run` sees. Neither end is lower for a later token.
    #[inline(always)]
    fn visible(&self, run: &Run, token: usize) -> Range<usize> {
        if !self.op.causal {
            return 0..run.position + run.tokens.len();
        }
        let end = run.position + token - run.tokens.start + 1;
        self.heads.window.map_or(0, |window| end.saturating_sub(window))..end
    }

    fn prefill(&self, pool: &mut Pool, step: &Step, run: &Run, out: &mut [f32]) {
        let Heads { heads, kv_heads, size, .. } = self.heads;
        let (queries, out) = (run.tokens.len() * self.group(), Divided::new(out));
        let blocks = queries.div_ceil(TASK_QUERIES);
        pool.run(kv_heads * blocks, |task, workspace| {
            // The longest tasks come first.
            let first = (blocks - 1 - task % blocks) * TASK_QUERIES;
            let queries = first..queries.min(first + TASK_QUERIES);
            let keys = |query: usize| self.visible(run, run.tokens.start + query / self.group());
            let span = keys(first).start / PAGE..keys(queries.end - 1).end.div_ceil(PAGE);
            let task = Task { layer: self, kv_head: task / blocks, run, token: run.tokens.start, queries };
            let (wide, states) = workspace.split_at_mut(self.heads.page_floats());
            task.attend(&pages(step, run, self.heads)[span.clone()], span.start * PAGE, states, wide);
            with_simd!(self.level, simd => {
                for (query, state) in task.queries.clone().zip(states.chunks_exact(self.heads.state_floats())) {
                    let (token, head) = task.locate(query);
                    // SAFETY: one task has this head of this token.
                    let out = unsafe { out.part((token * heads + head) * size, size) };
                    self.finish(simd, head, [state].into_iter(), out);
                }
            });
        });
    }

    /// The keys are split by their number alone, so that one token can keep many threads busy.
    fn decode(&self, pool: &mut Pool, step: &Step, token: usize, splits: &mut [f32], out: &mut [f32]) {
        let run = place(step, token).1;
        let keys = self.visible(run, token);
        let (skipped, pages) =
            (keys.start / PAGE, &pages(step, run, self.heads)[keys.start / PAGE..keys.end.div_ceil(PAGE)]);
        let length = pages.len().div_ceil(SPLITS).max(SPLIT_PAGES);
        let (count, group, state) = (pages.len().div_ceil(length), self.group(), self.heads.state_floats());
        let splits = &mut splits[..self.heads.heads * count * state];
        pool.run_on(splits, group * state, |task, states, wide| {
            let first = task % count * length;
            let task = Task { layer: self, kv_head: task / count, run, token, queries: 0..group };
            task.attend(&pages[first..pages.len().min(first + length)], (skipped + first) * PAGE, states, wide);
        });
        with_simd!(self.level, simd => for (head, out) in out.chunks_exact_mut(self.heads.size).enumerate() {
            let first = head / group * count * group + head % group;
            let states = (0..count).map(|split| &splits[(first + split * group) * state..][..state]);
            self.finish(simd, head, states, out);
        });
    }

    /// Joins the states of one query.
    #[inline(always)]
    fn finish<'a, S: Simd>(
        &self,
        simd: S,
        head: usize,
        states: impl Iterator<Item = &'a [f32]> + Clone,
        out: &mut [f32],
    ) {
        let (weights, top) = (self.heads.padded_size(), self.heads.padded_size() + MAX_LANES);
        let sink = self.sinks.map_or(f32::NEG_INFINITY, |sinks| sinks[head]);
        let largest = states.clone().fold(sink, |largest, state| largest.max(state[top]));
        let mut total = (sink - largest).exp();
        out.fill(0.0);
        for state in states {
            let factor = (state[top] - largest).exp();
            total += factor * Floats::load(simd, &state[weights..]).sum();
            for (out, value) in out.iter_mut().zip(state) {
                *out += factor * value;
            }
        }
        for out in out {
            *out *= total.recip();
        }
    }
}

/// Some of the queries that read one KV head, numbered by token and then by head.
struct Task<'a> {
    layer: &'a Layer<'a>,
    kv_head: usize,
    run: &'a Run,
    /// The token of query 0.
    token: usize,
    queries: Range<usize>,
}

impl Task<'_> {
    /// A query's token and head.
    fn locate(&self, query: usize) -> (usize, usize) {
        let group = self.layer.group();
        (self.token + query / group, self.kv_head * group + query % group)
    }

    /// Leaves in `states` each query's softmax over `pages`, the first of which starts at position `start`.
    /// `wide` is room for a quantized page as floats.
    fn attend(&self, pages: &[u32], start: usize, states: &mut [f32], wide: &mut [f32]) {
        let Layer { level, heads, cache, .. } = *self.layer;
        let (state, page_bytes) = (heads.state_floats(), heads.page_parts()[2]);
        let states = &mut states[..self.queries.len() * state];
        states.fill(0.0);
        states.chunks_exact_mut(state).for_each(|state| state[heads.padded_size() + MAX_LANES] = f32::NEG_INFINITY);
        let bytes = |page: &u32| &cache[(*page as usize * heads.kv_heads + self.kv_head) * page_bytes..][..page_bytes];
        for (index, page) in pages.iter().enumerate() {
            let (mut query, start) = (self.queries.start, start + index * PAGE);
            let (own, next) = (bytes(page), bytes(pages.get(index + 1).unwrap_or(page)).as_ptr());
            if heads.is_quantized() {
                with_simd!(level, simd => widen(simd, heads, own, next, wide));
            }
            while query < self.queries.end {
                // Only the first queries through a page ask for the next.
                let next = if query == self.queries.start { next } else { own.as_ptr() };
                let page = Page { bytes: own, wide: heads.is_quantized().then_some(&*wide), next, start };
                let states = &mut states[(query - self.queries.start) * state..];
                query += with_simd!(level, simd => match self.queries.end - query {
                    1 => kernel!(simd, self.block::<_, 1>(simd, query, page, states)),
                    2 => kernel!(simd, self.block::<_, 2>(simd, query, page, states)),
                    3 => kernel!(simd, self.block::<_, 3>(simd, query, page, states)),
                    4 | 5 | 7 | 8 => kernel!(simd, self.block::<_, 4>(simd, query, page, states)),
                    _ => kernel!(simd, self.block::<_, 6>(simd, query, page, states)),
                });
            }
        }
    }

    /// Takes `T` queries through one page, and returns `T`.
    #[inline(always)]
    fn block<S: Simd, const T: usize>(&self, simd: S, first: usize, page: Page, states: &mut [f32]) -> usize {
        if const { S::ROOMY } {
            self.block_of::<S, 4, T>(simd, first, page, states);
        } else {
            self.block_of::<S, 2, T>(simd, first, page, states);
        }
        T
    }

    #[inline(always)]
    fn block_of<S: Simd, const R: usize, const T: usize>(&self, simd: S, first: usize, page: Page, states: &mut [f32]) {
        let Layer { heads, op, qkv, .. } = *self.layer;
        let (size, state) = (heads.size, heads.state_floats());
        // Each query sees the page's keys from `hidden` up to `seen`.
        let (mut queries, mut hidden, mut seen) = ([&qkv.values[..size]; T], [0; T], [0; T]);
        for t in 0..T {
            let (token, head) = self.locate(first + t);
            queries[t] = &qkv.row(token)[head * size..][..size];
            let keys = self.layer.visible(self.run, token);
            [hidden[t], seen[t]] = [keys.start, keys.end].map(|key| key.saturating_sub(page.start).min(PAGE));
        }

        let mut scores = [[0.0; PAGE]; T];
        for key in (0..seen[T - 1]).step_by(R * S::LANES) {
            let mut sums = [[Floats::splat(simd, 0.0); R]; T];
            add_outer(
                simd,
                0..size,
                #[inline(always)]
                |i| page.load(simd, i * PAGE + key),
                &queries,
                &mut sums,
            );
            for t in 0..T {
                for r in 0..R {
                    (sums[t][r] * op.scale).store(&mut scores[t][key + r * S::LANES..]);
                }
            }
        }
        for t in 0..T {
            if let Some(cap) = op.cap {
                soft_cap(simd, cap, &mut scores[t]);
            }
            if seen[t] > hidden[t] {
                weigh(simd, &mut scores[t], hidden[t]..seen[t], &mut states[t * state..][..state]);
            } else {
                scores[t] = [0.0; PAGE];
            }
        }

        let values = Values { page, heads };
        values.add::<S, R, T>(simd, 0..seen[0], &scores, states);
        for t in 1..T {
            if seen[t] > seen[0] {
                values.add_alone::<S, R>(simd, seen[0]..seen[t], &scores[t], &mut states[t * state..]);
            }
        }
    }
}

/// One KV head's part of a page.
#[derive(Clone, Copy)]
struct Page<'a> {
    bytes: &'a [u8],
    /// Its elements, if those bytes are not f16.
    wide: Option<&'a [f32]>,
    /// The page to ask memory for, line by line, while this one is read.
    next: *const u8,
    /// The position of its first cell.
    start: usize,
}

impl Page<'_> {
    /// `R` vectors from the element at `at`.
    #[inline(always)]
    fn load<S: Simd, const R: usize>(self, simd: S, at: usize) -> [Floats<S>; R] {
        let mut vectors = [Floats::splat(simd, 0.0); R];
        if let Some(wide) = self.wide {
            for (vector, floats) in vectors.iter_mut().zip(wide[at..][..R * S::LANES].chunks_exact(S::LANES)) {
                *vector = Floats::load(simd, floats);
            }
            return vectors;
        }
        let bytes = &self.bytes[2 * at..][..2 * R * S::LANES];
        prefetch(simd, self.next.wrapping_add(2 * at), bytes.len());
        for (vector, bytes) in vectors.iter_mut().zip(bytes.chunks_exact(2 * S::LANES)) {
            *vector = Floats::load_halves(simd, bytes);
        }
        vectors
    }
}

/// Turns a query's `seen` scores into weights, and rescales its state if one of them is the largest so far.
/// The other scores, which came from masked or unused cells, are overwritten before anything looks at them.
#[inline(always)]
fn weigh<S: Simd>(simd: S, scores: &mut [f32; PAGE], seen: Range<usize>, state: &mut [f32]) {
    if seen.len() < PAGE {
        scores[..seen.start].fill(f32::NEG_INFINITY);
        scores[seen.end..].fill(f32::NEG_INFINITY);
    }
    let (sums, top) = state.split_at_mut(state.len() - MAX_LANES);
    let mut largest = Floats::splat(simd, top[0]);
    for scores in scores.chunks_exact(S::LANES) {
        largest = largest.max(Floats::load(simd, scores));
    }
    let largest = largest.largest();
    let factor = Floats::splat(simd, top[0] - largest).exp();
    top[0] = largest;
    for sums in sums.chunks_exact_mut(S::LANES) {
        (Floats::load(simd, sums) * factor).store(sums);
    }
    let totals = sums.last_chunk_mut::<MAX_LANES>().expect("a state ends in its weights");
    let mut total = Floats::load(simd, totals);
    for scores in scores.chunks_exact_mut(S::LANES) {
        let weights = (Floats::load(simd, scores) - largest).exp();
        weights.store(scores);
        total = total + weights;
    }
    total.store(totals);
}

/// The values of a page.
#[derive(Clone, Copy)]
struct Values<'a> {
    page: Page<'a>,
    heads: Heads,
}

impl Values<'_> {
    /// For the keys that earlier queries must not touch, even with a weight of zero.
    fn add_alone<S: Simd, const R: usize>(self, simd: S, keys: Range<usize>, weights: &[f32; PAGE], state: &mut [f32]) {
        kernel!(simd, self.add::<S, R, 1>(simd, keys, std::array::from_ref(weights), state));
    }

    /// Adds the weighted values of `keys` to `T` states.
    #[inline(always)]
    fn add<S: Simd, const R: usize, const T: usize>(
        self,
        simd: S,
        keys: Range<usize>,
        weights: &[[f32; PAGE]; T],
        states: &mut [f32],
    ) {
        let wide = self.heads.size / (R * S::LANES) * (R * S::LANES);
        for element in (0..wide).step_by(R * S::LANES) {
            self.add_elements::<S, R, T>(simd, element, keys.clone(), weights, states);
        }
        for element in (wide..self.heads.size).step_by(S::LANES) {
            self.add_elements::<S, 1, T>(simd, element, keys.clone(), weights, states);
        }
    }

    #[inline(always)]
    fn add_elements<S: Simd, const R: usize, const T: usize>(
        self,
        simd: S,
        element: usize,
        keys: Range<usize>,
        weights: &[[f32; PAGE]; T],
        states: &mut [f32],
    ) {
        let (first, stride, state) =
            (self.heads.size * PAGE + element, self.heads.padded_size(), self.heads.state_floats());
        let mut sums = [[Floats::splat(simd, 0.0); R]; T];
        for t in 0..T {
            let state = &states[t * state + element..][..R * S::LANES];
            for r in 0..R {
                sums[t][r] = Floats::load(simd, &state[r * S::LANES..]);
            }
        }
        add_outer(
            simd,
            keys,
            #[inline(always)]
            |key| self.page.load(simd, first + key * stride),
            weights,
            &mut sums,
        );
        for t in 0..T {
            let state = &mut states[t * state + element..][..R * S::LANES];
            for r in 0..R {
                sums[t][r].store(&mut state[r * S::LANES..]);
            }
        }
    }
}
