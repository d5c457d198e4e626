//! How a sequence's tokens are drawn, and what each draw must carry for it.

use std::collections::BTreeMap;

use crate::step::{COUNTED, Draw, RECENT, Sampling, Step, Token, Tweak, mix};

#[derive(Clone, Debug, Default)]
pub(crate) struct Drawing {
    pub sampling: Sampling,
    pub seed: u64,
    pub frequency: f32,
    pub presence: f32,
    pub biases: BTreeMap<u32, f32>,
    /// Asks for the scores of the reply's tokens, each with so many of the likeliest.
    pub top: Option<u32>,
    /// The same for the prompt's.
    pub prompt_top: Option<u32>,
    /// A bit for each token that may come next. With one, a sequence does not run ahead of its results.
    pub mask: Option<Vec<u32>>,
}

impl Drawing {
    /// Makes `draw` that of the token after `tokens`, of which the first `prompt` were given.
    pub(super) fn describe(&self, tokens: &[Token], prompt: usize, draw: &mut Draw, step: &mut Step) {
        let end = tokens.len();
        draw.sampling = self.sampling;
        draw.noise = mix(mix(mix(self.seed as u32) ^ (self.seed >> 32) as u32).wrapping_add(end as u32));
        if self.sampling.repeat_penalty != 1.0 {
            draw.recent = append(&mut step.recent, tokens[end.saturating_sub(RECENT)..].iter().copied());
        }
        let extras = &mut draw.extras;
        (extras.frequency, extras.presence, extras.top) = (self.frequency, self.presence, self.top);
        if let Some(mask) = &self.mask {
            extras.mask = append(&mut step.masks, mask[..draw.limit.div_ceil(32) as usize].iter().copied());
        }

        let counts = self.frequency != 0.0 || self.presence != 0.0;
        let counted = &tokens[if counts { end.saturating_sub(COUNTED).max(prompt) } else { end }..];
        if counted.is_empty() && self.biases.is_empty() {
            return;
        }
        let mut tweaks = Vec::from_iter(self.biases.iter().map(|(&id, &bias)| Tweak { id, count: 0, bias }));
        let first = step.recent.len();
        for &token in counted {
            match token {
                Token::Known(id) => tweaks.push(Tweak { id, count: 1, bias: 0.0 }),
                Token::Drawn(_) => step.recent.push(token),
            }
        }
        extras.uncounted = first..step.recent.len();
        tweaks.sort_unstable_by_key(|tweak| tweak.id);
        let merge = |run: &[Tweak]| Tweak {
            id: run[0].id,
            count: run.iter().map(|tweak| tweak.count).sum(),
            bias: run.iter().map(|tweak| tweak.bias).sum(),
        };
        extras.tweaks = append(&mut step.tweaks, tweaks.chunk_by(|a, b| a.id == b.id).map(merge));
    }
}

/// Where the new items lie.
fn append<T>(list: &mut Vec<T>, items: impl Iterator<Item = T>) -> std::ops::Range<usize> {
    let first = list.len();
    list.extend(items);
    first..list.len()
}
