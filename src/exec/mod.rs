//! Executors: what runs a step.

pub(crate) mod cpu;
pub(crate) mod gpu;

use std::ops::Range;

use crate::error::{Error, Result};
use crate::plan::Plan;
use crate::step::{CELLS, Scores, Step};
use crate::weights::Weights;

/// A loaded model on some device. Steps are submitted, and later collected in the same order.
pub(crate) enum Executor {
    Gpu(Box<gpu::Executor>),
    Cpu(Box<cpu::Executor>),
    /// Stands in for one whose device failed, until the engine loads another.
    Lost,
}

impl Executor {
    /// Loads on the adapter if the plan is for a GPU. `progress` hears of the bytes of weights done.
    pub(crate) async fn load(
        adapter: Option<&gpu::Adapter>,
        plan: Plan,
        weights: &Weights,
        mut progress: impl FnMut(u64),
    ) -> Result<Self> {
        let Plan { graph, profile, sizes, layout, .. } = plan;
        Ok(match adapter.zip(layout) {
            Some((adapter, layout)) => Self::Gpu(
                gpu::Executor::load(adapter, &profile, layout, (&graph, weights), &mut progress).await?.into(),
            ),
            None => Self::Cpu(cpu::Executor::load(&graph, weights, sizes.on_host(), &mut progress).await?.into()),
        })
    }

    /// Whether the device has gone wrong, and is not to be used again.
    pub(crate) fn has_failed(&self) -> bool {
        matches!(self, Self::Gpu(gpu) if gpu.has_failed())
    }

    /// Steps that can be submitted before the oldest must be collected.
    pub(crate) fn depth(&self) -> usize {
        match self {
            Self::Gpu(gpu) => gpu.depth(),
            _ => 1,
        }
    }

    /// Steps that the device may still be working on.
    pub(crate) fn pending(&self) -> usize {
        match self {
            Self::Gpu(gpu) => gpu.pending(),
            _ => 0,
        }
    }

    pub(crate) fn submit(&mut self, step: &Step) -> Result<()> {
        match self {
            Self::Gpu(gpu) => gpu.submit(step),
            Self::Cpu(cpu) => cpu.run(step),
            Self::Lost => Err(lost()),
        }
    }

    /// Waits for the oldest step, and returns the cells as it left them.
    pub(crate) async fn collect(&mut self) -> Result<[u32; CELLS]> {
        match self {
            Self::Gpu(gpu) => gpu.collect().await,
            Self::Cpu(cpu) => Ok(std::array::from_fn(|cell| cpu.drawn(cell as u32))),
            Self::Lost => Err(lost()),
        }
    }

    /// For each draw of the step that was collected last, its scores if it asked for them.
    pub(crate) fn scores(&self) -> &[Scores] {
        match self {
            Self::Gpu(gpu) => &gpu.scores,
            Self::Cpu(cpu) => &cpu.scores,
            Self::Lost => &[],
        }
    }

    /// Submits and collects a step, when no other is in flight.
    pub(crate) async fn run(&mut self, step: &Step) -> Result<[u32; CELLS]> {
        self.submit(step)?;
        self.collect().await
    }

    /// Appends some rows of the value that the head reads, from the last step, which has been collected.
    pub(crate) async fn hidden(&mut self, tokens: Range<usize>, out: &mut Vec<f32>) -> Result<()> {
        match self {
            Self::Gpu(gpu) => gpu.hidden(tokens, out).await,
            Self::Cpu(cpu) => {
                out.extend(cpu.hidden(tokens));
                Ok(())
            }
            Self::Lost => Err(lost()),
        }
    }

    /// The logits of at most [`WIDTH`](crate::step::WIDTH) rows of the last step, which has been collected.
    pub(crate) async fn logits(&mut self, rows: &[usize], out: &mut [f32]) -> Result<()> {
        match self {
            Self::Gpu(gpu) => gpu.logits(rows, out).await,
            Self::Cpu(cpu) => cpu.logits(rows, out),
            Self::Lost => Err(lost()),
        }
    }
}

fn lost() -> Error {
    Error::Device("the device failed\n  try again: the model is loaded anew for the next request".into())
}
