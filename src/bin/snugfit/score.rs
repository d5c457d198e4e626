//! `snugfit score`: perplexity by llama-perplexity's method, or the logits of given ids.

use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::json;
use snugfit::{Encoding, Engine, Error, Model, Plan, Result};

use crate::options::{ModelArgs, OrOpen, PlanArgs};
use crate::progress::{self, Bar};
use crate::{input, output};

/// llama-perplexity's context.
const CHUNK: usize = 512;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
#[command(mut_arg("context", |arg| arg.help("Tokens in a chunk [default: 512; with --ids, their number]")))]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The text to measure perplexity on; - is standard input
    #[arg(short, long, required_unless_present = "ids", conflicts_with_all = ["ids", "logits"])]
    file: Option<PathBuf>,
    /// Score only the first N chunks; -1 is all
    #[arg(long, value_name = "N", default_value = "-1", conflicts_with = "ids")]
    chunks: OrOpen<std::num::NonZeroUsize>,
    /// Token ids with commas between them, read exactly as given and -b at a time
    #[arg(long, requires = "logits", value_delimiter = ',', value_parser = |id: &str| id.trim().parse::<u32>())]
    ids: Vec<u32>,
    /// Where to write the logits of --ids: a NumPy file of f32, with a row for each id
    #[arg(long, value_name = "OUT.npy", requires = "ids")]
    logits: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    plan: PlanArgs,
}

pub async fn main(args: Args) -> Result<()> {
    let model = args.model.open().await?;
    match (&args.file, &args.logits) {
        (Some(text), _) => perplexity(&args, &model, text).await,
        (None, Some(out)) => logits(&args, &model, out).await,
        (None, None) => unreachable!("clap requires one of them"),
    }
}

async fn load(args: &Args, model: &Model, tokens: usize) -> Result<Engine> {
    let device = args.plan.device.find().await?;
    let plan = Plan::new(model, device.profile(), &args.plan.options_for(tokens)?)?;
    progress::load(model, device, plan).await
}

/// Cuts the text into separate chunks, and scores the second half of each, so that every token has some context.
async fn perplexity(args: &Args, model: &Model, path: &Path) -> Result<()> {
    let (tokenizer, context) = (model.tokenizer()?, args.plan.context.unwrap_or(CHUNK));
    let mut tokens = tokenizer.encode(&input::text(path)?, Encoding::default())?;
    if !(3..=tokens.len()).contains(&context) {
        return Err(Error::Invalid(format!(
            "{} has {} tokens, which make no chunk of {context} to score\n  \
             give a longer text, or a -c from 3 up to the text's length",
            input::name(path),
            tokens.len()
        )));
    }
    let chunks = (tokens.len() / context).min(args.chunks.0.map_or(usize::MAX, usize::from));
    let mut engine = load(args, model, context).await?;

    let (bar, first, mut losses) = (Bar::new("scoring"), context / 2, Losses::default());
    for (done, chunk) in (1..).zip(tokens.chunks_exact_mut(context).take(chunks)) {
        chunk[0] = tokenizer.bos().unwrap_or(chunk[0]);
        let mut targets = chunk[first + 1..].iter();
        // The last token is only ever a target.
        engine.logits(&chunk[..context - 1], first, |logits| losses.add(loss(logits, targets.next()))).await?;
        bar.show(done, chunks);
        bar.set_remark(format!("({:.3} so far)", losses.perplexity()));
    }
    let (perplexity, error, scored) = (losses.perplexity(), losses.standard_error(), losses.count as u64);
    if !perplexity.is_finite() {
        return Err(Error::NonFinite);
    }
    if args.json {
        return output::json(&json!({
            "perplexity": perplexity, "standard_error": error, "chunks": chunks, "context": context, "scored_tokens": scored,
        }));
    }
    output::status(format_args!("scored {scored} tokens in {chunks} chunks of {context}"));
    output::line(format_args!("perplexity {perplexity:.4} +/- {error:.4}"))
}

/// Minus the logarithm of the target's probability. A target without a logit has none.
fn loss(logits: &[f32], target: Option<&u32>) -> f64 {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let sum: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
    target.and_then(|&id| logits.get(id as usize)).map_or(f64::INFINITY, |logit| sum.ln() - f64::from(logit - largest))
}

#[derive(Default)]
struct Losses {
    count: f64,
    sum: f64,
    squares: f64,
}

impl Losses {
    fn add(&mut self, loss: f64) {
        self.count += 1.0;
        self.sum += loss;
        self.squares += loss * loss;
    }

    fn perplexity(&self) -> f64 {
        (self.sum / self.count).exp()
    }

    fn standard_error(&self) -> f64 {
        let variance = self.squares / self.count - (self.sum / self.count).powi(2);
        self.perplexity() * (variance.max(0.0) / (self.count - 1.0).max(1.0)).sqrt()
    }
}

async fn logits(args: &Args, model: &Model, path: &Path) -> Result<()> {
    let mut shape = [args.ids.len(), 0];
    output::save(path, async |file| {
        let mut engine = load(args, model, args.ids.len()).await?;
        shape[1] = engine.vocabulary();
        let mut written = file.write_all(&npy_header(shape));
        let write = |row: &[f32]| {
            if written.is_ok() {
                written = file.write_all(bytemuck::cast_slice(row));
            }
        };
        engine.logits(&args.ids, 0, write).await?;
        written.map_err(Error::io(format!("cannot write {}", path.display())))
    })
    .await?;
    output::status(format_args!("wrote logits of shape {shape:?} to {}", path.display()));
    if args.json { output::json(&json!({"logits": path.to_string_lossy(), "shape": shape})) } else { Ok(()) }
}

/// Version 1.0 of NumPy's format: magic, the length of a Python literal, and the literal, padded to align the data.
fn npy_header([rows, cols]: [usize; 2]) -> Vec<u8> {
    const LENGTH: usize = 128 - 10;
    let literal = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {cols}), }}");
    let padded = format!("{literal:<width$}\n", width = LENGTH - 1);
    [b"\x93NUMPY\x01\x00".as_slice(), &(LENGTH as u16).to_le_bytes(), padded.as_bytes()].concat()
}
