//! The layout that kernels read: the same bytes as the file, with the rows of a tile interleaved.
//!
//! A tile holds its blocks in order. Each holds that block of all the tile's rows, field by field: the wide
//! runs, then the words, then the lone scales, with the rows side by side within each. Neighbouring threads or SIMD
//! lanes, which own neighbouring rows, so load neighbouring and aligned bytes, whatever the format's block size.
//!
//! Eight blocks of an odd size end in the middle of a GPU's 16 bytes. There every second block has its lone bytes
//! first, which fills the gap and keeps its wide runs aligned.

use super::{Fields, Format};

/// How rows are interleaved.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Tiling {
    /// Rows in a tile: a multiple of 8, which keeps every block aligned to 16 bytes.
    pub rows: usize,
    /// Bytes of a wide run that one row keeps together: 16 for a GPU thread, 4 for a SIMD lane.
    pub unit: usize,
}

impl Tiling {
    /// Bytes in one tile of rows that have `cols` weights.
    pub(crate) fn tile_bytes(self, format: Format, cols: usize) -> usize {
        (self.rows * cols.div_ceil(format.spec().block) * format.block_bytes()).next_multiple_of(self.unit)
    }

    /// Copies one row, as the file has it, to its place in `tile`. A float row that ends inside a block leaves
    /// the rest of that block as it was, so tiles start as zeros.
    pub(crate) fn place(self, format: Format, row: &[u8], lane: usize, tile: &mut [u8]) {
        let Fields { wide, words, lone } = format.spec().fields;
        let size = format.block_bytes();
        for (index, (block, out)) in row.chunks(size).zip(tile.chunks_exact_mut(size * self.rows)).enumerate() {
            let (out, out_lone) = if (index * size * self.rows).is_multiple_of(self.unit) {
                out.split_at_mut((size - lone.1) * self.rows)
            } else {
                let (first, rest) = out.split_at_mut(lone.1 * self.rows);
                (rest, first)
            };
            let (out_wide, out_words) = out.split_at_mut(16 * wide.1 * self.rows);
            match self.unit {
                16 => self.scatter::<16>(&block[wide.0..], lane, out_wide),
                _ => self.scatter::<4>(&block[wide.0..], lane, out_wide),
            }
            self.scatter::<4>(&block[words.0..], lane, out_words);
            match lone.1 {
                1 => self.scatter::<1>(&block[lone.0..], lane, out_lone),
                _ => self.scatter::<2>(&block[lone.0..], lane, out_lone),
            }
        }
    }

    /// Copies one row's part of a tile's `blocks`, which has its lone scales last, back to the file's layout.
    pub(crate) fn take(self, format: Format, blocks: &[u8], lane: usize, block: &mut [u8]) {
        let Fields { wide, words, lone } = format.spec().fields;
        let lone = (lone.0, lone.1, lone.1.max(1));
        let mut rest = blocks;
        for (start, len, unit) in [(wide.0, 16 * wide.1, self.unit), (words.0, 4 * words.1, 4), lone] {
            for out in block[start..start + len].chunks_exact_mut(unit) {
                out.copy_from_slice(&rest[lane * unit..][..unit]);
                rest = &rest[self.rows * unit..];
            }
        }
    }

    #[inline(always)]
    fn scatter<const N: usize>(self, field: &[u8], lane: usize, out: &mut [u8]) {
        let (units, rest) = field.as_chunks::<N>();
        let mut places = out.as_chunks_mut::<N>().0.iter_mut().skip(lane).step_by(self.rows);
        for (unit, place) in units.iter().zip(&mut places) {
            *place = *unit;
        }
        if let Some(place) = places.next() {
            place[..rest.len()].copy_from_slice(rest);
        }
    }
}
