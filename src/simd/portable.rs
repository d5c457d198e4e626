//! Plain arrays, for any processor. With one lane this is scalar code.

use std::array::from_fn;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;

use super::{Bytes, Simd};

/// `N` lanes, left to the compiler.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable<const N: usize>;

macro_rules! lanewise {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty = |$lane:tt| $body:expr;)*) => {$(
        // In a browser this code only checks the GPU, and its size matters more than its speed.
        #[cfg_attr(not(target_family = "wasm"), inline(always))]
        #[cfg_attr(target_family = "wasm", inline(never))]
        fn $name(self, $($argument: $type),*) -> $output {
            from_fn(|$lane| $body)
        }
    )*};
}

impl<const N: usize> Simd for Portable<N> {
    const LANES: usize = N;
    const ROOMY: bool = false;
    const INTRINSICS: bool = false;
    type U = [u32; N];
    type F = [f32; N];

    #[inline(never)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        kernel()
    }

    lanewise! {
        fn splat(word: u32) -> Self::U = |_| word;
        fn load(bytes: &[u8]) -> Self::U = |i| u32::from_le_bytes(bytes.as_chunks().0[i]);
        fn load_low_bytes(bytes: &[u8]) -> Self::U = |i| bytes[i].into();
        fn look_up(a: Self::U, table: &[i8; 16]) -> Self::U =
            |i| u32::from_le_bytes(a[i].to_le_bytes().map(|byte| table[usize::from(byte % 16)] as u8));
        fn gather(a: Self::U, table: &[u32]) -> Self::U = |i| table[a[i] as usize % table.len()];
        fn xor(a: Self::U, b: Self::U) -> Self::U = |i| a[i] ^ b[i];
        fn wrapping_add(a: Self::U, b: Self::U) -> Self::U = |i| a[i].wrapping_add(b[i]);
        fn shr_each(a: Self::U, bits: Self::U) -> Self::U = |i| a[i] >> bits[i];
        fn and(a: Self::U, b: Self::U) -> Self::U = |i| a[i] & b[i];
        fn or(a: Self::U, b: Self::U) -> Self::U = |i| a[i] | b[i];
        fn shl(a: Self::U, bits: u32) -> Self::U = |i| a[i] << bits;
        fn shr(a: Self::U, bits: u32) -> Self::U = |i| a[i] >> bits;
        fn wrapping_mul(a: Self::U, b: Self::U) -> Self::U = |i| a[i].wrapping_mul(b[i]);
        fn convert(a: Self::U) -> Self::F = |i| a[i] as i32 as f32;
        fn as_floats(a: Self::U) -> Self::F = |i| f32::from_bits(a[i]);
        fn as_words(a: Self::F) -> Self::U = |i| a[i].to_bits();
        fn load_halves(bytes: &[u8]) -> Self::F = |i| f16::from_le_bytes(bytes.as_chunks().0[i]).to_f32();
        fn split_halves(a: Self::U) -> [Self::F; 2] = |half| a.map(|word| f16::from_bits((word >> (16 * half)) as u16).to_f32());
        fn add(a: Self::F, b: Self::F) -> Self::F = |i| a[i] + b[i];
        fn sub(a: Self::F, b: Self::F) -> Self::F = |i| a[i] - b[i];
        fn mul(a: Self::F, b: Self::F) -> Self::F = |i| a[i] * b[i];
        fn div(a: Self::F, b: Self::F) -> Self::F = |i| a[i] / b[i];
        fn mul_add(a: Self::F, b: Self::F, c: Self::F) -> Self::F = |i| a[i] * b[i] + c[i];
        fn max(a: Self::F, b: Self::F) -> Self::F = |i| if a[i] > b[i] { a[i] } else { b[i] };
        fn min(a: Self::F, b: Self::F) -> Self::F = |i| if a[i] < b[i] { a[i] } else { b[i] };
    }

    /// In 16-bit halves, which hold two products of -128 and 127, and which every vector unit multiplies.
    #[cfg_attr(not(target_family = "wasm"), inline(always))]
    fn dot(self, _range: Bytes, sums: Self::U, weights: Self::U, activations: Self::U) -> Self::U {
        let mut pairs = [0i32; N];
        let (w, x): (&[i16], &[i16]) = (cast_slice(&weights), cast_slice(&activations));
        for (i, pair) in cast_slice_mut::<_, i16>(&mut pairs).iter_mut().enumerate() {
            *pair = (w[i] >> 8).wrapping_mul(x[i] >> 8).wrapping_add((w[i] << 8 >> 8).wrapping_mul(x[i] << 8 >> 8));
        }
        from_fn(|i| sums[i].wrapping_add_signed((pairs[i] >> 16) + (pairs[i] << 16 >> 16)))
    }

    #[inline(always)]
    fn store(self, a: Self::U, bytes: &mut [u8]) {
        bytes[..4 * N].copy_from_slice(a.map(u32::to_le_bytes).as_flattened());
    }

    #[inline(always)]
    fn store_low_bytes(self, a: Self::U, bytes: &mut [u8]) {
        bytes[..N].copy_from_slice(&a.map(|word| word as u8));
    }

    #[inline(always)]
    fn largest(self, a: Self::F) -> f32 {
        a.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    fn sum(self, a: Self::F) -> f32 {
        a.into_iter().sum()
    }
}
