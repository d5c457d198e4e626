//! Constrained output: which tokens may come next.

#[cfg(feature = "constrain")]
mod grammar;
#[cfg(feature = "constrain")]
mod limits;
#[cfg(feature = "constrain")]
mod matcher;

use serde_json::Value;

#[cfg(feature = "constrain")]
pub(super) use self::matcher::Factory;
#[cfg(feature = "constrain")]
pub(crate) use self::matcher::Guide;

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

#[cfg(not(feature = "constrain"))]
pub(super) type Factory = ();

/// Cannot be made in this build.
#[cfg(not(feature = "constrain"))]
pub(crate) enum Guide {}

#[cfg(not(feature = "constrain"))]
impl Guide {
    pub fn new(_: &super::Tokenizer, _: Option<&Constraint>, _: &super::Offer, _: super::Mode) -> crate::Result<Self> {
        Err(crate::Error::Unsupported(
            "this build cannot constrain a reply or enforce a tool call\n  turn on snugfit's `constrain` feature"
                .into(),
        ))
    }

    pub fn advance(&mut self, _: Option<u32>) -> crate::Result<Vec<u32>> {
        match *self {}
    }
}
