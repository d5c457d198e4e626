//! Tells the zeros that an unfinished download leaves from those that a model may hold.
//!
//! Models have zero biases, zero rows (padding, unused tokens, whole experts) and zero columns. A download stops at
//! any byte, and leaves zeros up to the end of the file or of the piece that it was fetching. So these are refused:
//!
//! - a matrix or a norm that is all zeros, unless it is one expert among others, or a norm centred on zero;
//! - 64 KiB of zeros anywhere that *tear* a row: they begin or end well inside it, in columns that the next row
//!   outwards does use;
//! - zeros at the end of a file's last matrix or norm, if they tear a row or cover more rows than padding would.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::error::{Error, Result};
use crate::file::{Region, Source};
use crate::graph::{Graph, Index, Map, Op, Origin, WeightId};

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
/// The tensors of one expert.
const EXPERT: usize = 3;

/// The checks that concern whole tensors. In a sound model they read one piece of each.
pub(super) async fn check(sources: &[Source], graph: &Graph, words: Option<usize>) -> Result<()> {
    // By file and offset: each region, its weight, and its length without the zeros at its end.
    let mut found = BTreeMap::new();
    for (id, view) in graph.weights.iter().map(|weight| &weight.tensor).enumerate() {
        let (centred, mut blank) = (matches!(*view.origin, Origin::Values(_, Map::PlusOne)), true);
        if view.may_be_zero {
            continue;
        }
        for region in view.regions() {
            let filled = filled(&sources[region.file], region.span(0..region.rows)).await?;
            blank &= filled == 0;
            if filled > 0 || !centred {
                found.insert((region.file, region.offset), (region, WeightId(id), filled));
            }
        }
        if blank && !centred {
            let region = &view.regions()[0];
            return Err(unfinished(&sources[region.file], region, "is all zeros"));
        }
    }
    for (file, source) in sources.iter().enumerate() {
        let from_end = found.range((file, 0)..(file + 1, 0)).rev().map(|(_, entry)| entry);
        // A file may end in an expert that is all zeros.
        let Some((_, (region, id, filled))) = from_end.enumerate().find(|(at, entry)| entry.2 > 0 || *at == EXPERT)
        else {
            continue;
        };
        let (zeros, rows) =
            (region.rows as u64 * region.row_bytes - filled, filled.div_ceil(region.row_bytes) as usize);
        let last_two = source.read(region.span(rows.saturating_sub(2)..rows)).await?;
        let torn = tears_end(&last_two, region.row_bytes as usize) && zeros >= 2 * TEAR as u64;
        if torn || rows < least_rows(graph, *id, region.rows, words) {
            return Err(unfinished(source, region, &format!("ends in {zeros} zero bytes")));
        }
    }
    Ok(())
}

/// How many of a stored tensor's rows cannot be padding.
fn least_rows(graph: &Graph, id: WeightId, rows: usize, words: Option<usize>) -> usize {
    let per_token = id == graph.head.matrix.weight
        || graph.ops.iter().any(|op| matches!(op, Op::Embed { table, index: Index::Token, .. } if *table == id));
    let experts = graph.ops.iter().find_map(|op| match op {
        Op::Experts(op) => {
            [op.gate, Some(op.up), Some(op.down)].iter().flatten().any(|each| each.weight == id).then_some(op.count)
        }
        _ => None,
    });
    match words {
        Some(words) if per_token => (words - words / UNTRAINED).min(rows),
        _ => rows - rows / experts.map_or(PADDING, |count| count.clamp(2, PADDING)),
    }
}

/// Looks for a hole among whole rows. In a sound model it reads a few bytes of each probe.
pub(super) fn check_rows(source: &Source, tensor: &Region, bytes: &[u8]) -> Result<()> {
    let row = tensor.row_bytes as usize;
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

fn unfinished(source: &Source, tensor: &Region, how: &str) -> Error {
    Error::BadModel(format!(
        "{} looks like an unfinished download: tensor {} {how}\n  finish the download, or download it again",
        source.name(),
        tensor.name
    ))
}
