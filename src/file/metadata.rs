//! A GGUF file's keys and values.

use std::collections::BTreeMap;

/// One value. Integers and floats of every width are widened.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value {
    Integer(i64),
    Float(f64),
    Bool(bool),
    Text(String),
    Integers(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
}

/// Values by key.
pub(crate) type Metadata = BTreeMap<String, Value>;
