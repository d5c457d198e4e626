//! Model families. Each is one file that turns a header into a graph, over the shared layers.

mod layers;
mod llama;
mod names;
pub(crate) mod rope;
mod settings;
#[cfg(test)]
mod tests;

use layers::Layers;
use settings::Settings;

use crate::error::{Error, Result};
use crate::file::{Header, Layout};
use crate::graph::Graph;

struct Family {
    /// Its `general.architecture` in GGUF.
    gguf: &'static [&'static str],
    /// Its `model_type` in `config.json`.
    transformers: &'static [&'static str],
    build: fn(&Settings, Layers) -> Result<Graph>,
}

const FAMILIES: &[Family] = &[Family { gguf: &["llama"], transformers: &["llama", "mistral"], build: llama::build }];

impl Family {
    fn names(&self, layout: Layout) -> &'static [&'static str] {
        match layout {
            Layout::Gguf => self.gguf,
            Layout::Transformers => self.transformers,
        }
    }
}

/// What the model computes. Every shape in the graph has been checked.
pub(crate) fn graph(header: &Header) -> Result<Graph> {
    if header.tensors.is_empty() {
        return Err(Error::BadModel(
            "this file holds a vocabulary only, and no weights\n  it can tokenize; to run, get the whole model".into(),
        ));
    }
    let settings = Settings::new(header)?;
    let architecture = settings.architecture;
    let Some(family) = FAMILIES.iter().find(|family| family.names(header.layout).contains(&architecture)) else {
        let supported: Vec<&str> = FAMILIES.iter().flat_map(|family| family.names(header.layout)).copied().collect();
        return Err(Error::Unsupported(format!(
            "the architecture {architecture:?} is not supported\n  use a model of one that is: {}",
            supported.join(", ")
        )));
    };
    settings.refuse(names::PACKING, "weights quantized for another engine")?;
    settings.refuse(names::ADAPTER, "an adapter's weights alone")?;
    (family.build)(&settings, Layers::new(header))
}

/// The longest context that the model was made for, in tokens.
pub(crate) fn trained_context(header: &Header) -> Result<usize> {
    Settings::new(header)?.context()
}
