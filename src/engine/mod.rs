//! The engine: requests in, events out.

mod direct;
mod embed;
mod load;
mod request;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

pub use self::embed::EmbedOptions;
use self::embed::Embedder;
use self::load::Origin;
pub use self::load::Progress;
use self::request::Input;
pub use self::request::{Event, Finish, Outcome, Request};
use crate::error::{Error, Result};
use crate::exec::Executor;
use crate::model::Model;
use crate::plan::{Report, Sizes};
use crate::session::{RequestId, Scheduler, Sequence, Share};
use crate::step::{CELLS, IN_FLIGHT, Sampling, Step};
use crate::text::{Encoding, Mode, Piece, Reply, Tokenizer};

/// A request under way.
struct Active {
    reply: Reply,
    outcome: Outcome,
    /// Tokens after which it ends, for the reason that `outcome` starts with.
    most: usize,
    /// Prompt tokens that have been reported as read.
    read: usize,
}

/// A model, loaded on a device. It holds all the memory that it will ever need.
pub struct Engine {
    executor: Executor,
    scheduler: Scheduler,
    sizes: Sizes,
    origin: Origin,
    /// Rows of logits.
    vocabulary: usize,
    causal: bool,
    embedder: Embedder,
    /// A model without a usable tokenizer can still be scored and timed.
    tokenizer: Result<Arc<Tokenizer>, String>,
    sampling: Sampling,
    /// Tokens that the model says must not be generated.
    banned: Vec<u32>,
    active: HashMap<RequestId, Active>,
    next_id: u64,
    step: Step,
    /// For each step in flight, oldest first, whom it serves.
    in_flight: VecDeque<Vec<Share>>,
    most_in_flight: usize,
    spare: Vec<Vec<Share>>,
    events: VecDeque<Event>,
}

impl Engine {
    fn new(model: &Model, executor: Executor, origin: Origin, embedder: Embedder, banned: Vec<u32>) -> Self {
        let (sizes, vocabulary) = (origin.plan.sizes, origin.plan.graph.vocabulary());
        let tokenizer = model.tokenizer().map_err(|error| error.to_string());
        let limit = tokenizer.as_ref().map_or(vocabulary, |tokenizer| tokenizer.len().min(vocabulary));
        Self {
            executor,
            scheduler: Scheduler::new(sizes, limit as u32),
            sizes,
            vocabulary,
            causal: origin.plan.graph.is_causal(),
            origin,
            embedder,
            tokenizer,
            sampling: model.recommended_sampling(),
            banned,
            active: HashMap::new(),
            next_id: 0,
            step: Step::default(),
            in_flight: VecDeque::new(),
            most_in_flight: IN_FLIGHT,
            spare: Vec::new(),
            events: VecDeque::new(),
        }
    }

    /// The figures of the plan that was loaded.
    pub fn report(&self) -> &Report {
        self.origin.plan.report()
    }

    /// Lets the device run so many steps ahead of their results, as far as the plan has room: 3 at first, and in a
    /// browser up to 31. More steps hide a slow readback; those past the end of a reply are wasted.
    pub fn limit_in_flight(&mut self, steps: usize) {
        self.most_in_flight = steps.max(1);
    }

    /// Queues a request. Its work happens in [`Engine::next`]. A refused request leaves the engine as it was.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        self.require_causal()?;
        let tokenizer = self.tokenizer.clone().map_err(Error::Unsupported)?;
        let sampling = request.sampling.unwrap_or(self.sampling);
        sampling.check()?;
        request.check_stops()?;
        let (prompt, mode) = match request.input {
            Input::Tokens(ids) => (ids, Mode::Raw),
            Input::Text(text) => (tokenizer.encode(&text, Encoding { bos: true, special: false })?, Mode::Raw),
            Input::Chat(messages, options) => {
                let prompt = tokenizer.encode_chat_with(&messages, &options)?;
                (prompt.tokens, Mode::Chat { thinking: prompt.thinking })
            }
        };
        self.check_ids(&prompt)?;
        let context = self.sizes.context;
        if prompt.len() >= context {
            return Err(Error::PromptTooLong { prompt: prompt.len(), context });
        }
        let (most, finish) = match request.max_tokens {
            Some(count) if count <= context - prompt.len() => (count, Finish::Length),
            _ => (context - prompt.len(), Finish::Context),
        };

        self.free_if_failed();
        let id = RequestId(self.next_id);
        self.next_id += 1;
        let seed = request.seed.unwrap_or_else(|| fastrand::u64(..));
        self.scheduler.add(Sequence::new(id, &prompt, prompt.len() + most, sampling, seed));
        let outcome = Outcome { finish, prompt_tokens: prompt.len(), cached_tokens: 0, tokens: Vec::new() };
        self.active.insert(id, Active { reply: Reply::new(tokenizer, &request.stops, mode), outcome, most, read: 0 });
        if most == 0 {
            self.finish(id, None);
        }
        Ok(id)
    }

    fn require_causal(&self) -> Result<()> {
        if self.causal { Ok(()) } else { Err(Error::only_embeds()) }
    }

    fn check_ids(&self, ids: &[u32]) -> Result<()> {
        match ids.iter().find(|&&id| id as usize >= self.vocabulary) {
            _ if ids.is_empty() => Err(Error::Invalid("the prompt is empty\n  give some text to continue".into())),
            None => Ok(()),
            Some(id) => Err(Error::Invalid(format!(
                "the model has no token {id}\n  its ids run from 0 to {}",
                self.vocabulary - 1
            ))),
        }
    }

    /// Ends a request now; its last event is [`Event::Done`]. What it computed stays cached.
    pub fn cancel(&mut self, request: RequestId) {
        self.finish(request, Some(Finish::Cancelled));
    }

    /// Works until the next event of any request; `None` when no request is left.
    ///
    /// On native targets the wait for the device blocks the thread. An error ends every request under way.
    /// If the device failed, the next request loads the model again.
    pub async fn next(&mut self) -> Result<Option<Event>> {
        while self.events.is_empty() && !self.active.is_empty() {
            if let Err(error) = self.advance().await {
                self.active.clear();
                self.events.retain(|event| matches!(event, Event::Done { .. }));
                // The first error is the one worth reporting.
                _ = self.settle().await;
                self.free_if_failed();
                return Err(error);
            }
        }
        Ok(self.events.pop_front())
    }

    /// Keeps the device busy, and takes in the oldest step's results.
    async fn advance(&mut self) -> Result<()> {
        self.revive().await?;
        // A call that was dropped half-way may have left a step behind.
        while self.executor.pending() > self.in_flight.len() {
            self.executor.collect().await?;
        }
        while self.in_flight.len() < self.executor.depth().min(self.most_in_flight) {
            let mut shares = self.spare.pop().unwrap_or_default();
            let on_reuse = |id, count| {
                if let Some(active) = self.active.get_mut(&id).filter(|active| active.read == 0) {
                    active.outcome.cached_tokens = count;
                }
            };
            if !self.scheduler.next(&mut self.step, &mut shares, on_reuse) {
                self.spare.push(shares);
                break;
            }
            self.step.banned.extend(&self.banned);
            self.executor.submit(&self.step)?;
            self.in_flight.push_back(shares);
        }
        let cells = self.executor.collect().await;
        let shares = self.in_flight.pop_front().unwrap_or_default();
        let cells = cells?;
        shares.iter().for_each(|&share| self.accept(share, &cells));
        self.spare.push(shares);
        Ok(())
    }

    /// Waits out the steps in flight, and forgets what the cache holds.
    async fn settle(&mut self) -> Result<()> {
        self.scheduler.reset();
        self.in_flight.clear();
        while self.executor.pending() > 0 {
            match self.executor.collect().await {
                Ok(_) | Err(Error::NonFinite) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn accept(&mut self, share: Share, cells: &[u32; CELLS]) {
        let request = share.id;
        let (Some(active), Ok(tokenizer)) = (self.active.get_mut(&request), &self.tokenizer) else { return };
        let total = active.outcome.prompt_tokens;
        if active.read < share.fed.min(total) {
            active.read = share.fed.min(total);
            self.events.push_back(Event::Prompt { request, done: active.read, total });
        }
        let Some(token) = share.cell.map(|cell| cells[cell as usize]) else { return };
        self.scheduler.accept(share, token);
        active.outcome.tokens.push(token);
        if tokenizer.is_stop(token)
            || active.reply.push(token, &mut |piece| self.events.push_back(event(request, piece)))
        {
            self.finish(request, Some(Finish::Stop));
        } else if active.outcome.tokens.len() == active.most {
            self.finish(request, None);
        }
    }

    /// Ends a request, early for `reason` or else at its limit.
    fn finish(&mut self, request: RequestId, reason: Option<Finish>) {
        let Some(Active { mut reply, mut outcome, .. }) = self.active.remove(&request) else { return };
        self.scheduler.remove(request);
        reply.finish(&mut |piece| self.events.push_back(event(request, piece)));
        outcome.finish = reason.unwrap_or(outcome.finish);
        self.events.push_back(Event::Done { request, outcome });
    }
}

fn event(request: RequestId, piece: Piece) -> Event {
    match piece {
        Piece::Text(text) => Event::Text { request, text },
        Piece::Reasoning(text) => Event::Reasoning { request, text },
    }
}
