//! `snugfit tokenize`: standard input, byte for byte, as token ids.

use snugfit::{Encoding, Error, Message, Result};

use crate::options::{ModelArgs, ThinkArgs};
use crate::{input, output};

#[derive(clap::Args)]
#[command(mut_arg("think", |arg| arg.requires("chat")))]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Leave out the tokens that the model puts around a text: BOS, and a closing one such as [SEP]
    #[arg(long)]
    no_bos: bool,
    /// Read spellings such as <|im_end|> as control tokens
    #[arg(long)]
    special: bool,
    /// Read a JSON list of {"role", "content"} messages, and print the prompt that the chat template makes of them
    #[arg(long, conflicts_with_all = ["no_bos", "special"])]
    chat: bool,
    #[command(flatten)]
    thinking: ThinkArgs,
}

pub async fn main(args: Args) -> Result<()> {
    let tokenizer = args.model.open().await?.tokenizer()?;
    let text = String::from_utf8(input::bytes(input::STDIN.as_ref())?).map_err(|error| {
        let at = error.utf8_error().valid_up_to();
        Error::Invalid(format!("standard input is not valid UTF-8 at byte {at}\n  convert it to UTF-8"))
    })?;
    let ids = if args.chat {
        args.thinking.encode(&tokenizer, &messages(&text)?)?
    } else {
        let mut ids = tokenizer.encode(&text, Encoding { bos: !args.no_bos, special: args.special })?;
        ids.extend(tokenizer.eos().filter(|_| !args.no_bos));
        ids
    };
    output::line(format_args!("{ids:?}"))
}

fn messages(json: &str) -> Result<Vec<Message>> {
    const EXAMPLE: &str = r#"[{"role": "user", "content": "Hello"}]"#;
    serde_json::from_str(json).map_err(|cause| {
        Error::Invalid(format!("standard input is not a list of messages: {cause}\n  give JSON such as {EXAMPLE}"))
    })
}
