//! Models in a browser, whose files only JavaScript can read.

use std::collections::BTreeMap;
use std::ops::Range;
use std::pin::Pin;

use super::choose::{Choice, choose};
use super::source::{Backing, MAX_TEXT};
use super::{Checkpoint, Folder, Source, gguf, safetensors, shard_names};
use crate::error::{Error, Result};

type Reading = Pin<Box<dyn Future<Output = std::io::Result<Vec<u8>>>>>;

/// A file that is read a range at a time: a `File`, a URL, or whatever else a page has.
pub struct Blob {
    name: String,
    pub(super) size: u64,
    read: Box<dyn Fn(Range<u64>) -> Reading>,
}

impl Blob {
    /// A file of `size` bytes, whose `name` is its path among the model's files.
    pub fn new<F>(name: impl Into<String>, size: u64, read: impl Fn(Range<u64>) -> F + 'static) -> Self
    where
        F: Future<Output = std::io::Result<Vec<u8>>> + 'static,
    {
        Self { name: name.into(), size, read: Box::new(move |range| Box::pin(read(range))) }
    }

    /// The names of all the shards of a split GGUF file, given one; for any other file, its own.
    pub fn shards_of(name: &str) -> Vec<String> {
        shard_names(name, ".gguf").unwrap_or_else(|| vec![name.into()])
    }

    pub(super) async fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let wanted = range.end - range.start;
        let bytes = (self.read)(range).await.and_then(|bytes| match bytes.len() as u64 {
            found if found == wanted => Ok(bytes),
            found => Err(std::io::Error::other(format!("got {found} bytes of {wanted}\n  open it again"))),
        });
        bytes.map_err(Error::io(format!("cannot read {}", self.name)))
    }
}

impl Folder for BTreeMap<String, Source> {
    fn open(&self, name: &str) -> Result<Option<Source>> {
        Ok(self.get(name).cloned())
    }

    fn describe(&self, name: &str) -> String {
        name.into()
    }
}

/// Opens the model among `blobs`, which messages call `title`.
pub(crate) async fn open(title: &str, blobs: Vec<Blob>, quant: Option<&str>) -> Result<Checkpoint> {
    let source = |blob: Blob| (blob.name.clone(), Source::new(blob.name.clone(), Backing::Blob(blob)));
    let mut folder: BTreeMap<String, Source> = blobs.into_iter().map(source).collect();
    let names: Vec<&str> = folder.keys().map(String::as_str).collect();
    let choice = match names[..] {
        // One file is the model whatever its name, and some shards stand for all.
        [first, ..] if quant.is_none() && names.iter().all(|&name| Blob::shards_of(first).contains(&name.into())) => {
            if first.ends_with(".safetensors") {
                Choice::Safetensors(Some(first))
            } else {
                Choice::Gguf(first)
            }
        }
        _ => choose(&names, title, quant)?,
    };
    let named = match choice {
        Choice::Gguf(name) => return gguf::open_in(&folder, name).await,
        Choice::Safetensors(named) => named.map(str::to_owned),
    };
    // Settings and tokenizers are read where nothing can be awaited.
    for name in safetensors::SIDECARS.into_iter().chain([safetensors::INDEX]) {
        if let Some(source) = folder.get_mut(name).filter(|source| source.len() <= MAX_TEXT) {
            *source = Source::new(name, Backing::Memory(source.read(0..source.len()).await?.into_owned()));
        }
    }
    safetensors::open(&folder, named.as_deref()).await
}
