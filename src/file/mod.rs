//! Model files: byte sources, GGUF, safetensors and the hub.

mod metadata;

pub(crate) use metadata::{Metadata, Value};

use crate::quant::Format;

/// A tensor as a file stores it, seen as a matrix: `cols` is its innermost dimension.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Tensor {
    pub name: String,
    pub format: Format,
    pub rows: usize,
    pub cols: usize,
    /// Which of the model's files holds it.
    pub file: usize,
    /// Where its bytes start in that file.
    pub offset: u64,
}
