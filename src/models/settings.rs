//! A model's settings, read by name from either layout and checked for sense.

use std::fmt::Display;

use super::names::{self, Name};
use crate::error::{Error, Result};
use crate::file::{Header, Layout, Value};
use crate::graph::{Activation, Heads};

/// The most layers, heads or elements in an activation.
const MAX_SIZE: usize = 1 << 20;
const MAX_HEAD_SIZE: usize = 256;

pub(super) struct Settings<'a> {
    header: &'a Header,
    pub architecture: &'a str,
}

impl<'a> Settings<'a> {
    pub(super) fn new(header: &'a Header) -> Result<Self> {
        let unnamed = Self { header, architecture: "" };
        Ok(Self { header, architecture: unnamed.required(names::ARCHITECTURE, Self::text)? })
    }

    pub(super) fn layout(&self) -> Layout {
        self.header.layout
    }

    fn key(&self, name: Name) -> String {
        name.of(self.layout()).replace('*', self.architecture)
    }

    pub(super) fn get(&self, name: Name) -> Option<&'a Value> {
        self.header.metadata.get(&self.key(name)).filter(|_| !name.of(self.layout()).is_empty())
    }

    fn read<T>(&self, name: Name, wanted: &str, convert: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let wrong = |value| invalid(format_args!("the model's {} is {value}, and must be {wanted}", self.key(name)));
        self.get(name).map(|value| convert(value).ok_or_else(|| wrong(value))).transpose()
    }

    pub(super) fn required<T>(&self, name: Name, read: fn(&Self, Name) -> Result<Option<T>>) -> Result<T> {
        read(self, name)?.ok_or_else(|| invalid(format_args!("the model lacks the setting {}", self.key(name))))
    }

    pub(super) fn text(&self, name: Name) -> Result<Option<&'a str>> {
        self.read(name, "text", |value| if let Value::Text(text) = value { Some(text.as_str()) } else { None })
    }

    pub(super) fn flag(&self, name: Name) -> Result<Option<bool>> {
        self.read(name, "true or false", |value| if let Value::Bool(truth) = *value { Some(truth) } else { None })
    }

    pub(super) fn size(&self, name: Name) -> Result<Option<usize>> {
        self.read(name, &format!("a whole number from 1 to {MAX_SIZE}"), |value| {
            let size = match value {
                Value::Integers(layers) if layers.iter().all(|&each| each == layers[0]) => {
                    usize::try_from(*layers.first()?).ok()
                }
                _ => value.count(),
            };
            size.filter(|size| (1..=MAX_SIZE).contains(size))
        })
    }

    /// A number above zero that f32 can hold.
    pub(super) fn positive(&self, name: Name) -> Result<Option<f64>> {
        self.read(name, "a finite number above 0", |value| {
            value.number().filter(|&number| number > 0.0 && (number as f32).is_normal())
        })
    }

    /// The same, for a setting where zero stands for its absence.
    pub(super) fn nonzero(&self, name: Name) -> Result<Option<f64>> {
        if self.get(name).and_then(Value::number) == Some(0.0) { Ok(None) } else { self.positive(name) }
    }

    /// The width of an activation.
    pub(super) fn width(&self, name: Name) -> Result<usize> {
        let width = self.required(name, Self::size)?;
        self.allow(width.is_multiple_of(4), name, "a width that is no multiple of 4")?;
        Ok(width)
    }

    /// Unless `supported`, an error that names `feature` and the setting that asks for it.
    pub(super) fn allow(&self, supported: bool, name: Name, feature: &str) -> Result<()> {
        if supported { Ok(()) } else { Err(self.unsupported(name, feature)) }
    }

    /// Refuses a model where this setting is present and not zero.
    pub(super) fn refuse(&self, name: Name, feature: &str) -> Result<()> {
        self.allow(self.get(name).is_none_or(|value| value.number() == Some(0.0)), name, feature)
    }

    pub(super) fn unsupported(&self, name: Name, feature: &str) -> Error {
        let setting = self.get(name).map(|value| format!(" ({} is {value})", self.key(name))).unwrap_or_default();
        Error::Unsupported(format!(
            "this {} model has {feature}{setting}, which snugfit does not run\n  use another model, or another file of it",
            self.architecture
        ))
    }

    pub(super) fn context(&self) -> Result<usize> {
        let read = |settings: &Self, name| {
            settings.read(name, "a whole number from 1 to 2^31", |value| {
                value.count().filter(|n| (1..=1 << 31).contains(n))
            })
        };
        self.required(names::CONTEXT, read)
    }

    pub(super) fn epsilon(&self) -> Result<f32> {
        let epsilon = match self.layout() {
            Layout::Gguf => self.required(names::EPSILON, Self::positive)?,
            Layout::Transformers => self.positive(names::EPSILON)?.unwrap_or(1e-6),
        };
        Ok(epsilon as f32)
    }

    pub(super) fn activation(&self) -> Result<Option<Activation>> {
        match self.text(names::ACTIVATION)? {
            None => Ok(None),
            Some("silu" | "swish") => Ok(Some(Activation::Silu)),
            Some("gelu_pytorch_tanh" | "gelu_new") => Ok(Some(Activation::Gelu)),
            Some(_) => Err(self.unsupported(names::ACTIVATION, "an activation other than silu or gelu_pytorch_tanh")),
        }
    }

    pub(super) fn heads(&self) -> Result<Heads> {
        let heads = self.required(names::HEADS, Self::size)?;
        let kv_heads = self.size(names::KV_HEADS)?.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            return Err(invalid(format_args!("the model's {heads} heads cannot share {kv_heads} KV heads evenly")));
        }
        let size = self.size(names::KEY_SIZE)?.unwrap_or(self.width(names::WIDTH)? / heads);
        let feature = format!("a head size of {size}, not a multiple of 8 up to {MAX_HEAD_SIZE}");
        self.allow((8..=MAX_HEAD_SIZE).contains(&size) && size.is_multiple_of(8), names::KEY_SIZE, &feature)?;
        let same = self.size(names::VALUE_SIZE)?.is_none_or(|value| value == size);
        self.allow(same, names::VALUE_SIZE, "keys and values of different sizes")?;
        self.allow(self.flag(names::CAUSAL)? != Some(false), names::CAUSAL, "attention that is not causal")?;
        Ok(Heads { heads, kv_heads, size, window: None })
    }
}

/// The error for a header that contradicts itself.
pub(super) fn invalid(what: impl Display) -> Error {
    Error::BadModel(format!("{what}\n  download or convert the model again"))
}
