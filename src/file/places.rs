//! Where the user's files go.

use std::path::PathBuf;

/// A path from the environment, where a leading `~` stands for the home folder.
pub(super) fn path_variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(name).filter(|path| !path.is_empty())?);
    Some(path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest))).unwrap_or(path))
}

/// The folder for caches. A browser has none.
pub(crate) fn user_cache() -> Option<PathBuf> {
    path_variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")))
}
