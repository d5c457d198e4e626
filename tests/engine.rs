//! Requests and events, on both executors.

mod support;

use pollster::block_on;
use snugfit::synthetic::{Shape, Synthetic};
use snugfit::{Device, Engine, Error, Event, Finish, Message, Model, Options, Plan, Request, Sampling};
use support::{On, complete, load, logits, logprobs, random_ids};

const EVERYWHERE: [On; 3] = [On::Cpu, On::Adapter, On::AsGpu];
const LIVELY: Sampling = Sampling { temperature: 1.0, top_k: 40, top_p: 0.95, min_p: 0.01, repeat_penalty: 1.3 };

/// Its vocabulary is large enough for a random reply seldom to end by itself.
fn model() -> Model {
    Synthetic::new(Shape { vocabulary: 3000, ..Shape::TINY }, "Q4_0".parse().unwrap()).model().unwrap()
}

fn options(context: usize, batch: usize, parallel: usize) -> Options {
    Options { context: Some(context), batch, parallel, ..Options::default() }
}

fn greedy(prompt: &[u32], count: usize) -> Request {
    Request::tokens(prompt).sampling(Sampling::GREEDY).max_tokens(count)
}

#[test]
fn greedy_replies_follow_the_logits() {
    let (model, prompt) = (model(), random_ids(60, 3000, 1));
    for on in EVERYWHERE {
        let mut engine = load(&model, on, &options(128, 25, 1));
        let reply = complete(&mut engine, [greedy(&prompt, 20)]).remove(0);
        assert_eq!((reply.finish, reply.tokens.len()), (Finish::Length, 20));
        let rows = logits(&mut engine, &[&prompt[..], &reply.tokens].concat());
        for (row, &token) in rows[59..].iter().zip(&reply.tokens) {
            // These rows come from the prefill kernels, which may break a near tie the other way.
            assert!(row.iter().all(|logit| *logit < row[token as usize] + 0.3), "{on:?}");
        }
    }
}

#[test]
fn a_reply_is_the_same_alone_and_in_a_crowd_that_does_not_fit() {
    let model = model();
    let lengths = [70, 3, 40, 1, 120, 9, 64, 17, 33, 5];
    let request = |(index, length): (u64, usize)| {
        Request::tokens(random_ids(length, 3000, index)).sampling(LIVELY).seed(index).max_tokens(200 - length)
    };
    for on in EVERYWHERE {
        let mut engine = load(&model, on, &options(256, 48, 9));
        let alone: Vec<_> =
            (0..).zip(lengths).map(|each| complete(&mut engine, [request(each)]).remove(0).tokens).collect();
        assert!(alone.iter().filter(|tokens| tokens.len() >= 80).count() >= 7);
        let crowded = complete(&mut engine, (0..).zip(lengths).map(request));
        assert_eq!(Vec::from_iter(crowded.into_iter().map(|outcome| outcome.tokens)), alone, "{on:?}");
    }
}

#[test]
fn a_cached_prompt_gives_the_reply_of_a_cold_one() {
    let (model, prompt) = (model(), random_ids(150, 3000, 2));
    let edited = [&prompt[..100], &random_ids(30, 3000, 3)].concat();
    let request = |ids: &[u32]| Request::tokens(ids).sampling(LIVELY).seed(5).max_tokens(12);
    for on in EVERYWHERE {
        let mut engine = load(&model, on, &options(256, 64, 1));
        let mut reply = |ids: &[u32]| complete(&mut engine, [request(ids)]).remove(0);
        let (cold, again, _, resumed) = (reply(&edited), reply(&edited), reply(&prompt), reply(&edited));
        assert_eq!([cold.cached_tokens, again.cached_tokens, resumed.cached_tokens], [0, 129, 100]);
        assert_eq!([&again.tokens, &resumed.tokens], [&cold.tokens; 2], "{on:?}");
    }
}

#[test]
fn memory_equals_the_plan_and_no_buffer_is_created_after_load() {
    let model = model();
    for on in EVERYWHERE {
        let mut engine = load(&model, on, &options(512, 64, 3));
        let (device, host) = (engine.report().device, engine.report().host);
        let Some(loaded) = engine.allocations() else {
            assert_eq!(std::env::consts::OS, "macos", "only Metal has no allocator report");
            continue;
        };
        let planned = if on == On::Cpu { host.total } else { device.total - device.reserve };
        // A driver may round each buffer up to its own alignment.
        assert!((planned..=planned + 256 * loaded.buffers as u64).contains(&loaded.bytes), "{loaded:?} for {planned}");
        assert!(loaded.reserved <= planned + (24 << 20));
        for seed in 0..4 {
            engine.submit(Request::tokens(random_ids(200, 3000, seed)).sampling(LIVELY).max_tokens(40)).unwrap();
        }
        // Steps are in flight at each of these looks, so a staging buffer of wgpu's would be alive.
        while block_on(engine.next()).unwrap().is_some() {
            assert_eq!(engine.allocations(), Some(loaded));
        }
        logits(&mut engine, &[1, 2, 3]);
        assert_eq!(engine.allocations(), Some(loaded));
    }
}

#[test]
fn replies_end_for_each_reason() {
    let (model, prompt) = (model(), random_ids(90, 3000, 4));
    for on in [On::Cpu, On::Adapter] {
        let mut engine = load(&model, on, &options(100, 32, 1));
        let outcomes = complete(&mut engine, [greedy(&prompt, 0), greedy(&prompt, 10), greedy(&prompt, 11)]);
        let ends: Vec<_> = outcomes.iter().map(|outcome| (outcome.finish, outcome.tokens.len())).collect();
        assert_eq!(ends, [(Finish::Length, 0), (Finish::Length, 10), (Finish::Context, 10)]);

        let tokens = &outcomes[1].tokens;
        let stop = model.tokenizer().unwrap().decode(&tokens[3..5]);
        let stopped = complete(&mut engine, [greedy(&prompt, 10).stop(stop)]).remove(0);
        assert_eq!((stopped.finish, &stopped.tokens[..]), (Finish::Stop, &tokens[..5]));

        let id = engine.submit(greedy(&random_ids(90, 3000, 5), 5)).unwrap();
        assert_eq!(block_on(engine.next()).unwrap(), Some(Event::Prompt { request: id, done: 32, total: 90 }));
        engine.cancel(id);
        let outcomes = complete(&mut engine, [greedy(&prompt, 10)]);
        assert_eq!((outcomes[0].finish, &outcomes[1].tokens), (Finish::Cancelled, tokens));
    }
}

#[test]
fn refused_requests_leave_the_engine_usable() {
    let mut engine = load(&model(), On::Cpu, &options(64, 32, 1));
    let mut refusal = |request| engine.submit(request).unwrap_err();
    assert!(matches!(refusal(greedy(&[5; 64], 1)), Error::PromptTooLong { prompt: 64, context: 64 }));
    assert!(refusal(greedy(&[], 1)).to_string().contains("empty"));
    assert!(refusal(greedy(&[3000], 1)).to_string().contains("no token 3000"));
    assert!(refusal(greedy(&[5], 1).stop("")).to_string().contains("stop string"));
    assert!(refusal(greedy(&[5], 1).bias(3000, 1.0)).to_string().contains("biased token is 3000"));
    assert!(refusal(greedy(&[5], 1).logprobs(21)).to_string().contains("from 0 to 20"));
    assert!(refusal(greedy(&[5], 1).penalties(0.0, 3.0)).to_string().contains("presence"));
    let hot = Sampling { temperature: f32::NAN, ..LIVELY };
    assert!(refusal(greedy(&[5], 1).sampling(hot)).to_string().contains("temperature"));
    assert_eq!(complete(&mut engine, [Request::chat(&[Message::user("hi")]).seed(1).max_tokens(3)])[0].tokens.len(), 3);
}

#[test]
fn a_plan_for_another_model_or_device_is_refused() {
    let other = Synthetic::new(Shape::TINY, "F16".parse().unwrap()).model().unwrap();
    for (planned, profile) in [(&other, Device::cpu().profile().clone()), (&model(), snugfit::Profile::default())] {
        let plan = Plan::new(planned, &profile, &Options::default()).unwrap();
        assert!(matches!(block_on(Engine::load(&model(), Device::cpu(), plan, |_| {})), Err(Error::Invalid(_))));
    }
}

#[test]
fn an_engine_can_move_to_another_thread() {
    let mut engine = load(&model(), On::Adapter, &options(64, 32, 1));
    let worker = std::thread::spawn(move || complete(&mut engine, [greedy(&[5, 6], 4)]));
    assert_eq!(worker.join().unwrap()[0].tokens.len(), 4);
}

#[test]
fn tokens_that_the_model_suppresses_are_never_generated() {
    let mut file = Vec::new();
    Synthetic::new(Shape { vocabulary: 3000, ..Shape::TINY }, "Q4_0".parse().unwrap()).write(&mut file).unwrap();
    let reply = |file: &[u8], on| {
        let mut engine = load(&block_on(Model::from_bytes(file.to_vec())).unwrap(), on, &options(64, 32, 1));
        complete(&mut engine, [greedy(&[5, 6, 7], 5)]).remove(0).tokens
    };
    for on in [On::Cpu, On::Adapter] {
        let favourites = reply(&file, on);
        // One more key, a list of five u16, whose 64 bytes keep the tensors aligned.
        let name = b"tokenizer.ggml.suppress_tokens";
        let mut key = [&30u64.to_le_bytes()[..], name, &[9, 0, 0, 0, 2, 0, 0, 0], &5u64.to_le_bytes()].concat();
        key.extend(favourites.iter().flat_map(|&id| (id as u16).to_le_bytes()));
        let mut strict = [&file[..24], &key, &file[24..]].concat();
        strict[16] += 1;
        let tokens = reply(&strict, on);
        assert!(!tokens.is_empty() && tokens.iter().all(|id| !favourites.contains(id)), "{on:?}");
    }
}

#[test]
fn a_hybrid_resumes_after_an_edit_a_regeneration_or_a_cancellation() {
    let hybrid = Some(snugfit::synthetic::Hybrid { key_heads: 1, value_heads: 2, experts: 0, used: 0 });
    let shape = Shape { vocabulary: 3000, layers: 4, hybrid, ..Shape::TINY };
    let model = Synthetic::new(shape, "Q4_0".parse().unwrap()).model().unwrap();
    let (system, long) = (Message::system("rule ".repeat(100)), |word: &str| Message::user(word.repeat(40)));
    let chat = |messages: &[Message]| Request::chat(messages).sampling(LIVELY).seed(3).max_tokens(8);
    let first = [system.clone(), long("one ")];
    let second = |word| [&first[..], &[Message::assistant("Yes"), long(word)]].concat();
    let length = |messages: &[Message]| model.tokenizer().unwrap().encode_chat(messages).unwrap().tokens.len();
    // Each conversation, and the one that it has in common with the one before.
    let turns = [
        (vec![system.clone(), long("zero ")], 0),
        (first.to_vec(), length(&first[..1])),
        (second("two "), length(&first)),
        (second("three "), length(&first)),
        (second("three "), length(&second("three "))),
    ];
    let mut engine = load(&model, On::Cpu, &options(2048, 64, 4));
    for (messages, shared) in turns {
        let id = engine.submit(chat(&messages)).unwrap();
        while !matches!(block_on(engine.next()).unwrap().unwrap(), Event::Text { .. }) {}
        engine.cancel(id);
        let [cancelled, warm] = &complete(&mut engine, [chat(&messages)])[..] else { panic!("two requests ran") };
        assert!(cancelled.cached_tokens + 32 > shared && warm.cached_tokens + 32 > warm.prompt_tokens, "{cancelled:?}");
        assert_eq!(
            warm.tokens,
            complete(&mut load(&model, On::Cpu, &options(2048, 64, 4)), [chat(&messages)])[0].tokens
        );
    }
}

/// The log probabilities that one request reports, its prompt's first.
#[test]
fn logprobs_follow_the_logits_and_penalties_and_biases_shift_them() {
    let (model, prompt) = (model(), random_ids(70, 3000, 6));
    for on in EVERYWHERE {
        let mut engine = load(&model, on, &options(256, 32, 3));
        // The prompt is cached, and another request shares the steps.
        complete(&mut engine, [greedy(&prompt, 1)]);
        engine.submit(greedy(&[5; 40], 30)).unwrap();
        let scored = logprobs(&mut engine, greedy(&prompt, 1).prompt_logprobs(20).logprobs(20));
        assert_eq!(Vec::from_iter(scored[..69].iter().map(|each| each.token)), prompt[1..]);
        assert_eq!(logprobs(&mut engine, greedy(&prompt, 0).prompt_logprobs(20)), scored[..69]);
        assert_eq!(scored.len(), 70);
        for (found, row) in scored.iter().zip(logits(&mut engine, &prompt)) {
            let total = row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() as f32;
            let mut ids = Vec::from_iter(0..3000);
            ids.sort_by(|&a: &u32, &b| row[b as usize].total_cmp(&row[a as usize]));
            assert_eq!(Vec::from_iter(found.top.iter().map(|each| each.0)), ids[..20], "{on:?}");
            for &(id, logprob) in found.top.iter().chain([&(found.token, found.logprob)]) {
                assert!((row[id as usize] - total - logprob).abs() < 1e-3, "{on:?}");
            }
        }

        // Two tokens are lifted above all others, and each step's gap between them is held against an unpenalised one.
        let lifted = |first, second| greedy(&prompt, 9).bias(700, first).bias(2999, second).logprobs(2);
        let gap =
            |each: &snugfit::Logprobs| (each.top[0].1 - each.top[1].1) * if each.token == 700 { 1.0 } else { -1.0 };
        let plain = logprobs(&mut engine, lifted(100.0, 65.0));
        let penalised = logprobs(&mut engine, lifted(100.0, 65.0).penalties(0.5, 1.25));
        for (count, (plain, penalised)) in plain.iter().zip(&penalised).enumerate() {
            let expected = if count == 0 { 0.0 } else { 0.5 * count as f32 + 1.25 };
            assert_eq!((plain.token, penalised.token, penalised.top[1].0), (700, 700, 2999));
            assert!((gap(plain) - gap(penalised) - expected).abs() < 1e-3, "{on:?} at {count}");
        }
        assert_eq!(penalised.len(), 9);
    }
}

#[cfg(feature = "constrain")]
#[test]
fn constrained_and_penalised_replies_are_the_same_alone_and_in_a_crowd() {
    let (model, pattern) = (model(), snugfit::Constraint::Regex("[a-f]{30}=[0-9]{4}".into()));
    let request = |seed: u64| {
        let request = Request::tokens(random_ids(50, 3000, seed)).sampling(LIVELY).seed(seed).max_tokens(60);
        if seed.is_multiple_of(2) {
            request.constrain(pattern.clone())
        } else {
            request.penalties(1.0, -2.0).bias(900, 9.0)
        }
    };
    for on in EVERYWHERE {
        let mut engine = load(&model, on, &options(128, 32, 3));
        let alone = Vec::from_iter((0..5).map(|seed| complete(&mut engine, [request(seed)]).remove(0).tokens));
        for tokens in alone.iter().step_by(2) {
            let text = model.tokenizer().unwrap().decode(tokens);
            let (letters, digits) = text.split_once('=').unwrap();
            assert!(letters.len() == 30 && letters.bytes().all(|byte| (b'a'..=b'f').contains(&byte)), "{text}");
            assert!(digits.len() == 4 && digits.parse::<u16>().is_ok(), "{text}");
        }
        let crowded = complete(&mut engine, (0..5).map(request));
        assert_eq!(Vec::from_iter(crowded.into_iter().map(|outcome| outcome.tokens)), alone, "{on:?}");
        assert_eq!(engine.occupancy().held_pages, 0);
    }
}
