//! Follows a reply through its grammar, with llguidance. `web/grammar` builds this file alone, so it uses no other.

use std::sync::Arc;

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;

type Result<T> = std::result::Result<T, String>;

/// A vocabulary as llguidance takes it.
pub struct Vocabulary(ParserFactory);

impl Vocabulary {
    pub fn new(words: &[Vec<u8>], stops: &[u32]) -> Result<Self> {
        let &first = stops.first().ok_or("it has no token that ends one")?;
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, first), words).with_eos_tokens(stops);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(|cause| cause.to_string())?;
        // Its messages would quote the reply.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    /// `grammar` has the whole reply's in `main`, and may have its answer's in `schema`, `regex` or `lark`.
    pub fn compile(&self, grammar: &Value) -> Result<impl FnMut(Option<u32>) -> Result<Vec<u32>> + use<>> {
        let mut whole = TopLevelGrammar::from_lark(grammar["main"].as_str().unwrap_or_default().into());
        let answer = (grammar.get("schema").cloned().map(GrammarWithLexer::from_json_schema))
            .or_else(|| grammar["regex"].as_str().map(GrammarWithLexer::from_regex))
            .or_else(|| grammar["lark"].as_str().map(|text| GrammarWithLexer::from_lark(text.into())));
        whole.grammars.extend(answer.map(|answer| GrammarWithLexer { name: Some("answer".into()), ..answer }));
        let mut matcher = Matcher::new(self.0.create_parser(whole));
        // A warning tells of a keyword that would go unenforced.
        if let Some(cause) = matcher.get_error().or_else(|| matcher.grammar_warnings().pop()) {
            return Err(cause);
        }
        Ok(move |token: Option<u32>| {
            let taken = token.map_or(Ok(()), |token| matcher.consume_token(token));
            let mask = taken.and_then(|()| matcher.compute_mask_or_eos()).map_err(|cause| cause.to_string())?;
            Ok(mask.as_slice().to_vec())
        })
    }
}
