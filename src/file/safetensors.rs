//! Folders as transformers saves them: `config.json`, safetensors in one file or in shards, and a tokenizer.

use std::collections::{BTreeMap, BTreeSet};

use safetensors::Dtype;

use super::source::MAX_SETTINGS;
use super::{Checkpoint, Entry, Folder, Header, Layout, Region, Source, Tensor};
use crate::error::{Bytes, Result};
use crate::quant::Format;

pub(super) const CONFIG: &str = "config.json";
pub(super) const INDEX: &str = "model.safetensors.index.json";
pub(super) const SINGLE: &str = "model.safetensors";
pub(super) const SIDECARS: [&str; 9] = [
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
];

/// Opens the model in a folder, or the one there that the file `named` belongs to.
pub(super) async fn open(folder: &impl Folder, named: Option<&str>) -> Result<Checkpoint> {
    let metadata = folder.require(CONFIG)?.settings()?;
    let header = Header { layout: Layout::Transformers, metadata, tensors: BTreeMap::new() };
    let mut checkpoint = Checkpoint { header, ..Checkpoint::default() };
    for (file, name) in shards(folder, named.filter(|name| name.ends_with(".safetensors")))?.iter().enumerate() {
        let source = folder.require(name)?;
        read(&source, file, &mut checkpoint.header).await?;
        checkpoint.sources.push(source);
    }
    for name in SIDECARS {
        checkpoint.sidecars.extend(folder.open(name)?.map(|source| (name, source)));
    }
    Ok(checkpoint)
}

fn shards(folder: &impl Folder, named: Option<&str>) -> Result<Vec<String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    // As in transformers, a single file wins over an index, which may be left from an earlier save.
    let named = named.or(folder.open(SINGLE)?.map(|_| SINGLE));
    let indexed = match folder.open(INDEX)? {
        Some(source) => {
            let index: Index = serde_json::from_str(&source.text()?).map_err(|cause| source.damaged(cause))?;
            let names: BTreeSet<String> = index.weight_map.into_values().collect();
            if let Some(name) = names.iter().find(|name| name.contains(['/', '\\', ':'])) {
                return Err(source.damaged(format_args!("it names {name:?}, which is outside its folder")));
            }
            names
        }
        None => BTreeSet::new(),
    };
    Ok(match named {
        Some(name) if indexed.contains(name) => indexed.into_iter().collect(),
        Some(name) => super::shard_names(name, ".safetensors").unwrap_or_else(|| vec![name.into()]),
        None if indexed.is_empty() => vec![INDEX.into()],
        None => indexed.into_iter().collect(),
    })
}

async fn read(source: &Source, file: usize, header: &mut Header) -> Result<()> {
    let start = source.start().await?;
    let Some((&length, [b'{', ..])) = start.split_first_chunk() else {
        return Err(source.impostor(&start, "safetensors"));
    };
    let length = u64::from_le_bytes(length);
    if length > MAX_SETTINGS {
        return Err(
            source.damaged(format_args!("its header claims {length} bytes; the limit is {}", Bytes(MAX_SETTINGS)))
        );
    }
    let data = 8 + length;
    let table: safetensors::tensor::Metadata =
        serde_json::from_slice(&source.read(8..data).await?).map_err(|cause| source.damaged(cause))?;
    source.expect_len(data.saturating_add(table.data_len() as u64))?;
    for (name, info) in table.tensors() {
        let (&cols, outer) = info.shape.split_last().unwrap_or((&1, &[]));
        let (rows, offset) = (outer.iter().product(), data + info.data_offsets.0 as u64);
        let known = |format| Entry::Known(Tensor { name: name.clone(), format, rows, cols, file, offset });
        let entry = match info.dtype {
            Dtype::F32 => known(Format::F32),
            Dtype::F16 => known(Format::F16),
            Dtype::BF16 => known(Format::BF16),
            Dtype::U8 => Entry::Bytes(Region { name: name.clone(), rows, row_bytes: cols as u64, file, offset }),
            other => Entry::Unknown(other.to_string()),
        };
        header.add(source, name, entry)?;
    }
    Ok(())
}
