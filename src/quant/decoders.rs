//! One decoder for each of ggml's formats. A lane is a matrix row, so the same code serves every SIMD level.

#![allow(non_camel_case_types)]

use super::Format;
use super::block::{Block, Group};
use crate::simd::{Bytes, Floats, Simd, Words};

/// A format of small integers and scales.
pub(crate) trait IntegerDecoder {
    const FORMAT: Format;
    /// The range of `q`.
    const RANGE: Bytes;

    /// Weights `32 * g..32 * (g + 1)` of a block.
    fn group<S: Simd>(block: impl Block<S>, g: usize) -> Group<S>;
}

/// A format of floats, in blocks of 32.
pub(crate) trait FloatDecoder {
    const FORMAT: Format;

    /// Weights `2 * p` and `2 * p + 1` of a block.
    fn pair<S: Simd>(block: impl Block<S>, p: usize) -> [Floats<S>; 2];
}

/// Defines the decoders, and `with_decoder!`, which evaluates one of two expressions with a format's decoder type.
macro_rules! decoders {
    (
        floats { $(fn $float:ident($float_block:ident, $p:ident) $pair:block)* }
        integers { $($(#[$doc:meta])* fn $integer:ident($block:ident, $g:tt) -> $range:ident $group:block)* }
    ) => {
        $(pub(crate) struct $float;
        impl FloatDecoder for $float {
            const FORMAT: Format = Format::$float;
            #[inline(always)]
            fn pair<S: Simd>($float_block: impl Block<S>, $p: usize) -> [Floats<S>; 2] $pair
        })*

        $($(#[$doc])* pub(crate) struct $integer;
        impl IntegerDecoder for $integer {
            const FORMAT: Format = Format::$integer;
            const RANGE: Bytes = Bytes::$range;
            #[inline(always)]
            fn group<S: Simd>($block: impl Block<S>, $g: usize) -> Group<S> $group
        })*

        macro_rules! dispatch {
            ($format:expr, $decoder:ident, floats => $floats:expr, integers => $integers:expr) => {
                match $format {
                    $($crate::quant::Format::$float => {
                        type $decoder = $crate::quant::decoders::$float;
                        $floats
                    })*
                    $($crate::quant::Format::$integer => {
                        type $decoder = $crate::quant::decoders::$integer;
                        $integers
                    })*
                }
            };
        }
        pub(crate) use dispatch as with_decoder;
    };
}

/// An array of `$value` for each index. Unlike `array::from_fn`, it is sure to be unrolled and inlined.
macro_rules! each {
    ($index:ident in 0..2 => $value:expr) => { each!($index in [0, 1] => $value) };
    ($index:ident in 0..8 => $value:expr) => { each!($index in [0, 1, 2, 3, 4, 5, 6, 7] => $value) };
    ($index:ident in [$($at:literal),*] => $value:expr) => { [$({ let $index: usize = $at; $value }),*] };
}

decoders! {
    floats {
        fn F32(block, p) {
            [block.word(8 * p).floats(), block.word(8 * p + 4).floats()]
        }

        fn F16(block, p) {
            block.word(4 * p).halves()
        }

        fn BF16(block, p) {
            let word = block.word(4 * p);
            [(word << 16).floats(), (word & 0xffff_0000).floats()]
        }
    }

    integers {
        /// A scale; 16 bytes of nibbles.
        fn Q4_0(block, _) -> Nibbles {
            Group::scaled(each!(k in 0..8 => nibbles(block, 2, k)), [block.half(); 2])
        }

        /// A scale and an offset; 16 bytes of nibbles.
        fn Q4_1(block, _) -> Nibbles {
            let [scale, offset] = block.word(0).halves();
            Group { q: each!(k in 0..8 => nibbles(block, 4, k)), scales: [scale; 2], offsets: [offset; 2] }
        }

        /// A scale; 32 fifth bits; 16 bytes of nibbles.
        fn Q5_0(block, _) -> Unsigned {
            Group::scaled(each!(k in 0..8 => nibbles(block, 6, k) | fifth_bits(block.word(2), k)), [block.half(); 2])
        }

        /// A scale and an offset; 32 fifth bits; 16 bytes of nibbles.
        fn Q5_1(block, _) -> Unsigned {
            let [scale, offset] = block.word(0).halves();
            let q = each!(k in 0..8 => nibbles(block, 8, k) | fifth_bits(block.word(4), k));
            Group { q, scales: [scale; 2], offsets: [offset; 2] }
        }

        /// A scale; 32 signed bytes.
        fn Q8_0(block, _) -> Signed {
            Group::scaled(each!(k in 0..8 => block.word(2 + 4 * k)), [block.half(); 2])
        }

        /// 16 bytes of 4-bit scales and minimums; 64 bytes of 2-bit weights; the scales' and minimums' units.
        fn Q2_K(block, g) -> Nibbles {
            let [unit, minimum_unit] = block.word(80).halves();
            Group {
                q: each!(k in 0..8 => plane(block.word(16 + 32 * (g / 4) + 4 * k), 2 * (g % 4), 2, 0)),
                scales: each!(h in 0..2 => unit * block.bits(2 * g + h, 0, 4).convert()),
                offsets: each!(h in 0..2 => minimum_unit * -1.0 * block.bits(2 * g + h, 4, 4).convert()),
            }
        }

        /// 32 bytes of third bits; 64 bytes of low bits; 12 bytes of 6-bit scales; their unit.
        fn Q3_K(block, g) -> Nibbles {
            let q = each!(k in 0..8 => {
                plane(block.word(32 + 32 * (g / 4) + 4 * k), 2 * (g % 4), 2, 0) | plane(block.word(4 * k), g, 1, 2)
            });
            let scales = each!(h in 0..2 => {
                let i = 2 * g + h;
                let scale = block.bits(96 + i % 8, 4 * (i / 8), 4) | block.bits(104 + i % 4, 2 * (i / 4), 2) << 4;
                block.half() * (scale.convert() - 32.0)
            });
            Group::scaled(q, scales)
        }

        /// Two units; 12 bytes of 6-bit scales and minimums; 128 bytes of nibbles.
        fn Q4_K(block, g) -> Nibbles {
            six_bit_scaled(block, g, each!(k in 0..8 => plane(block.word(16 + 32 * (g / 2) + 4 * k), 4 * (g % 2), 4, 0)))
        }

        /// As `Q4_K`, with 32 bytes of fifth bits before the nibbles.
        fn Q5_K(block, g) -> Unsigned {
            let q = each!(k in 0..8 => {
                plane(block.word(48 + 32 * (g / 2) + 4 * k), 4 * (g % 2), 4, 0) | plane(block.word(16 + 4 * k), g, 1, 4)
            });
            six_bit_scaled(block, g, q)
        }

        /// 128 bytes of nibbles; 64 bytes of high bits; 16 signed scales; their unit.
        fn Q6_K(block, g) -> Unsigned {
            let (side, j) = (g / 4, g % 4);
            let q = each!(k in 0..8 => {
                let low = plane(block.word(64 * side + 32 * (j % 2) + 4 * k), 4 * (j / 2), 4, 0);
                low | plane(block.word(128 + 32 * side + 4 * k), 2 * j, 2, 4)
            });
            // At the top of a word a byte keeps its sign, and is 2^24 times too large.
            let unit = block.half() * (1.0 / (1 << 24) as f32);
            Group::scaled(q, each!(h in 0..2 => unit * (block.bits(192 + 2 * g + h, 0, 8) << 24).convert()))
        }
    }
}

/// In each byte, the `count` bits that start at bit `from`, moved to bit `to`.
#[inline(always)]
fn plane<S: Simd>(word: Words<S>, from: usize, count: usize, to: usize) -> Words<S> {
    let moved = if from >= to { word >> (from - to) } else { word << (to - from) };
    moved & ((((1 << count) - 1) << to) * 0x0101_0101)
}

/// Word `k` of 32 weights that lie in 16 bytes: the first 16 in the low nibbles, the rest in the high ones.
#[inline(always)]
fn nibbles<S: Simd>(block: impl Block<S>, at: usize, k: usize) -> Words<S> {
    plane(block.word(at + 4 * (k % 4)), 4 * (k / 4), 4, 0)
}

/// Bits `4 * k..4 * k + 4`, each as bit 4 of a byte.
#[inline(always)]
fn fifth_bits<S: Simd>(bits: Words<S>, k: usize) -> Words<S> {
    (((bits >> (4 * k)) & 15) * 0x0204_0810) & 0x1010_1010
}

/// Gives `q` its scale and minimum from the first 16 bytes of a `Q4_K` or `Q5_K` block.
#[inline(always)]
fn six_bit_scaled<S: Simd>(block: impl Block<S>, g: usize, q: [Words<S>; 8]) -> Group<S> {
    let [unit, minimum_unit] = block.word(0).halves();
    let [scale, minimum] = each!(i in 0..2 => {
        // The first four values are the low six bits of a word's bytes. The last four borrow the top two.
        let word = block.word(4 + 4 * i);
        let four = if g < 4 { plane(word, 0, 6, 0) } else { plane(block.word(12), 4 * i, 4, 0) | plane(word, 6, 2, 4) };
        ((four >> (8 * (g % 4))) & 0xff).convert()
    });
    Group { q, scales: [unit * scale; 2], offsets: [minimum_unit * -1.0 * minimum; 2] }
}
