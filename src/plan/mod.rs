//! The planner: a pure function from a model's header and a device's profile to every byte and every dispatch.

mod bandwidth;
mod check;
pub(crate) mod host;
mod lower;
mod memory;
mod options;
mod place;
pub(crate) mod program;
mod report;
mod shard;
mod sizes;

pub(crate) use bandwidth::bandwidth_layout;
pub use options::Options;
pub use report::{DeviceMemory, HostMemory, Report};
pub(crate) use shard::pieces;
pub(crate) use sizes::Sizes;

use self::memory::Memory;
use self::program::{Buffer, Layout};
use crate::error::{Alternative, Bytes, Error, Result};
use crate::graph::{Graph, Op, Weight};
use crate::kernel::Target;
use crate::model::Model;
use crate::profile::{Kind, Profile};
use crate::quant::Format;
use crate::step::PAGE;

/// Left to the driver, for pipelines, command buffers and its allocator's rounding.
const RESERVE: u64 = 192 << 20;
/// The most context that is chosen unasked.
const DEFAULT_CONTEXT: usize = 8192;
/// The least context that is chosen unasked, or offered as an alternative.
const LEAST_CONTEXT: usize = 256;
/// Lack of memory lowers the batch this far at most.
const LEAST_BATCH: usize = 32;
/// Pieces that weights and cache may be cut into.
const MAX_PIECES: u64 = 1 << 18;

/// Where every byte of a model will go on one device. It prints as a table.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) graph: Graph,
    /// The device, narrowed by the options.
    pub(crate) profile: Profile,
    pub(crate) sizes: Sizes,
    /// `None` on the CPU, which interprets the graph, and in a plan that is far from fitting.
    pub(crate) layout: Option<Layout>,
    report: Report,
}

impl Plan {
    /// Plans a model on a device, from the header alone.
    ///
    /// # Errors
    /// [`Error::DoesNotFit`], with options that would fit, when the plan is over the budget.
    pub fn new(model: &Model, profile: &Profile, options: &Options) -> Result<Self> {
        let plan = Self::draft(model, profile, options)?;
        plan.report.require_fit()?;
        Ok(plan)
    }

    /// Like [`Plan::new`], but also returns a plan that is over the budget, which can be shown and not loaded.
    pub fn draft(model: &Model, profile: &Profile, options: &Options) -> Result<Self> {
        let mut plan = Self::of_graph(model.graph()?, model.trained_context()?, profile, options)?;
        plan.report.model = model.name().into();
        Ok(plan)
    }

    /// The plan's figures.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// Tells before loading whether the model can generate text.
    ///
    /// # Errors
    /// [`Error::Unsupported`] for an encoder such as BERT, which only makes embeddings.
    pub fn require_causal(&self) -> Result<()> {
        if self.graph.is_causal() { Ok(()) } else { Err(Error::only_embeds()) }
    }

    /// Tokens of context.
    pub fn context(&self) -> usize {
        self.sizes.context
    }

    /// The most tokens in one step.
    pub fn batch(&self) -> usize {
        self.sizes.batch
    }

    /// The bytes that a step which draws a token cannot avoid moving: each weight that it uses once, its recurrent
    /// state both ways, and `tokens` tokens of the cache. Over the device's bandwidth, this is the least time that
    /// the step can take.
    pub fn step_bytes(&self, tokens: usize) -> u64 {
        let graph = &self.graph;
        let mut shares = vec![1.0; graph.weights.len()];
        let mut others = graph.states.iter().map(|state| 8 * state.elements() as u64).sum();
        for op in &graph.ops {
            match op {
                Op::Embed { table, .. } if *table != graph.head.matrix.weight => shares[table.0] = 0.0,
                Op::Experts(op) => {
                    for matrix in op.gate.iter().chain([&op.up, &op.down]) {
                        shares[matrix.weight.0] = op.used as f64 / op.count as f64;
                    }
                }
                Op::Attention(op) => {
                    let heads = graph.caches[op.cache.0];
                    let keys = tokens.min(self.sizes.context).min(heads.window.unwrap_or(usize::MAX));
                    others += shard::page_bytes(heads) / PAGE as u64 * (heads.kv_heads * keys) as u64;
                }
                _ => {}
            }
        }
        let bytes = |Weight { tensor, format, .. }: &Weight| format.bytes(tensor.rows as u64 * tensor.cols as u64);
        graph
            .weights
            .iter()
            .zip(shares)
            .fold(others, |sum: u64, (weight, share)| sum + (bytes(weight) as f64 * share) as u64)
    }

    /// The name and the complete WGSL of each kernel variant that the plan runs; none on the CPU.
    pub fn shaders(&self) -> impl Iterator<Item = (String, String)> {
        self.layout.iter().flat_map(|layout| &layout.kernels).map(|kernel| (kernel.to_string(), kernel.wgsl()))
    }

    pub(crate) fn of_graph(mut graph: Graph, trained: usize, profile: &Profile, options: &Options) -> Result<Self> {
        options.validate()?;
        options.quantize.into_iter().for_each(|format| graph.quantize(format));
        graph.cache_in(options.kv);
        let wanted = options.context.unwrap_or(trained.min(DEFAULT_CONTEXT));
        if let Some(most) = graph.positions().filter(|&most| wanted > most) {
            return Err(Error::Invalid(format!(
                "this model has embeddings for {most} positions, and the context is {wanted}\n  use -c {most} or less"
            )));
        }
        let profile = options.narrow(profile);
        let planner = Planner { graph: &graph, profile: &profile, options };

        let mut attempt = planner.fit(wanted)?;
        let shorter = if attempt.fits() { None } else { planner.longest_context(wanted) };
        if let (None, Some(context)) = (options.context, shorter) {
            attempt = planner.fit(context)?;
        }
        let (sizes, mut report) = (attempt.sizes, attempt.report(&profile, options.kv));
        if !report.fits {
            report.alternatives = planner.alternatives(wanted, shorter)?;
        }
        report.notes = notes(options, sizes, wanted, trained);
        let layout = attempt.layout;
        if let Some(layout) = &layout {
            check::check(layout, &graph, &profile, sizes).map_err(|complaint| {
                Error::Unsupported(format!(
                    "the plan is unsound: {complaint}\n  please report this as a fault in snugfit"
                ))
            })?;
        }
        graph.settle(sizes.context);
        Ok(Self { graph, profile, sizes, layout, report })
    }
}

impl std::fmt::Display for Plan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.report.fmt(f)
    }
}

fn notes(options: &Options, sizes: Sizes, wanted: usize, trained: usize) -> Vec<String> {
    let Sizes { context, batch, .. } = sizes;
    let notes = [
        (context < wanted, format!("the context is {context} tokens, the most that fits")),
        (context > trained, format!("the model was trained on {trained} tokens of context; answers degrade beyond")),
        (batch < options.batch.min(context), format!("the batch is lowered from {} to {batch} to fit", options.batch)),
    ];
    notes.into_iter().filter_map(|(applies, note)| applies.then_some(note)).collect()
}

fn require_few(what: &str, pieces: u64, limit: u64) -> Result<()> {
    if pieces <= MAX_PIECES {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "under a binding limit of {}, {what} would be cut into more than {MAX_PIECES} pieces\n  \
         raise --max-binding, or lower the context with -c",
        Bytes(limit)
    )))
}

/// A plan for one choice of sizes.
struct Attempt {
    sizes: Sizes,
    device: DeviceMemory,
    host: HostMemory,
    layout: Option<Layout>,
}

impl Attempt {
    fn fits(&self) -> bool {
        self.device.total <= self.device.budget.unwrap_or(u64::MAX)
            && self.host.total <= self.host.budget.unwrap_or(u64::MAX)
    }

    fn report(&self, profile: &Profile, kv: Format) -> Report {
        Report {
            fits: self.fits(),
            model: String::new(),
            device_name: profile.name.clone(),
            device_kind: profile.kind,
            context: self.sizes.context,
            batch: self.sizes.batch,
            parallel: self.sizes.parallel,
            kv: kv.name().to_lowercase(),
            device: self.device,
            host: self.host,
            notes: Vec::new(),
            alternatives: Vec::new(),
        }
    }
}

#[derive(Clone, Copy)]
struct Planner<'a> {
    graph: &'a Graph,
    profile: &'a Profile,
    options: &'a Options,
}

impl Planner<'_> {
    fn attempt(self, context: usize, batch: usize) -> Result<Attempt> {
        let (graph, profile, sizes) = (self.graph, self.profile, Sizes::new(self.graph, self.options, context, batch));
        if profile.kind == Kind::Cpu {
            let host::Footprint { weights, cache, state, scratch } = host::footprint(graph, sizes.on_host());
            let (total, budget) = (weights + cache + state + scratch, self.options.memory.or(profile.host_memory));
            let host = HostMemory { weights, cache, state, scratch, total, budget };
            return Ok(Attempt { sizes, device: DeviceMemory::default(), host, layout: None });
        }
        let mut graph = graph.clone();
        graph.settle(context);
        let (graph, mut memory) = (&graph, Memory::new(profile));
        self.require_few_pieces(sizes, memory.limit)?;
        let placed = place::place(graph, &mut memory, Target::of(profile), sizes)?;
        let shared = profile.host_memory.filter(|_| matches!(profile.kind, Kind::Unified | Kind::Integrated));
        let budget = self.options.memory.or(profile.memory.into_iter().chain(shared).min());
        let largest_binding = memory.largest_binding;
        let measure =
            |buffers: &[Buffer]| DeviceMemory { budget, largest_binding, ..DeviceMemory::of(buffers, RESERVE) };
        // Weights are tiled in one buffer on their way to the ring.
        let scratch = placed.staging.ring[0].size;
        let host = HostMemory { scratch, total: scratch, budget: profile.host_memory, ..HostMemory::default() };
        let mut attempt = Attempt { sizes: placed.sizes, device: measure(&memory.buffers), host, layout: None };
        // Lowering takes the longest, and adds only the dispatches' uniforms.
        if attempt.fits() {
            let pools = graph
                .caches
                .iter()
                .zip(&placed.pools)
                .flat_map(|(&heads, pools)| pools.iter().map(move |pool| (heads, pool)));
            let passes = pools.flat_map(|(heads, pool)| lower::key_windows(heads, pool, placed.sizes));
            require_few("attention", passes.take(MAX_PIECES as usize + 1).count() as u64, memory.limit)?;
            let layout = lower::lower(graph, memory, Target::of(profile), &placed);
            (attempt.device, attempt.layout) = (measure(&layout.buffers), Some(layout));
        }
        Ok(attempt)
    }

    /// Refuses at once what would take long, and much memory, merely to plan.
    fn require_few_pieces(self, sizes: Sizes, limit: u64) -> Result<()> {
        let weights =
            self.graph.weights.iter().map(|each| each.format.bytes(each.tensor.rows as u64 * each.tensor.cols as u64));
        let caches = self
            .graph
            .caches
            .iter()
            .map(|&heads| shard::page_bytes(heads) * (heads.kv_heads * sizes.pages_of(heads)) as u64);
        let bytes: u64 = weights.chain(caches).sum();
        require_few("the weights and the cache", bytes / limit.max(1), limit)
    }

    /// The largest batch that fits with this context; if none does, the one that was asked for.
    fn fit(self, context: usize) -> Result<Attempt> {
        let asked = self.attempt(context, self.options.batch)?;
        let mut batch = asked.sizes.batch;
        while !asked.fits() && batch > LEAST_BATCH {
            batch = (batch / 2).max(LEAST_BATCH);
            let smaller = self.attempt(context, batch)?;
            if smaller.fits() {
                return Ok(smaller);
            }
        }
        Ok(asked)
    }

    /// The longest context of whole pages, below `refused`, that fits.
    fn longest_context(self, refused: usize) -> Option<usize> {
        let (mut fitting, mut over) = (LEAST_CONTEXT / PAGE - 1, refused.div_ceil(PAGE));
        while fitting + 1 < over {
            let pages = fitting.midpoint(over);
            let fits =
                self.attempt(pages * PAGE, self.options.batch.min(LEAST_BATCH)).is_ok_and(|attempt| attempt.fits());
            *(if fits { &mut fitting } else { &mut over }) = pages;
        }
        Some(fitting * PAGE).filter(|&context| context >= LEAST_CONTEXT)
    }

    fn alternatives(self, context: usize, shorter: Option<usize>) -> Result<Vec<Alternative>> {
        let offer = |options: String, effect: &str| Alternative { options, effect: effect.into() };
        let mut found = Vec::from_iter(shorter.map(|context| offer(format!("-c {context}"), "a shorter context")));
        for format in [Format::Q8_0, Format::Q4_0] {
            let mut graph = self.graph.clone();
            graph.quantize(format);
            if (Planner { graph: &graph, ..self }).fit(context)?.fits() {
                let options = format!("--quantize {}", format.name().to_lowercase());
                found.push(offer(options, "smaller weights, and slightly worse answers"));
                break;
            }
        }
        let cpu = Profile { kind: Kind::Cpu, ..self.profile.clone() };
        if self.profile.kind != Kind::Cpu && cpu.host_memory.is_some() {
            let options = Options { memory: None, ..self.options.clone() };
            if (Planner { profile: &cpu, options: &options, ..self }).fit(context)?.fits() {
                found.push(offer("--device cpu".into(), "runs on the CPU, which is slower"));
            }
        }
        Ok(found)
    }
}
