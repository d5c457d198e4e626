//! Brings weights into the layout that the kernels read, and finds them there again.

use std::ops::Range;
use std::sync::Arc;

use super::memory::Slab;
use super::pool::Pool;
use super::product::AHEAD;
use crate::error::Result;
use crate::graph::{Graph, Weight, WeightId};
use crate::plan::host::{self, STRIP};
use crate::quant::{self, Format, Tiling};
use crate::simd::Level;
use crate::weights::{Kept, Weights};

/// About how many bytes one task reads.
const PIECE: usize = 1 << 20;

/// One strip of a matrix, in tiles of one row a lane.
#[derive(Clone, Copy)]
pub(super) struct Tiles<'a> {
    pub format: Format,
    pub cols: usize,
    pub bytes: &'a [u8],
    /// The distance, which may wrap, from these bytes to those that will be wanted soon.
    pub ahead: usize,
}

/// Every weight of a graph.
pub(super) struct Loaded {
    pub slab: Slab,
    /// Beside a GPU, the matrices; the slab then has only vectors.
    pub kept: Option<Arc<Kept>>,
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
            tile(tiling, (format, cols), bytes.chunks_exact(format.bytes(cols as u64) as usize), self.out);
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
        Ok(Self { slab: Slab::new(sizes)?, kept: None, tiling: Tiling { rows: level.lanes(), unit: 4 } })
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
        let all = graph.weights.iter().zip(host::inputs_a_token(graph, None)).zip(self.slab.parts_mut());
        for ((weight, uses), out) in all.filter(|(_, out)| !out.is_empty()) {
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

    /// Strip `index` of a matrix. One that is kept in its file's layout is tiled into `room` first.
    pub(super) fn strip<'a>(&'a self, graph: &Graph, id: WeightId, index: usize, room: &'a mut [u8]) -> Tiles<'a> {
        let &Weight { ref tensor, format } = graph.weight(id);
        let (cols, size) = (tensor.cols, STRIP / self.tiling.rows * self.tiling.tile_bytes(format, tensor.cols));
        let Some(kept) = &self.kept else {
            return Tiles { format, cols, bytes: &self.slab.part(id.0)[index * size..][..size], ahead: AHEAD };
        };
        // The next strip comes from memory while this one is multiplied.
        let mut end = std::ptr::null();
        let rows = kept.rows(id, index * STRIP..tensor.rows.min((index + 1) * STRIP));
        tile(self.tiling, (format, cols), rows.inspect(|row| end = row.as_ptr_range().end), &mut room[..size]);
        Tiles { format, cols, bytes: &room[..size], ahead: end.addr().wrapping_sub(room.as_ptr().addr()) }
    }

    /// Decodes one row of a matrix.
    pub(super) fn row(&self, graph: &Graph, id: WeightId, row: usize, out: &mut [f32]) {
        let (format, cols, bytes) = (graph.weight(id).format, out.len(), self.slab.part::<u8>(id.0));
        if let Some(kept) = &self.kept {
            return kept.rows(id, row..row + 1).for_each(|row| quant::decode(format, row, out));
        }
        let (lanes, size) = (self.tiling.rows, format.block_bytes());
        let tile = &bytes[row / lanes * self.tiling.tile_bytes(format, cols)..];
        let mut block = [0; Format::MAX_BLOCK_BYTES];
        for (out, blocks) in out.chunks_mut(format.spec().block).zip(tile.chunks(lanes * size)) {
            self.tiling.take(format, blocks, row % lanes, &mut block[..size]);
            quant::decode(format, &block[..format.bytes(out.len() as u64) as usize], out);
        }
    }
}

fn tile<'a>(tiling: Tiling, (format, cols): (Format, usize), mut rows: impl Iterator<Item = &'a [u8]>, out: &mut [u8]) {
    _ = out.chunks_exact_mut(tiling.tile_bytes(format, cols)).all(|tile| tiling.fill(format, &mut rows, tile));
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
