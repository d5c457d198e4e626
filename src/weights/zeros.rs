//! Tells the zeros that an unfinished download leaves from those that a model may hold.
//!
//! Models have zero biases, zero rows (padding, unused tokens, whole experts) and zero columns. A download stops at
//! any byte, and leaves zeros up to the end of the file or of the piece that it was fetching. So these are refused:
//!
//! - a matrix or a norm that is all zeros;
//! - 64 KiB of zeros anywhere that *tear* a row: they begin or end well inside it, in columns that the next row
//!   outwards does use;
//! - zeros at the end of a file's last matrix or norm, if they tear a row or cover more rows than padding would.

use std::collections::HashSet;
use std::ops::Range;

use crate::error::{Error, Result};
use crate::file::{Source, Tensor};
use crate::graph::{Graph, Matrix, Op, WeightId};

/// Zero bytes at one end of a row that are no longer chance.
const TEAR: usize = 32;
/// A run of twice this many zeros covers a whole probe, wherever it starts.
const PROBE: usize = 32 << 10;
/// Bytes read at a time.
const PIECE: u64 = 64 << 10;
/// One part in this many of a matrix's rows may be padding.
const PADDING: usize = 8;
/// One part in this many of the ordinary tokens may be untrained.
const UNTRAINED: usize = 64;

/// The checks that concern whole tensors. In a sound model they read one piece of each.
pub(super) async fn check(sources: &[Source], graph: &Graph, words: Option<usize>) -> Result<()> {
    let biases = biases(graph);
    let mut ids: Vec<WeightId> = (0..graph.weights.len()).map(WeightId).filter(|id| !biases.contains(id)).collect();
    ids.sort_by_key(|&id| (graph.weight(id).tensor.file, graph.weight(id).tensor.offset));
    for (at, &id) in ids.iter().enumerate() {
        let tensor = &graph.weight(id).tensor;
        let source = &sources[tensor.file];
        let (size, row) = (tensor.rows as u64 * tensor.row_bytes(), tensor.row_bytes());
        let filled = filled(source, tensor.span(0..tensor.rows)).await?;
        if filled == 0 {
            return Err(unfinished(source, tensor, "is all zeros"));
        }
        if ids.get(at + 1).is_some_and(|&next| graph.weight(next).tensor.file == tensor.file) {
            continue;
        }
        let rows = filled.div_ceil(row) as usize;
        let last_two = source.read(tensor.span(rows.saturating_sub(2)..rows)).await?;
        let torn = tears_end(&last_two, row as usize) && size - filled >= 2 * TEAR as u64;
        let per_token = id == graph.head.matrix.weight
            || graph.ops.iter().any(|op| matches!(op, Op::Embed { table, .. } if *table == id));
        let least = match words {
            Some(words) if per_token => (words - words / UNTRAINED).min(tensor.rows),
            _ => tensor.rows - tensor.rows / PADDING,
        };
        if torn || rows < least {
            return Err(unfinished(source, tensor, &format!("ends in {} zero bytes", size - filled)));
        }
    }
    Ok(())
}

/// Looks for a hole among whole rows. In a sound model it reads a few bytes of each probe.
pub(super) fn check_rows(source: &Source, tensor: &Tensor, bytes: &[u8]) -> Result<()> {
    let row = tensor.row_bytes() as usize;
    let mut at = 0;
    while let Some(probe) = bytes.get(at..at + PROBE) {
        if !is_zero(probe) {
            at += PROBE;
            continue;
        }
        let start = trimmed(&bytes[..at]);
        at += bytes[at..].iter().take_while(|&&byte| byte == 0).count();
        let (before, after) = (&bytes[..start.next_multiple_of(row)], &bytes[at / row * row..]);
        if (before.len() > row && tears_end(before, row)) || tears_start(after, row) {
            return Err(unfinished(source, tensor, &format!("has a hole of {} zero bytes", at - start)));
        }
    }
    Ok(())
}

/// Whether the last row ends in zeros, and the one before it, if there is one, does not.
fn tears_end(bytes: &[u8], row: usize) -> bool {
    let mut ends = bytes.rchunks(row).map(|row| row.last_chunk::<TEAR>().is_some_and(|end| is_zero(end)));
    ends.next() == Some(true) && ends.next() != Some(true)
}

/// Whether the first row starts with zeros, and there is a second that does not.
fn tears_start(bytes: &[u8], row: usize) -> bool {
    let mut starts = bytes.chunks(row).map(|row| row.first_chunk::<TEAR>().is_some_and(|start| is_zero(start)));
    starts.next() == Some(true) && starts.next() == Some(false)
}

/// The length of a span without the zeros at its end.
async fn filled(source: &Source, span: Range<u64>) -> Result<u64> {
    let mut end = span.end;
    while end > span.start {
        let start = end.saturating_sub(PIECE).max(span.start);
        let length = trimmed(&source.read(start..end).await?);
        if length > 0 {
            return Ok(start - span.start + length as u64);
        }
        source.release(start..end);
        end = start;
    }
    Ok(0)
}

fn trimmed(bytes: &[u8]) -> usize {
    bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

fn biases(graph: &Graph) -> HashSet<WeightId> {
    let matrices = graph.ops.iter().flat_map(|op| match op {
        Op::Linear { matrices, .. } => matrices.clone(),
        Op::GatedLinear { gate, up, .. } => vec![*gate, *up],
        _ => Vec::new(),
    });
    matrices.chain([graph.head.matrix]).filter_map(|Matrix { bias, .. }| bias).collect()
}

fn unfinished(source: &Source, tensor: &Tensor, how: &str) -> Error {
    Error::BadModel(format!(
        "{} looks like an unfinished download: tensor {} {how}\n  finish the download, or download it again",
        source.name(),
        tensor.name
    ))
}
