//! One file on the hub: read by range, or downloaded into the cache.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ring::digest::{Context, SHA256};

use super::{Client, Listed, Repo};
use crate::error::{Error, Result};
use crate::file::{Folder, Source, local};

/// Attempts in a row that may bring no bytes.
const ATTEMPTS: u32 = 3;
/// The wait before another attempt, for each one that has failed.
const PAUSE: Duration = Duration::from_millis(100);
const PIECE: usize = 256 << 10;

pub(in crate::file) struct Remote {
    repo: Arc<Repo>,
    name: String,
    listed: Listed,
}

impl Remote {
    pub(super) fn new(repo: Arc<Repo>, name: &str, listed: &Listed) -> Self {
        Self { repo, name: name.into(), listed: listed.clone() }
    }

    pub(in crate::file) fn len(&self) -> u64 {
        self.listed.size
    }

    pub(super) fn client(&self) -> Result<&Client> {
        let name = self.repo.describe(&self.name);
        let absent = || Error::Hub(format!("{name} is not in the cache\n  go online to download it"));
        self.repo.client.as_ref().ok_or_else(absent)
    }

    pub(in crate::file) fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.stream(range, |piece| bytes.write_all(piece))?;
        Ok(bytes)
    }

    /// The file, if the cache has all of it.
    pub(in crate::file) fn cached(&self) -> Result<Option<Source>> {
        let Repo { cache, listing, .. } = &*self.repo;
        let whole = |path: &Path| path.metadata().is_ok_and(|file| file.is_file() && file.len() == self.len());
        let path = cache.file(&listing.commit, &self.name);
        // Another commit may have had the same file.
        if !whole(&path) && whole(&cache.blob(self.listed.hash())) {
            cache.link(&listing.commit, &self.name, self.listed.hash()).map_err(|cause| cache.unwritable(cause))?;
        }
        // Messages name the blob, as that is what to delete if it is damaged.
        let Some(blob) = path.canonicalize().ok().filter(|blob| whole(blob)) else { return Ok(None) };
        local::map(&blob, format_args!("{} (at {})", self.repo.describe(&self.name), blob.display())).map(Some)
    }

    /// Completes the file in the cache, and tells `progress` how many of its bytes are there.
    pub(in crate::file) fn download(&self, progress: &mut dyn FnMut(u64)) -> Result<Source> {
        let (cache, hash) = (&self.repo.cache, self.listed.hash());
        let unwritable = |cause| cache.unwritable(cause);
        let _lock = cache.lock(hash).map_err(unwritable)?;
        if let Some(source) = self.cached()? {
            return Ok(source);
        }
        let partial = cache.blob(&format!("{hash}.incomplete"));
        let resumed = partial.exists();
        if !(self.complete(&partial, progress)? || resumed && self.complete(&partial, progress)?) {
            return Err(self.client()?.failed(format_args!("{} arrived with the wrong SHA-256", self.name)));
        }
        fs::rename(partial, cache.blob(hash)).map_err(unwritable)?;
        self.cached()?.ok_or_else(|| unwritable(io::ErrorKind::NotFound.into()))
    }

    /// Appends what `partial` lacks, and returns whether the result is the listed file. If not, it is deleted.
    fn complete(&self, partial: &Path, progress: &mut dyn FnMut(u64)) -> Result<bool> {
        let unwritable = |cause| self.repo.cache.unwritable(cause);
        let mut file = File::options().create(true).read(true).append(true).open(partial).map_err(unwritable)?;
        let (mut digest, mut done, mut buffer) = (Context::new(&SHA256), 0, vec![0; PIECE]);
        while let count @ 1.. = file.read(&mut buffer).map_err(unwritable)? {
            digest.update(&buffer[..count]);
            done += count as u64;
        }
        progress(done.min(self.len()));
        self.stream(done..self.len(), |piece| {
            file.write_all(piece)?;
            digest.update(piece);
            done += piece.len() as u64;
            progress(done);
            Ok(())
        })?;
        // Or a crash could leave a file of the full length with zeros in it.
        file.sync_data().map_err(unwritable)?;
        drop(file);
        let sum: String = digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        let sound = done == self.len() && self.listed.lfs_sha256.as_ref().is_none_or(|listed| *listed == sum);
        if !sound {
            fs::remove_file(partial).map_err(unwritable)?;
        }
        Ok(sound)
    }

    /// Hands over all of `range` in order, asking again for the rest whenever the connection breaks.
    fn stream(&self, mut range: Range<u64>, mut sink: impl FnMut(&[u8]) -> io::Result<()>) -> Result<()> {
        let (client, mut buffer, mut failures) = (self.client()?, vec![0; PIECE], 0);
        while !range.is_empty() {
            std::thread::sleep(PAUSE * failures);
            let failure = match client.fetch(&self.repo.listing.commit, &self.name, range.clone()) {
                Err(error) => error,
                Ok(mut body) => loop {
                    match body.read(&mut buffer) {
                        Ok(0) => break client.failed(format_args!("{} stops at byte {}", self.name, range.start)),
                        Ok(count) => {
                            sink(&buffer[..count]).map_err(|cause| self.repo.cache.unwritable(cause))?;
                            (range.start, failures) = (range.start + count as u64, 0);
                        }
                        Err(cause) => break client.failed(cause),
                    }
                },
            };
            failures += 1;
            if failures > ATTEMPTS {
                return Err(failure);
            }
        }
        Ok(())
    }
}
