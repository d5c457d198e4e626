//! Constrained output: which tokens may come next.

mod grammar;
mod limits;
#[cfg(feature = "constrain")]
mod matcher;

use std::sync::OnceLock;

use serde_json::Value;

use super::vocabulary::is_markup;
use super::{Mode, Offer, Tokenizer, Tool, ToolChoice};
use crate::{Error, Result};

/// Starts a word that is a special token, for llguidance. This byte is in no text.
const SPECIAL: u8 = 0xff;

/// What an answer must be. Reasoning before it stays free. Needs the `constrain` feature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Constraint {
    /// Any JSON object.
    JsonObject,
    /// JSON that this schema accepts. A keyword that cannot be enforced is an error.
    JsonSchema(Value),
    /// Text that this expression matches as a whole, in the `regex` crate's syntax.
    Regex(String),
    /// Text of this grammar, in llguidance's dialect of Lark.
    Grammar(String),
}

/// Takes the token that was drawn, if any, and returns a bit for each token that may follow.
pub type Matcher = Box<dyn FnMut(Option<u32>) -> Result<Vec<u32>, String> + Send + Sync>;
/// Compiles a grammar for one vocabulary.
pub type Compiler = Box<dyn Fn(&Value) -> Result<Matcher, String> + Send + Sync>;
/// It is made for the first constrained request.
pub(super) type Factory = OnceLock<Result<Compiler, String>>;

/// One constrained reply in progress.
pub(crate) struct Guide(Matcher);

impl Guide {
    pub fn new(tokenizer: &Tokenizer, constraint: Option<&Constraint>, offer: &Offer, mode: Mode) -> Result<Self> {
        let compiler = tokenizer.compiler()?;
        let compile = |constraint, offer: &Offer| {
            compiler(&grammar::build(tokenizer, constraint, offer, mode)?).map(Self).map_err(refusal)
        };
        // The compiler does not say whose schema it refuses, so each is then tried alone.
        let blame = |tool: &Tool| {
            let alone = Offer { tools: vec![tool.clone()], choice: ToolChoice::Required, single: true };
            compile(None, &alone).err().map(|error| Error::Invalid(format!("the tool {}: {error}", tool.name)))
        };
        let culprit = || offer.callable().filter(|tool| offer.holds(tool)).find_map(blame);
        with_deep_stack(|| compile(constraint, offer).map_err(|error| culprit().unwrap_or(error)))
    }

    /// See [`Matcher`].
    pub fn advance(&mut self, token: Option<u32>) -> Result<Vec<u32>> {
        self.0(token).map_err(refusal)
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

fn refusal(cause: impl std::fmt::Display) -> Error {
    let cause = cause.to_string();
    let cause = cause.lines().next().unwrap_or_default();
    Error::Invalid(format!("cannot enforce the constraint: {cause:.400}\n  correct or simplify the schema or grammar"))
}

impl Tokenizer {
    /// Takes the grammar compiler from `make`, which gets the tokens' bytes and the ids that end a reply. The npm
    /// package keeps its compiler in a module that loads on demand. Only the first call counts.
    #[doc(hidden)]
    pub fn compile_with(
        &self,
        make: impl FnOnce(&[Vec<u8>], &[u32]) -> Result<Compiler, String>,
    ) -> &Result<Compiler, String> {
        self.factory.get_or_init(|| {
            let (vocabulary, count) = (&self.vocabulary, self.len() as u32);
            // The token for that byte would pass for a special one.
            let word = |id| Some(vocabulary.bytes(id)).filter(|bytes| !bytes.contains(&SPECIAL)).unwrap_or_default();
            let mut words: Vec<Vec<u8>> = (0..count).map(|id| word(id).to_vec()).collect();
            let template = self.template.as_ref().map(|template| template.source());
            for (id, token) in vocabulary.added().filter(|&(id, token)| id < count && is_markup(token, template)) {
                words[id as usize] = [&[SPECIAL], token.text.as_bytes()].concat();
            }
            let stops: Vec<u32> = self.stops.iter().copied().filter(|&id| id < count).collect();
            // A token that ends a reply must never pass for its text.
            for &id in &stops {
                if words[id as usize].first() != Some(&SPECIAL) {
                    words[id as usize].insert(0, SPECIAL);
                }
            }
            make(&words, &stops)
        })
    }

    fn compiler(&self) -> Result<&Compiler> {
        #[cfg(feature = "constrain")]
        self.compile_with(|words, stops| {
            let vocabulary = matcher::Vocabulary::new(words, stops)?;
            Ok(Box::new(move |grammar| Ok(Box::new(vocabulary.compile(grammar)?))))
        });
        let message = match self.factory.get() {
            Some(Ok(compiler)) => return Ok(compiler),
            Some(Err(cause)) => format!("this model's replies cannot be constrained: {cause}\n  use another model"),
            None => {
                "this build cannot constrain a reply or enforce a tool call\n  turn on snugfit's `constrain` feature"
                    .into()
            }
        };
        Err(Error::Unsupported(message))
    }
}
