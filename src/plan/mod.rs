//! Memory plans: pure functions from a graph to the buffers that run it.

pub(crate) mod host;
