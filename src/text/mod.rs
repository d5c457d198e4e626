//! Tokenizers, chat templates and reply text.
