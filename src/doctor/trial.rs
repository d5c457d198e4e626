//! Runs one small graph on a GPU and on the CPU, and measures how far apart they are.

use super::subject::Look;
use crate::error::{Error, Result};
use crate::exec::{cpu, gpu};
use crate::plan::Plan;
use crate::plan::host::Sizes;
use crate::plan::program::Layout;
use crate::quant::Format;
use crate::step::Step;
use crate::weights::Weights;

/// What is run, and what is compared.
pub(crate) struct Trial<'a> {
    pub plan: &'a Plan,
    pub weights: &'a Weights,
    pub steps: &'a [Step],
    pub look: Look,
    /// Whether the GPU's memory starts as NaN, and must stay so around the output.
    pub guarded: bool,
}

impl Trial<'_> {
    /// The worst relative error of a row; for sampling, the share of draws that differ.
    pub(super) async fn run(&self, adapter: &gpu::Adapter, layout: Layout) -> Result<f32> {
        let Self { plan: Plan { graph, profile, sizes, .. }, weights, steps, look, guarded } = *self;
        let mut gpu = gpu::Executor::load(adapter, profile, layout, (graph, weights), &mut |_| {}).await?;
        if guarded {
            gpu.poison().await?;
        }
        let mut exact = graph.clone();
        exact.weights.iter_mut().for_each(|weight| weight.format = Format::F32);
        let mut cpu =
            cpu::Executor::load(&exact, weights, Sizes { threads: 1, ..sizes.on_host() }, &mut |_| {}).await?;

        let (mut errors, mut most_tokens) = (Vec::new(), 0);
        for step in steps {
            cpu.run(step)?;
            gpu.submit(step)?;
            let (cells, tokens) = (gpu.collect().await?, step.tokens.len());
            most_tokens = tokens.max(most_tokens);
            match look {
                Look::Value => {
                    let (mut found, width) = (Vec::new(), graph.widths[graph.head.input.0]);
                    gpu.hidden(0..tokens, &mut found).await?;
                    errors.extend(found.chunks(width).zip(cpu.hidden(0..tokens).chunks(width)).map(distance));
                    if guarded {
                        // An earlier and wider value may have had the same buffer.
                        let (registers, widths) = graph.registers();
                        untouched(&gpu.hidden_buffer().await?[most_tokens * widths[registers[graph.head.input.0]]..])?;
                    }
                }
                Look::Logits => {
                    let rows: Vec<usize> = (0..tokens).rev().collect();
                    let [mut found, mut expected] = [(); 2].map(|()| vec![0.0; tokens * graph.vocabulary()]);
                    gpu.logits(&rows, &mut found).await?;
                    cpu.logits(&rows, &mut expected)?;
                    // A row can be one number near zero, so all rows are measured together.
                    errors.push(distance((&found, &expected)));
                    if guarded {
                        untouched(&gpu.beyond_logits(most_tokens).await?)?;
                    }
                }
                Look::Draws => {
                    let differs = |cell: u32| f32::from(cells[cell as usize] != cpu.drawn(cell));
                    errors.extend(step.draws.iter().map(|draw| differs(draw.cell)));
                    for ((draw, found), expected) in step.draws.iter().zip(&gpu.scores).zip(&cpu.scores) {
                        let Some(count) = draw.extras.top.map(|count| count as usize) else { continue };
                        let near = |a: &f32, b: &f32| (a - b).abs() <= 1e-3 * b.abs().max(1.0);
                        let agree = near(&found.taken, &expected.taken)
                            && found.ids[..count] == expected.ids[..count]
                            && found.top[..count].iter().zip(&expected.top).all(|(a, b)| near(a, b));
                        errors.push(f32::from(!agree));
                    }
                }
            }
        }
        Ok(match look {
            Look::Draws => errors.iter().sum::<f32>() / errors.len() as f32,
            _ => errors.into_iter().fold(0.0, f32::max),
        })
    }
}

fn untouched(guard: &[f32]) -> Result<()> {
    if guard.iter().all(|word| word.to_bits() == u32::MAX) {
        return Ok(());
    }
    Err(Error::Device("a kernel wrote outside its output".into()))
}

/// The relative error of a row; infinite if it holds NaN.
pub(crate) fn distance((found, expected): (&[f32], &[f32])) -> f32 {
    let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|value| f64::from(value).powi(2)).sum::<f64>();
    let error = squares(&mut found.iter().zip(expected).map(|(a, b)| a - b)) / squares(&mut expected.iter().copied());
    if error.is_nan() { f32::INFINITY } else { error.sqrt() as f32 }
}
