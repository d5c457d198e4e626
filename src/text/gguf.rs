//! A tokenizer from GGUF metadata.

use std::collections::BTreeMap;

use tokenizers::models::bpe::{BPE, BpeConfig, Merges, Vocab};
use tokenizers::normalizers::{Prepend, Replace};
use tokenizers::pipeline::{Model, Normalizer, PostProcessor, PreTokenizer};
use tokenizers::vocab::{AddedToken, AddedVocabulary};

use super::splits::Splits;
use super::template::Template;
use super::vocabulary::{
    Added, Alphabet, SENTENCEPIECE_SPACE, Vocabulary, check_size, damaged, is_end_of_turn, is_tag,
};
use super::{Tokenizer, marks};
use crate::file::{Metadata, Value};
use crate::{Error, Result};

/// GGUF's token types.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Normal,
    Unknown,
    Control,
    UserDefined,
    Unused,
}

/// The `tokenizer.ggml.*` keys, and the tokens less any padding at their end.
struct Source<'a> {
    metadata: &'a Metadata,
    tokens: &'a [String],
    kinds: Vec<Kind>,
}

/// What differs between kinds of tokenizer.
struct Scheme {
    alphabet: Alphabet,
    normalizers: Vec<Normalizer>,
    pre_tokenizer: PreTokenizer,
    model: BpeConfig,
    space_prefix: bool,
    /// Whether sequences start with BOS, when the file does not say.
    bos: bool,
}

impl Tokenizer {
    pub(crate) fn from_gguf(metadata: &Metadata) -> Result<Self> {
        let scheme = match text(metadata, "tokenizer.ggml.model").unwrap_or("none") {
            "gpt2" => byte_level,
            "llama" => sentencepiece,
            other => {
                return Err(Error::Unsupported(format!(
                    "the tokenizer model {other:?} is not supported\n  \
                     these are: gpt2 (byte-level BPE), llama (SentencePiece)"
                )));
            }
        };
        let source = Source::new(metadata)?;
        let scheme = scheme(&source)?;
        let vocabulary = Vocabulary::new(source.tokens, scheme.alphabet, source.added());

        // SentencePiece numbers its own tokens unless told otherwise.
        let default_id =
            |id| (scheme.alphabet == Alphabet::SentencePiece && id < vocabulary.len() as u32).then_some(id);
        let (bos, eos) = (source.id("bos").or(default_id(1)), source.id("eos").or(default_id(2)));
        let stops = [eos, source.id("eot"), source.id("eom")].into_iter().flatten();
        let named = [("bos", bos), ("eos", eos), ("unk", source.id("unknown")), ("pad", source.id("padding"))];
        let named = named
            .into_iter()
            .filter_map(|(name, id)| Some((format!("{name}_token"), source.tokens[id? as usize].clone())));

        let space_prefix = scheme.space_prefix;
        Ok(Self {
            bos: bos.filter(|_| source.flag("add_bos_token").unwrap_or(scheme.bos)),
            stops: stops.chain(vocabulary.ends_of_turn()).collect(),
            template: text(metadata, "tokenizer.chat_template").map(|text| Template::new(text, named.collect())),
            encoder: encoder(scheme, &vocabulary, metadata).map_err(damaged)?,
            vocabulary,
            space_prefix,
        })
    }
}

fn text<'a>(metadata: &'a Metadata, key: &str) -> Option<&'a str> {
    match metadata.get(key) {
        Some(Value::Text(text)) => Some(text),
        _ => None,
    }
}

impl<'a> Source<'a> {
    fn new(metadata: &'a Metadata) -> Result<Self> {
        let Some(Value::Texts(tokens)) = metadata.get("tokenizer.ggml.tokens") else {
            return Err(damaged("tokenizer.ggml.tokens is missing"));
        };
        let types = match metadata.get("tokenizer.ggml.token_type") {
            None => &[][..],
            Some(Value::Integers(types)) if types.len() == tokens.len() => types,
            Some(_) => return Err(damaged(format!("it lacks a type for each of its {} tokens", tokens.len()))),
        };
        let kind = |(id, token): (usize, &String)| match types.get(id) {
            // Some converters leave these as ordinary tokens, which no merge reaches.
            _ if is_end_of_turn(token) => Kind::Control,
            _ if is_padding(token) => Kind::Unused,
            Some(2) => Kind::Unknown,
            Some(3) => Kind::Control,
            Some(4) => Kind::UserDefined,
            Some(5) => Kind::Unused,
            _ => Kind::Normal,
        };
        let mut kinds: Vec<Kind> = tokens.iter().enumerate().map(kind).collect();
        while kinds.pop_if(|kind| *kind == Kind::Unused).is_some() {}
        check_size(kinds.len() as u64)?;

        let mut source = Self { metadata, tokens: &tokens[..kinds.len()], kinds };
        // A token with a role is a control token whatever its type, as is SentencePiece's own EOS beside a newer one.
        let roles = ["bos", "eos", "eot", "eom"].map(|role| source.id(role));
        let own_eos = tokens.get(2).filter(|token| *token == "</s>").and(Some(2));
        for id in roles.into_iter().chain([own_eos]).flatten() {
            if let Some(kind) = source.kinds.get_mut(id as usize).filter(|_| is_tag(&tokens[id as usize])) {
                *kind = Kind::Control;
            }
        }
        Ok(source)
    }

    fn get(&self, key: &str) -> Option<&'a Value> {
        self.metadata.get(&format!("tokenizer.ggml.{key}"))
    }

    fn flag(&self, key: &str) -> Option<bool> {
        match self.get(key)? {
            Value::Bool(flag) => Some(*flag),
            _ => None,
        }
    }

    /// Files write "none" as an id out of range.
    fn id(&self, role: &str) -> Option<u32> {
        match self.get(&format!("{role}_token_id"))? {
            Value::Integer(id) => u32::try_from(*id).ok().filter(|&id| (id as usize) < self.tokens.len()),
            _ => None,
        }
    }

    fn entries(&self) -> impl Iterator<Item = (u32, &'a str, Kind)> {
        (0..).zip(self.tokens).zip(&self.kinds).map(|((id, token), &kind)| (id, token.as_str(), kind))
    }

    fn added(&self) -> BTreeMap<u32, Added> {
        self.entries()
            .filter(|(_, _, kind)| matches!(kind, Kind::Unknown | Kind::Control | Kind::UserDefined))
            .map(|(id, token, kind)| (id, Added { text: token.into(), control: kind != Kind::UserDefined }))
            .collect()
    }

    fn vocab(&self, keep: impl Fn(&str, Kind) -> bool) -> Vocab {
        let mut vocab = Vocab::with_capacity(self.tokens.len());
        vocab.extend(
            self.entries().filter(|&(_, token, kind)| keep(token, kind)).map(|(id, token, _)| (token.into(), id)),
        );
        vocab
    }
}

/// Converters fill a vocabulary up to the embedding's rows with `[PAD151665]` and so on.
fn is_padding(token: &str) -> bool {
    token.strip_prefix("[PAD").and_then(|rest| rest.strip_suffix(']')).is_some_and(|id| id.parse::<u32>().is_ok())
}

fn byte_level(source: &Source) -> Result<Scheme> {
    let splits = Splits::named(text(source.metadata, "tokenizer.ggml.pre").unwrap_or("default"))?;
    let Some(Value::Texts(merges)) = source.get("merges") else {
        return Err(damaged("tokenizer.ggml.merges is missing"));
    };
    let pair = |merge: &String| match merge.split_once(' ') {
        Some((left, right)) => Ok((left.into(), right.into())),
        None => Err(damaged(format!("the merge {merge:?} is not a pair"))),
    };
    let mut model = BpeConfig::default();
    // Added tokens are written plainly, so one with white space would pass for its twin in the byte alphabet.
    model.vocab = source.vocab(|token, kind| kind == Kind::Normal || !token.contains(char::is_whitespace));
    model.merges = merges.iter().map(pair).collect::<Result<_>>()?;
    model.byte_level = true;
    model.ignore_merges = splits.whole_words;
    Ok(Scheme {
        alphabet: Alphabet::ByteLevel,
        normalizers: Vec::new(),
        pre_tokenizer: splits.pre_tokenizer()?,
        model,
        space_prefix: false,
        bos: splits.bos,
    })
}

fn sentencepiece(source: &Source) -> Result<Scheme> {
    let scores = match source.get("scores") {
        None => &vec![0.0; source.tokens.len()],
        Some(Value::Floats(scores)) if scores.len() >= source.tokens.len() => scores,
        Some(_) => return Err(damaged(format!("it lacks a score for each of its {} tokens", source.tokens.len()))),
    };
    let mut model = BpeConfig::default();
    model.vocab = source.vocab(|_, kind| kind != Kind::Control);
    model.merges = merges_by_score(source, scores, &model.vocab);
    model.unk_token = source.entries().find(|entry| entry.2 == Kind::Unknown).map(|(_, token, _)| token.into());
    model.byte_fallback = true;

    let space_prefix = source.flag("add_space_prefix").unwrap_or(true);
    let prefix = space_prefix.then(|| Normalizer::Prepend(Prepend::new(SENTENCEPIECE_SPACE.into())));
    let spaces = Normalizer::Replace(Replace::new(" ", SENTENCEPIECE_SPACE).map_err(damaged)?);
    Ok(Scheme {
        alphabet: Alphabet::SentencePiece,
        normalizers: prefix.into_iter().chain([spaces]).collect(),
        pre_tokenizer: PreTokenizer::None,
        model,
        space_prefix,
        bos: true,
    })
}

/// SentencePiece joins the two neighbours that make the best-scoring token: BPE, with a merge for each way to cut a
/// token in two. Among equal scores it takes the leftmost pair, which is the one whose left side has grown longest.
fn merges_by_score(source: &Source, scores: &[f32], vocab: &Vocab) -> Merges {
    /// SentencePiece's own limit is 512 characters. Trying every cut takes time in the square of the length.
    const MAX_TOKEN_BYTES: usize = 2048;
    let mut merges = Vec::new();
    for (id, token, kind) in source.entries() {
        if kind == Kind::Normal && token.len() <= MAX_TOKEN_BYTES {
            let cuts = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
            let cuts = cuts.filter(|&(left, right)| vocab.contains_key(right) && vocab.contains_key(left));
            merges.extend(cuts.map(|(left, right)| (scores[id as usize], left, right)));
        }
    }
    merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.len().cmp(&a.1.len())));
    merges.into_iter().map(|(_, left, right)| (left.into(), right.into())).collect()
}

fn encoder(scheme: Scheme, vocabulary: &Vocabulary, metadata: &Metadata) -> tokenizers::Result<tokenizers::Tokenizer> {
    // Phi-3's chat tokens swallow the white space after them, and GGUF has no key that says so.
    let name = text(metadata, "general.name").unwrap_or_default().to_lowercase();
    let is_phi3 = name.contains("phi-3") || name.contains("phi3");
    let tokens = vocabulary.added().map(|(_, token)| {
        let rstrip = is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&token.text.as_str());
        AddedToken::from(&token.text, token.control).normalized(false).rstrip(rstrip)
    });
    let ids: BTreeMap<&str, u32> = vocabulary.added().map(|(id, token)| (token.text.as_str(), id)).collect();
    let mut added = AddedVocabulary::new();
    added.add_tokens(tokens, vocabulary.len(), |token| ids.get(token).copied(), None::<&Replace>)?;

    let mut normalizers = Vec::new();
    for (mark, meaning) in marks::REMOVALS {
        normalizers.push(Normalizer::Replace(Replace::new(mark, meaning)?));
    }
    normalizers.extend(scheme.normalizers);
    Ok(tokenizers::Tokenizer::from_parts(
        added,
        normalizers,
        None,
        scheme.pre_tokenizer,
        Model::BPE(BPE::from_config(scheme.model)?),
        PostProcessor::default(),
        None,
        BTreeMap::new(),
        None,
        None,
    ))
}
