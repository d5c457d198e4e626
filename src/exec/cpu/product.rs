//! The products of a strip of matrix rows with tokens. A lane is a row, so no kernel sums across lanes.
//!
//! Decode streams the weights once, through registers. Prefill unpacks a chunk of them to a panel that stays in the
//! first cache, and sweeps the tokens over it with a kernel that knows no format. Either way a token's sums are made
//! in an order that depends on nothing else.

use std::ops::Range;

use super::input::{GROUPS, Input, Quantized};
use super::load::Tiles;
use crate::plan::host::{CHUNK, STRIP, TOKEN_STEP};
use crate::quant::decoders::{FloatDecoder, IntegerDecoder, with_decoder};
use crate::quant::{Format, GROUP, Group, Tiled};
use crate::simd::{Bytes, Floats, Simd, Words, kernel};
use crate::step::Role;

/// How far ahead of the weights that are being read memory is asked for, in bytes.
pub(super) const AHEAD: usize = 4096;
/// Tiles in a panel.
const TILES: usize = 2;

/// One token's sums for a strip.
pub(super) type Sums = [f32; STRIP];
type IntegerPanel<S> = [[Group<S>; TILES]; GROUPS];
type FloatPanel<S> = [[Floats<S>; TILES]; CHUNK];

/// One task.
pub(super) struct Strip<'a> {
    pub matrix: Tiles<'a>,
    pub index: usize,
    pub input: &'a Input,
    pub tokens: Range<usize>,
}

impl Strip<'_> {
    /// Sets `sums[..tokens.len()]`, and may overwrite the rest up to a multiple of [`TOKEN_STEP`].
    pub(super) fn multiply<S: Simd>(&self, simd: S, role: Role, sums: &mut [Sums]) {
        match role {
            Role::Decode => self.stream(simd, &mut sums[..self.tokens.len()]),
            Role::Prefill if self.matrix.format.is_float() => self.sweep_floats(simd, sums),
            Role::Prefill => self.sweep_integers(simd, sums),
        }
    }

    /// The tile that starts at `row` of the strip.
    fn tile<S: Simd>(&self, row: usize) -> &[u8] {
        let Tiles { format, cols, bytes, .. } = self.matrix;
        let row_bytes = cols.div_ceil(format.spec().block) * format.block_bytes();
        &bytes[(self.index * STRIP + row) * row_bytes..][..S::LANES * row_bytes]
    }

    fn stream<S: Simd>(&self, simd: S, sums: &mut [Sums]) {
        sums.fill([0.0; STRIP]);
        for row in (0..STRIP).step_by(S::LANES) {
            let tile = self.tile::<S>(row);
            with_decoder!(self.matrix.format, D,
                floats => kernel!(simd, stream_floats::<S, D>(simd, tile, (&self.input.floats.view()[self.tokens.start..], self.input.tokens), row, sums)),
                integers => kernel!(simd, stream_integers::<S, D>(simd, tile, (&self.input.quantized.view()[self.tokens.start..], self.input.tokens), row, sums))
            );
        }
    }

    /// Each panel's first row in the strip, its chunk of each tile, and the index of its first token's input.
    fn panels<S: Simd>(&self) -> impl Iterator<Item = (usize, [&[u8]; TILES], usize)> {
        let size = chunk_bytes::<S>(self.matrix.format);
        (0..STRIP).step_by(TILES * S::LANES).flat_map(move |row| {
            let chunks = self.tile::<S>(row).chunks(size).zip(self.tile::<S>(row + S::LANES).chunks(size));
            chunks.enumerate().map(move |(chunk, (a, b))| (row, [a, b], chunk * self.input.tokens + self.tokens.start))
        })
    }

    #[inline(never)]
    fn sweep_integers<S: Simd>(&self, simd: S, sums: &mut [Sums]) {
        let format = self.matrix.format;
        let mut panel: IntegerPanel<S> = kernel!(simd, [[Group::zero(simd); TILES]; GROUPS]);
        sums[..self.tokens.len().next_multiple_of(TOKEN_STEP)].fill([0.0; STRIP]);
        for (row, chunks, first) in self.panels::<S>() {
            let range = with_decoder!(format, D, floats => unreachable!("{}", D::FORMAT), integers => {
                kernel!(simd, unpack_integers::<S, D>(simd, chunks, &mut panel));
                D::RANGE
            });
            let panel = &panel[..chunks[0].len() * GROUPS / chunk_bytes::<S>(format)];
            let sweep = Sweep { input: &self.input.quantized.view()[first..], tokens: self.tokens.len(), row, chunks };
            macro_rules! variants {
                ($($range:ident $halves:literal),*) => {
                    match (range, has_halves(format)) {$(
                        (Bytes::$range, $halves) => kernel!(simd, if const { S::ROOMY } {
                            sweep.integers::<S, 6>(simd, Bytes::$range, $halves, panel, sums);
                        } else {
                            sweep.integers::<S, 3>(simd, Bytes::$range, $halves, panel, sums);
                        }),
                    )*}
                };
            }
            variants!(Nibbles false, Nibbles true, Unsigned false, Unsigned true, Signed false, Signed true);
        }
    }

    #[inline(never)]
    fn sweep_floats<S: Simd>(&self, simd: S, sums: &mut [Sums]) {
        let format = self.matrix.format;
        let mut panel: FloatPanel<S> = kernel!(simd, [[Floats::splat(simd, 0.0); TILES]; CHUNK]);
        sums[..self.tokens.len().next_multiple_of(TOKEN_STEP)].fill([0.0; STRIP]);
        for (row, chunks, first) in self.panels::<S>() {
            with_decoder!(format, D,
                floats => kernel!(simd, unpack_floats::<S, D>(simd, chunks, &mut panel)),
                integers => unreachable!("{}", D::FORMAT)
            );
            let panel = &panel[..chunks[0].len() * CHUNK / chunk_bytes::<S>(format)];
            let sweep = Sweep { input: &self.input.floats.view()[first..], tokens: self.tokens.len(), row, chunks };
            kernel!(
                simd,
                if const { S::ROOMY } {
                    sweep.floats::<S, 12>(simd, panel, sums);
                } else {
                    sweep.floats::<S, 6>(simd, panel, sums);
                }
            );
        }
    }
}

/// Bytes in a whole chunk of a tile.
const fn chunk_bytes<S: Simd>(format: Format) -> usize {
    S::LANES * format.bytes(CHUNK as u64) as usize
}

const fn has_halves(format: Format) -> bool {
    matches!(format.spec().integers, Some(integers) if integers.halves)
}

/// Asks for the `bytes` that follow `start`.
#[inline(always)]
pub(super) fn prefetch<S: Simd>(simd: S, start: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(64) {
        simd.prefetch(start.wrapping_add(64 * line));
    }
}

/// Calls `take(index, group)` for each group in a chunk of a tile. The groups' offsets make up for the format's
/// zero, so that kernels multiply `q` as it is.
#[inline(always)]
fn each_group<S: Simd, D: IntegerDecoder>(simd: S, chunk: &[u8], mut take: impl FnMut(usize, Group<S>)) {
    let (spec, size) = const { (D::FORMAT.spec(), S::LANES * D::FORMAT.block_bytes()) };
    let integers = const { D::FORMAT.spec().integers.expect("an integer format") };
    let zero = f32::from(integers.zero.unwrap_or(S::SIGNED_BIAS));
    for (index, bytes) in chunk.chunks_exact(size).enumerate() {
        // Written out, so that every shift and offset in the decoder is a constant.
        macro_rules! groups {
            ($($g:literal)*) => {$(
                if const { D::FORMAT.spec().block / GROUP > $g } {
                    let mut group = D::group(Tiled { simd, fields: spec.fields, bytes }, $g);
                    for half in 0..2 {
                        if zero != 0.0 {
                            let shift = group.scales[half] * -zero;
                            group.offsets[half] = if integers.offsets { group.offsets[half] + shift } else { shift };
                        }
                    }
                    take(index * (spec.block / GROUP) + $g, group);
                }
            )*};
        }
        groups!(0 1 2 3 4 5 6 7);
    }
}

/// Adds the products of one group of `R` tiles with that group of `T` tokens.
#[inline(always)]
fn add_group<S: Simd, const R: usize, const T: usize>(
    simd: S,
    (range, halves): (Bytes, bool),
    weights: &[Group<S>; R],
    (input, g): (&[[Quantized; GROUPS]; T], usize),
    sums: &mut [[Floats<S>; R]; T],
) {
    let (parts, words) = if halves { (2, 4) } else { (1, 8) };
    for part in 0..parts {
        let mut dots = [[Words::splat(simd, 0); R]; T];
        for k in part * words..(part + 1) * words {
            for t in 0..T {
                let x = Words::splat(simd, input[t][g].q[k]);
                for r in 0..R {
                    dots[t][r] = dots[t][r].dot(range, weights[r].q[k], x);
                }
            }
        }
        for t in 0..T {
            let x = &input[t][g];
            let sum = Floats::splat(simd, if halves { x.half_sums[part] } else { x.sum });
            for r in 0..R {
                let product =
                    dots[t][r].dot_end(range).mul_add(weights[r].scales[part], sum * weights[r].offsets[part]);
                sums[t][r] = product.mul_add(Floats::splat(simd, x.scale), sums[t][r]);
            }
        }
    }
}

/// `sums[t][r] += scalars[t][i] * vectors(i)[r]`, for each `i` in order.
#[inline(always)]
pub(super) fn add_outer<S: Simd, const R: usize, const T: usize>(
    simd: S,
    range: Range<usize>,
    vectors: impl Fn(usize) -> [Floats<S>; R],
    scalars: [&[f32]; T],
    sums: &mut [[Floats<S>; R]; T],
) {
    // Checked once, here, instead of in the loop.
    for scalars in scalars {
        assert!(range.end <= scalars.len());
    }
    for i in range {
        let vectors = vectors(i);
        for t in 0..T {
            let scalar = Floats::splat(simd, scalars[t][i]);
            for r in 0..R {
                sums[t][r] = vectors[r].mul_add(scalar, sums[t][r]);
            }
        }
    }
}

#[inline(always)]
fn stream_integers<S: Simd, D: IntegerDecoder>(
    simd: S,
    tile: &[u8],
    (input, stride): (&[[Quantized; GROUPS]], usize),
    row: usize,
    sums: &mut [Sums],
) {
    let (size, halves) = const { (chunk_bytes::<S>(D::FORMAT), has_halves(D::FORMAT)) };
    assert!(row <= STRIP - S::LANES);
    for (chunk, input) in tile.chunks(size).zip(input.chunks(stride)) {
        each_group::<S, D>(
            simd,
            chunk,
            #[inline(always)]
            |g, group| {
                prefetch(simd, chunk.as_ptr().wrapping_add(AHEAD + g * size / GROUPS), size / GROUPS);
                for (input, sums) in input.iter().zip(&mut *sums) {
                    let mut sum = [[Floats::load(simd, &sums[row..])]];
                    add_group(simd, (D::RANGE, halves), &[group], (std::array::from_ref(input), g % GROUPS), &mut sum);
                    sum[0][0].store(&mut sums[row..]);
                }
            },
        );
    }
}

#[inline(always)]
fn stream_floats<S: Simd, D: FloatDecoder>(
    simd: S,
    tile: &[u8],
    (input, stride): (&[[f32; CHUNK]], usize),
    row: usize,
    sums: &mut [Sums],
) {
    let (fields, size) = const { (D::FORMAT.spec().fields, S::LANES * D::FORMAT.block_bytes()) };
    for (chunk, input) in tile.chunks(GROUPS * size).zip(input.chunks(stride)) {
        for (g, bytes) in chunk.chunks_exact(size).enumerate() {
            prefetch(simd, bytes.as_ptr().wrapping_add(AHEAD), size);
            for (input, sums) in input.iter().zip(&mut *sums) {
                let (x, mut sum) = (&input[g * GROUP..][..GROUP], [Floats::splat(simd, 0.0); 2]);
                for p in 0..GROUP / 2 {
                    let pair = D::pair(Tiled { simd, fields, bytes }, p);
                    for i in 0..2 {
                        sum[i] = pair[i].mul_add(Floats::splat(simd, x[2 * p + i]), sum[i]);
                    }
                }
                (sum[0] + sum[1] + Floats::load(simd, &sums[row..])).store(&mut sums[row..]);
            }
        }
    }
}

#[inline(always)]
fn unpack_integers<S: Simd, D: IntegerDecoder>(simd: S, chunks: [&[u8]; TILES], panel: &mut IntegerPanel<S>) {
    for (tile, chunk) in chunks.into_iter().enumerate() {
        each_group::<S, D>(
            simd,
            chunk,
            #[inline(always)]
            |g, group| panel[g][tile] = group,
        );
    }
}

#[inline(always)]
fn unpack_floats<S: Simd, D: FloatDecoder>(simd: S, chunks: [&[u8]; TILES], panel: &mut FloatPanel<S>) {
    let (fields, size) = const { (D::FORMAT.spec().fields, S::LANES * D::FORMAT.block_bytes()) };
    for (tile, chunk) in chunks.into_iter().enumerate() {
        for (bytes, panel) in chunk.chunks_exact(size).zip(panel.as_chunks_mut::<GROUP>().0) {
            for p in 0..GROUP / 2 {
                [panel[2 * p][tile], panel[2 * p + 1][tile]] = D::pair(Tiled { simd, fields, bytes }, p);
            }
        }
    }
}

/// A pass of the tokens over one panel.
struct Sweep<'a, X> {
    input: &'a [X],
    tokens: usize,
    /// The panel's first row in the strip.
    row: usize,
    /// What the panel was unpacked from.
    chunks: [&'a [u8]; TILES],
}

impl<X> Sweep<'_, X> {
    /// Calls `add` with the inputs and the sums of `T` tokens at a time, and meanwhile asks for the next weights.
    #[inline(always)]
    fn each<S: Simd, const T: usize>(
        &self,
        simd: S,
        sums: &mut [Sums],
        add: impl Fn(&[X; T], &mut [[Floats<S>; TILES]; T]),
    ) {
        let steps = self.tokens.div_ceil(T);
        let ahead = self.chunks[0].len().div_ceil(steps).next_multiple_of(64);
        let blocks = self.input.as_chunks::<T>().0[..steps].iter().zip(sums.as_chunks_mut::<T>().0);
        for (step, (input, sums)) in blocks.enumerate() {
            for chunk in self.chunks {
                prefetch(simd, chunk.as_ptr_range().end.wrapping_add(step * ahead), ahead);
            }
            let mut block = [[Floats::splat(simd, 0.0); TILES]; T];
            add(input, &mut block);
            for t in 0..T {
                for r in 0..TILES {
                    let sums = &mut sums[t][self.row + r * S::LANES..];
                    (Floats::load(simd, sums) + block[t][r]).store(sums);
                }
            }
        }
    }
}

impl Sweep<'_, [Quantized; GROUPS]> {
    #[inline(always)]
    fn integers<S: Simd, const T: usize>(
        &self,
        simd: S,
        range: Bytes,
        halves: bool,
        panel: &[[Group<S>; TILES]],
        sums: &mut [Sums],
    ) {
        self.each::<S, T>(
            simd,
            sums,
            #[inline(always)]
            |input, block| {
                for (g, weights) in (0..GROUPS).zip(panel) {
                    add_group(simd, (range, halves), weights, (input, g), block);
                }
            },
        );
    }
}

impl Sweep<'_, [f32; CHUNK]> {
    #[inline(always)]
    fn floats<S: Simd, const T: usize>(&self, simd: S, panel: &[[Floats<S>; TILES]], sums: &mut [Sums]) {
        self.each::<S, T>(
            simd,
            sums,
            #[inline(always)]
            |input, block| {
                add_outer(
                    simd,
                    0..panel.len(),
                    #[inline(always)]
                    |i| panel[i],
                    input.each_ref().map(|x| &x[..]),
                    block,
                );
            },
        );
    }
}
