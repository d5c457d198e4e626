//! Whether a device can still be trusted.

use std::sync::{Arc, OnceLock};

use crate::error::{Error, Result};

#[derive(Clone)]
pub(super) struct Health {
    name: String,
    /// The first thing that went wrong. wgpu would panic for want of a handler.
    pub failure: Arc<OnceLock<Failure>>,
}

#[derive(Debug)]
pub(crate) struct Failure {
    pub cause: String,
    /// Whether a lack of memory can explain it. Drivers also show that by losing the device, or by dropping work.
    pub may_be_memory: bool,
}

impl Health {
    pub(super) fn new(name: &str) -> Self {
        Self { name: name.into(), failure: Arc::default() }
    }

    /// Records a failure, after which the device is not trusted again, and returns the first that there was.
    pub(super) fn record(&self, failure: Failure) -> Error {
        Error::Device(format!(
            "{} failed: {}\n  close other programs that use it, or try a lower --memory, --portable or --device cpu",
            self.name,
            self.failure.get_or_init(|| failure).cause.trim_end()
        ))
    }

    /// The same, for a failure that a lack of memory can explain.
    pub(super) fn error(&self, cause: impl std::fmt::Display) -> Error {
        self.record(Failure { cause: cause.to_string(), may_be_memory: true })
    }

    /// An error if anything has gone wrong so far.
    pub(super) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(self.error(&failure.cause)))
    }
}
