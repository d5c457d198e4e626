//! Fills device memory through the plan's fixed ring. `Queue::write_buffer` would allocate behind the plan's back.

use std::f64::consts::TAU;
use std::ops::Range;

use super::Executor;
use super::context::Mapping;
use crate::error::Result;
use crate::graph::Graph;
use crate::kernel::TILING;
use crate::plan::pieces;
use crate::plan::program::{Content, Slice, Source};
use crate::quant::Format;
use crate::weights::Weights;

/// Gathers writes in one buffer of the ring while the device empties the others.
pub(super) struct Uploader<'a> {
    executor: &'a mut Executor,
    mappings: Vec<Option<Mapping>>,
    current: usize,
    /// Where the bytes in the current buffer go, in order.
    targets: Vec<Slice>,
}

impl<'a> Uploader<'a> {
    pub(super) fn new(executor: &'a mut Executor) -> Self {
        let mappings = executor.layout.staging.ring.iter().map(|_| None).collect();
        Self { executor, mappings, current: 0, targets: Vec::new() }
    }

    /// The most bytes in one write.
    pub(super) fn capacity(&self) -> usize {
        self.executor.layout.staging.ring[0].size as usize
    }

    /// Writes a multiple of 16 bytes at `offset` in `slice`.
    pub(super) async fn write(&mut self, slice: Slice, offset: u64, bytes: &[u8]) -> Result<()> {
        let (size, mut used) = (bytes.len() as u64, self.targets.iter().map(|target| target.size).sum::<u64>());
        if used + size > self.capacity() as u64 {
            self.flush();
            used = 0;
        }
        let Executor { context, resources, layout, .. } = &*self.executor;
        context.finish(&mut self.mappings[self.current]).await?;
        context.fill(resources.buffer(layout.staging.ring[self.current]), used, bytes)?;
        self.targets.push(Slice { offset: slice.offset + offset, size, ..slice });
        Ok(())
    }

    fn flush(&mut self) {
        let mut from = self.executor.layout.staging.ring[self.current];
        let mut encoder = self.executor.encoder();
        self.executor.resources.buffer(from).unmap();
        for target in self.targets.drain(..) {
            self.executor.resources.copy(&mut encoder, Slice { size: target.size, ..from }, target);
            from.offset += target.size;
        }
        self.executor.stamp(&mut encoder);
        let index = self.executor.send(encoder);
        let mapping = Mapping::start(self.executor.resources.buffer(from), wgpu::MapMode::Write, &index);
        self.mappings[self.current] = Some(mapping);
        self.current = (self.current + 1) % self.mappings.len();
    }

    /// Waits until everything has arrived, and leaves the ring mapped.
    pub(super) async fn finish(mut self) -> Result<()> {
        if !self.targets.is_empty() {
            self.flush();
        }
        for mapping in &mut self.mappings {
            self.executor.context.finish(mapping).await?;
        }
        Ok(())
    }

    /// Uploads the layout's constants; `progress` hears of the bytes done.
    pub(super) async fn constants(
        &mut self,
        graph: &Graph,
        weights: &Weights,
        progress: &mut impl FnMut(u64),
    ) -> Result<()> {
        let (mut bytes, mut done) = (Vec::with_capacity(self.capacity()), 0);
        for (slice, content) in std::mem::take(&mut self.executor.layout.contents) {
            let piece = match &content {
                Content::Tiles { format, cols, sources } => {
                    let band = TILING.tile_bytes(*format, *cols) * sources[0].stride;
                    self.capacity() / band * band
                }
                _ => slice.size as usize,
            };
            for range in pieces(0..slice.size as usize, piece) {
                bytes.clear();
                bytes.resize(range.len(), 0);
                produce(graph, weights, &content, range.start, &mut bytes).await?;
                self.write(slice, range.start as u64, &bytes).await?;
                done += range.len() as u64;
                progress(done);
            }
        }
        Ok(())
    }
}

/// Writes the bytes of `content` from `start` on over the zeros in `out`.
async fn produce(graph: &Graph, weights: &Weights, content: &Content, start: usize, out: &mut [u8]) -> Result<()> {
    match content {
        &Content::Tiles { format, cols, ref sources } => {
            let size = TILING.tile_bytes(format, cols);
            for source in sources {
                let rows = source.rows_in(start / size..(start + out.len()) / size);
                if !rows.is_empty() {
                    let weight = graph.weight(source.weight);
                    let bytes = weights.rows(weight, rows.clone()).await?;
                    tile(format, cols, &bytes, source.stride, &mut out[source.place_of(rows.start).0 * size - start..]);
                    weights.release(weight, rows);
                }
            }
        }
        Content::Vector(sources) => {
            for source in sources {
                let values = weights.vector(graph.weight(source.weight)).await?;
                for row in source.rows.clone() {
                    let (tile, lane) = source.place_of(row);
                    out[4 * (tile * TILING.rows + lane)..][..4].copy_from_slice(&values[row].to_le_bytes());
                }
            }
        }
        Content::Turns(rope) => {
            for (frequency, out) in weights.frequencies(graph, rope).await?.iter().zip(out.as_chunks_mut().0) {
                *out = (((frequency / TAU).rem_euclid(1.0) * 2f64.powi(64)) as u64).to_le_bytes();
            }
        }
        Content::Part(part) => out[..size_of_val(part)].copy_from_slice(bytemuck::bytes_of(part)),
    }
    Ok(())
}

/// Interleaves whole rows into every `stride`-th tile of `out`.
fn tile(format: Format, cols: usize, rows: &[u8], stride: usize, out: &mut [u8]) {
    let row_bytes = format.bytes(cols as u64) as usize;
    let tiles = out.chunks_mut(stride * TILING.tile_bytes(format, cols));
    for (rows, tile) in rows.chunks(TILING.rows * row_bytes).zip(tiles) {
        rows.chunks(row_bytes).enumerate().for_each(|(lane, row)| TILING.place(format, row, lane, tile));
    }
}

impl Source {
    /// The tile of the shard, and the lane in it, that one of the source's rows goes to.
    fn place_of(&self, row: usize) -> (usize, usize) {
        let index = row - self.rows.start;
        (self.first_tile + index / TILING.rows * self.stride, index % TILING.rows)
    }

    /// The source's rows that lie in these tiles of the shard.
    fn rows_in(&self, tiles: Range<usize>) -> Range<usize> {
        let row =
            |tile: usize| self.rows.start + tile.saturating_sub(self.first_tile).div_ceil(self.stride) * TILING.rows;
        row(tiles.start)..row(tiles.end).min(self.rows.end)
    }
}
