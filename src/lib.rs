//! LLM inference on any GPU, from one set of WGSL kernels, inside a memory plan.

mod error;
mod exec;
mod file;
mod graph;
mod model;
mod models;
mod plan;
mod quant;
mod simd;
mod step;
pub mod synthetic;
mod text;
mod weights;

pub use error::{Alternative, Bytes, Error, Result};
pub use model::Model;
pub use quant::Format;
pub use step::Sampling;
pub use text::{Encoding, Message, Prompt, Tokenizer};
