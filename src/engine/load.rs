//! Loads an engine, and loads it again after its device has failed.

use super::Engine;
use super::embed::Embedder;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::exec::Executor;
use crate::model::Model;
use crate::plan::Plan;
use crate::weights::Weights;

/// How far loading has come, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// The weights are coming from the hub.
    Download {
        /// Bytes so far.
        done: u64,
        /// Bytes in all.
        total: u64,
    },
    /// The weights are going to the device.
    Load {
        /// Bytes so far.
        done: u64,
        /// Bytes in all.
        total: u64,
    },
}

/// What an executor is loaded from.
pub(super) struct Origin {
    device: Device,
    pub plan: Plan,
    weights: Weights,
}

impl Origin {
    async fn load(&self, progress: impl FnMut(u64)) -> Result<Executor> {
        Executor::load(self.device.adapter.as_ref(), self.plan.clone(), &self.weights, progress).await
    }
}

impl Engine {
    /// Takes the plan's memory, and fills it with the model's weights, which are downloaded first if need be.
    pub async fn load(model: &Model, device: Device, plan: Plan, mut progress: impl FnMut(Progress)) -> Result<Self> {
        plan.report().require_fit()?;
        if plan.layout.is_some() != device.adapter.is_some() || !plan.graph.is_of(&model.graph()?) {
            return Err(Error::Invalid(
                "the plan is for another model or kind of device\n  make it from this model and `device.profile()`"
                    .into(),
            ));
        }
        let banned = model.banned_tokens()?;
        let weights = model.weights(|done, total| progress(Progress::Download { done, total })).await?;
        let embedder = Embedder::new(model, &plan.graph, &weights).await?;
        let total = plan.report().device.weights + plan.report().host.weights;
        let origin = Origin { device, plan, weights };
        let executor = origin.load(|done| progress(Progress::Load { done: done.min(total), total })).await?;
        progress(Progress::Load { done: total, total });
        Ok(Self::new(model, executor, origin, embedder, banned))
    }

    /// Lets go of a device that has failed, unless a request has yet to hear of that.
    pub(super) fn free_if_failed(&mut self) {
        if self.active.is_empty() && self.executor.has_failed() {
            self.executor = Executor::Lost;
            self.scheduler.reset();
            self.in_flight.clear();
        }
    }

    /// Loads the model again if its device was let go.
    pub(super) async fn revive(&mut self) -> Result<()> {
        if let Executor::Lost = self.executor {
            self.executor = Box::pin(self.origin.load(|_| {})).await?;
        }
        Ok(())
    }
}
