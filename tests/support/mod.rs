//! Loads models and compares logits, for the tests of the library.
#![allow(dead_code, reason = "each test binary uses its own part")]

use std::collections::BTreeMap;

use pollster::block_on;
use snugfit::{Device, Engine, Event, Kind, Model, Options, Outcome, Plan, Request};

/// Where a test runs a model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum On {
    Cpu,
    /// The best adapter, with the kernel variants that it gets by default.
    Adapter,
    /// The best adapter, with the variants that a desktop GPU gets, even if it is a software one.
    AsGpu,
}

pub fn load(model: &Model, on: On, options: &Options) -> Engine {
    try_load(model, on, options).unwrap()
}

pub fn try_load(model: &Model, on: On, options: &Options) -> snugfit::Result<Engine> {
    let device = match on {
        On::Cpu => Device::cpu(),
        _ => block_on(Device::gpu()).expect("the tests need an adapter: tests/run installs one"),
    };
    let mut profile = device.profile().clone();
    if on == On::AsGpu {
        (profile.kind, profile.integer_dot) = (Kind::Discrete, profile.subgroups);
    }
    let plan = Plan::new(model, &profile, options)?;
    block_on(Engine::load(model, device, plan, |_| {}))
}

pub fn logits(engine: &mut Engine, ids: &[u32]) -> Vec<Vec<f32>> {
    let mut rows = Vec::new();
    block_on(engine.logits(ids, 0, |row| rows.push(row.to_vec()))).unwrap();
    assert_eq!(rows.len(), ids.len());
    rows
}

/// The outcomes of requests that are submitted together, in their order.
pub fn complete(engine: &mut Engine, requests: impl IntoIterator<Item = Request>) -> Vec<Outcome> {
    requests.into_iter().for_each(|request| _ = engine.submit(request).unwrap());
    let mut outcomes = BTreeMap::new();
    while let Some(event) = block_on(engine.next()).unwrap() {
        if let Event::Done { request, outcome } = event {
            assert!(outcomes.insert(request, outcome).is_none());
        }
    }
    outcomes.into_values().collect()
}

pub fn row_error(found: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(found.len(), expected.len());
    let difference: f64 = found.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    (difference / expected.iter().map(|b| f64::from(*b).powi(2)).sum::<f64>()).sqrt()
}

/// The relative error of the rows, at the upper quartile and at worst.
pub fn row_errors(found: &[Vec<f32>], expected: &[Vec<f32>]) -> (f64, f64) {
    assert_eq!(found.len(), expected.len());
    let mut errors: Vec<f64> = found.iter().zip(expected).map(|(found, expected)| row_error(found, expected)).collect();
    errors.sort_by(f64::total_cmp);
    (errors[errors.len() * 3 / 4], errors[errors.len() - 1])
}

pub fn random_ids(count: usize, vocabulary: usize, seed: u64) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| rng.u32(..vocabulary as u32)).collect()
}

/// Whether this is `tests/run --full`, which takes more cases.
pub fn is_full() -> bool {
    std::env::var_os("SNUGFIT_FULL").is_some()
}
