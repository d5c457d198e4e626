//! GGUF, versions 2 and 3: a header of keys and tensor descriptions, then the tensors' bytes.

mod read;
mod write;

pub(crate) use write::{ALIGNMENT, write_header};

use super::{Checkpoint, Folder, Header, Source, Value, shard_names};
use crate::error::{Error, Result};

const MAGIC: &[u8] = b"GGUF";

/// The numbers of value types.
mod kind {
    pub const U8: u32 = 0;
    pub const I8: u32 = 1;
    pub const U16: u32 = 2;
    pub const I16: u32 = 3;
    pub const U32: u32 = 4;
    pub const I32: u32 = 5;
    pub const F32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const STRING: u32 = 8;
    pub const ARRAY: u32 = 9;
    pub const U64: u32 = 10;
    pub const I64: u32 = 11;
    pub const F64: u32 = 12;
}

/// Opens a model that is whole in one file.
pub(crate) async fn open(source: Source) -> Result<Checkpoint> {
    let header = read::header(&source, 0).await?;
    match split(&header, "count") {
        Some(count @ 2..) => Err(Error::BadModel(format!(
            "{} is one of {count} shards, and the others cannot be found from its name\n  \
             keep them in one folder under their own names, such as model-00001-of-{count:05}.gguf",
            source.name()
        ))),
        _ => Ok(Checkpoint { header, sources: vec![source], ..Checkpoint::default() }),
    }
}

/// Opens the model that the file `name` holds, or is a shard of.
pub(super) async fn open_in(folder: &impl Folder, name: &str) -> Result<Checkpoint> {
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

fn split(header: &Header, key: &str) -> Option<usize> {
    header.metadata.get(&format!("split.{key}")).and_then(Value::count)
}
