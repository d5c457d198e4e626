//! Chooses each kernel's constants for a device and a shape.
//!
//! A GPU wants many threads on few rows, with neighbours loading neighbouring bytes. A software adapter runs a
//! workgroup's threads as SIMD lanes, pays dearly for barriers and for loads that differ between lanes, and so wants
//! each thread to keep whole rows to itself. Both come from the same source.

use super::{Kernel, family};
use crate::graph::{Activation, Index};
use crate::profile::{Avoided, Kind, Profile};
use crate::quant::{Format, GROUP};

/// Logits that share one peak in `sample_peaks.wgsl`.
pub(crate) const SAMPLE_BLOCK: usize = 256;
/// Chunks of logits that `sample.wgsl` can bind.
pub(crate) const SAMPLE_CHUNKS: usize = 4;
/// Words before the tiles that `experts_group.wgsl` writes: where each of up to 1,024 experts' start, and their end.
pub(crate) const EXPERT_STARTS: usize = 1025;
/// Heights of a matrix that between them get every variant of the matvec.
pub(crate) const MATVEC_ROWS: [usize; 3] = [2048, 4096, 8192];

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
    Activate(Activation),
    /// Levelled off at this size.
    Cap(f32),
}

/// What a linear op has a row of output for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Inputs {
    Tokens,
    /// The rows that the step's draws name.
    Draws,
    /// Each token with each of its `used` experts. With `down` a pair has its own row of the input too.
    Pairs {
        used: usize,
        experts: usize,
        down: bool,
    },
}

/// The shape of a linear op, as far as kernels are specialised for it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Linear {
    pub format: Format,
    /// Stored rows, over all shards; of one expert, if there are several.
    pub rows: usize,
    pub cols: usize,
    pub norm: bool,
    pub scale: bool,
    pub bias: bool,
    pub finish: Finish,
    pub inputs: Inputs,
}

impl Linear {
    fn paired(&self) -> bool {
        matches!(self.finish, Finish::Paired(_))
    }

    fn kernel(&self, source: &'static str, integer: bool) -> Kernel {
        let activation = match self.finish {
            Finish::Paired(activation) | Finish::Gate(activation) | Finish::Activate(activation) => activation as usize,
            _ => 0,
        };
        let (used, down) = if let Inputs::Pairs { used, down, .. } = self.inputs { (used, down) } else { (0, false) };
        Kernel::new(source, &[("INTEGER", integer.into())]).reading(self.format, self.cols).with(&[
            ("SCALE", self.scale.into()),
            ("BIAS", self.bias.into()),
            ("PAIRED", self.paired().into()),
            ("GATE", matches!(self.finish, Finish::Gate(_)).into()),
            ("RESIDUAL", (self.finish == Finish::Residual).into()),
            ("ACTIVATE", matches!(self.finish, Finish::Activate(_)).into()),
            ("CAP", matches!(self.finish, Finish::Cap(_)).into()),
            ("ACTIVATION", activation),
            ("USED", used),
            ("DOWN", down.into()),
            ("FAN", if down { 1 } else { used.max(1) }),
        ])
    }
}

/// What decides between variants.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Target {
    pub(super) software: bool,
    subgroups: bool,
    integer_dot: bool,
    tensor_cores: bool,
    workgroup_memory: usize,
    avoided: Avoided,
    matvec_rows: Option<usize>,
    /// Multiply-adds that take about a tenth of a second on a slow device of this kind.
    pub submission_work: u64,
}

impl Target {
    pub(crate) fn of(profile: &Profile) -> Self {
        Self {
            software: profile.kind == Kind::Software,
            subgroups: profile.subgroups,
            integer_dot: profile.integer_dot,
            tensor_cores: profile.tensor_cores,
            workgroup_memory: profile.workgroup_memory as usize,
            avoided: profile.avoided,
            matvec_rows: profile.matvec_rows,
            submission_work: if profile.kind == Kind::Discrete { 100_000_000_000 } else { 20_000_000_000 },
        }
    }

    /// The device as one family of kernels may use it.
    fn seen_by(mut self, source: &str, format: Option<Format>) -> Self {
        let [tensor_cores, integer_dot, subgroups, memory] =
            self.avoided.map(|all| all == 0 || all & family(source, format) == 0);
        self.tensor_cores &= tensor_cores;
        self.integer_dot &= integer_dot;
        self.subgroups &= subgroups;
        if !memory {
            self.workgroup_memory = Profile::default().workgroup_memory as usize;
        }
        self
    }

    /// Threads in the workgroups of kernels whose threads work alone.
    pub(crate) const THREADS: usize = 64;

    pub(super) fn reducing(self, kernel: Kernel) -> Kernel {
        let subgroups = self.seen_by(kernel.source, kernel.format).subgroups;
        kernel.with(&[("SUBGROUPS", subgroups.into())])
    }

    /// Whether this family may run as written by hand in `native/cuda`.
    pub(super) fn has_tensor_cores(self, source: &str, format: Option<Format>) -> bool {
        self.seen_by(source, format).tensor_cores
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

    pub(crate) fn embed(format: Format, cols: usize, index: Index, residual: bool) -> Kernel {
        let constants = [("THREADS", Self::THREADS), ("INDEX", index as usize), ("RESIDUAL", residual.into())];
        Kernel::new("embed", &constants).reading(format, cols)
    }

    /// A matvec for `tokens` at once, or for as many of them as workgroup memory allows.
    pub(crate) fn matvec(mut self, linear: Linear, tokens: usize) -> Kernel {
        self = self.seen_by("matvec", Some(linear.format));
        // Tokens seldom share an expert, so each pair has workgroups of its own.
        let (tokens, all_rows) = match linear.inputs {
            Inputs::Pairs { used, .. } => (1, linear.rows * used),
            _ => (tokens, linear.rows),
        };
        let all_rows = self.matvec_rows.unwrap_or(all_rows);
        let integer = self.integer_dot && !linear.format.is_float() && self.subgroups && !self.software;
        let span = linear.format.spec().integers.map_or(1, |integers| integers.span);
        let groups = linear.cols.div_ceil(GROUP);
        let (lanes, slices) = if self.software { (32, 1) } else { (8, (groups / span).next_power_of_two()) };
        let slices = slices.min(32).min(64 / span);
        let threads = lanes * slices;

        // More rows a thread reuse activations better, as long as a few hundred workgroups are left to fill the device.
        let most_rows =
            if self.software { 2 } else { (all_rows / MATVEC_ROWS[0]).clamp(if integer { 1 } else { 2 }, 4) };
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
            ("HEAD", (linear.inputs == Inputs::Draws).into()),
            ("LANES", lanes),
            ("SLICES", slices),
            ("ROWS", rows),
            ("TOKENS", tokens),
            ("DEPTH", depth),
        ])
    }

    /// Whether a matmul over this format takes its input as bytes.
    pub(crate) fn multiplies_bytes(self, format: Format) -> bool {
        self.seen_by("matmul", Some(format)).integer_dot && !format.is_float()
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

    /// Tokens in the matmul's tile, for steps of up to `tokens`. An expert sees only its share of them.
    pub(crate) fn tile_tokens(self, inputs: Inputs, tokens: usize) -> usize {
        let each = if let Inputs::Pairs { used, experts, .. } = inputs { tokens * used / experts } else { tokens };
        match (self.software, each <= self.narrow_tokens()) {
            (true, true) => 4,
            (true, false) if inputs != Inputs::Tokens => 16,
            (true, false) => 32,
            (false, true) => 16,
            (false, false) => 64,
        }
    }

    pub(crate) fn matmul(self, linear: Linear, tokens: usize) -> Kernel {
        let tile = self.tile_tokens(linear.inputs, tokens);
        let narrow = tile <= 16;
        let integer = self.multiplies_bytes(linear.format);
        let roomy = self.seen_by("matmul", Some(linear.format)).workgroup_memory >= 32 << 10;
        let (lanes, rows, teams, tokens) = match (self.software, narrow) {
            (true, _) => (16, 2, 1, tile),
            (false, true) => (16, 2, 8, tile / 8),
            // The usual float tile would leave no room for the grid.
            (false, false) if !integer && !roomy && !linear.format.grid().is_empty() => (16, 2, 8, tile / 8),
            (false, false) => (if integer || roomy { 32 } else { 16 }, 4, 8, tile / 8),
        };
        let deepest = match (integer, narrow, roomy) {
            (false, ..) | (true, false, false) => 1,
            (true, false, true) => 2,
            (true, true, _) => 4,
        };
        let depth = deepest.min(1 << linear.cols.div_ceil(GROUP).trailing_zeros());
        let tile = [("LANES", lanes), ("ROWS", rows), ("TEAMS", teams), ("TOKENS", tokens), ("DEPTH", depth)];
        let tensor = integer && self.has_tensor_cores("matmul", Some(linear.format));
        linear.kernel("matmul", integer).with(&tile).with(&[("STARTS", EXPERT_STARTS), ("TENSOR", tensor.into())])
    }

    pub(crate) fn sample_peaks(self, vocabulary: usize) -> Kernel {
        self.reducing(Kernel::new("sample_peaks", &[("BLOCKS", vocabulary.div_ceil(SAMPLE_BLOCK))]))
    }

    pub(crate) fn sample(self, vocabulary: usize, chunks: usize) -> Kernel {
        self.reducing(Kernel::new("sample", &[("BLOCKS", vocabulary.div_ceil(SAMPLE_BLOCK)), ("CHUNKS", chunks)]))
    }
}
