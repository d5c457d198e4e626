//! The terminal chat of `snugfit run`.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use snugfit::{Engine, Error, Finish, Message, Request, Result};

use crate::{output, reply};

const HELP: &str = "\
/clear   start a new conversation
/help    show this
/exit    leave, as Ctrl-D does
Ctrl-C stops a reply. Up and Down recall earlier messages. Pasted text can have several lines.";

static INTERRUPT: AtomicBool = AtomicBool::new(false);

/// Chats until the user leaves. `messages` opens every conversation, and `prepare` adds the settings to a request.
pub async fn converse(
    mut engine: Engine,
    mut messages: Vec<Message>,
    prepare: impl Fn(Request) -> Request,
) -> Result<()> {
    // The history stays in memory, as prompts are private.
    let config = Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm).build();
    let mut editor = DefaultEditor::with_config(config).map_err(terminal_error)?;
    let on_interrupt = || {
        // A second Ctrl-C does not wait for a slow step.
        if INTERRUPT.swap(true, Ordering::Relaxed) {
            std::process::exit(130);
        }
    };
    ctrlc::set_handler(on_interrupt).map_err(terminal_error)?;
    output::status("Type a message, or /help.");

    let opening = messages.len();
    while let Some(line) = read(&mut editor)? {
        match line.trim() {
            "" => {}
            "/exit" | "/quit" | "/bye" => break,
            "/help" | "/?" => output::status(HELP),
            "/clear" => {
                messages.truncate(opening);
                output::status("The conversation is cleared.");
            }
            word if word.strip_prefix('/').is_some_and(|name| name.chars().all(|each| each.is_ascii_alphabetic())) => {
                output::note(format_args!("there is no command {word}; /help lists them"));
            }
            _ => {
                messages.push(Message::user(line));
                // Templates want turns to alternate, so a message without an answer is forgotten.
                match answer(&mut engine, prepare(Request::chat(&messages))).await? {
                    text if text.is_empty() => drop(messages.pop()),
                    text => messages.push(Message::assistant(text)),
                }
                output::aside("\n");
            }
        }
    }
    Ok(())
}

/// The next message; `None` when the user leaves.
fn read(editor: &mut DefaultEditor) -> Result<Option<String>> {
    let mut warned = false;
    loop {
        match editor.readline("> ") {
            Ok(line) => return Ok(Some(line)),
            Err(ReadlineError::Interrupted) if !std::mem::replace(&mut warned, true) => {
                output::status("To leave, press Ctrl-C again, or Ctrl-D.");
            }
            Err(ReadlineError::Interrupted | ReadlineError::Eof) => return Ok(None),
            Err(cause) => return Err(terminal_error(cause)),
        }
    }
}

/// Streams a reply. A message that is refused gets an empty one, and leaves the chat usable.
async fn answer(engine: &mut Engine, request: Request) -> Result<String> {
    const MAKE_ROOM: &str = "start anew with /clear, or run with a larger -c";
    INTERRUPT.store(false, Ordering::Relaxed);
    let result = reply::stream(engine, request, &INTERRUPT).await;
    INTERRUPT.store(false, Ordering::Relaxed);
    match &result {
        Ok((_, Finish::Context)) => {
            output::note(format_args!("the reply is cut short: the context is full\n  {MAKE_ROOM}"))
        }
        Err(Error::PromptTooLong { prompt, context }) => output::error(&Error::Invalid(format!(
            "with this message the conversation has {prompt} tokens, and the context holds {context}\n  \
             send a shorter one, {MAKE_ROOM}"
        ))),
        Err(error @ (Error::Invalid(_) | Error::Template(_))) => output::error(error),
        Err(_) => return result.map(|(text, _)| text),
        Ok(_) => {}
    }
    Ok(result.map(|(text, _)| text).unwrap_or_default())
}

fn terminal_error(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::io("cannot use the terminal")(io::Error::other(cause))
}
