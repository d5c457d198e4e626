//! The planner, which needs no device.

mod support;

use snugfit::synthetic::{Shape, Synthetic};
use snugfit::{Error, Format, Kind, Model, Options, Plan, Profile};

fn model(mix: &str) -> Model {
    let shape = Shape { embed: 576, ff: 1536, heads: 9, kv_heads: 3, vocabulary: 49_954, layers: 4, ..Shape::TINY };
    Synthetic::new(shape, mix.parse().unwrap()).model().unwrap()
}

fn profile(json: &str) -> Profile {
    serde_json::from_str(json).unwrap()
}

fn with_context(context: usize) -> Options {
    Options { context: Some(context), threads: Some(4), ..Options::default() }
}

#[test]
fn plans_print_as_tables() {
    let (model, card) =
        (model("Q4_K_M"), profile(r#"{"name": "A card", "memory": 300000000, "host_memory": 50000000}"#));
    insta::assert_snapshot!("fits", Plan::new(&model, &card, &with_context(2048)).unwrap());
    insta::assert_snapshot!("too_large", Plan::draft(&model, &card, &with_context(32_768)).unwrap());
}

#[test]
fn missing_fields_of_a_profile_are_default_webgpu() {
    let found = profile("{}");
    assert_eq!((found.max_buffer, found.max_binding, found.subgroups), (256 << 20, 128 << 20, false));
}

#[test]
fn scratch_does_not_depend_on_the_context() {
    let model = model("Q4_0");
    for kind in ["discrete", "software", "cpu"] {
        let device = profile(&format!(r#"{{"kind": "{kind}"}}"#));
        let scratch = [512, 40_100, 1_000_000].map(|context| {
            let plan = Plan::new(&model, &device, &with_context(context)).unwrap();
            plan.report().device.scratch + plan.report().host.scratch
        });
        assert_eq!(scratch, [scratch[0]; 3], "{kind}");
    }
}

#[test]
fn a_quantized_cache_is_as_small_as_ggmls_formats() {
    let cache = |head_size, kind: &str, kv| {
        let model = Synthetic::new(Shape { head_size, ..Shape::TINY }, "F16".parse().unwrap()).model().unwrap();
        let device = profile(&format!(r#"{{"kind": "{kind}"}}"#));
        let plan = Plan::new(&model, &device, &Options { kv, ..with_context(4096) }).unwrap();
        assert_eq!(plan.report().kv, kv.to_string().to_lowercase());
        (plan.report().device.cache + plan.report().host.cache) as f64
    };
    let bits =
        |head_size, kind| Format::KV.map(|kv| 16.0 * cache(head_size, kind, kv) / cache(head_size, kind, Format::F16));
    for head_size in [64, 96, 128, 512] {
        assert_eq!([bits(head_size, "discrete"), bits(head_size, "cpu")], [[16.0, 8.5, 4.5]; 2]);
    }
    // The third block of a head of 80 is half empty, and has a whole scale.
    assert_eq!(bits(80, "discrete"), [16.0, 8.6, 4.6]);
    let refusal = Plan::new(&model("F16"), &Profile::default(), &Options { kv: Format::Q5_1, ..Options::default() });
    assert!(refusal.unwrap_err().to_string().contains("use f16, q8_0 or q4_0"));
}

#[test]
fn any_limits_and_budget_give_a_plan_within_them_or_alternatives_that_fit() {
    let models = [model("F16"), model("Q4_K_M")];
    let mut rng = fastrand::Rng::with_seed(1);
    let (mut fitted, mut offered) = (0, 0);
    for round in 0..36 {
        let model = &models[round % 2];
        let mut device = Profile::default();
        device.max_binding = (17.0 + 11.0 * rng.f64()).exp2() as u64;
        device.max_buffer = (17.0 + 13.0 * rng.f64()).exp2() as u64;
        device.memory = Some(rng.u64(200 << 20..420 << 20));
        (device.subgroups, device.integer_dot) = (rng.bool(), rng.bool());
        let options =
            Options { batch: rng.usize(1..3000), parallel: rng.usize(1..12), ..with_context(rng.usize(1..30_000)) };
        match Plan::new(model, &device, &options) {
            Ok(plan) => {
                let (report, on) = (plan.report(), plan.report().device);
                assert_eq!(on.total, on.weights + on.cache + on.state + on.scratch + on.staging + on.reserve);
                assert!(
                    Some(on.total) <= device.memory
                        && Some(report.context) == options.context
                        && report.batch <= options.batch
                );
                assert!(on.largest_buffer <= device.max_buffer && on.largest_binding <= device.max_binding);
                fitted += 1;
            }
            Err(Error::DoesNotFit { need, have, alternatives }) => {
                assert!(need > have);
                for alternative in alternatives {
                    Plan::new(model, &device, &support::changed(&options, &alternative.options)).unwrap();
                    offered += 1;
                }
            }
            Err(error) => panic!("{error} for {device:?} and {options:?}"),
        }
    }
    assert!(fitted >= 5 && offered >= 5, "{fitted} fitted, {offered} offered");
}

#[test]
fn a_context_that_was_not_asked_for_is_lowered_to_fit_with_a_note() {
    let options = Options { memory: Some(272 << 20), ..Options::default() };
    let plan = Plan::new(&model("Q4_0"), &Profile::default(), &options).unwrap();
    assert!((256..8192).contains(&plan.context()));
    assert!(plan.report().notes[0].contains(&plan.context().to_string()));
}

#[test]
fn impossible_options_are_refused_with_their_cause() {
    let model = model("Q4_0");
    let refusal = |kind, options: Options| {
        let mut device = Profile::default();
        (device.kind, device.memory, device.host_memory) = (kind, Some(8 << 30), Some(8 << 30));
        Plan::new(&model, &device, &options).unwrap_err().to_string()
    };
    for kind in [Kind::Discrete, Kind::Cpu] {
        assert!(refusal(kind, with_context(0)).contains("(-c) is 0"));
        assert!(refusal(kind, with_context(usize::MAX)).contains("from 1 to 16777216"));
        assert!(refusal(kind, with_context(1 << 24)).contains("these fit:  -c "));
        assert!(refusal(kind, Options { batch: 0, ..Options::default() }).contains("(-b) is 0"));
    }
    for limit in [0, 100, 20_000] {
        assert!(
            refusal(Kind::Discrete, Options { max_binding: Some(limit), ..Options::default() })
                .contains("--max-binding")
        );
    }
}
