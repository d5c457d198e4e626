//! A model that is shared among GPUs and the host gives what it gives on one device, in exactly the planned memory.

mod support;

use pollster::block_on;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use snugfit::synthetic::{Hybrid, Shape, Synthetic};
use snugfit::{Device, Engine, Error, Finish, Model, Options, Plan, Request, Sampling};
use support::{On, budget_for, changed, complete, is_full, load, logits, logprobs, random_ids, row_error, try_load};

const CONTEXT: usize = 320;

fn shapes() -> impl Strategy<Value = Shape> {
    let hybrids = [0, 12].map(|experts| Some(Hybrid { key_heads: 1, value_heads: 2, experts, used: 6 }));
    let (hybrid, embed) =
        (prop::sample::select([&[None, None][..], &hybrids].concat()), prop::sample::select(vec![96, 256]));
    (hybrid, embed, 1..=3usize, 300..4000usize, any::<[bool; 2]>()).prop_map(
        |(hybrid, embed, heads, vocabulary, [tied, biases])| {
            let (ff, biases) = (if hybrid.is_some() { 160 } else { 1056 }, biases && hybrid.is_none());
            Shape { layers: 4, embed, ff, heads: 2 * heads, vocabulary, tied, biases, hybrid, ..Shape::TINY }
        },
    )
}

fn assert_planned(engine: &Engine) {
    let (Some(found), planned) = (engine.allocations(), engine.report().device) else {
        return assert_eq!(std::env::consts::OS, "macos", "only Metal has no allocator report");
    };
    // A driver may round each buffer up to its own alignment.
    let planned = planned.total - planned.reserve;
    assert!((planned..=planned + 256 * found.buffers as u64).contains(&found.bytes), "{found:?} for {planned}");
}

proptest! {
    #![proptest_config(Config {
        cases: if is_full() { 40 } else { 5 },
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    })]

    #[test]
    fn a_plan_is_refused_with_alternatives_or_runs_to_a_full_context(
        shape in shapes(),
        mix in prop::sample::select(vec!["F16", "F16", "Q4_K_M", "Q8_0"]),
        (share, gpus) in (0.0..1.1, prop::sample::select(vec![1, 1, 2, 3])),
        (batch, bits) in (prop::sample::select(vec![1, 13, 70, 512]), 17.0..24.0),
    ) {
        let model = Synthetic::new(shape, mix.parse().unwrap()).model().unwrap();
        let (on, max_binding) = (On::Several(gpus), Some(f64::exp2(bits) as u64));
        let ample = Options { context: Some(CONTEXT), batch, max_binding, ..Options::default() };
        prop_assume!(Plan::new(&model, on.device().profile(), &ample).is_ok());
        let options = Options { memory: Some(budget_for(&model, On::Adapter, &ample, share / gpus as f64)), ..ample };
        let (alternatives, engine) = match try_load(&model, on, &options) {
            Ok(engine) => (engine.report().alternatives.clone(), Some(engine)),
            Err(Error::DoesNotFit { alternatives, .. }) if !alternatives.is_empty() => (alternatives, None),
            Err(error) => panic!("{error}"),
        };
        for alternative in alternatives {
            let device = if alternative.options.contains("cpu") { Device::cpu() } else { on.device() };
            let plan = Plan::new(&model, device.profile(), &changed(&options, &alternative.options)).unwrap();
            prop_assert!(engine.is_none() || plan.report().host.weights == 0);
        }
        let Some(mut engine) = engine else { return Ok(()) };
        println!("{mix}, batch {batch}: {}, {:?}", engine.report().summary(), engine.report().notes);
        prop_assert!(engine.report().gpus.iter().all(|gpu| Some(gpu.memory.total) <= options.memory));
        assert_planned(&engine);

        let (loaded, ids) = (engine.allocations(), random_ids(CONTEXT, shape.vocabulary, 3));
        let expected = logits(&mut load(&model, On::Cpu, &Options { context: Some(CONTEXT), ..Options::default() }), &ids);
        let found = logits(&mut engine, &ids);
        let mut errors = Vec::from_iter(found.iter().zip(&expected).map(|(found, expected)| row_error(found, expected)));
        errors.sort_by(f64::total_cmp);
        // A router's near tie changes a row, and those that attend to it.
        let typical = errors[CONTEXT * if shape.hybrid.is_some_and(|each| each.experts > 0) { 2 } else { 3 } / 4];
        prop_assert!(typical < if mix.starts_with('Q') { 5e-2 } else { 4e-3 }, "the error is {typical}");
        let outcome = complete(&mut engine, [Request::tokens(&ids[..CONTEXT - 8]).sampling(Sampling::GREEDY)]).remove(0);
        prop_assert!(outcome.finish == Finish::Stop || outcome.tokens.len() == 8);
        prop_assert_eq!(engine.allocations(), loaded);
    }
}

fn model() -> Model {
    let shape = Shape { layers: 6, embed: 128, ff: 1024, heads: 2, kv_heads: 1, vocabulary: 3000, ..Shape::TINY };
    Synthetic::new(shape, "F32".parse().unwrap()).model().unwrap()
}

/// Prompts of several batches, which follow each other through the GPUs, among replies that are under way.
fn crowd(engine: &mut Engine) -> Vec<Vec<u32>> {
    let sampling = Sampling { repeat_penalty: 1.2, ..Sampling::default() };
    let request = |length: usize| Request::tokens(random_ids(length, 3000, length as u64)).sampling(sampling).seed(1);
    let outcomes = complete(engine, [5, 170, 33, 130].map(|length| request(length).max_tokens(12)));
    let scored = logprobs(engine, request(100).max_tokens(0).prompt_logprobs(1)).into_iter().map(|each| each.top[0].0);
    outcomes.into_iter().map(|outcome| outcome.tokens).chain([scored.collect()]).collect()
}

#[test]
fn replies_are_the_same_wherever_the_weights_are() {
    let (model, options) = (model(), Options { context: Some(512), batch: 40, parallel: 3, ..Options::default() });
    let expected = crowd(&mut load(&model, On::Adapter, &options));
    let mut notes = Vec::new();
    for (gpus, share) in [(3, 1.0), (2, 0.35), (1, 0.8), (1, 0.5), (1, 0.03)] {
        let memory = Some(budget_for(&model, On::Adapter, &options, share));
        let mut engine = load(&model, On::Several(gpus), &Options { memory, ..options.clone() });
        assert!(engine.report().gpus.iter().all(|gpu| gpu.memory.weights > 1 << 20) || gpus == 1);
        assert_eq!(crowd(&mut engine), expected, "{}", engine.report());
        notes.push(engine.report().notes.join("; "));
    }
    assert!(notes[0].is_empty() && notes[3].contains("of the feed-forwards"), "{notes:#?}");
    assert!(notes[4].contains("the output layer") && notes[4].contains("the layers"), "{notes:#?}");
}

#[test]
fn a_plan_and_a_device_must_have_the_same_gpus() {
    let (model, pair) = (model(), On::Several(2).device());
    let plan = Plan::new(&model, pair.profile(), &Options::default()).unwrap();
    assert!(matches!(block_on(Engine::load(&model, On::Adapter.device(), plan, |_| {})), Err(Error::Invalid(_))));
    assert!(Device::join([]).is_err() && Device::join([pair, Device::cpu()]).is_err());
}

#[test]
fn a_damaged_weight_on_the_host_is_refused_at_load() {
    let (mut bytes, shape) = (Vec::new(), Shape { vocabulary: 20_000, ..Shape::TINY });
    Synthetic::new(shape, "F32".parse().unwrap()).write(&mut bytes).unwrap();
    // The embeddings come first, and are the first to move.
    let at = bytes.len() / 4 / 4 * 4;
    bytes[at..at + 4].copy_from_slice(&f32::NAN.to_le_bytes());
    let (model, options) =
        (block_on(Model::from_bytes(bytes)).unwrap(), Options { context: Some(64), ..Options::default() });
    let options = Options { memory: Some(budget_for(&model, On::Adapter, &options, 0.1)), ..options };
    let refusal = try_load(&model, On::Adapter, &options).err().unwrap().to_string();
    assert!(refusal.contains("token_embd.weight holds a NaN"), "{refusal}");
}
