//! A plan's figures, for programs and for people.

use std::fmt;

use serde::Serialize;

use super::program::{Buffer, Purpose, total};
use crate::error::{Alternative, Bytes, Error, Result};
use crate::profile::Kind;

/// Bytes on the GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DeviceMemory {
    /// Weights, and the other constants of the model.
    pub weights: u64,
    /// The KV cache.
    pub cache: u64,
    /// Recurrent state.
    pub state: u64,
    /// Activations and logits. It grows with the batch, and never with the context.
    pub scratch: u64,
    /// What data passes through, to and from the host.
    pub staging: u64,
    /// Left to the driver, and not allocated.
    pub reserve: u64,
    /// The sum of the six fields above.
    pub total: u64,
    /// What the total must stay within, if that is known.
    pub budget: Option<u64>,
    /// The size of the largest buffer.
    pub largest_buffer: u64,
    /// The most of a buffer that a kernel sees at once.
    pub largest_binding: u64,
}

impl DeviceMemory {
    pub(super) fn of(buffers: &[Buffer], reserve: u64) -> Self {
        let bytes = |purposes: &[Purpose]| total(buffers, purposes);
        Self {
            weights: bytes(&[Purpose::Weights]),
            cache: bytes(&[Purpose::Cache]),
            state: bytes(&[Purpose::State]),
            scratch: bytes(&[Purpose::Scratch]),
            staging: bytes(&[Purpose::Upload, Purpose::Readback, Purpose::Exchange]),
            reserve,
            total: reserve + buffers.iter().map(|buffer| buffer.size).sum::<u64>(),
            largest_buffer: buffers.iter().map(|buffer| buffer.size).max().unwrap_or(0),
            ..Self::default()
        }
    }
}

/// Bytes in the host's memory, apart from the tokenizer and pages of the mapped file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct HostMemory {
    /// Weights that the CPU computes with.
    pub weights: u64,
    /// The KV cache.
    pub cache: u64,
    /// Recurrent state.
    pub state: u64,
    /// Working memory.
    pub scratch: u64,
    /// The sum of the four fields above.
    pub total: u64,
    /// What the total must stay within, if that is known.
    pub budget: Option<u64>,
}

/// What a [`Plan`](super::Plan) comes to. This is the JSON of `snugfit plan --json`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Whether the plan is within its budgets.
    pub fits: bool,
    /// The model's name.
    pub model: String,
    /// The device's name.
    pub device_name: String,
    /// The sort of device.
    pub device_kind: Kind,
    /// Tokens of context.
    pub context: usize,
    /// The most tokens in one step.
    pub batch: usize,
    /// Requests that run at once.
    pub parallel: usize,
    /// The precision of the KV cache: `f16`, `q8_0` or `q4_0`.
    pub kv: String,
    /// Memory on the GPU; zeros on the CPU.
    pub device: DeviceMemory,
    /// Memory on the host.
    pub host: HostMemory,
    /// What the planner decided that the user should know.
    pub notes: Vec<String>,
    /// Options that would fit, when this plan does not.
    pub alternatives: Vec<Alternative>,
}

impl Report {
    /// The total and the budget of the memory that decides whether the plan fits.
    fn need_and_have(&self) -> (u64, Option<u64>) {
        let host_is_short = self.host.budget.is_some_and(|budget| self.host.total > budget);
        if self.device_kind == Kind::Cpu || host_is_short {
            (self.host.total, self.host.budget)
        } else {
            (self.device.total, self.device.budget)
        }
    }

    /// [`Error::DoesNotFit`], unless the plan fits.
    pub fn require_fit(&self) -> Result<()> {
        match self.need_and_have() {
            (need, Some(have)) if !self.fits => {
                Err(Error::DoesNotFit { need, have, alternatives: self.alternatives.clone() })
            }
            _ => Ok(()),
        }
    }

    /// The plan in one line.
    pub fn summary(&self) -> String {
        let (need, have) = self.need_and_have();
        let have = have.map(|have| format!(" of {}", Bytes(have))).unwrap_or_default();
        format!("{} on {}: {}{have}, {} tokens of context", self.model, self.device_name, Bytes(need), self.context)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (device, host, on_gpu) = (&self.device, &self.host, self.device_kind != Kind::Cpu);
        let pick = |on_device: u64, on_host: u64| if on_gpu { on_device } else { on_host };
        writeln!(f, "{} on {} ({})\n", self.model, self.device_name, self.device_kind)?;
        let sharing = if self.parallel > 1 { format!(", shared by {} requests", self.parallel) } else { String::new() };
        let rows = [
            ("weights", pick(device.weights, host.weights), String::new()),
            ("KV cache", pick(device.cache, host.cache), format!("{} tokens at {}{sharing}", self.context, self.kv)),
            ("state", pick(device.state, host.state), "recurrent, with a checkpoint for each request".into()),
            ("scratch", pick(device.scratch, host.scratch), format!("steps of up to {} tokens", self.batch)),
            ("staging", device.staging, "copies to and from the host".into()),
            ("reserve", device.reserve, "left to the driver".into()),
        ];
        for (name, bytes, remark) in rows.iter().filter(|row| row.1 > 0) {
            writeln!(f, "{}", format!("  {name:<9}{:>11}   {remark}", Bytes(*bytes)).trim_end())?;
        }
        let (need, have) = self.need_and_have();
        let verdict = match have {
            None => "the free memory is not known".into(),
            Some(have) if self.fits => format!("fits in {}, with {} to spare", Bytes(have), Bytes(have - need)),
            Some(have) => format!("does not fit in {}: {} too much", Bytes(have), Bytes(need - have)),
        };
        write!(f, "  {:<9}{:>11}   {verdict}", "total", Bytes(need))?;
        if on_gpu {
            let (buffer, binding) = (Bytes(device.largest_buffer), Bytes(device.largest_binding));
            write!(f, "\n\nThe largest buffer is {buffer}, and the largest binding {binding}.")?;
        }
        for note in &self.notes {
            write!(f, "\nNote: {note}.")?;
        }
        if !self.alternatives.is_empty() {
            write!(f, "\n\nThese fit:")?;
        }
        self.alternatives.iter().try_for_each(|each| write!(f, "\n  {:<18}{}", each.options, each.effect))
    }
}
