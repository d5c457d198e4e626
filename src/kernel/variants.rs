//! Chooses each kernel's constants for a device and a shape.
//!
//! A GPU wants many threads on few rows, with neighbours loading neighbouring bytes. A software adapter runs a
//! workgroup's threads as SIMD lanes, pays dearly for barriers and for loads that differ between lanes, and so wants
//! each thread to keep whole rows to itself. Both come from the same source.

use super::Kernel;
use crate::graph::{Activation, Heads, Pairs};
use crate::profile::{Kind, Profile};
use crate::quant::{Format, GROUP};

/// Logits that share one peak in `sample_peaks.wgsl`.
pub(crate) const SAMPLE_BLOCK: usize = 256;
/// Chunks of logits that `sample.wgsl` can bind.
pub(crate) const SAMPLE_CHUNKS: usize = 4;

/// What happens to a linear op's products.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Finish {
    Store,
    /// Added to the output.
    Residual,
    /// Gate and up rows lie side by side in the shard.
    Paired(Activation),
    /// The output already holds the gate's products.
    Gate(Activation),
}

/// The shape of a linear op, as far as kernels are specialised for it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Linear {
    pub format: Format,
    /// Stored rows, over all shards.
    pub rows: usize,
    pub cols: usize,
    pub norm: bool,
    pub bias: bool,
    pub finish: Finish,
    /// Whether the inputs are the rows that the step's draws name.
    pub head: bool,
}

impl Linear {
    fn paired(&self) -> bool {
        matches!(self.finish, Finish::Paired(_))
    }

    fn kernel(&self, source: &'static str, integer: bool) -> Kernel {
        let gelu = matches!(self.finish, Finish::Paired(Activation::Gelu) | Finish::Gate(Activation::Gelu));
        Kernel::new(source, &[("INTEGER", integer.into())]).reading(self.format, self.cols).with(&[
            ("BIAS", self.bias.into()),
            ("PAIRED", self.paired().into()),
            ("GATE", matches!(self.finish, Finish::Gate(_)).into()),
            ("RESIDUAL", (self.finish == Finish::Residual).into()),
            ("GELU", gelu.into()),
        ])
    }
}

/// What decides between variants.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Target {
    software: bool,
    subgroups: bool,
    integer_dot: bool,
    workgroup_memory: usize,
}

impl Target {
    pub(crate) fn of(profile: &Profile) -> Self {
        Self {
            software: profile.kind == Kind::Software,
            subgroups: profile.subgroups,
            integer_dot: profile.integer_dot,
            workgroup_memory: profile.workgroup_memory as usize,
        }
    }

    /// Threads in the workgroups of kernels whose threads work alone.
    pub(crate) const THREADS: usize = 64;

    fn reducing(self, kernel: Kernel) -> Kernel {
        kernel.with(&[("SUBGROUPS", self.subgroups.into())])
    }

    /// Bytes of workgroup memory that `lib/reduce.wgsl` takes.
    fn reduction_bytes(self, threads: usize) -> usize {
        16 * if self.subgroups { threads / 4 } else { threads + 8 }
    }

    pub(crate) fn stamp() -> Kernel {
        Kernel::new("stamp", &[])
    }

    pub(crate) fn bandwidth() -> Kernel {
        Kernel::new("bandwidth", &[("THREADS", 256), ("LOADS", 8)])
    }

    pub(crate) fn embed(format: Format, cols: usize) -> Kernel {
        Kernel::new("embed", &[("THREADS", Self::THREADS)]).reading(format, cols)
    }

    /// A matvec for `tokens` at once, or for as many of them as workgroup memory allows.
    pub(crate) fn matvec(self, linear: Linear, tokens: usize) -> Kernel {
        let integer = self.multiplies_bytes(linear.format) && self.subgroups && !self.software;
        let span = linear.format.spec().integers.map_or(1, |integers| integers.span);
        let groups = linear.cols.div_ceil(GROUP);
        let (lanes, slices) = if self.software { (32, 1) } else { (8, (groups / span).next_power_of_two()) };
        let slices = slices.min(32).min(64 / span);
        let threads = lanes * slices;

        // More rows a thread reuse activations better, as long as a few hundred workgroups are left to fill the device.
        let most_rows = if self.software { 2 } else { (linear.rows / 2048).clamp(if integer { 1 } else { 2 }, 4) };
        let least_rows = if linear.paired() { 16usize.div_ceil(lanes) } else { 1 };
        let rows = (1 << most_rows.min(8 / tokens.max(span)).ilog2()).max(least_rows);

        // Spans that a thread loads at once: about 8 groups over all its rows, and no more than a row has.
        let rounds = (groups / span).div_ceil(slices);
        let at_once = (8 / (span * rows.max(tokens))).max(1);
        let depth = span * rounds.div_ceil(rounds.div_ceil(at_once));
        let staged = if integer { 64 * slices * depth } else { 0 };
        if tokens > 1
            && tokens * (4 * lanes * rows * (slices + 4) + staged) + self.reduction_bytes(threads)
                > self.workgroup_memory - size_of_val(linear.format.grid())
        {
            return self.matvec(linear, tokens / 2);
        }
        self.reducing(linear.kernel("matvec", integer)).with(&[
            ("NORM", linear.norm.into()),
            ("HEAD", linear.head.into()),
            ("LANES", lanes),
            ("SLICES", slices),
            ("ROWS", rows),
            ("TOKENS", tokens),
            ("DEPTH", depth),
        ])
    }

    /// Whether a matmul over this format takes its input as bytes.
    pub(crate) fn multiplies_bytes(self, format: Format) -> bool {
        self.integer_dot && !format.is_float()
    }

    /// Bytes of one token in the buffer that `prepare` fills.
    pub(crate) fn prepared_bytes(cols: usize, integer: bool) -> usize {
        if integer { cols / GROUP * 48 } else { 4 * cols }
    }

    pub(crate) fn prepare(self, cols: usize, norm: bool, integer: bool) -> Kernel {
        let threads = if self.software { 16 } else { 128 };
        let constants = [("COLS", cols), ("THREADS", threads), ("NORM", norm.into()), ("INTEGER", integer.into())];
        self.reducing(Kernel::new("prepare", &constants))
    }

    /// The most tokens for which the narrow matmul tile is the faster one.
    pub(crate) fn narrow_tokens(self) -> usize {
        if self.software { 8 } else { 32 }
    }

    pub(crate) fn matmul(self, linear: Linear, narrow: bool) -> Kernel {
        let integer = self.multiplies_bytes(linear.format);
        let roomy = self.workgroup_memory >= 32 << 10;
        let (lanes, rows, teams, tokens) = match (self.software, narrow) {
            (true, true) => (16, 2, 1, 4),
            (true, false) => (16, 2, 1, 32),
            (false, true) => (16, 2, 8, 2),
            // The usual float tile would leave no room for the grid.
            (false, false) if !integer && !roomy && !linear.format.grid().is_empty() => (16, 4, 4, 8),
            (false, false) => (if integer || roomy { 32 } else { 16 }, 4, 8, 8),
        };
        let deepest = match (integer, narrow, roomy) {
            (false, ..) | (true, false, false) => 1,
            (true, false, true) => 2,
            (true, true, _) => 4,
        };
        let depth = deepest.min(1 << linear.cols.div_ceil(GROUP).trailing_zeros());
        let tile = [("LANES", lanes), ("ROWS", rows), ("TEAMS", teams), ("TOKENS", tokens), ("DEPTH", depth)];
        linear.kernel("matmul", integer).with(&tile)
    }

    fn over_heads(source: &'static str, heads: Heads) -> Kernel {
        Kernel::new(source, &[("HEADS", heads.heads), ("KV_HEADS", heads.kv_heads), ("SIZE", heads.size)])
    }

    pub(crate) fn rope_store(heads: Heads, rotated_pairs: usize, pairs: Pairs) -> Kernel {
        let adjacent = (pairs == Pairs::Adjacent).into();
        let constants = [("THREADS", Self::THREADS), ("PAIRS", rotated_pairs), ("ADJACENT", adjacent)];
        Self::over_heads("rope_store", heads).with(&constants)
    }

    /// How many ways decoding splits its keys at most: enough for some hundreds of workgroups.
    pub(crate) fn key_splits(self, heads: Heads) -> usize {
        if self.software { 4 } else { (1024 / heads.kv_heads).clamp(16, 64) }
    }

    pub(crate) fn attention_decode(self, heads: Heads, splits: usize) -> Kernel {
        let group = heads.heads / heads.kv_heads;
        let queries = group.div_ceil(group.div_ceil(4));
        let constants = [("SPLITS", splits), ("QUERIES", queries), ("KEY_UNITS", heads.size / 8)];
        self.reducing(Self::over_heads("attention_decode", heads)).with(&constants)
    }

    pub(crate) fn attention_merge(heads: Heads, splits: usize) -> Kernel {
        Self::over_heads("attention_merge", heads).with(&[("THREADS", Self::THREADS), ("SPLITS", splits)])
    }

    pub(crate) fn attention_prefill(self, heads: Heads) -> Kernel {
        let units = heads.size / 8;
        let (lanes, teams, keys, stride) = match (self.software, units) {
            (true, _) => (1, 8, 16, 1),
            (false, ..=8) => (8, 16, 4, 4),
            (false, _) => (16, 8, 4, 4),
        };
        let own_units = units.div_ceil(lanes);
        let tile = [("LANES", lanes), ("TEAMS", teams), ("KEYS", keys), ("STRIDE", stride), ("OWN_UNITS", own_units)];
        Self::over_heads("attention_prefill", heads).with(&tile)
    }

    pub(crate) fn sample_peaks(self, vocabulary: usize) -> Kernel {
        self.reducing(Kernel::new("sample_peaks", &[("BLOCKS", vocabulary.div_ceil(SAMPLE_BLOCK))]))
    }

    pub(crate) fn sample(self, vocabulary: usize, chunks: usize) -> Kernel {
        self.reducing(Kernel::new("sample", &[("BLOCKS", vocabulary.div_ceil(SAMPLE_BLOCK)), ("CHUNKS", chunks)]))
    }
}
