//! Text from files and from standard input.

use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use snugfit::{Bytes, Error, Result};

use crate::output;

/// About four million tokens, and all that the tokenizer takes.
const MAX_BYTES: u64 = 16 << 20;
/// How long a pipe may stay silent before a prompt argument is answered without it.
const PATIENCE: Duration = Duration::from_secs(3);

/// The path that stands for standard input.
pub const STDIN: &str = "-";

/// What a file is called in messages.
pub fn name(path: &Path) -> String {
    if path == STDIN { "standard input".into() } else { path.display().to_string() }
}

pub fn bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut read = |source: &mut dyn Read| source.take(MAX_BYTES + 1).read_to_end(&mut bytes);
    let count =
        if path == STDIN { read(&mut io::stdin()) } else { File::open(path).and_then(|mut file| read(&mut file)) };
    if count.map_err(Error::io(format!("cannot read {}", name(path))))? as u64 > MAX_BYTES {
        return Err(Error::Invalid(format!("{} is over the limit of {}\n  shorten it", name(path), Bytes(MAX_BYTES))));
    }
    Ok(bytes)
}

/// A file in UTF-8, or in UTF-16 with a byte-order mark. Lines end in `\n`, but for the last.
pub fn text(path: &Path) -> Result<String> {
    let bytes = bytes(path)?;
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
    let cause = if text.contains('\0') {
        "has NUL characters: it is binary, UTF-32, or UTF-16 without a byte-order mark".into()
    } else if malformed {
        let line = text.chars().take_while(|&each| each != '\u{fffd}').filter(|&each| each == '\n').count() + 1;
        format!("is not valid {} in line {line}: it is damaged, or in another encoding", encoding.name())
    } else {
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        return Ok(text.strip_suffix('\n').unwrap_or(&text).into());
    };
    Err(Error::Invalid(format!("{} {cause}\n  save it as UTF-8 text", name(path))))
}

/// Standard input, unless it stays silent. Programs often leave their children a pipe that they never write to.
pub fn text_if_sent() -> Result<String> {
    let (sender, started) = mpsc::channel();
    // A read cannot be given up, so this thread may outlive the command.
    std::thread::spawn(move || sender.send(io::stdin().lock().fill_buf().is_ok()));
    match started.recv_timeout(PATIENCE) {
        Ok(true) => return text(STDIN.as_ref()),
        // `nohup` leaves a standard input that cannot be read.
        Ok(false) => {}
        Err(_) => output::note(format_args!(
            "nothing came on standard input in {} s, so it is ignored\n  \
             add `-f -` to wait for a slow pipe, or `< /dev/null` not to wait at all",
            PATIENCE.as_secs()
        )),
    }
    Ok(String::new())
}
