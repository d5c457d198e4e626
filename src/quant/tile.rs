//! The layout that kernels read: the same bytes as the file, with the rows of a tile interleaved.
//!
//! A tile holds its blocks in order. Each holds that block of all the tile's rows, field by field: the wide
//! runs, then the words, then the lone scales, with the rows side by side within each. Neighbouring threads or SIMD
//! lanes, which own neighbouring rows, so load neighbouring and aligned bytes, whatever the format's block size.
//!
//! Eight blocks of an odd size end in the middle of a GPU's 16 bytes. There every second block has its lone bytes
//! first, which fills the gap and keeps its wide runs aligned.

use super::{Fields, Format};
use crate::simd::MAX_LANES;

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

    /// Fills `tile` from its next rows, as the file has them; false if there are none. Where they run out, the last
    /// one repeats. A float row that ends inside a block is filled up with zeros.
    pub(crate) fn fill<'a>(self, format: Format, rows: &mut impl Iterator<Item = &'a [u8]>, tile: &mut [u8]) -> bool {
        let Some(first) = rows.next() else { return false };
        let mut all = [first; MAX_LANES];
        (1..self.rows).for_each(|lane| all[lane] = rows.next().unwrap_or(all[lane - 1]));
        match (self.rows, self.unit) {
            (8, 16) => interleave::<8, 16>(format, &all, tile),
            (4, 4) => interleave::<4, 4>(format, &all, tile),
            (8, 4) => interleave::<8, 4>(format, &all, tile),
            (16, 4) => interleave::<16, 4>(format, &all, tile),
            _ => unreachable!("no kernel reads {self:?}"),
        }
        true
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
}

/// Weights that stay in their file pass through here for every token, so this must keep up with memory.
fn interleave<const ROWS: usize, const UNIT: usize>(format: Format, rows: &[&[u8]], tile: &mut [u8]) {
    let (Fields { wide, words, lone }, size, len) = (format.spec().fields, format.block_bytes(), rows[0].len());
    let rows: [&[u8]; ROWS] = std::array::from_fn(|lane| &rows[lane][..len]);
    // The next tile's rows mostly follow these, and are asked for at the pace at which these are read.
    let (mut next, pace) = (rows[ROWS - 1].as_ptr_range().end, size * ROWS / wide.1);
    let (whole, rest) = tile[..len.div_ceil(size) * size * ROWS].split_at_mut(len / size * size * ROWS);
    for (start, out) in (0..).step_by(size).zip(whole.chunks_exact_mut(size * ROWS)) {
        let (out, out_lone) = if (start * ROWS).is_multiple_of(UNIT) {
            out.split_at_mut((size - lone.1) * ROWS)
        } else {
            let (first, rest) = out.split_at_mut(lone.1 * ROWS);
            (rest, first)
        };
        let (out_wide, out_words) = out.split_at_mut(16 * wide.1 * ROWS);
        for (at, out) in (start + wide.0..).step_by(16).zip(out_wide.chunks_exact_mut(16 * ROWS)) {
            (0..ROWS / 4 + usize::from(wide.1 == 1)).for_each(|line| prefetch(next.wrapping_add(64 * line)));
            next = next.wrapping_add(pace);
            let (runs, out) = (column::<16, ROWS>(&rows, at), out.as_chunks_mut::<16>().0);
            for (quad, &runs) in runs.as_chunks::<4>().0.iter().enumerate() {
                for (index, run) in if UNIT == 4 { transpose(runs) } else { runs }.into_iter().enumerate() {
                    out[if UNIT == 4 { index * ROWS / 4 + quad } else { 4 * quad + index }] = run;
                }
            }
        }
        for (at, out) in (start + words.0..).step_by(4).zip(out_words.chunks_exact_mut(4 * ROWS)) {
            out.copy_from_slice(column::<4, ROWS>(&rows, at).as_flattened());
        }
        match lone.1 {
            0 => {}
            1 => out_lone.copy_from_slice(column::<1, ROWS>(&rows, start + lone.0).as_flattened()),
            _ => out_lone.copy_from_slice(column::<2, ROWS>(&rows, start + lone.0).as_flattened()),
        }
    }
    if !rest.is_empty() {
        let mut padded = [[0; Format::MAX_BLOCK_BYTES]; ROWS];
        padded
            .iter_mut()
            .zip(rows)
            .for_each(|(block, row)| block[..len % size].copy_from_slice(&row[len - len % size..]));
        interleave::<ROWS, UNIT>(format, &padded.each_ref().map(|block| &block[..size]), rest);
    }
}

/// `N` bytes from the same place in rows of the same length.
#[inline(always)]
fn column<const N: usize, const ROWS: usize>(rows: &[&[u8]; ROWS], at: usize) -> [[u8; N]; ROWS] {
    let mut column = [[0; N]; ROWS];
    for lane in 0..ROWS {
        column[lane].copy_from_slice(&rows[lane][at..at + N]);
    }
    column
}

#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
fn prefetch(address: *const u8) {
    // SAFETY: every x86-64 processor has SSE, and any address will do.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
}

/// Swaps the rows and columns of 4 by 4 words.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn transpose(runs: [[u8; 16]; 4]) -> [[u8; 16]; 4] {
    use std::arch::x86_64::{__m128i, _mm_unpackhi_epi32, _mm_unpackhi_epi64, _mm_unpacklo_epi32, _mm_unpacklo_epi64};
    let [a, b, c, d]: [__m128i; 4] = bytemuck::cast(runs);
    // SAFETY: every x86-64 processor has SSE2.
    bytemuck::cast(unsafe {
        let [low, high] = [
            [_mm_unpacklo_epi32(a, b), _mm_unpacklo_epi32(c, d)],
            [_mm_unpackhi_epi32(a, b), _mm_unpackhi_epi32(c, d)],
        ];
        [
            _mm_unpacklo_epi64(low[0], low[1]),
            _mm_unpackhi_epi64(low[0], low[1]),
            _mm_unpacklo_epi64(high[0], high[1]),
            _mm_unpackhi_epi64(high[0], high[1]),
        ]
    })
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
fn transpose(runs: [[u8; 16]; 4]) -> [[u8; 16]; 4] {
    let words: [[u32; 4]; 4] = bytemuck::cast(runs);
    bytemuck::cast([0, 1, 2, 3].map(|column| words.map(|row| row[column])))
}
