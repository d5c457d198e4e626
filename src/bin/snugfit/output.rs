//! Everything that the commands write: results to stdout or a file, and the rest to stderr.
//!
//! Nothing here panics on a closed stream, as `println!` does.

use std::borrow::Cow;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::Path;

use clap::builder::styling::{AnsiColor, Style};
use serde::Serialize;
use snugfit::{Error, Result};

const WRITING_STDOUT: &str = "cannot write to standard output";

/// Writes to stdout at once. A pipe or a file gets the text exactly.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    let text = if stdout.is_terminal() { inert(text) } else { text.into() };
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_err(Error::io(WRITING_STDOUT))
}

pub fn line(text: impl Display) -> Result<()> {
    print(&format!("{text}\n"))
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(serde_json::to_string_pretty(value).map_err(io::Error::from).map_err(Error::io(WRITING_STDOUT))?)
}

/// Whether the reader of stdout has left, as `head` does. That is no failure.
pub fn is_unread(error: &Error) -> bool {
    matches!(error, Error::Io { action, cause } if action == WRITING_STDOUT && cause.kind() == io::ErrorKind::BrokenPipe)
}

/// Dimmed text on stderr.
pub fn aside(text: &str) {
    styled(Style::new().dimmed(), text);
}

/// A dimmed line on stderr.
pub fn status(text: impl Display) {
    aside(&format!("{text}\n"));
}

/// Something that the user should not miss.
pub fn note(text: impl Display) {
    labelled(AnsiColor::Yellow, "note:", text);
}

pub fn error(error: &Error) {
    labelled(AnsiColor::Red, "error:", error);
}

fn labelled(color: AnsiColor, label: &str, text: impl Display) {
    styled(color.on_default().bold(), label);
    styled(Style::new(), &format!(" {text}\n"));
}

fn styled(style: Style, text: &str) {
    let mut stderr = anstream::stderr().lock();
    // With stderr gone there is nobody left to tell.
    _ = stderr.write_all(format!("{style}{}{style:#}", inert(text)).as_bytes());
}

/// Makes control characters visible, so that text from a model or a file cannot drive the terminal.
fn inert(text: &str) -> Cow<'_, str> {
    /// Unicode's pictures of the C0 controls start here.
    const PICTURES: u32 = 0x2400;
    let acts = |each: char| each.is_control() && !matches!(each, '\n' | '\t');
    if !text.contains(acts) {
        return text.into();
    }
    let shown = |each: char| match each {
        '\r' => None,
        _ if !acts(each) => Some(each),
        ..' ' => char::from_u32(PICTURES + u32::from(each)),
        _ => Some(char::REPLACEMENT_CHARACTER),
    };
    text.chars().filter_map(shown).collect()
}

/// Lines up rows under a heading. The first `left` columns are text, and the others numbers.
pub fn table<const N: usize>(heading: [&str; N], left: usize, rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<[String; N]> = [heading.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).fold(0, usize::max));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).enumerate();
        let pad = |(at, (cell, width))| if at < left { format!("{cell:<width$}") } else { format!("{cell:>width$}") };
        cells.map(pad).collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// Writes a file that gets its name only once it is whole.
pub async fn save(path: &Path, fill: impl AsyncFnOnce(&mut BufWriter<File>) -> Result<()>) -> Result<()> {
    let failed = || Error::io(format!("cannot write {}", path.display()));
    let write = async |path: &Path| {
        let mut file = BufWriter::with_capacity(1 << 20, File::create(path).map_err(failed())?);
        fill(&mut file).await?;
        file.flush().map_err(failed())
    };
    // Renaming must not replace a link, a device or a pipe.
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    if target.exists() && !target.is_file() {
        return write(&target).await;
    }
    let partial = target.with_added_extension(format!("{}.partial", std::process::id()));
    let result = write(&partial).await.and_then(|()| fs::rename(&partial, &target).map_err(failed()));
    result.inspect_err(|_| _ = fs::remove_file(&partial))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_cannot_reach_a_terminal() {
        assert_eq!(inert("\x1b]0;title\x07\u{9b}2J\x7f é\tb\r\n"), "␛]0;title␇\u{fffd}2J\u{fffd} é\tb\n");
    }

    #[test]
    fn a_failed_save_keeps_the_old_file_and_leaves_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.gguf");
        fs::write(&path, "old").unwrap();
        let result = pollster::block_on(save(&path, async |file| {
            file.write_all(b"half").and_then(|()| file.flush()).unwrap();
            Err(Error::NonFinite)
        }));
        assert!(matches!(result, Err(Error::NonFinite)));
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
