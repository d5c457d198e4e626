//! Models on this machine's disks.

use std::fmt::Display;
use std::io::ErrorKind;
use std::path::Path;

use super::source::Backing;
use super::{Checkpoint, Folder, Source, gguf, safetensors};
use crate::error::{Error, Result};

/// Opens whatever the user named: a GGUF file, a folder or a file of safetensors, or a hub id.
pub(crate) async fn open(path: &Path) -> Result<Checkpoint> {
    if path.is_dir() {
        return open_folder(path).await;
    }
    if let Err(cause) = path.metadata() {
        #[cfg(feature = "hub")]
        if let Some(id) = super::hub::Id::parse(path) {
            return super::hub::open(id).await;
        }
        return Err(missing(path, cause));
    }
    let (folder, name) = (path.parent().unwrap_or(path), path.file_name().unwrap_or_default().to_string_lossy());
    if name.ends_with(".safetensors") || [safetensors::CONFIG, safetensors::INDEX].contains(&&*name) {
        safetensors::open(&folder, Some(&name)).await
    } else {
        gguf::open_in(&folder, &name).await
    }
}

fn missing(path: &Path, cause: std::io::Error) -> Error {
    let hub = match cfg!(feature = "hub") {
        true => "a Hugging Face id is owner/repo, or hf.co/owner/repo where a folder has the owner's name",
        false => "Hugging Face ids need snugfit's `hub` feature",
    };
    let cause = std::io::Error::new(cause.kind(), format!("{cause}\n  check the path; {hub}"));
    Error::Io { action: format!("cannot open {}", path.display()), cause }
}

async fn open_folder(path: &Path) -> Result<Checkpoint> {
    let entries = path.read_dir().map_err(Error::io(format!("cannot read {}", path.display())))?;
    let mut names: Vec<String> = entries.flatten().map(|entry| entry.file_name().to_string_lossy().into()).collect();
    names.sort();
    let named = |end: &'static str| names.iter().filter(move |name| name.ends_with(end));
    if let [only] = named(".safetensors").collect::<Vec<_>>()[..]
        && !names.iter().any(|name| name == safetensors::INDEX)
    {
        return safetensors::open(&path, Some(only)).await;
    }
    if named(".safetensors").chain(named(safetensors::INDEX)).next().is_some() {
        return safetensors::open(&path, None).await;
    }
    let remedy = match named(".gguf").next() {
        Some(name) => format!("to run a GGUF file, name it: {}", path.join(name).display()),
        None => "use a GGUF or safetensors version of the model; PyTorch .bin files are not read".into(),
    };
    Err(Error::BadModel(format!("the folder {} has no .safetensors file\n  {remedy}", path.display())))
}

/// Maps a file, which messages will call `name`.
pub(super) fn map(path: &Path, name: impl Display) -> Result<Source> {
    let action = || Error::io(format!("cannot open {}", path.display()));
    // Asked before opening, which would wait for ever on a pipe with no writer.
    if !path.metadata().map_err(action())?.is_file() {
        return Err(Error::BadModel(format!(
            "{} is not a regular file\n  save the model to disk first",
            path.display()
        )));
    }
    let file = std::fs::File::open(path).map_err(action())?;
    // SAFETY: the map is only read, and as plain bytes. As with any mapped file, it must not be changed while in use.
    let map = unsafe { memmap2::Mmap::map(&file) }.map_err(action())?;
    Ok(Source::new(name, Backing::Mapped(map)))
}

impl Folder for &Path {
    fn open(&self, name: &str) -> Result<Option<Source>> {
        match map(&self.join(name), self.describe(name)) {
            Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some),
        }
    }

    fn describe(&self, name: &str) -> String {
        self.join(name).display().to_string()
    }
}

/// What to call the model that [`open`] found at `path`.
pub(crate) fn model_name(path: &Path) -> String {
    if !path.exists() {
        return path.display().to_string();
    }
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let name = match path.extension().and_then(|extension| extension.to_str()) {
        Some("safetensors" | "json") => path.parent().and_then(Path::file_name),
        Some("gguf") => path.file_stem(),
        _ => path.file_name(),
    };
    name.unwrap_or(path.as_os_str()).to_string_lossy().into()
}
