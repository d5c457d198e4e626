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
    /// For each place in the ring: its buffer of bytes, and its serial number.
    mappings: Vec<[Option<Mapping>; 2]>,
    current: usize,
    /// Where the bytes in the current buffer go, in order.
    targets: Vec<Slice>,
}

impl<'a> Uploader<'a> {
    pub(super) fn new(executor: &'a mut Executor) -> Self {
        let mappings = executor.layout.staging.ring.iter().map(|_| [None, None]).collect();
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
            self.flush()?;
            used = 0;
        }
        let Executor { context, resources, layout, .. } = &*self.executor;
        for mapping in &mut self.mappings[self.current] {
            context.finish(mapping).await?;
        }
        context.fill(resources.buffer(layout.staging.ring[self.current]), used, bytes)?;
        self.targets.push(Slice { offset: slice.offset + offset, size, ..slice });
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let number = self.executor.next_serial();
        let mut encoder = self.executor.encoder();
        let Executor { context, resources, layout, .. } = &*self.executor;
        let (mut from, serial) = (layout.staging.ring[self.current], layout.staging.serials[self.current]);
        let buffers = [from, serial].map(|slice| resources.buffer(slice).clone());
        context.fill(&buffers[1], 0, &number.to_le_bytes())?;
        buffers.iter().for_each(wgpu::Buffer::unmap);
        for target in self.targets.drain(..) {
            resources.copy(&mut encoder, Slice { size: target.size, ..from }, target);
            from.offset += target.size;
        }
        resources.copy(&mut encoder, Slice { size: 4, ..serial }, layout.staging.batch);
        self.executor.stamp(&mut encoder);
        let index = self.executor.send(encoder);
        self.mappings[self.current] = buffers.map(|buffer| Some(Mapping::start(&buffer, wgpu::MapMode::Write, &index)));
        self.current = (self.current + 1) % self.mappings.len();
        Ok(())
    }

    /// Proves that everything has arrived, and leaves the ring mapped.
    pub(super) async fn finish(mut self) -> Result<()> {
        if !self.targets.is_empty() {
            self.flush()?;
        }
        for mapping in self.mappings.iter_mut().flatten() {
            self.executor.context.finish(mapping).await?;
        }
        self.executor.prove().await
    }
}

impl Executor {
    /// Uploads some of the layout's constants; `progress` hears of the bytes done.
    pub(super) async fn upload(
        &mut self,
        contents: &[(Slice, Content)],
        (graph, weights): (&Graph, &Weights),
        progress: &mut impl FnMut(u64),
    ) -> Result<()> {
        let mut uploader = Uploader::new(self);
        let (mut bytes, mut done) = (Vec::with_capacity(uploader.capacity()), 0);
        for (slice, content) in contents {
            let piece = match content {
                Content::Tiles { format, cols, sources } => {
                    let band = TILING.tile_bytes(*format, *cols) * sources[0].stride;
                    uploader.capacity() / band * band
                }
                _ => slice.size as usize,
            };
            for range in pieces(0..slice.size as usize, piece) {
                bytes.clear();
                bytes.resize(range.len(), 0);
                produce(graph, weights, content, range.start, &mut bytes).await?;
                uploader.write(*slice, range.start as u64, &bytes).await?;
                done += range.len() as u64;
                progress(done);
            }
        }
        uploader.finish().await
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
