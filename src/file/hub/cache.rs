//! One repository's place in the Hugging Face cache:
//!
//! ```text
//! .locks/models--owner--repo/HASH.lock     held while a blob downloads
//! models--owner--repo/blobs/HASH           whole files; HASH.incomplete until then
//!                     refs/main            the commit last seen
//!                     trees/COMMIT.json    its listing
//!                     snapshots/COMMIT/    links to blobs, under the files' names
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Listed, Listing, is_hash};
use crate::error::{Error, Result};
use crate::file::places::{path_variable, user_cache};

const TREE_VERSION: u32 = 1;

#[derive(Clone)]
pub(super) struct Cache {
    /// `owner/repo`.
    pub repo: String,
    folder: PathBuf,
    locks: PathBuf,
}

#[derive(Deserialize, Serialize)]
struct Tree {
    format_version: u32,
    files: BTreeMap<String, Listed>,
}

/// `HF_HOME`, or its default.
pub(super) fn home() -> Option<PathBuf> {
    path_variable("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")))
}

impl Cache {
    pub(super) fn new(repo: &str) -> Result<Self> {
        let root = path_variable("HF_HUB_CACHE").or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"));
        let root = root.or_else(|| Some(home()?.join("hub"))).ok_or_else(|| {
            Error::Hub("there is no home folder to keep downloads in\n  set HF_HOME to a folder for them".into())
        })?;
        let name = format!("models--{}", repo.replace('/', "--"));
        Ok(Self { repo: repo.into(), folder: root.join(&name), locks: root.join(".locks").join(name) })
    }

    fn commit(&self) -> Option<String> {
        let commit = fs::read_to_string(self.folder.join("refs/main")).ok()?.trim().to_owned();
        is_hash(&commit).then_some(commit)
    }

    fn tree(&self, commit: &str) -> PathBuf {
        self.folder.join("trees").join(format!("{commit}.json"))
    }

    pub(super) fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    pub(super) fn file(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(name)
    }

    /// The repository's listing, as it was last fetched.
    pub(super) fn listing(&self) -> Option<Listing> {
        let commit = self.commit()?;
        let tree: Tree = serde_json::from_slice(&fs::read(self.tree(&commit)).ok()?).ok()?;
        (tree.format_version == TREE_VERSION).then(|| Listing::new(commit, tree.files))
    }

    /// The files that are here.
    pub(super) fn snapshot(&self) -> Option<Listing> {
        let commit = self.commit()?;
        let (mut files, mut folders) = (BTreeMap::new(), vec![String::new()]);
        while let Some(folder) = folders.pop() {
            for entry in self.file(&commit, &folder).read_dir().ok()?.flatten() {
                let name = folder.clone() + &entry.file_name().to_string_lossy();
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(name + "/");
                } else if let Ok(target) = entry.path().metadata() {
                    files.insert(name, Listed { size: target.len(), ..Listed::default() });
                }
            }
        }
        Some(Listing { commit, files })
    }

    pub(super) fn keep(&self, listing: &Listing) -> Result<()> {
        let tree = Tree { format_version: TREE_VERSION, files: listing.files.clone() };
        let write = |path: &Path, bytes: &[u8]| replace(path, |draft| fs::write(draft, bytes));
        (serde_json::to_vec(&tree).map_err(io::Error::from))
            .and_then(|json| write(&self.tree(&listing.commit), &json))
            .and_then(|()| write(&self.folder.join("refs/main"), listing.commit.as_bytes()))
            .map_err(|cause| self.unwritable(cause))
    }

    /// Waits until nobody else is downloading this blob. The lock lasts until the file is dropped.
    pub(super) fn lock(&self, hash: &str) -> io::Result<File> {
        fs::create_dir_all(&self.locks)?;
        fs::create_dir_all(self.blob(""))?;
        let file =
            File::options().create(true).append(true).read(true).open(self.locks.join(format!("{hash}.lock")))?;
        file.lock()?;
        Ok(file)
    }

    /// Puts a whole blob into a snapshot.
    pub(super) fn link(&self, commit: &str, name: &str, hash: &str) -> io::Result<()> {
        replace(&self.file(commit, name), |draft| {
            #[cfg(unix)]
            if std::os::unix::fs::symlink(format!("{}blobs/{hash}", "../".repeat(name.split('/').count() + 1)), draft)
                .is_ok()
            {
                return Ok(());
            }
            // Windows and some file systems have no links to offer. There `huggingface_hub` moves the blob too.
            fs::rename(self.blob(hash), draft)
        })
    }

    pub(super) fn unwritable(&self, cause: io::Error) -> Error {
        let folder = self.folder.display();
        Error::Hub(format!("cannot write to {folder}: {cause}\n  make room there, or set HF_HOME to another folder"))
    }
}

/// Makes a file under another name first, so that no reader sees a part of it.
fn replace(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    let draft = path.with_file_name(format!(".{:x}-{:x}.tmp", std::process::id(), fastrand::u64(..)));
    make(&draft)?;
    fs::rename(draft, path)
}
