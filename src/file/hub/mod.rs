//! Models by Hugging Face id, kept in the cache that `huggingface_hub` uses.

mod cache;
mod client;
mod remote;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use cache::Cache;
use client::Client;
pub(super) use remote::Remote;
use serde::{Deserialize, Serialize};

use super::choose::{Choice, DEFAULT, choose, is_tagged};
use super::source::{Backing, MAX_TEXT};
use super::{Checkpoint, Folder, Source, gguf, safetensors};
use crate::error::{Bytes, Error, Result};

/// `owner/repo[:QUANT]`.
pub(super) struct Id<'a> {
    repo: &'a str,
    quant: Option<&'a str>,
}

impl<'a> Id<'a> {
    /// Reads a path that does not exist as an id, unless it looks more like a mistyped path: it has a model file's
    /// extension, or starts with a folder that is here. With `hf.co/` in front it is always an id.
    pub(super) fn parse(path: &'a Path) -> Option<Self> {
        let text = path.to_str()?;
        let explicit = ["hf.co/", "https://huggingface.co/"].iter().find_map(|prefix| text.strip_prefix(prefix));
        let text = explicit.unwrap_or(text);
        let (repo, quant) = text.split_once(':').map_or((text, None), |(repo, quant)| (repo, Some(quant)));
        let (owner, name) = repo.split_once('/')?;
        let valid = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && part.chars().all(|each| each.is_ascii_alphanumeric() || "-_.".contains(each))
                && !part.contains("--")
        };
        let local = [".gguf", ".safetensors", ".bin", ".json"].iter().any(|end| name.ends_with(end)) && quant.is_none()
            || Path::new(owner).is_dir();
        (valid(owner) && valid(name) && (explicit.is_some() || !local)).then_some(Self { repo, quant })
    }
}

/// A repository's files at one commit.
struct Listing {
    commit: String,
    files: BTreeMap<String, Listed>,
}

/// One file, in the form that the cache keeps listings in. One that was only seen on disk has no hashes.
#[derive(Clone, Default, Deserialize, Serialize)]
struct Listed {
    size: u64,
    blob_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    lfs_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lfs_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    xet_hash: Option<String>,
}

impl Listed {
    /// Its name among the cache's blobs.
    fn hash(&self) -> &str {
        self.lfs_sha256.as_ref().unwrap_or(&self.blob_id)
    }
}

impl Listing {
    /// Names and hashes become paths in the cache, so a file whose own could lead out of it is left out.
    fn new(commit: String, mut files: BTreeMap<String, Listed>) -> Self {
        let plain = |part: &str| {
            !part.is_empty()
                && !part.ends_with(['.', ' '])
                && !part.contains(|c: char| c.is_control() || "\\:".contains(c))
        };
        files.retain(|name, listed| name.split('/').all(plain) && is_hash(listed.hash()));
        Self { commit, files }
    }

    fn choose(&self, id: &Id) -> Result<Choice<'_>> {
        choose(&Vec::from_iter(self.files.keys().map(String::as_str)), id.repo, id.quant)
    }

    /// Whether these files will do, whatever else their repository may have.
    fn settles(&self, id: &Id) -> bool {
        self.choose(id).is_ok_and(|choice| match choice {
            Choice::Gguf(name) => id.quant.is_some() || is_tagged(name, DEFAULT),
            Choice::Safetensors(_) => {
                ["tokenizer.json", "tokenizer_config.json"].iter().all(|&name| self.files.contains_key(name))
            }
        })
    }
}

fn is_hash(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// A repository at one commit. Without a client it has only what is cached.
struct Repo {
    cache: Cache,
    listing: Listing,
    client: Option<Client>,
}

/// Opens from the cache alone if it has the whole model. Else it fetches the small files, and reads the weights'
/// headers by range.
pub(super) async fn open(id: Id<'_>) -> Result<Checkpoint> {
    let cache = Cache::new(id.repo)?;
    let cached = |listing| Arc::new(Repo { cache: cache.clone(), listing, client: None });
    let on_disk = || cache.snapshot().map(cached);
    // Files on disk show what has been downloaded, and not what else there is to choose from.
    let settled = |repo: &Arc<Repo>| repo.listing.settles(&id);
    if let Some(repo) = cache.listing().map(cached).or_else(|| on_disk().filter(settled))
        && let Ok(checkpoint) = open_choice(&repo, &id).await
    {
        return Ok(checkpoint);
    }
    match Client::new(id.repo).and_then(|client| Ok((client.listing()?, client))) {
        Ok((listing, client)) => {
            cache.keep(&listing)?;
            open_choice(&Arc::new(Repo { cache, listing, client: Some(client) }), &id).await
        }
        Err(unreachable) => match on_disk().filter(|repo| repo.listing.choose(&id).is_ok()) {
            Some(repo) => open_choice(&repo, &id).await,
            None => Err(unreachable),
        },
    }
}

async fn open_choice(repo: &Arc<Repo>, id: &Id<'_>) -> Result<Checkpoint> {
    match repo.listing.choose(id)? {
        Choice::Gguf(name) => gguf::open_in(repo, name).await,
        Choice::Safetensors(name) => safetensors::open(repo, name).await,
    }
}

impl Folder for Arc<Repo> {
    fn open(&self, name: &str) -> Result<Option<Source>> {
        let Some(listed) = self.listing.files.get(name) else { return Ok(None) };
        let remote = Remote::new(self.clone(), name, listed);
        if let Some(source) = remote.cached()? {
            return Ok(Some(source));
        }
        remote.client()?;
        if name.ends_with(".gguf") || name.ends_with(".safetensors") {
            return Ok(Some(Source::new(self.describe(name), Backing::Remote(remote))));
        }
        if listed.size > MAX_TEXT {
            let (name, size, limit) = (self.describe(name), Bytes(listed.size), Bytes(MAX_TEXT));
            return Err(Error::Hub(format!("{name} has {size}, and the limit is {limit}\n  use another repository")));
        }
        remote.download(&mut |_| {}).map(Some)
    }

    fn describe(&self, name: &str) -> String {
        format!("{}/{name}", self.cache.repo)
    }
}

/// An environment variable that is set and not empty.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}
