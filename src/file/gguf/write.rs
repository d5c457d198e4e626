//! Writes a header, with the value types that llama.cpp insists on: u32 and f32, and lists of i32.

use super::{MAGIC, kind};
use crate::file::{Metadata, Tensor, Value};

/// Tensors start at multiples of this, unless a file declares otherwise.
pub(crate) const ALIGNMENT: u64 = 32;

/// A version 3 header, padded up to the data, from whose start the tensors' offsets count. Each tensor comes
/// with the number of experts' matrices that are stacked in its rows, or 1.
pub(crate) fn write_header(metadata: &Metadata, tensors: &[(&Tensor, usize)]) -> Vec<u8> {
    let mut out = Writer(MAGIC.to_vec());
    out.u32(3).u64(tensors.len() as u64).u64(metadata.len() as u64);
    for (key, value) in metadata {
        out.text(key).value(value);
    }
    for &(Tensor { name, format, rows, cols, offset, .. }, stack) in tensors {
        let sizes = &[*cols, rows / stack, stack][..1 + usize::from(*rows > 1) + usize::from(stack > 1)];
        sizes.iter().fold(out.text(name).u32(sizes.len() as u32), |out, &size| out.u64(size as u64));
        out.u32(format.spec().ggml_type).u64(*offset);
    }
    let Writer(mut bytes) = out;
    bytes.resize(bytes.len().next_multiple_of(ALIGNMENT as usize), 0);
    bytes
}

struct Writer(Vec<u8>);

impl Writer {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend(bytes);
        self
    }

    fn u32(&mut self, number: u32) -> &mut Self {
        self.bytes(&number.to_le_bytes())
    }

    fn u64(&mut self, number: u64) -> &mut Self {
        self.bytes(&number.to_le_bytes())
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.u64(text.len() as u64).bytes(text.as_bytes())
    }

    fn list(&mut self, kind: u32, count: usize) -> &mut Self {
        self.u32(kind::ARRAY).u32(kind).u64(count as u64)
    }

    fn value(&mut self, value: &Value) -> &mut Self {
        match value {
            Value::Integer(number) => self.u32(kind::U32).u32(*number as u32),
            Value::Float(number) => self.u32(kind::F32).u32((*number as f32).to_bits()),
            Value::Bool(truth) => self.u32(kind::BOOL).bytes(&[u8::from(*truth)]),
            Value::Text(text) => self.u32(kind::STRING).text(text),
            Value::Integers(all) => all.iter().fold(self.list(kind::I32, all.len()), |out, &each| out.u32(each as u32)),
            Value::Floats(all) => all.iter().fold(self.list(kind::F32, all.len()), |out, each| out.u32(each.to_bits())),
            Value::Texts(all) => all.iter().fold(self.list(kind::STRING, all.len()), |out, each| out.text(each)),
        }
    }
}
