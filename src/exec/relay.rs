//! Runs a model that is shared out among GPUs and the host, by passing each step from one to the next.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{cpu, gpu};
use crate::error::{Error, Result};
use crate::graph::ValueId;
use crate::plan::program::Stage;
use crate::plan::split::{Site, Split, Tour};
use crate::step::{CELLS, IN_FLIGHT, Role, Step, Token};
use crate::weights::Kept;

/// A step on its way.
struct Trip {
    step: Step,
    /// Its next leg; the one before is running on a GPU, if `is_waiting`.
    next: usize,
    is_waiting: bool,
}

pub(crate) struct Relay {
    pub(super) gpus: Vec<gpu::Executor>,
    /// Besides running its own ops, it holds every value that passes between devices.
    pub(super) host: cpu::Executor,
    kept: Arc<Kept>,
    split: Split,
    /// Oldest first.
    trips: VecDeque<Trip>,
    /// As the last step left them.
    cells: [u32; CELLS],
    /// Whether a step broke off on its way, which leaves the devices out of step.
    is_broken: bool,
}

impl Split {
    fn tour_of(&self, step: &Step) -> (&Tour, Stage) {
        match &self.streamed {
            Some(tour) if step.role == Role::Prefill && step.tokens.len() >= self.threshold => (tour, Stage::Streamed),
            _ => (&self.resident, Stage::Body(step.role)),
        }
    }
}

impl Relay {
    pub(super) fn new(gpus: Vec<gpu::Executor>, host: cpu::Executor, kept: Arc<Kept>, split: Split) -> Self {
        Self { gpus, host, kept, split, trips: VecDeque::new(), cells: [0; CELLS], is_broken: false }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.is_broken || self.gpus.iter().any(gpu::Executor::has_failed)
    }

    /// The GPU that has the head, unless the host does.
    pub(super) fn head(&self) -> Option<usize> {
        if let Site::Gpu(index) = self.split.resident.head() { Some(index) } else { None }
    }

    /// The batches of a long prompt keep all the GPUs busy at once, where the split allows it.
    pub(super) fn depth(&self) -> usize {
        let is_decoding = self.trips.back().is_some_and(|trip| !trip.step.draws.is_empty());
        let is_a_line = self.split.streamed.is_none() && self.split.resident.is_a_line();
        if is_a_line && !is_decoding { self.gpus.len().min(IN_FLIGHT) } else { 1 }
    }

    pub(super) fn pending(&self) -> usize {
        self.trips.len()
    }

    /// The work happens in [`Self::collect`].
    pub(super) fn submit(&mut self, step: &Step) {
        // Without tokens, a step draws from the rows of the one before, which only the head has.
        let next = if step.tokens.is_empty() { self.split.resident.legs.len() - 1 } else { 0 };
        self.trips.push_back(Trip { step: step.clone(), next, is_waiting: false });
    }

    /// Takes the oldest step to its end, and younger ones as far as they can follow.
    pub(super) async fn collect(&mut self) -> Result<[u32; CELLS]> {
        // The mark stays if this future is dropped half-way.
        let was_broken = std::mem::replace(&mut self.is_broken, true);
        let outcome = if was_broken { Err(super::lost()) } else { self.finish_oldest().await };
        self.is_broken = !matches!(outcome, Ok(()) | Err(Error::NonFinite));
        self.trips.pop_front();
        outcome.map(|()| self.cells)
    }

    async fn finish_oldest(&mut self) -> Result<()> {
        let Some(Trip { step, .. }) = self.trips.front_mut() else { return Ok(()) };
        for token in step.tokens.iter_mut().chain(&mut step.recent) {
            if let Token::Drawn(cell) = *token {
                *token = Token::Known(self.cells[cell as usize]);
            }
        }
        loop {
            for index in 1..self.trips.len() {
                if self.may_follow(index) {
                    self.advance(index).await?;
                }
            }
            self.advance(0).await?;
            if !self.trips[0].is_waiting {
                return Ok(());
            }
        }
    }

    /// Whether a step has all its tokens, and the one before it has left the next GPU on its way.
    fn may_follow(&self, index: usize) -> bool {
        let (Trip { step, next, .. }, legs) = (&self.trips[index], &self.split.resident.legs);
        let gpu_leg = (*next..legs.len()).find(|&leg| legs[leg].site != Site::Host);
        gpu_leg.is_some_and(|leg| leg + 1 < self.trips[index - 1].next)
            && step.tokens.iter().chain(&step.recent).all(|token| matches!(token, Token::Known(_)))
    }

    /// Waits for a step's GPU, runs whatever the host has to do next, and starts the GPU that follows.
    async fn advance(&mut self, index: usize) -> Result<()> {
        let Self { gpus, host, kept, split, trips, cells, .. } = self;
        let trip = &mut trips[index];
        let ((tour, stage), tokens) = (split.tour_of(&trip.step), trip.step.tokens.len());
        let sized = |host: &cpu::Executor, value: ValueId| (value, 4 * host.value(value, tokens).len() as u64);
        let has_head = |ops: &std::ops::Range<usize>| ops.end == tour.sites.len();

        if std::mem::take(&mut trip.is_waiting) {
            let leg = &tour.legs[trip.next - 1];
            let Site::Gpu(gpu) = leg.site else { unreachable!("only GPUs are waited for") };
            let drawn = gpus[gpu].collect().await?;
            *cells = if has_head(&leg.ops) { drawn } else { *cells };
            let receive = |value, start, part: &[f32]| {
                host.value_mut(value, tokens)[start..][..part.len()].copy_from_slice(part);
            };
            gpus[gpu].give(receive).await?;
        }
        while let Some(leg) = tour.legs.get(trip.next).filter(|_| !trip.is_waiting) {
            trip.next += 1;
            let Site::Gpu(gpu) = leg.site else {
                host.run_ops(&trip.step, leg.ops.clone())?;
                *cells = if has_head(&leg.ops) { host.cells() } else { *cells };
                continue;
            };
            for &value in &leg.takes {
                gpus[gpu].take(value, host.value(value, tokens)).await?;
            }
            gpus[gpu].will_give(leg.gives.iter().map(|&value| sized(host, value)));
            let workers = &mut |tasks, work: gpu::Task| host.in_parallel(tasks, work);
            let part = gpu::Part { stage, ops: leg.ops.clone(), has_head: has_head(&leg.ops) };
            gpus[gpu].submit_part(&trip.step, part, kept, workers).await?;
            trip.is_waiting = true;
        }
        Ok(())
    }
}
