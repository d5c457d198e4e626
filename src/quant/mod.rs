//! Weight formats: the table that describes them, their decoders and encoders, and their tiled layout.
//!
//! The block formats are ggml's. Every one decodes, 32 weights at a time, to
//! `weight = scale * (q - zero) + offset`, with an 8-bit `q` and a scale and an offset for each 16.

mod block;
mod cache;
mod codes;
pub(crate) mod decoders;
mod encode;
mod tables;
#[cfg(test)]
mod tests;
mod tile;

pub(crate) use block::{Group, Tiled, decode};
pub(crate) use cache::{round_block, spread, spread_size};
pub(crate) use encode::{all_finite, encode, randomize};
pub(crate) use tile::Tiling;

/// Weights in the unit that decoders work on.
pub(crate) const GROUP: usize = 32;

/// Where a block keeps its fields, by the width of the loads that read them: `(byte offset, count)`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fields {
    /// Runs of 16 bytes.
    pub wide: (usize, usize),
    /// Words of 4 bytes.
    pub words: (usize, usize),
    /// The bytes of a lone scale: two of an f16, or one of an exponent.
    pub lone: (usize, usize),
}

/// What a decoder yields, which lets kernels drop the arithmetic that a format does not need.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Integers {
    /// `q` is unsigned, below 128, and this is subtracted from it; `None` when `q` is signed.
    pub zero: Option<u8>,
    /// Whether the offsets can be other than zero.
    pub offsets: bool,
    /// Whether the two halves of a group can differ in scale and offset.
    pub halves: bool,
    /// Consecutive groups that share their loads, and so are best decoded by one thread.
    pub span: usize,
}

/// One row of the format table.
#[derive(Debug)]
pub(crate) struct Spec {
    pub name: &'static str,
    /// The tensor type's number in GGUF.
    pub ggml_type: u32,
    /// Weights in a block. Float formats are tiled as if in blocks of 32.
    pub block: usize,
    pub fields: Fields,
    /// `None` for float formats, which never take the integer path.
    pub integers: Option<Integers>,
}

const fn integers(zero: Option<u8>, offsets: bool, halves: bool, span: usize) -> Option<Integers> {
    Some(Integers { zero, offsets, halves, span })
}

macro_rules! formats {
    ($($name:ident = $ggml_type:literal, $block:literal, $wide:expr, $words:expr, $lone:expr, $integers:expr;)*) => {
        /// How a tensor's values are stored, under ggml's names.
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum Format {
            $(#[doc = concat!("ggml's `", stringify!($name), "`.")] $name,)*
        }

        impl Format {
            /// Every supported format.
            pub const ALL: &[Format] = &[$(Self::$name),*];

            pub(crate) const fn spec(self) -> &'static Spec {
                match self {
                    $(Self::$name => &const {
                        let fields = Fields { wide: $wide, words: $words, lone: $lone };
                        Spec { name: stringify!($name), ggml_type: $ggml_type, block: $block, fields, integers: $integers }
                    },)*
                }
            }
        }
    };
}

formats! {
//  name      GGUF block wide     words    lone               zero      offsets halves span
    F32     = 0,   32,   (0, 8),  (0, 0),  (0, 0),   None;
    F16     = 1,   32,   (0, 4),  (0, 0),  (0, 0),   None;
    BF16    = 30,  32,   (0, 4),  (0, 0),  (0, 0),   None;
    Q4_0    = 2,   32,   (2, 1),  (0, 0),  (0, 2),   integers(Some(8),  false, false, 1);
    Q4_1    = 3,   32,   (4, 1),  (0, 1),  (0, 0),   integers(Some(0),  true,  false, 1);
    Q5_0    = 6,   32,   (6, 1),  (2, 1),  (0, 2),   integers(Some(16), false, false, 1);
    Q5_1    = 7,   32,   (8, 1),  (0, 2),  (0, 0),   integers(Some(0),  true,  false, 1);
    Q8_0    = 8,   32,   (2, 2),  (0, 0),  (0, 2),   integers(None,     false, false, 1);
    Q2_K    = 10,  256,  (0, 5),  (80, 1), (0, 0),   integers(Some(0),  true,  true,  4);
    Q3_K    = 11,  256,  (0, 6),  (96, 3), (108, 2), integers(Some(4),  false, true,  4);
    Q4_K    = 12,  256,  (0, 9),  (0, 0),  (0, 0),   integers(Some(0),  true,  false, 2);
    Q5_K    = 13,  256,  (0, 11), (0, 0),  (0, 0),   integers(Some(0),  true,  false, 2);
    Q6_K    = 14,  256,  (0, 13), (0, 0),  (208, 2), integers(Some(32), false, true,  4);
    IQ4_NL  = 20,  32,   (2, 1),  (0, 0),  (0, 2),   integers(None,     false, false, 1);
    IQ4_XS  = 23,  256,  (8, 8),  (0, 2),  (0, 0),   integers(None,     false, false, 2);
    MXFP4   = 39,  32,   (1, 1),  (0, 0),  (0, 1),   integers(Some(16), false, false, 1);
    NVFP4   = 40,  64,   (4, 2),  (0, 1),  (0, 0),   integers(Some(16), false, true,  2);
    IQ3_S   = 21,  256,  (2, 6),  (98, 3), (0, 2),   integers(Some(64), false, false, 2);
    IQ3_XXS = 18,  256,  (2, 6),  (0, 0),  (0, 2),   integers(Some(64), false, false, 2);
    IQ2_S   = 22,  256,  (2, 5),  (0, 0),  (0, 2),   integers(Some(64), false, true,  4);
    IQ2_XS  = 17,  256,  (2, 4),  (66, 2), (0, 2),   integers(Some(64), false, true,  2);
    IQ2_XXS = 16,  256,  (2, 4),  (0, 0),  (0, 2),   integers(Some(64), false, false, 2);
    IQ1_S   = 19,  256,  (2, 3),  (0, 0),  (0, 2),   integers(Some(9),  false, false, 4);
    IQ1_M   = 29,  256,  (0, 3),  (48, 2), (0, 0),   integers(Some(9),  false, true,  4);
    TQ1_0   = 34,  256,  (0, 3),  (48, 1), (52, 2),  integers(Some(1),  false, false, 4);
    TQ2_0   = 35,  256,  (0, 4),  (0, 0),  (64, 2),  integers(Some(1),  false, false, 4);
    Q1_0    = 41,  128,  (2, 1),  (0, 0),  (0, 2),   integers(Some(1),  false, false, 4);
}

impl Format {
    /// A bound on [`Self::block_bytes`].
    pub(crate) const MAX_BLOCK_BYTES: usize = 256;

    /// The format's name, such as `Q4_K`.
    pub const fn name(self) -> &'static str {
        self.spec().name
    }

    pub(crate) fn from_ggml_type(number: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|format| format.spec().ggml_type == number)
    }

    pub(crate) const fn is_float(self) -> bool {
        self.spec().integers.is_none()
    }

    pub(crate) const fn block_bytes(self) -> usize {
        let Fields { wide, words, lone } = self.spec().fields;
        16 * wide.1 + 4 * words.1 + lone.1
    }

    /// The bytes of an integer format's block that hold its scale, and the offsets' scale if it has offsets.
    const fn scales(self) -> std::ops::Range<usize> {
        match (self, self.spec().fields) {
            (Self::IQ4_XS, _) => 0..2,
            (Self::IQ1_M, _) => 48..56,
            (_, Fields { lone: (_, 0), words: (at, _), .. }) => at..at + 4,
            (_, Fields { lone: (at, bytes), .. }) => at..at + bytes,
        }
    }

    /// Bytes that `count` weights take in a file. For block formats `count` is a whole number of blocks.
    pub(crate) const fn bytes(self, count: u64) -> u64 {
        let (block, bytes) = (self.spec().block as u64, self.block_bytes() as u64);
        if self.is_float() { count * (bytes / block) } else { count / block * bytes }
    }
}

impl std::fmt::Display for Format {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}
