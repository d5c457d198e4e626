//! Logits and perplexity against llama.cpp's, as `tests/peer/record_reference.py` recorded them.
//!
//! Software adapters compile slowly, so a plain run deals the GPU setups out among the models. `SNUGFIT_FULL=1`
//! gives every model every setup.

mod support;

use std::path::{Path, PathBuf};

use half::f16;
use serde_json::Value;
use snugfit::synthetic::{Mix, Scaling, Shape, Synthetic};
use snugfit::{Format, Model, Options};
use support::{On, is_full, load, logits, row_errors};

/// The relative error that three quarters of the rows stay within.
const FLOAT: f64 = 4e-3;
const QUANTIZED: f64 = 5e-2;
/// How many tolerances the worst row may be off.
const WORST: f64 = 4.0;

/// One way to run a model.
#[derive(Clone, Copy, Debug)]
struct Setup {
    on: On,
    /// Default WebGPU limits, and bindings of 1 MiB.
    tight: bool,
    batch: usize,
}

/// The last is lowered to the largest that fits.
const BATCHES: [usize; 3] = [1, 13, 1 << 20];

fn cpu_setups() -> impl Iterator<Item = Setup> {
    BATCHES.map(|batch| Setup { on: On::Cpu, tight: false, batch }).into_iter()
}

fn gpu_setups() -> Vec<Setup> {
    let devices = [(On::Adapter, false), (On::AsGpu, false), (On::Adapter, true), (On::AsGpu, true)];
    devices.into_iter().flat_map(|(on, tight)| BATCHES.map(|batch| Setup { on, tight, batch })).collect()
}

/// The models of awkward shapes. RoPE's scalings go to float ones, whose tolerance is the tighter.
fn awkward() -> [(&'static str, Synthetic); 6] {
    let sized = |[embed, ff, heads, kv_heads, head_size, vocabulary]: [usize; 6]| Shape {
        embed,
        ff,
        heads,
        kv_heads,
        head_size,
        vocabulary,
        context: 256,
        ..Shape::TINY
    };
    let (factor, original) = (4.0, 64);
    let linear = Shape { rope_scaling: Scaling::Linear { factor }, biases: true, ..sized([200, 300, 3, 1, 80, 1001]) };
    let llama3 = Shape { rope_scaling: Scaling::Llama3 { factor, original }, ..sized([288, 416, 6, 2, 96, 777]) };
    let yarn = Shape { rope_scaling: Scaling::Yarn { factor, original }, ..sized([96, 160, 7, 1, 128, 49_954]) };
    let tied = Shape { tied: true, ..sized([160, 224, 4, 4, 80, 49_954]) };
    let biased = Shape { biases: true, rope_base: 1e6, ..sized([448, 768, 7, 1, 64, 3001]) };
    [
        ("linear-head80", Synthetic::new(linear, Mix::Only(Format::F16))),
        ("llama3-head96", Synthetic::new(llama3, Mix::Only(Format::BF16))),
        ("yarn-head128", Synthetic::new(yarn, Mix::Only(Format::F16))),
        ("tied-vocabulary", Synthetic::new(tied, Mix::Q4_0)),
        ("seven-heads", Synthetic::new(biased, Mix::Q4_K_M)),
        ("head256", Synthetic::new(sized([512, 1280, 2, 1, 256, 2050]), Mix::Q4_K_M)),
    ]
}

fn formats() -> impl Iterator<Item = (&'static str, Synthetic)> {
    Format::ALL.iter().map(|&format| (format.name(), Synthetic::new(Shape::TINY, Mix::Only(format))))
}

fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/reference").join(name)
}

fn index() -> Value {
    serde_json::from_slice(&std::fs::read(data("index.json")).unwrap()).unwrap()
}

/// The recorded columns of each row. Rows take turns, so that together they cover the vocabulary evenly, end to end.
fn sample(rows: &[Vec<f32>], columns: usize) -> Vec<Vec<f32>> {
    let column = |row: usize, at: usize| (at * rows.len() + row) * (rows[row].len() - 1) / (columns * rows.len() - 1);
    (0..rows.len()).map(|row| (0..columns).map(|at| rows[row][column(row, at)]).collect()).collect()
}

fn compare(name: &str, model: &Model, options: &Options, tolerance: f64, setups: impl IntoIterator<Item = Setup>) {
    let ids: Vec<u32> = serde_json::from_value(index()[name]["ids"].take()).unwrap();
    let halves: Vec<f16> = bytemuck::pod_collect_to_vec(&std::fs::read(data(&format!("{name}.f16"))).unwrap());
    let columns = halves.len() / ids.len();
    let expected: Vec<Vec<f32>> = halves.chunks(columns).map(|row| row.iter().map(|x| x.to_f32()).collect()).collect();

    let within = |setup @ Setup { on, tight, batch }| {
        let max_binding = tight.then_some(1 << 20);
        let options = Options { context: Some(256), batch, portable: tight, max_binding, ..options.clone() };
        let found = logits(&mut load(model, on, &options), &ids);
        let (quartile, worst) = row_errors(&sample(&found, columns), &expected);
        println!("{name}, {setup:?}: {quartile:.1e} at the upper quartile, {worst:.1e} at worst");
        found.iter().flatten().all(|logit| logit.is_finite()) && quartile < tolerance && worst < WORST * tolerance
    };
    let failed: Vec<Setup> = setups.into_iter().filter(|&setup| !within(setup)).collect();
    assert!(failed.is_empty(), "{name} is not within {tolerance:e} of llama.cpp under {failed:?}");
}

fn compare_synthetic((name, recipe): (&str, Synthetic), setups: impl IntoIterator<Item = Setup>) {
    let is_float = matches!(recipe.mix, Mix::Only(Format::F32 | Format::F16 | Format::BF16));
    let tolerance = if is_float { FLOAT } else { QUANTIZED };
    compare(name, &recipe.model().unwrap(), &Options::default(), tolerance, setups);
}

/// With `SNUGFIT_SAVE_MODELS=FOLDER`, this also hands the models to the recording script.
#[test]
fn synthetic_models_are_the_recorded_ones() {
    let checksum = |(name, recipe): (&'static str, Synthetic)| {
        let mut file = Vec::new();
        recipe.write(&mut file).unwrap();
        if let Some(folder) = std::env::var_os("SNUGFIT_SAVE_MODELS") {
            std::fs::write(Path::new(&folder).join(format!("{name}.gguf")), &file).unwrap();
        }
        (name, file.as_chunks().0.iter().fold(0u64, |sum, &word| sum.wrapping_add(u64::from_le_bytes(word))))
    };
    let checksums: Vec<_> = awkward().into_iter().chain(formats()).map(checksum).collect();
    for (name, checksum) in checksums {
        assert_eq!(index()[name]["checksum"], checksum, "{name} has changed: run tests/peer/record_reference.py");
    }
}

#[test]
fn every_model_matches_on_the_cpu() {
    awkward().into_iter().chain(formats()).for_each(|model| compare_synthetic(model, cpu_setups()));
}

/// Runs the awkward models at these places in the table. Between them, the six meet every setup.
fn awkward_on_the_gpu(places: std::ops::Range<usize>) {
    let (models, setups) = (awkward(), gpu_setups());
    for place in places {
        // One setup with the device's own limits, and one with tight limits, other variants and another batch.
        let share = [setups[(place + 3) % 6], setups[6 + place / 3 * 3 + (place + 1) % 3]];
        compare_synthetic(models[place], if is_full() { setups.clone() } else { share.to_vec() });
    }
}

#[test]
fn awkward_float_models_match_on_the_gpu() {
    awkward_on_the_gpu(0..3);
}

#[test]
fn awkward_quantized_models_match_on_the_gpu() {
    awkward_on_the_gpu(3..6);
}

/// A plain run leaves most formats to the kernels' own cases.
#[test]
fn formats_match_on_the_gpu() {
    let pairs = formats().zip(gpu_setups().into_iter().cycle().step_by(5));
    for (model, setup) in pairs.filter(|((name, _), _)| is_full() || *name == "Q3_K") {
        compare_synthetic(model, [setup]);
    }
}

/// `tests/run` repeats this test at each subgroup size.
#[test]
fn subgroup_variants_match() {
    let setups = gpu_setups().into_iter().filter(|setup| !setup.tight && setup.batch != 13);
    compare_synthetic(awkward()[4], setups.filter(|setup| is_full() || setup.on == On::AsGpu));
}

/// A trained model, as safetensors from the hub. llama.cpp ran GGUF files of the same weights.
#[cfg(feature = "hub")]
mod smollm2 {
    use super::*;

    const ID: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

    /// `plain` is the place of the GPU setup that a plain run takes.
    fn check(name: &str, quantize: Option<Format>, tolerance: f64, plain: usize) {
        let model = pollster::block_on(Model::open(ID)).unwrap();
        let gpu = if is_full() { gpu_setups() } else { vec![gpu_setups()[plain]] };
        compare(name, &model, &Options { quantize, ..Options::default() }, tolerance, cpu_setups().chain(gpu));
    }

    #[test]
    fn logits_match() {
        check("smollm2-F16", None, FLOAT, 8);
    }

    #[test]
    fn logits_match_when_quantized_while_loading() {
        check("smollm2-Q8_0", Some(Format::Q8_0), QUANTIZED, 1);
    }

    #[cfg(feature = "cli")]
    #[test]
    fn perplexity_is_within_half_a_percent() {
        let expected = index()["smollm2-F16"]["perplexity"].as_f64().unwrap();
        for device in if is_full() { &["cpu", "gpu"][..] } else { &["cpu"] } {
            let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_snugfit"));
            let output = command.args(["score", ID, "--json", "--device", device, "-f"]).arg(data("text.txt")).output();
            let output = output.unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            let found = serde_json::from_slice::<Value>(&output.stdout).unwrap()["perplexity"].as_f64().unwrap();
            println!("perplexity on the {device}: {found} for {expected}");
            assert!((found / expected - 1.0).abs() < 0.005);
        }
    }
}
