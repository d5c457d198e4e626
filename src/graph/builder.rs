//! Builds a graph op by op. Callers have checked their tensors' shapes.

use super::{Activation, CacheId, Graph, Head, Heads, Matrix, Norm, Op, Rope, ValueId, Weight, WeightId};
use crate::file::Tensor;
use crate::quant::Format;

/// A graph under construction.
#[derive(Default)]
pub(crate) struct Builder {
    weights: Vec<Weight>,
    widths: Vec<usize>,
    caches: Vec<Heads>,
    ops: Vec<Op>,
}

impl Builder {
    /// Adds a matrix, which runs in the format that it is stored in.
    pub(crate) fn matrix(&mut self, tensor: Tensor) -> WeightId {
        self.weights.push(Weight { format: tensor.format, tensor });
        WeightId(self.weights.len() - 1)
    }

    /// Adds a vector, which runs as F32.
    pub(crate) fn vector(&mut self, tensor: Tensor) -> WeightId {
        self.weights.push(Weight { format: Format::F32, tensor });
        WeightId(self.weights.len() - 1)
    }

    pub(crate) fn embed(&mut self, table: WeightId) -> ValueId {
        let output = self.value(self.weights[table.0].tensor.cols);
        self.ops.push(Op::Embed { table, output });
        output
    }

    pub(crate) fn linear(&mut self, input: ValueId, norm: Option<Norm>, matrices: &[Matrix]) -> ValueId {
        let output = self.value(matrices.iter().map(|matrix| self.rows(matrix)).sum());
        self.ops.push(Op::Linear { input, norm, matrices: matrices.to_vec(), residual: false, output });
        output
    }

    /// `residual += matrix · input`.
    pub(crate) fn add_linear(&mut self, residual: ValueId, input: ValueId, matrix: Matrix) {
        self.ops.push(Op::Linear { input, norm: None, matrices: vec![matrix], residual: true, output: residual });
    }

    pub(crate) fn gated_linear(
        &mut self,
        input: ValueId,
        norm: Option<Norm>,
        [gate, up]: [Matrix; 2],
        activation: Activation,
    ) -> ValueId {
        let output = self.value(self.rows(&gate));
        self.ops.push(Op::GatedLinear { input, norm, gate, up, activation, output });
        output
    }

    /// Rotates, stores and attends, with a cache of its own.
    pub(crate) fn attention(&mut self, qkv: ValueId, heads: Heads, rope: Rope, scale: f32) -> ValueId {
        let cache = CacheId(self.caches.len());
        self.caches.push(heads);
        let output = self.value(heads.heads * heads.size);
        self.ops.push(Op::RopeStore { qkv, rope, cache });
        self.ops.push(Op::Attention { qkv, cache, scale, output });
        output
    }

    pub(crate) fn finish(self, head: Head) -> Graph {
        let Self { weights, widths, caches, ops } = self;
        Graph { weights, widths, caches, ops, head }
    }

    fn rows(&self, matrix: &Matrix) -> usize {
        self.weights[matrix.weight.0].tensor.rows
    }

    fn value(&mut self, width: usize) -> ValueId {
        self.widths.push(width);
        ValueId(self.widths.len() - 1)
    }
}
