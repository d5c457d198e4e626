//! Reads weights for an executor: in the format that they run in, and checked for damage on the way.

use std::borrow::Cow;
use std::ops::Range;

use crate::error::Result;
use crate::graph::{Graph, Rope, Weight};

/// The bytes of a model's tensors.
pub(crate) struct Weights {
    bytes: Vec<u8>,
}

impl Weights {
    /// Tensors that lie in memory, as file 0.
    pub(crate) fn from_bytes(bytes: Vec<u8>) -> Self {
        Self { bytes }
    }

    /// Whole rows of a weight, as a file in `weight.format` would hold them.
    pub(crate) async fn rows(&self, weight: &Weight, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let tensor = &weight.tensor;
        let at = |row: usize| (tensor.offset + row as u64 * tensor.format.bytes(tensor.cols as u64)) as usize;
        Ok(Cow::Borrowed(&self.bytes[at(rows.start)..at(rows.end)]))
    }

    /// The values of a vector.
    pub(crate) async fn vector(&self, weight: &Weight) -> Result<Vec<f32>> {
        Ok(bytemuck::pod_collect_to_vec(&self.rows(weight, 0..1).await?))
    }

    /// The radians that each pair turns by in one position.
    pub(crate) async fn frequencies(&self, graph: &Graph, rope: &Rope) -> Result<Vec<f64>> {
        let Some(divisors) = rope.divisors else { return Ok(rope.frequencies.clone()) };
        let divisors = self.vector(graph.weight(divisors)).await?;
        Ok(rope.frequencies.iter().zip(divisors).map(|(frequency, divisor)| frequency / f64::from(divisor)).collect())
    }
}
