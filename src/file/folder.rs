//! Models of several files.

use super::Source;
use crate::error::{Error, Result};

/// A place that holds a model's files: a directory, or a repository on the hub.
pub(super) trait Folder {
    /// Opens a file by its path within the folder; `None` if there is no such file.
    fn open(&self, name: &str) -> Result<Option<Source>>;

    /// A file's name in messages.
    fn describe(&self, name: &str) -> String;

    /// Opens a file that the model cannot do without.
    fn require(&self, name: &str) -> Result<Source> {
        self.open(name)?.ok_or_else(|| {
            let name = self.describe(name);
            Error::BadModel(format!("{name} is missing\n  download all the model's files into one folder"))
        })
    }
}

/// The names of all shards, in order, if `name` has the form `stem-00002-of-00003` before its extension.
pub(super) fn shard_names(name: &str, extension: &str) -> Option<Vec<String>> {
    let (rest, count) = name.strip_suffix(extension)?.rsplit_once("-of-")?;
    let (stem, index) = rest.rsplit_once('-')?;
    let number = |digits: &str| digits.parse::<u16>().ok().filter(|_| digits.len() == 5);
    let shards = 1..=number(count)?;
    shards.contains(&number(index)?).then(|| shards.map(|at| format!("{stem}-{at:05}-of-{count}{extension}")).collect())
}
