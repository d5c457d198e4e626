//! Executors: what runs a step.

pub(crate) mod cpu;
