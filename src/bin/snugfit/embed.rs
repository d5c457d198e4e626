//! `snugfit embed`: a vector for each text.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Instant;

use snugfit::{EmbedOptions, Error, Options, Plan, Pooling, Result};

use crate::options::{ModelArgs, PlanArgs};
use crate::progress::{self, Bar};
use crate::{input, output};

#[derive(clap::Args)]
#[command(mut_arg("parallel", |arg| arg.default_value("16").help("The most texts in one step")))]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The texts. With none and no -f, each line of a pipe is one
    #[arg(value_name = "TEXT")]
    texts: Vec<String>,
    /// Read more texts from a file, one a line; - is standard input
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Which tokens make the vector: mean, cls (the first) or last [default: the model's own]
    #[arg(long, value_parser = pooling)]
    pooling: Option<Pooling>,
    /// Do not scale the vectors to length 1
    #[arg(long)]
    no_normalize: bool,
    /// Drop the end of a text that is too long, instead of refusing it
    #[arg(long)]
    truncate: bool,
    /// Print JSON: a list with a list of numbers for each text
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    plan: PlanArgs,
}

fn pooling(text: &str) -> Result<Pooling, &'static str> {
    match text.to_lowercase().as_str() {
        "mean" => Ok(Pooling::Mean),
        "cls" | "first" => Ok(Pooling::First),
        "last" => Ok(Pooling::Last),
        _ => Err("use mean, cls or last"),
    }
}

pub async fn main(mut args: Args) -> Result<()> {
    args.texts.splice(..0, args.model.take_text());
    let model = args.model.open().await?;
    let piped = (args.texts.is_empty() && !io::stdin().is_terminal()).then(|| input::STDIN.into());
    let lines = args.file.or(piped).map(|path| input::text(&path)).transpose()?.unwrap_or_default();
    let texts: Vec<&str> = args.texts.iter().map(String::as_str).chain(lines.lines()).collect();
    if texts.is_empty() {
        return Err(Error::Invalid(
            "there is no text to embed\n  give some as arguments, or one a line with -f or through a pipe".into(),
        ));
    }

    let (device, asked) = (args.plan.device.find().await?, args.plan.options());
    let plan = Plan::new(&model, device.profile(), &Options { parallel: asked.parallel.min(texts.len()), ..asked })?;
    let mut engine = progress::load(&model, device, plan).await?;

    let (bar, started, mut done) = (Bar::new("embedding"), Instant::now(), 0);
    let print = |vector: Vec<f32>| {
        done += 1;
        let numbers: Vec<String> = vector.iter().map(f32::to_string).collect();
        let line = if args.json {
            let (open, close) = (if done == 1 { '[' } else { ' ' }, if done == texts.len() { ']' } else { ',' });
            format!("{open}[{}]{close}", numbers.join(", "))
        } else {
            numbers.join(" ")
        };
        bar.show(done, texts.len());
        bar.suspend(|| output::line(line))
    };
    let options = EmbedOptions { pooling: args.pooling, normalize: !args.no_normalize, truncate: args.truncate };
    engine.embed_each(&texts, options, print).await?;
    output::status(format_args!("embedded {done} in {:.2} s", started.elapsed().as_secs_f64()));
    Ok(())
}
