//! `snugfit tokenize`: standard input, byte for byte, as token ids.

use snugfit::{Encoding, Error, Result};

use crate::options::ModelArgs;
use crate::{input, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Do not start with the BOS token, even if the model uses one
    #[arg(long)]
    no_bos: bool,
    /// Read spellings such as <|im_end|> as control tokens
    #[arg(long)]
    special: bool,
}

pub async fn main(args: Args) -> Result<()> {
    let tokenizer = args.model.open().await?.tokenizer()?;
    let text = String::from_utf8(input::bytes(input::STDIN.as_ref())?).map_err(|error| {
        let at = error.utf8_error().valid_up_to();
        Error::Invalid(format!("standard input is not valid UTF-8 at byte {at}\n  convert it to UTF-8"))
    })?;
    let ids = tokenizer.encode(&text, Encoding { bos: !args.no_bos, special: args.special })?;
    output::line(format_args!("{ids:?}"))
}
