//! The engine's thread. Between any two steps it takes in new jobs, and drops those whose clients have left.

use std::collections::{HashMap, VecDeque};
use std::sync::mpsc;
use std::time::Instant;

use snugfit::{EmbedOptions, Engine, Error, Event, Finish, Prepared, RequestId};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::failure::{Failure, Result};
use super::metrics::{Figures, Metrics};
use crate::output;

/// An event of one choice. The context bounds how many a slow client can leave unread.
pub type Update = Result<(usize, Event)>;

pub enum Job {
    Generate(Vec<Prepared>, UnboundedSender<Update>),
    Embed(Vec<String>, oneshot::Sender<Result<Vec<Vec<f32>>>>),
}

pub fn stopped() -> Failure {
    Failure::internal("the engine has stopped\n  see the server's log")
}

struct Client {
    choice: usize,
    updates: UnboundedSender<Update>,
    since: Instant,
}

/// Works until nobody is left to send a job.
pub async fn run(mut engine: Engine, inbox: mpsc::Receiver<Job>, metrics: &Metrics) {
    let (mut jobs, mut clients) = (VecDeque::new(), HashMap::<RequestId, Client>::new());
    loop {
        if jobs.is_empty() && clients.is_empty() {
            let Ok(job) = inbox.recv() else { return };
            jobs.push_back(job);
        }
        jobs.extend(inbox.try_iter());
        // Embedding takes the whole engine. Later jobs wait behind it, or it would never have its turn.
        let is_ready = |job: &mut Job, idle: bool| idle || !matches!(job, Job::Embed(_, sender) if !sender.is_closed());
        while let Some(job) = jobs.pop_front_if(|job| is_ready(job, clients.is_empty())) {
            match job {
                Job::Embed(texts, sender) => embed(&mut engine, &texts, sender).await,
                Job::Generate(all, updates) => {
                    for (choice, prepared) in all.into_iter().enumerate() {
                        match engine.submit_prepared(prepared) {
                            Ok(id) => {
                                _ = clients
                                    .insert(id, Client { choice, updates: updates.clone(), since: Instant::now() })
                            }
                            Err(error) => _ = updates.send(Err(error.into())),
                        }
                    }
                }
            }
        }
        clients.iter().filter(|(_, client)| client.updates.is_closed()).for_each(|(&id, _)| engine.cancel(id));

        metrics.lock().occupancy = engine.occupancy();
        let started = Instant::now();
        let result = engine.work().await;
        let mut figures = metrics.lock();
        figures.occupancy = engine.occupancy();
        figures.busy_seconds += started.elapsed().as_secs_f64();
        let mut lines = Vec::new();
        while let Some(event) = engine.poll() {
            let (id, is_last) = (event.request(), matches!(event, Event::Done { .. }));
            let Some(client) = clients.get(&id) else { continue };
            lines.extend(count(&event, client, &mut figures));
            if !matches!(event, Event::Prompt { .. }) {
                _ = client.updates.send(Ok((client.choice, event)));
            }
            if is_last {
                clients.remove(&id);
            }
        }
        // A log that blocks must not hold up the other threads.
        drop(figures);
        lines.iter().for_each(output::status);
        if let Err(error) = result {
            output::error(&error);
            let failure = Failure::internal(error.to_string());
            clients.drain().for_each(|(_, client)| _ = client.updates.send(Err(failure.clone())));
        }
    }
}

/// Adds an event to the figures, and returns its line for the log, which holds nothing that anyone wrote.
fn count(event: &Event, client: &Client, figures: &mut Figures) -> Option<String> {
    let seconds = || client.since.elapsed().as_secs_f64();
    if matches!(event, Event::Prompt { done, total, .. } if done == total) {
        figures.first_tokens += 1;
        figures.first_token_seconds += seconds();
    }
    let Event::Done { outcome, .. } = event else { return None };
    let (prompt, cached, generated) = (outcome.prompt_tokens, outcome.cached_tokens, outcome.tokens.len());
    figures.replies += 1;
    figures.cancelled += usize::from(outcome.finish == Finish::Cancelled);
    figures.prompt_tokens += prompt;
    figures.cached_tokens += cached;
    figures.generated_tokens += generated;
    Some(format!(
        "prompt: {prompt} tokens ({cached} cached); reply: {generated} tokens; {:.2} s; {:?}",
        seconds(),
        outcome.finish
    ))
}

async fn embed(engine: &mut Engine, texts: &[String], sender: oneshot::Sender<Result<Vec<Vec<f32>>>>) {
    if sender.is_closed() {
        return;
    }
    let mut vectors = Vec::with_capacity(texts.len());
    let keep = |vector| {
        vectors.push(vector);
        if sender.is_closed() { Err(Error::Invalid("the client has left".into())) } else { Ok(()) }
    };
    let result = engine.embed_each(texts, EmbedOptions::default(), keep).await;
    _ = sender.send(result.map(|()| vectors).map_err(Failure::from));
}
