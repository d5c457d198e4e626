//! The one error type. Every message says what happened and, on its second line, what to do.

use serde::Serialize;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Everything that can go wrong in snugfit.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused to read or write something.
    #[error("{action}: {cause}")]
    Io {
        /// What was being done, such as "cannot open model.gguf".
        action: String,
        /// The system's reason.
        cause: std::io::Error,
    },
    /// A model file is damaged, incomplete or not a model.
    #[error("{0}")]
    BadModel(String),
    /// The model is sound, but uses something that snugfit does not run.
    #[error("{0}")]
    Unsupported(String),
    /// A download failed, or the hub does not have the model.
    #[error("{0}")]
    Hub(String),
    /// The model's chat template is missing, or refused the conversation.
    #[error("{0}")]
    Template(String),
    /// An option or a request is out of range.
    #[error("{0}")]
    Invalid(String),
    /// The plan needs more memory than there is.
    #[error(
        "this model with these options needs {}, and {} is available\n  {}",
        Bytes(*.need), Bytes(*.have), Alternative::list(.alternatives)
    )]
    DoesNotFit {
        /// Bytes that the plan needs.
        need: u64,
        /// Bytes available.
        have: u64,
        /// Options under which the model does fit.
        alternatives: Vec<Alternative>,
    },
    /// A prompt leaves no room in the context for a reply.
    #[error(
        "the prompt has {prompt} tokens, which leaves no room for a reply in a context of {context}\n  \
         shorten the prompt, or raise the context with -c"
    )]
    PromptTooLong {
        /// Tokens in the prompt.
        prompt: usize,
        /// Tokens in the context.
        context: usize,
    },
    /// A device is missing, failed, or computed something that cannot be trusted.
    #[error("{0}")]
    Device(String),
    /// The model produced NaN or infinity where logits were due.
    #[error(
        "the model computed values that are not finite\n  \
         its weights may be damaged: download it again, and run `snugfit doctor` to check the device"
    )]
    NonFinite,
}

impl Error {
    /// Wraps an I/O error with what was being done; made for `map_err`.
    pub fn io(action: impl Into<String>) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Self::Io { action: action.into(), cause }
    }

    pub(crate) fn only_embeds() -> Self {
        Self::Unsupported("this model makes embeddings, and cannot generate text\n  use `snugfit embed`".into())
    }
}

/// Options under which a model that was refused does fit.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Alternative {
    /// The options as typed on the command line, such as `-c 1280`.
    pub options: String,
    /// What they give up.
    pub effect: String,
}

impl Alternative {
    fn list(alternatives: &[Self]) -> String {
        if alternatives.is_empty() {
            return "use a smaller model or quantization, or another device with --device".into();
        }
        let options: Vec<&str> = alternatives.iter().map(|each| each.options.as_str()).collect();
        format!("these fit:  {}", options.join("   |   "))
    }
}

/// A size that prints for people, such as `7.6 GiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub u64);

impl std::fmt::Display for Bytes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let unit = (self.0.max(1).ilog2() / 10).min(4);
        let value = self.0 as f64 / (1u64 << (10 * unit)) as f64;
        let decimals = [0, 1, 1, 2, 2][unit as usize];
        f.pad(&format!("{value:.decimals$} {}", ["B", "KiB", "MiB", "GiB", "TiB"][unit as usize]))
    }
}
