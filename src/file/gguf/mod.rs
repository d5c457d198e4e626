//! GGUF, versions 2 and 3: a header of keys and tensor descriptions, then the tensors' bytes.

mod read;
mod shards;
mod write;

pub(super) use shards::open_in;
pub(crate) use write::{ALIGNMENT, write_header};

use super::{Checkpoint, Header, Source, Value};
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

fn split(header: &Header, key: &str) -> Option<usize> {
    header.metadata.get(&format!("split.{key}")).and_then(Value::count)
}
