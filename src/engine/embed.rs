//! Turns texts into vectors: the last layer's output for each token, pooled over the text.

use std::ops::Range;

use super::Engine;
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::model::Model;
use crate::models::Pooling;
use crate::plan::pieces;
use crate::session::lend_seat;
use crate::step::{PAGE, Role, Token};
use crate::text::Encoding;
use crate::weights::Weights;

/// How [`Engine::embed`] makes a text's vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EmbedOptions {
    /// `None` takes the model's own; failing that, the last token of a decoder and the mean for an encoder.
    pub pooling: Option<Pooling>,
    /// Scales each vector to length 1, so that the dot product of two is their cosine. On by default.
    pub normalize: bool,
    /// Drops the end of a text that is too long. Off by default, so that such a text is an error.
    pub truncate: bool,
}

impl Default for EmbedOptions {
    fn default() -> Self {
        Self { pooling: None, normalize: true, truncate: false }
    }
}

/// What an engine keeps of its model in order to embed.
pub(super) struct Embedder {
    /// A model that pools in an unsupported way can still generate, or be pooled as the caller says.
    pooling: Result<Pooling, String>,
    width: usize,
    /// The weights and the epsilon of the norm that follows the last layer. Executors apply it only for logits.
    norm: Option<(Vec<f32>, f32)>,
    /// The most tokens that the model can read, whatever the context.
    positions: Option<usize>,
}

impl Embedder {
    pub(super) async fn new(model: &Model, graph: &Graph, weights: &Weights) -> Result<Self> {
        let norm = match graph.head.norm {
            Some(norm) => Some((weights.vector(graph.weight(norm.weight)).await?, norm.epsilon)),
            None => None,
        };
        let usual = if graph.is_causal() { Pooling::Last } else { Pooling::Mean };
        Ok(Self {
            pooling: model.pooling().map(|own| own.unwrap_or(usual)).map_err(|error| error.to_string()),
            width: graph.widths[graph.head.input.0],
            norm,
            positions: graph.positions().into_iter().chain(model.longest_text()?).min(),
        })
    }

    /// Adds the tokens' `rows` to `sum`, each after the last norm.
    fn accumulate(&self, rows: &[f32], sum: &mut [f32]) {
        for row in rows.chunks_exact(self.width) {
            match &self.norm {
                Some((weights, epsilon)) => {
                    let scale = (squares(row) / row.len() as f64 + f64::from(*epsilon)).sqrt().recip() as f32;
                    sum.iter_mut().zip(row).zip(weights).for_each(|((sum, x), weight)| *sum += x * scale * weight);
                }
                None => sum.iter_mut().zip(row).for_each(|(sum, x)| *sum += x),
            }
        }
    }
}

impl Engine {
    /// A vector for each of `texts`, in their order.
    ///
    /// Each text is encoded with the tokens that the model puts around one, such as `[CLS]` and `[SEP]`. Up to
    /// [`Options::parallel`](crate::Options::parallel) short texts share a step. The call needs an engine with no
    /// request under way, and discards what earlier requests left cached.
    ///
    /// # Errors
    /// [`Error::Invalid`], before any work, for a text with no tokens or with too many: more than the model reads,
    /// than the context holds, or, for an encoder such as BERT, than the batch does. [`Error::Unsupported`] as from
    /// [`Model::pooling`], unless `options` names a pooling.
    pub async fn embed(&mut self, texts: &[impl AsRef<str>], options: EmbedOptions) -> Result<Vec<Vec<f32>>> {
        let mut vectors = Vec::with_capacity(texts.len());
        let keep = |vector| {
            vectors.push(vector);
            Ok(())
        };
        self.embed_each(texts, options, keep).await?;
        Ok(vectors)
    }

    /// Like [`Engine::embed`], but hands each vector to `take` once it is ready. An error from `take` ends the work.
    ///
    /// # Errors
    /// Those of [`Engine::embed`] and of `take`.
    pub async fn embed_each(
        &mut self,
        texts: &[impl AsRef<str>],
        options: EmbedOptions,
        mut take: impl FnMut(Vec<f32>) -> Result<()>,
    ) -> Result<()> {
        let encoded = (1..).zip(texts).map(|(number, text)| self.encode_text(number, text.as_ref(), options.truncate));
        let encoded = encoded.collect::<Result<Vec<_>>>()?;
        let pooling = options.pooling.map_or_else(|| self.embedder.pooling.clone(), Ok).map_err(Error::Unsupported)?;
        let mut rest = encoded.as_slice();
        while !rest.is_empty() {
            let mut tokens = 0;
            let fitting = rest.iter().take(self.sizes.parallel).take_while(|ids| {
                tokens += ids.len();
                tokens <= self.sizes.batch
            });
            let group;
            (group, rest) = rest.split_at(fitting.count().max(1));
            for (ids, mut vector) in group.iter().zip(self.sums(group, pooling).await?) {
                let length = squares(&vector).sqrt();
                if !length.is_finite() {
                    return Err(Error::NonFinite);
                }
                let count = pooled(pooling, ids.len()).len() as f64;
                let divisor = if options.normalize && length > 0.0 { length } else { count };
                vector.iter_mut().for_each(|x| *x /= divisor as f32);
                take(vector)?;
            }
        }
        Ok(())
    }

    /// The ids of one text, which messages call by its `number`.
    fn encode_text(&self, number: usize, text: &str, truncate: bool) -> Result<Vec<u32>> {
        let tokenizer = self.tokenizer.clone().map_err(Error::Unsupported)?;
        let (context, batch) = (self.sizes.context, self.sizes.batch);
        // Each token of an encoder sees the later ones too, so they must all be in its step.
        let planned = match !self.causal && batch < context {
            true => (batch, "a batch holds", "raise -b"),
            false => (context, "the context holds", "raise -c"),
        };
        let own = self.embedder.positions.filter(|&positions| positions <= planned.0);
        let (limit, holder, remedy) = own.map_or(planned, |positions| (positions, "the model reads", "split it"));
        let mut ids = tokenizer.encode(text, Encoding::default())?;
        let closing = usize::from(tokenizer.eos().is_some());
        if ids.len() + closing > limit && !truncate {
            return Err(Error::Invalid(format!(
                "text {number} has {} tokens, and {holder} {limit}\n  {remedy}, or drop its end with --truncate",
                ids.len() + closing
            )));
        }
        ids.truncate(limit - closing);
        ids.extend(tokenizer.eos());
        if ids.is_empty() {
            return Err(Error::Invalid(format!("text {number} is empty\n  leave it out")));
        }
        self.check_ids(&ids)?;
        Ok(ids)
    }

    /// For each text, the sum of the rows that `pooling` takes. The texts fit one step, or there is only one.
    async fn sums(&mut self, texts: &[Vec<u32>], pooling: Pooling) -> Result<Vec<Vec<f32>>> {
        let width = self.embedder.width;
        let (mut sums, mut hidden) = (vec![vec![0.0; width]; texts.len()], Vec::new());
        self.claim().await?;
        for chunk in pieces(0..texts.iter().map(Vec::len).fold(0, usize::max), self.sizes.batch) {
            self.step.reset(Role::Prefill);
            // The rows of the step that each text's sum takes.
            let (mut wanted, mut free_page) = (Vec::new(), 0);
            for (seat, ids) in texts.iter().enumerate() {
                let (first_row, rows) = (self.step.tokens.len(), pooled(pooling, ids.len()));
                let row = |position: usize| first_row + position.clamp(chunk.start, chunk.end) - chunk.start;
                wanted.push(row(rows.start)..row(rows.end));
                let pages = Vec::from_iter((free_page..).take(ids.len().div_ceil(PAGE)));
                free_page += pages.len() as u32;
                let tokens = ids[chunk.start..].iter().take(chunk.len()).copied().map(Token::Known);
                self.step.push_run(tokens, chunk.start, &pages);
                lend_seat(seat, &mut self.step, self.sizes);
            }
            self.executor.run(&self.step).await?;
            let span = wanted[0].start..wanted[texts.len() - 1].end;
            hidden.clear();
            if !span.is_empty() {
                self.executor.hidden(span.clone(), &mut hidden).await?;
            }
            for (rows, sum) in wanted.iter().zip(&mut sums) {
                self.embedder.accumulate(&hidden[(rows.start - span.start) * width..][..rows.len() * width], sum);
            }
        }
        Ok(sums)
    }
}

/// The positions whose mean is the vector of a text with so many `tokens`.
fn pooled(pooling: Pooling, tokens: usize) -> Range<usize> {
    match pooling {
        Pooling::Mean => 0..tokens,
        Pooling::First => 0..1,
        Pooling::Last => tokens - 1..tokens,
    }
}

fn squares(values: &[f32]) -> f64 {
    values.iter().map(|&x| f64::from(x).powi(2)).sum()
}
