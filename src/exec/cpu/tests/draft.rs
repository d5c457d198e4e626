//! Small graphs with random weights.

use fastrand::Rng;

use crate::file::Tensor;
use crate::graph::{Builder, Graph, Head, Matrix, Norm, ValueId, WeightId};
use crate::quant::{self, Format};

/// A graph under construction, with its tensors' bytes.
pub(super) struct Draft {
    pub builder: Builder,
    pub rng: Rng,
    bytes: Vec<u8>,
}

pub(super) struct Model {
    pub graph: Graph,
    pub bytes: Vec<u8>,
}

impl Draft {
    pub(super) fn new(seed: u64) -> Self {
        Self { builder: Builder::default(), rng: Rng::with_seed(seed), bytes: Vec::new() }
    }

    fn tensor(&mut self, format: Format, [rows, cols]: [usize; 2], fill: impl FnOnce(&mut Rng, &mut [u8])) -> Tensor {
        let offset = self.bytes.len();
        self.bytes.resize(offset + format.bytes((rows * cols) as u64) as usize, 0);
        fill(&mut self.rng, &mut self.bytes[offset..]);
        Tensor { name: format!("at {offset}"), format, rows, cols, file: 0, offset: offset as u64 }
    }

    pub(super) fn random(&mut self, format: Format, shape: [usize; 2], deviation: f32) -> WeightId {
        let tensor = self.tensor(format, shape, |rng, out| quant::randomize(format, deviation, rng, out));
        self.builder.matrix(tensor)
    }

    pub(super) fn table(&mut self, cols: usize, values: &[f32]) -> WeightId {
        let shape = [values.len() / cols, cols];
        let tensor = self.tensor(Format::F32, shape, |_, out| quant::encode(Format::F32, values, out));
        self.builder.matrix(tensor)
    }

    /// Values from 0.5 to 1.5.
    pub(super) fn vector(&mut self, len: usize) -> WeightId {
        self.between(len, 0.5, 1.5)
    }

    pub(super) fn between(&mut self, len: usize, low: f32, high: f32) -> WeightId {
        let values: Vec<f32> = (0..len).map(|_| low + self.rng.f32() * (high - low)).collect();
        let tensor = self.tensor(Format::F32, [1, len], |_, out| quant::encode(Format::F32, &values, out));
        self.builder.vector(tensor)
    }

    /// A value with a random row for each token.
    pub(super) fn input(&mut self, shape: [usize; 2], deviation: f32) -> ValueId {
        let table = self.random(Format::F32, shape, deviation);
        self.builder.embed(table)
    }

    pub(super) fn matrix(&mut self, format: Format, [rows, cols]: [usize; 2], bias: bool) -> Matrix {
        let weight = self.random(format, [rows, cols], (cols as f32).sqrt().recip());
        Matrix { bias: bias.then(|| self.vector(rows)), ..weight.into() }
    }

    pub(super) fn norm(&mut self, width: usize) -> Option<Norm> {
        Some(Norm { weight: self.vector(width), epsilon: 1e-5 })
    }

    /// Ends the graph with a head that keeps `value`, of `width` elements, alive.
    pub(super) fn finish(mut self, value: ValueId, width: usize) -> Model {
        let matrix = self.matrix(Format::F32, [3, width], false);
        self.finish_with(Head { input: value, norm: None, matrix, cap: None })
    }

    pub(super) fn finish_with(self, head: Head) -> Model {
        Model { graph: self.builder.finish(head), bytes: self.bytes }
    }
}
