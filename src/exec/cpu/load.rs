//! Brings weights into the layout that the kernels read, and finds them there again.

use std::ops::Range;

use super::memory::Slab;
use super::pool::Pool;
use crate::error::Result;
use crate::graph::{Graph, Weight, WeightId};
use crate::plan::host::{self, STRIP};
use crate::quant::{self, Format, Tiling};
use crate::simd::Level;
use crate::weights::Weights;

/// About how many bytes one task reads.
const PIECE: usize = 1 << 20;

/// A matrix in tiles of one row a lane.
#[derive(Clone, Copy)]
pub(super) struct Tiles<'a> {
    pub format: Format,
    pub rows: usize,
    pub cols: usize,
    pub bytes: &'a [u8],
}

/// Every weight of a graph.
pub(super) struct Loaded {
    pub slab: Slab,
    tiling: Tiling,
}

/// Some rows of a weight, and their place.
struct Piece<'a> {
    weight: &'a Weight,
    /// `None` for a vector.
    tiling: Option<Tiling>,
    rows: Range<usize>,
    out: &'a mut [u8],
    outcome: Result<()>,
}

impl Piece<'_> {
    async fn fill(&mut self, weights: &Weights) {
        let (format, cols) = (self.weight.format, self.weight.tensor.cols);
        self.outcome = weights.rows(self.weight, self.rows.clone()).await.map(|bytes| {
            let Some(tiling) = self.tiling else { return self.out[..bytes.len()].copy_from_slice(&bytes) };
            let row_bytes = format.bytes(cols as u64) as usize;
            let tiles = self.out.chunks_exact_mut(tiling.tile_bytes(format, cols));
            for (rows, tile) in bytes.chunks(tiling.rows * row_bytes).zip(tiles) {
                rows.chunks_exact(row_bytes).enumerate().for_each(|(lane, row)| tiling.place(format, row, lane, tile));
            }
        });
        weights.release(self.weight, self.rows.clone());
    }

    fn file_bytes(&self) -> u64 {
        let tensor = &self.weight.tensor;
        tensor.format.bytes(self.rows.len() as u64 * tensor.cols as u64)
    }
}

impl Loaded {
    pub(super) fn new(level: Level, sizes: &[u64]) -> Result<Self> {
        Ok(Self { slab: Slab::new(sizes)?, tiling: Tiling { rows: level.lanes(), unit: 4 } })
    }

    /// Reads all the weights. `progress` is told how many of the files' bytes are done.
    pub(super) async fn fill(
        &mut self,
        graph: &Graph,
        weights: &Weights,
        pool: &mut Pool,
        progress: &mut dyn FnMut(u64),
    ) -> Result<()> {
        let mut pieces = Vec::new();
        for ((weight, uses), out) in graph.weights.iter().zip(host::inputs_a_token(graph)).zip(self.slab.parts_mut()) {
            let strip_bytes = out.len() / weight.tensor.rows.div_ceil(STRIP);
            let strips = PIECE.div_ceil(strip_bytes);
            for (first, out) in (0..).step_by(strips * STRIP).zip(out.chunks_mut(strips * strip_bytes)) {
                let rows = first..weight.tensor.rows.min(first + strips * STRIP);
                pieces.push(Piece { weight, tiling: (uses > 0).then_some(self.tiling), rows, out, outcome: Ok(()) });
            }
        }
        let mut done = 0;
        for round in pieces.chunks_mut(128) {
            fill_all(round, weights, pool).await;
            for piece in round {
                std::mem::replace(&mut piece.outcome, Ok(()))?;
                done += piece.file_bytes();
            }
            progress(done);
        }
        Ok(())
    }

    pub(super) fn vector(&self, graph: &Graph, id: WeightId) -> &[f32] {
        &self.slab.part(id.0)[..graph.weight(id).tensor.cols]
    }

    pub(super) fn matrix(&self, graph: &Graph, id: WeightId) -> Tiles<'_> {
        let Weight { tensor, format } = graph.weight(id);
        Tiles { format: *format, rows: tensor.rows, cols: tensor.cols, bytes: self.slab.part(id.0) }
    }

    /// Decodes one row of a matrix.
    pub(super) fn row(&self, Tiles { format, cols, bytes, .. }: Tiles, row: usize, out: &mut [f32]) {
        let (lanes, size) = (self.tiling.rows, format.block_bytes());
        let tile = &bytes[row / lanes * self.tiling.tile_bytes(format, cols)..];
        let mut block = [0; Format::MAX_BLOCK_BYTES];
        for (out, blocks) in out.chunks_mut(format.spec().block).zip(tile.chunks(lanes * size)) {
            self.tiling.take(format, blocks, row % lanes, &mut block[..size]);
            quant::decode(format, &block[..format.bytes(out.len() as u64) as usize], out);
        }
    }
}

#[cfg(not(target_family = "wasm"))]
async fn fill_all(pieces: &mut [Piece<'_>], weights: &Weights, pool: &mut Pool) {
    pool.run_on(pieces, 1, |_, piece, _| pollster::block_on(piece[0].fill(weights)));
}

#[cfg(target_family = "wasm")]
async fn fill_all(pieces: &mut [Piece<'_>], weights: &Weights, _pool: &mut Pool) {
    for piece in pieces {
        piece.fill(weights).await;
    }
}
