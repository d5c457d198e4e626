//! Which of a repository's files an id stands for.

use super::safetensors::{CONFIG, INDEX, SINGLE};
use super::shard_names;
use crate::error::{Error, Result};

pub(super) const DEFAULT: &str = "Q4_K_M";
/// For a repository with neither the default nor safetensors: the nearest in size first.
const FALLBACKS: [&str; 11] =
    ["Q4_K_S", "Q4_K", "Q4_0", "MXFP4", "Q5_K_M", "Q5_K_S", "Q5_0", "Q6_K", "Q8_0", "F16", "BF16"];

#[derive(Debug, PartialEq)]
pub(super) enum Choice<'a> {
    /// The file, or the first of its shards.
    Gguf(&'a str),
    /// The file, unless it has a standard name or an index.
    Safetensors(Option<&'a str>),
}

/// Chooses among the `files` of what messages call `repo`.
pub(super) fn choose<'a>(files: &[&'a str], repo: &str, quant: Option<&str>) -> Result<Choice<'a>> {
    let names = || files.iter().copied();
    let ggufs: Vec<&str> = names().filter(|name| is_model(name)).collect();
    // The shortest name is the plainest variant: `m-Q4_K_M` before `m-UD-Q4_K_M`.
    let tagged =
        |quant| ggufs.iter().copied().filter(|name| is_tagged(name, quant)).min_by_key(|name| stem(name).len());
    let offer = || {
        ggufs.iter().take(40).map(|name| stem(name).rsplit('/').next().unwrap_or(name)).collect::<Vec<_>>().join(", ")
    };
    let has = |name: &str| files.contains(&name);
    let loose: Vec<&str> = names().filter(|name| name.ends_with(".safetensors") && !name.contains('/')).collect();

    if let Some(name) = tagged(quant.unwrap_or(DEFAULT)) {
        return Ok(Choice::Gguf(name));
    }
    let problem = match (quant, &ggufs[..], &loose[..]) {
        (Some(quant), [], _) => {
            format!("{repo} has no GGUF files\n  leave out :{quant}; --quantize can shrink safetensors as they load")
        }
        (Some(quant), ..) => format!("{repo} has no {quant} file\n  name the format of one of these: {}", offer()),
        _ if has(CONFIG) && (has(SINGLE) || has(INDEX)) => return Ok(Choice::Safetensors(None)),
        (_, _, &[only]) if has(CONFIG) => return Ok(Choice::Safetensors(Some(only))),
        (_, &[only], _) => return Ok(Choice::Gguf(only)),
        (_, [], _) => {
            format!("{repo} has no GGUF file, and no safetensors with a {CONFIG}\n  use a repository that has")
        }
        _ => match FALLBACKS.into_iter().find_map(tagged) {
            Some(name) => return Ok(Choice::Gguf(name)),
            None => format!("{repo} has no {DEFAULT} file\n  add :QUANT to choose one of these: {}", offer()),
        },
    };
    Err(Error::Hub(problem))
}

/// Whether this is a language model's GGUF file, or its first shard.
fn is_model(name: &str) -> bool {
    let lower = name.rsplit('/').next().unwrap_or(name).to_ascii_lowercase();
    let companion = lower.contains("mmproj")
        || ["mtp-", "dflash-", "eagle3-", "dspark-"].iter().any(|draft| lower.starts_with(draft))
        || lower.ends_with("imatrix.gguf") && !lower.contains('-');
    name.ends_with(".gguf")
        && !companion
        && (stem(name).len() + ".gguf".len() == name.len() || name.contains("-00001-of-"))
}

/// A name without its extension and its shard's number.
fn stem(name: &str) -> &str {
    let suffix = if shard_names(name, ".gguf").is_some() { "-00001-of-00002.gguf" } else { ".gguf" };
    &name[..name.len() - suffix.len()]
}

/// Whether `quant` is a whole part of the name, in any case: `F16` is not in `m-BF16`, nor `Q4_K` in `m-Q4_K_M`.
pub(super) fn is_tagged(name: &str, quant: &str) -> bool {
    let (name, quant) = (name.to_ascii_uppercase(), quant.to_ascii_uppercase());
    !quant.is_empty()
        && name.match_indices(&quant).any(|(at, _)| {
            let (before, after) = (&name[..at], &name[at + quant.len()..]);
            (before.is_empty() || before.ends_with(['-', '.', '_', '/']))
                && (after.is_empty() || after.starts_with(['-', '.', '/']))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pick(names: &[&str], quant: Option<&str>) -> String {
        let mut names = names.to_vec();
        names.sort();
        match choose(&names, "a/b", quant) {
            Ok(Choice::Gguf(name) | Choice::Safetensors(Some(name))) => name.into(),
            Ok(Choice::Safetensors(None)) => "safetensors".into(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_quant_is_a_whole_part_of_the_name() {
        let names =
            ["m-BF16.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf", "m.f16.gguf", "mmproj-F16.gguf", "m-IQ4_XS.gguf"];
        assert_eq!(pick(&names, None), "m-Q4_K_M.gguf");
        assert_eq!(pick(&names, Some("F16")), "m.f16.gguf");
        assert_eq!(pick(&names, Some("ud-q4_k_m")), "m-UD-Q4_K_M.gguf");
        assert_eq!(pick(&names, Some("m-BF16.gguf")), "m-BF16.gguf");
        for absent in ["Q4_K", "Q4_XS", "mmproj", ""] {
            assert!(pick(&names, Some(absent)).contains("m-BF16, m-IQ4_XS"), "{absent}");
        }
    }

    #[test]
    fn the_default_is_q4_k_m_then_safetensors_then_the_nearest_gguf() {
        let mut names = vec![CONFIG, "imatrix.gguf", "mmproj-Q4_K_M.gguf", "eagle3-m-Q4_K_M.gguf"];
        assert!(pick(&names, None).contains("has no GGUF file"));
        for (added, chosen) in [
            (&["odd.gguf"][..], "odd.gguf"),
            (&["m-F16.gguf", "m-Q8_0.gguf"], "m-Q8_0.gguf"),
            (&[SINGLE], "safetensors"),
            (&["Q4_K_M/m-00002-of-00002.gguf", "Q4_K_M/m-00001-of-00002.gguf"], "Q4_K_M/m-00001-of-00002.gguf"),
        ] {
            names.extend(added);
            assert_eq!(pick(&names, None), chosen);
        }
    }
}
