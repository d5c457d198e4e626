//! Tensors as a graph wants them, made of tensors as files store them. Nothing is copied until rows are read.

use std::ops::Range;
use std::sync::Arc;

use crate::file::{Region, Tensor};
use crate::quant::{Format, GROUP};

/// A matrix, and where its rows come from.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct View {
    /// That of the first stored tensor in it.
    pub name: String,
    pub format: Format,
    pub rows: usize,
    pub cols: usize,
    pub origin: Arc<Origin>,
    /// Whether a sound model may have nothing but zeros here, as in a bias.
    pub may_be_zero: bool,
    /// Whether it is so small, and decides so much, that quantizing leaves it alone.
    pub sensitive: bool,
}

/// How a view's rows are made.
#[derive(Debug, PartialEq)]
pub(crate) enum Origin {
    Stored(Tensor),
    /// The rows of views of one shape and format, one view after another.
    Stack(Vec<View>),
    Pick(View, Pick),
    /// Float matrices that lie one after another, each with its rows and columns swapped.
    Transposed(Tensor),
    /// MXFP4 as safetensors has it: 16 bytes of neighbouring pairs for each block, and apart from them its exponent.
    Mxfp4 {
        pairs: Region,
        exponents: Region,
    },
    /// All the values of a small view, mapped, as F32 in any shape. In a larger shape each is repeated.
    Values(View, Map),
}

/// Of every `period` rows, `count` from the `first`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Pick {
    pub period: usize,
    pub first: usize,
    pub count: usize,
}

impl Pick {
    /// Takes apart rows that come in groups, each with parts of these sizes.
    pub(crate) fn parts<const N: usize>(counts: [usize; N]) -> [Self; N] {
        let period = counts.iter().sum();
        std::array::from_fn(|at| Self { period, first: counts[..at].iter().sum(), count: counts[at] })
    }

    /// Where a picked row comes from.
    pub(crate) fn source(self, row: usize) -> usize {
        row / self.count * self.period + self.first + row % self.count
    }

    /// The rows from the first to the last that these come from.
    pub(crate) fn cover(self, rows: &Range<usize>) -> Range<usize> {
        self.source(rows.start)..self.source(rows.end - 1) + 1
    }
}

/// What becomes of each value of a vector.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Map {
    Same,
    /// For a norm whose weights are centred on zero.
    PlusOne,
    Times(f32),
    /// `-exp(x)`, for a decay that is stored as a logarithm.
    NegatedExp,
}

impl Map {
    pub(crate) fn apply(self, value: f32) -> f32 {
        match self {
            Self::Same => value,
            Self::PlusOne => value + 1.0,
            Self::Times(factor) => value * factor,
            Self::NegatedExp => -value.exp(),
        }
    }
}

impl From<Tensor> for View {
    fn from(tensor: Tensor) -> Self {
        Self::new(tensor.name.clone(), tensor.format, [tensor.rows, tensor.cols], Origin::Stored(tensor))
    }
}

impl View {
    fn new(name: String, format: Format, [rows, cols]: [usize; 2], origin: Origin) -> Self {
        Self { name, format, rows, cols, origin: Arc::new(origin), may_be_zero: false, sensitive: false }
    }

    /// There is at least one part.
    pub(crate) fn stack(parts: Vec<Self>) -> Self {
        let first = parts[0].clone();
        Self { rows: first.rows * parts.len(), origin: Arc::new(Origin::Stack(parts)), ..first }
    }

    /// The tensor holds `count` matrices.
    pub(crate) fn transposed(tensor: Tensor, count: usize) -> Self {
        let shape = [count * tensor.cols, tensor.rows / count];
        Self::new(tensor.name.clone(), tensor.format, shape, Origin::Transposed(tensor))
    }

    /// Both regions have the matrix's rows.
    pub(crate) fn mxfp4(pairs: Region, exponents: Region) -> Self {
        let shape = [exponents.rows, exponents.row_bytes as usize * GROUP];
        Self::new(pairs.name.clone(), Format::MXFP4, shape, Origin::Mxfp4 { pairs, exponents })
    }

    pub(crate) fn pick(&self, pick: Pick) -> Self {
        let rows = self.rows / pick.period * pick.count;
        Self { rows, origin: Arc::new(Origin::Pick(self.clone(), pick)), ..self.clone() }
    }

    /// All the values in one row.
    pub(crate) fn vector(self, map: Map) -> Self {
        if self.rows == 1 && map == Map::Same { self } else { self.values(1, map) }
    }

    /// All the values in one column, so that they can be picked as their matrix's rows are.
    pub(crate) fn column(self) -> Self {
        let rows = self.rows * self.cols;
        self.values(rows, Map::Same)
    }

    /// All the values in one row, each so many times over.
    pub(crate) fn repeated(self, times: usize) -> Self {
        let row = self.values(1, Map::Same);
        Self { cols: row.cols * times, ..row }
    }

    fn values(self, rows: usize, map: Map) -> Self {
        let (cols, origin) = (self.rows * self.cols / rows, Arc::new(Origin::Values(self.clone(), map)));
        Self { format: Format::F32, rows, cols, origin, ..self }
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.format.bytes(self.cols as u64) as usize
    }

    /// The stored bytes that it is made of.
    pub(crate) fn regions(&self) -> Vec<Region> {
        match &*self.origin {
            Origin::Stored(tensor) | Origin::Transposed(tensor) => vec![tensor.region()],
            Origin::Stack(parts) => parts.iter().flat_map(Self::regions).collect(),
            Origin::Pick(view, _) | Origin::Values(view, _) => view.regions(),
            Origin::Mxfp4 { pairs, exponents } => vec![pairs.clone(), exponents.clone()],
        }
    }
}
