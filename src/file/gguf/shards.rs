//! Split files: each shard is a GGUF file with some of the tensors, and the first has the model's keys.

use super::{open, read, split};
use crate::error::Result;
use crate::file::{Checkpoint, Folder, Header, shard_names};

/// Opens the model that the file `name` holds, or is a shard of.
pub(in crate::file) async fn open_in(folder: &impl Folder, name: &str) -> Result<Checkpoint> {
    let source = folder.require(name)?;
    let Some(names) = shard_names(name, ".gguf") else { return open(source).await };
    // Merging shards can leave a whole model under a shard's name.
    let mut first = read::header(&source, 0).await?;
    if split(&first, "count").is_none_or(|count| count < 2) {
        return Ok(Checkpoint { header: first, sources: vec![source], ..Checkpoint::default() });
    }
    let sources = names.iter().map(|name| folder.require(name)).collect::<Result<Vec<_>>>()?;
    if name != names[0] {
        first = read::header(&sources[0], 0).await?;
    }
    let place = |shard: &Header| (split(shard, "no"), split(shard, "count"), split(shard, "tensors.count"));
    let total = place(&first).2;
    let check = |shard: &Header, file: usize| {
        (place(shard) == (Some(file), Some(names.len()), total)).then_some(()).ok_or_else(|| {
            sources[file].damaged(format_args!("it is not shard {} of {} of this model", file + 1, names.len()))
        })
    };
    check(&first, 0)?;
    for (file, source) in sources.iter().enumerate().skip(1) {
        let shard = read::header(source, file).await?;
        check(&shard, file)?;
        shard.tensors.into_iter().try_for_each(|(name, entry)| first.add(source, name, entry))?;
    }
    Ok(Checkpoint { header: first, sources, ..Checkpoint::default() })
}
