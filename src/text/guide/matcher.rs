//! Follows a reply through its grammar, with llguidance.

use std::sync::{Arc, OnceLock};

use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use super::{Constraint, grammar};
use crate::text::vocabulary::is_markup;
use crate::text::{Mode, Offer, Tokenizer, Tool, ToolChoice};
use crate::{Error, Result};

/// A vocabulary as llguidance takes it, which is built for the first constrained request.
pub(in crate::text) type Factory = OnceLock<Result<ParserFactory, String>>;

/// One constrained reply in progress.
pub(crate) struct Guide(Matcher);

impl Guide {
    pub fn new(tokenizer: &Tokenizer, constraint: Option<&Constraint>, offer: &Offer, mode: Mode) -> Result<Self> {
        let factory = tokenizer.factory.get_or_init(|| factory(tokenizer)).as_ref().map_err(|cause| {
            Error::Unsupported(format!("this model's replies cannot be constrained: {cause}\n  use another model"))
        })?;
        let compile = |constraint, offer: &Offer| {
            let grammar = grammar::build(tokenizer, constraint, offer, mode)?;
            let mut matcher = Matcher::new(factory.create_parser(grammar));
            // A warning tells of a keyword that would go unenforced.
            match matcher.get_error().or_else(|| matcher.grammar_warnings().pop()) {
                None => Ok(Self(matcher)),
                Some(cause) => Err(refusal(cause)),
            }
        };
        // The compiler does not say whose schema it refuses, so each is then tried alone.
        let blame = |tool: &Tool| {
            let alone = Offer { tools: vec![tool.clone()], choice: ToolChoice::Required, single: true };
            compile(None, &alone).err().map(|error| Error::Invalid(format!("the tool {}: {error}", tool.name)))
        };
        let culprit = || offer.callable().filter(|tool| offer.holds(tool)).find_map(blame);
        with_deep_stack(|| compile(constraint, offer).map_err(|error| culprit().unwrap_or(error)))
    }

    /// Takes the token that was drawn, if any, and returns a bit for each token that may follow.
    pub fn advance(&mut self, token: Option<u32>) -> Result<Vec<u32>> {
        token.map_or(Ok(()), |token| self.0.consume_token(token)).map_err(refusal)?;
        Ok(self.0.compute_mask_or_eos().map_err(refusal)?.as_slice().to_vec())
    }
}

/// The compiler follows references by recursion, and a long chain of them would overflow an ordinary stack.
fn with_deep_stack(compile: impl FnOnce() -> Result<Guide> + Send) -> Result<Guide> {
    if cfg!(target_family = "wasm") {
        return compile();
    }
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(256 << 20).spawn_scoped(scope, compile);
        thread.map_err(Error::io("cannot start a thread"))?.join().map_err(|_| refusal("its compiler failed"))?
    })
}

pub(super) fn refusal(cause: impl std::fmt::Display) -> Error {
    let cause = cause.to_string();
    let cause = cause.lines().next().unwrap_or_default();
    Error::Invalid(format!("cannot enforce the constraint: {cause:.400}\n  correct or simplify the schema or grammar"))
}

fn factory(tokenizer: &Tokenizer) -> Result<ParserFactory, String> {
    const SPECIAL: u8 = TokTrie::SPECIAL_TOKEN_MARKER;
    let (vocabulary, count) = (&tokenizer.vocabulary, tokenizer.len() as u32);
    // That byte is in no text, and the token for it would pass for a special one.
    let word = |id| Some(vocabulary.bytes(id)).filter(|bytes| !bytes.contains(&SPECIAL)).unwrap_or_default().to_vec();
    let mut words: Vec<Vec<u8>> = (0..count).map(word).collect();
    let template = tokenizer.template.as_ref().map(|template| template.source());
    for (id, token) in vocabulary.added().filter(|&(id, token)| id < count && is_markup(token, template)) {
        words[id as usize] = [&[SPECIAL], token.text.as_bytes()].concat();
    }
    let stops: Vec<u32> = tokenizer.stops.iter().copied().filter(|&id| id < count).collect();
    // A token that ends a reply must never pass for its text.
    for &id in &stops {
        if words[id as usize].first() != Some(&SPECIAL) {
            words[id as usize].insert(0, SPECIAL);
        }
    }
    let &first = stops.first().ok_or("it has no token that ends one")?;
    let trie = TokTrie::from(&TokRxInfo::new(count, first), &words).with_eos_tokens(&stops);
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&environment).map_err(|cause| cause.to_string())?;
    // Its messages would quote the reply.
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}
