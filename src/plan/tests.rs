//! The failures that snugfit was made to end, on the headers of full-size models.

use serde_json::json;

use super::program::{Extent, Stage};
use super::{Options, Plan, Report};
use crate::file::{Entry, Header, Tensor, Value};
use crate::kernel::Target;
use crate::profile::Profile;
use crate::quant::Format;
use crate::synthetic::{Mix, Shape, Synthetic};

const MIB: u64 = 1 << 20;

fn device(name: &str, kind: &str, [memory, max_buffer, max_binding, host_memory]: [u64; 4]) -> Profile {
    let sizes = json!({"memory": memory, "max_buffer": max_buffer, "max_binding": max_binding});
    let mut profile: Profile = serde_json::from_value(sizes).unwrap();
    (profile.name, profile.kind) = (name.into(), serde_json::from_value(kind.into()).unwrap());
    Profile { host_memory: Some(host_memory), ..profile }
}

fn card(mib: u64, host_gib: u64) -> Profile {
    device("a card", "discrete", [mib * MIB, u32::MAX.into(), (2 << 30) - 4, host_gib << 30])
}

fn llama(shape: Shape) -> Header {
    Synthetic::new(shape, Mix::Q4_0).header().0
}

fn named(name: &str) -> Shape {
    name.parse().unwrap()
}

/// A Nemotron-H of 550 billion weights, nearly all of them in latent experts.
fn nemotron() -> Header {
    let pattern = "MEMEME*ME".repeat(12);
    let each =
        |size: i64, kind: char| Value::Integers(pattern.chars().map(|it| size * i64::from(it == kind)).collect());
    let counts = [
        ("block_count", 108),
        ("context_length", 262_144),
        ("embedding_length", 8192),
        ("attention.head_count", 64),
        ("attention.key_length", 128),
        ("attention.value_length", 128),
        ("expert_count", 512),
        ("expert_used_count", 22),
        ("expert_feed_forward_length", 5120),
        ("expert_shared_feed_forward_length", 10_240),
        ("moe_latent_size", 2048),
        ("ssm.conv_kernel", 4),
        ("ssm.state_size", 128),
        ("ssm.group_count", 8),
        ("ssm.inner_size", 16_384),
        ("ssm.time_step_rank", 256),
    ];
    let others = [
        ("feed_forward_length", each(5120, 'E')),
        ("attention.head_count_kv", each(2, '*')),
        ("attention.layer_norm_rms_epsilon", Value::Float(1e-5)),
    ];
    let keys = counts.map(|(key, count)| (key, Value::Integer(count))).into_iter().chain(others);
    let mut header = Header::default();
    header.metadata.extend(keys.map(|(key, value)| (format!("nemotron_h_moe.{key}"), value)));
    header.metadata.insert("general.architecture".into(), Value::Text("nemotron_h_moe".into()));

    let mut add = |name: String, rows: usize, cols: usize| {
        let format = if rows > 512 && cols >= 256 { Format::Q4_K } else { Format::F32 };
        header.tensors.insert(name.clone(), Entry::Known(Tensor { name, format, rows, cols, file: 0, offset: 0 }));
    };
    for (name, rows) in [("token_embd", 131_072), ("output", 131_072), ("output_norm", 1)] {
        add(format!("{name}.weight"), rows, 8192);
    }
    for (layer, kind) in pattern.chars().enumerate() {
        let tensors: &[_] = match kind {
            'M' => &[
                ("ssm_in.weight", 35_072, 8192),
                ("ssm_out.weight", 8192, 16_384),
                ("ssm_conv1d.weight", 18_432, 4),
                ("ssm_conv1d.bias", 1, 18_432),
                ("ssm_dt.bias", 1, 256),
                ("ssm_a", 256, 1),
                ("ssm_d", 256, 1),
                ("ssm_norm.weight", 8, 2048),
            ],
            'E' => &[
                ("ffn_gate_inp.weight", 512, 8192),
                ("exp_probs_b.bias", 1, 512),
                ("ffn_up_exps.weight", 512 * 5120, 2048),
                ("ffn_down_exps.weight", 512 * 2048, 5120),
                ("ffn_up_shexp.weight", 10_240, 8192),
                ("ffn_down_shexp.weight", 8192, 10_240),
                ("ffn_latent_down.weight", 2048, 8192),
                ("ffn_latent_up.weight", 8192, 2048),
            ],
            _ => &[
                ("attn_q.weight", 8192, 8192),
                ("attn_k.weight", 256, 8192),
                ("attn_v.weight", 256, 8192),
                ("attn_output.weight", 8192, 8192),
            ],
        };
        for &(name, rows, cols) in tensors.iter().chain(&[("attn_norm.weight", 1, 8192)]) {
            add(format!("blk.{layer}.{name}"), rows, cols);
        }
    }
    header
}

fn context(context: usize) -> Options {
    Options { context: Some(context), threads: Some(8), ..Options::default() }
}

fn plan(header: &Header, device: &Profile, options: &Options) -> Plan {
    let (graph, trained) = (crate::models::graph(header).unwrap(), crate::models::trained_context(header).unwrap());
    let mut plan = Plan::of_graph(graph, trained, device, options).unwrap();
    plan.report.model = "The model".into();
    let Report { fits, device: memory, .. } = plan.report();
    assert!(fits, "{plan}");
    assert!(memory.largest_buffer <= device.max_buffer && memory.largest_binding <= device.max_binding);
    plan
}

fn whole(header: &Header, device: &Profile, options: &Options) -> Plan {
    let plan = plan(header, device, options);
    assert_eq!(plan.report.host.weights, 0, "{plan}");
    plan
}

#[test]
fn a_13b_model_runs_on_an_8_gb_card_at_any_context() {
    let (model, card) = (llama(named("llama-13b")), card(7800, 16));
    insta::assert_snapshot!("13b_short", whole(&model, &card, &context(512)));
    insta::assert_snapshot!("13b_q4_cache", whole(&model, &card, &Options { kv: Format::Q4_0, ..context(2048) }));
    let long = plan(&model, &card, &context(4096));
    insta::assert_snapshot!("13b_long", long);
    // No gate and up matrix, the largest thing that has moved, would have fitted too.
    assert!(7800 * MIB - long.report.device.total < Format::Q4_0.bytes(2 * 13_824 * 5120));
    insta::assert_snapshot!("13b_unasked", plan(&model, &card, &Options { context: None, ..context(0) }));
}

#[test]
fn no_buffer_is_over_a_limit() {
    let large = Shape { layers: 60, embed: 6656, ff: 17_920, heads: 52, kv_heads: 52, ..named("llama-7b") };
    let mac = device("a 32 GB Mac", "unified", [21_845 * MIB, 16 << 30, (4 << 30) - 4, 32 << 30]);
    insta::assert_snapshot!("33b_mac", whole(&llama(large), &mac, &context(2048)));
    let radeon = device("a Radeon", "discrete", [16_368 * MIB, 3584 * MIB, 3584 * MIB, 32 << 30]);
    let seven = llama(Shape { vocabulary: 49_954, ..named("llama-7b") });
    insta::assert_snapshot!("7b_radeon", whole(&seven, &radeon, &context(2048)));
    let web = Profile { memory: Some(24 << 30), ..Profile::default() };
    insta::assert_snapshot!("3b_webgpu", whole(&llama(named("llama-3b")), &web, &context(131_072)));
}

#[test]
fn unified_memory_is_one_budget() {
    let mac = device("an 8 GB Mac", "unified", [5461 * MIB, 4 << 30, (4 << 30) - 4, 8 << 30]);
    let seven = llama(Shape { vocabulary: 49_954, ..named("llama-7b") });
    insta::assert_snapshot!("7b_mac", whole(&seven, &mac, &context(2048)));
    let spilled = plan(&seven, &mac, &context(4096)).report;
    assert!(spilled.host.weights > 0 && spilled.device.total + spilled.host.total <= 8 << 30);
    // The GPU and the host each have room for their part of this, but not both at once.
    let refused = Plan::of_graph(crate::models::graph(&seven).unwrap(), 4096, &mac, &context(10_000)).unwrap();
    assert!(!refused.report.fits && !refused.report.alternatives.is_empty());
}

#[test]
fn a_long_prompt_takes_no_more_scratch_than_a_short_one() {
    let (model, igpu) = (
        llama(named("llama-3b")),
        device("an iGPU", "integrated", [14_658 * MIB, (2 << 30) - 1, (2 << 30) - 4, 32 << 30]),
    );
    let long = whole(&model, &igpu, &context(40_100));
    insta::assert_snapshot!("3b_long", long);
    assert!(long.batch() == 512 && long.report.device.scratch <= 64 * MIB);
    assert_eq!(long.report.device.scratch, whole(&model, &igpu, &context(512)).report.device.scratch);
}

#[test]
fn a_larger_batch_costs_only_its_own_scratch() {
    let model = nemotron();
    for integer_dot in [false, true] {
        let card = Profile { integer_dot, ..card(31_500, 384) };
        let plans = [16, 32, 2048].map(|batch| plan(&model, &card, &Options { batch, ..context(8192) }));
        let [small, double, large] = plans.each_ref().map(|plan| plan.report.device);
        assert!(double.scratch + double.staging <= 320 * MIB && double.scratch <= 2 * small.scratch);
        assert!(plans[2].batch() == 2048 && large.scratch + large.staging <= 1280 * MIB);
        assert!(large.staging - small.staging < MIB);
        if !integer_dot {
            insta::assert_snapshot!("550b", format!("{}\n\n{}", plans[1], plans[2]));
        }
    }
}

#[test]
fn a_little_more_scratch_does_not_push_out_a_layer_of_experts() {
    let (model, card) = (nemotron(), card(31_500, 384));
    let [small, usual] = [32, 768].map(|batch| plan(&model, &card, &Options { batch, ..context(8192) }).report.device);
    assert!((MIB..usual.scratch).contains(&small.weights.abs_diff(usual.weights)));
}

#[test]
fn a_refusal_offers_the_host_and_fewer_requests() {
    let refusal = |header: &Header, device: &Profile, options: &Options| {
        let report = Plan::of_graph(crate::models::graph(header).unwrap(), 1 << 20, device, options).unwrap().report;
        assert!(!report.fits);
        Vec::from_iter(report.alternatives.into_iter().map(|each| format!("{}: {}", each.options, each.effect)))
    };
    let long = refusal(&llama(named("llama-13b")), &card(7800, 16), &context(32_768));
    assert!(long.contains(&"--kv q8_0: a coarser cache, with weights on the host".into()), "{long:#?}");
    let crowded = refusal(&nemotron(), &card(31_500, 384), &Options { parallel: 512, ..context(8192) });
    assert!(crowded.iter().any(|each| each.starts_with("--parallel")), "{crowded:#?}");
}

#[test]
fn layers_go_to_gpus_in_proportion_to_their_budgets() {
    let pair = Profile { peers: vec![card(4000, 16)], ..card(8000, 16) };
    let plan = whole(&llama(named("llama-13b")), &pair, &context(4096));
    insta::assert_snapshot!("13b_two_cards", plan);
    let [first, second] = [0, 1].map(|gpu| plan.report.gpus[gpu].memory).map(|each| each.weights + each.cache);
    assert!((1.9..2.3).contains(&(first as f64 / second as f64)));
    assert!(plan.split.resident.is_a_line() && plan.split.resident.legs.len() == 2);
}

/// A submission ends with the dispatch that takes it over `submission_work`, which is a tenth of a second's worth.
#[test]
fn no_dispatch_nears_a_watchdog_at_any_depth() {
    for (model, kind) in [(llama(named("llama-3b")), "integrated"), (llama(named("llama-7b")), "discrete")] {
        let device = device("a GPU", kind, [1 << 40, 4 << 30, 2 << 30, 1 << 40]);
        let plan = whole(&model, &device, &context(131_072));
        let layout = &plan.layouts[0];
        for program in layout.programs.iter().filter(|program| matches!(program.stage, Stage::Body(_))) {
            let extent = Extent { tokens: program.limit, depth: 120_000, ..Extent::default() };
            for dispatch in &layout.dispatches[program.dispatches.clone()] {
                let (products, bytes) = dispatch.work(&extent);
                assert!(products.max(16 * bytes) <= 2 * Target::of(&device).submission_work);
            }
        }
    }
}
