//! Answers one question through the Rust API:
//!
//!     cargo run --release --example chat -- HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"

use std::io::Write;
use std::process::ExitCode;

use snugfit::{Device, Engine, Event, Message, Model, Options, Plan, Request};

fn main() -> ExitCode {
    // Any executor will do: the engine needs no runtime.
    match pollster::block_on(answer()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn answer() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, question] = arguments.as_slice() else { return Err("usage: chat MODEL QUESTION".into()) };

    // Opening reads the header only, and planning takes no memory.
    let model = Model::open(model).await?;
    let device = Device::best().await?;
    let plan = Plan::new(&model, device.profile(), &Options::default())?;
    eprintln!("{plan}\n");

    let mut engine = Engine::load(&model, device, plan, |_progress| {}).await?;
    engine.submit(Request::chat(&[Message::user(question)]).max_tokens(256))?;
    let mut stdout = std::io::stdout();
    while let Some(event) = engine.next().await? {
        match event {
            Event::Text { text, .. } => write!(stdout, "{text}")?,
            Event::Done { .. } => writeln!(stdout)?,
            _ => {}
        }
        stdout.flush()?;
    }
    Ok(())
}
