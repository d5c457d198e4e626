//! NEON, with and without the dot-product extension.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::{Bytes, Simd};

/// Any 64-bit Arm processor; with `DOT`, one that has `sdot`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon<const DOT: bool>(());

impl<const DOT: bool> Neon<DOT> {
    pub(super) fn detect() -> Option<Self> {
        (!DOT || is_aarch64_feature_detected!("dotprod")).then_some(Self(()))
    }
}

#[target_feature(enable = "dotprod")]
#[inline]
fn with_dot_products<T>(kernel: impl FnOnce() -> T) -> T {
    kernel()
}

/// `vdotq_s32`, which stable Rust lacks.
#[target_feature(enable = "dotprod")]
#[inline]
fn sdot(mut sums: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    // SAFETY: the instruction touches only its three registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sums
}

impl<const DOT: bool> Simd for Neon<DOT> {
    const LANES: usize = 4;
    const ROOMY: bool = true;
    type U = uint32x4_t;
    type F = float32x4_t;

    #[inline(never)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        // SAFETY: with `DOT`, `self` proves that the feature is present.
        if DOT { unsafe { with_dot_products(kernel) } } else { kernel() }
    }

    intrinsics! {
        fn splat(word: u32) -> uint32x4_t = vdupq_n_u32(word);
        fn load(bytes: &[u8]) -> uint32x4_t = vreinterpretq_u32_u8(vld1q_u8(bytes[..16].as_ptr()));
        fn store(a: uint32x4_t, bytes: &mut [u8]) = vst1q_u8(bytes[..16].as_mut_ptr(), vreinterpretq_u8_u32(a));
        fn store_low_bytes(a: uint32x4_t, bytes: &mut [u8]) = {
            let lows = vmovn_u16(vcombine_u16(vmovn_u32(a), vdup_n_u16(0)));
            bytes[..4].copy_from_slice(&vget_lane_u32::<0>(vreinterpret_u32_u8(lows)).to_le_bytes());
        };
        fn load_low_bytes(bytes: &[u8]) -> uint32x4_t = {
            let four = vcreate_u8(u32::from_le_bytes(bytes.as_chunks().0[0]).into());
            vmovl_u16(vget_low_u16(vmovl_u8(four)))
        };
        fn look_up(a: uint32x4_t, table: &[i8; 16]) -> uint32x4_t =
            vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr().cast()), vreinterpretq_u8_u32(a)));
        fn gather(a: uint32x4_t, table: &[u32]) -> uint32x4_t = {
            let mut lanes = [0; 4];
            vst1q_u32(lanes.as_mut_ptr(), a);
            vld1q_u32(super::Portable::<4>.gather(lanes, table).as_ptr())
        };
        fn xor(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t = veorq_u32(a, b);
        fn wrapping_add(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t = vaddq_u32(a, b);
        fn shr_each(a: uint32x4_t, bits: uint32x4_t) -> uint32x4_t = vshlq_u32(a, vnegq_s32(vreinterpretq_s32_u32(bits)));
        fn and(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t = vandq_u32(a, b);
        fn or(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t = vorrq_u32(a, b);
        fn shl(a: uint32x4_t, bits: u32) -> uint32x4_t = vshlq_u32(a, vdupq_n_s32(bits as i32));
        fn shr(a: uint32x4_t, bits: u32) -> uint32x4_t = vshlq_u32(a, vdupq_n_s32(-(bits as i32)));
        fn wrapping_mul(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t = vmulq_u32(a, b);
        fn dot(_range: Bytes, sums: uint32x4_t, w: uint32x4_t, x: uint32x4_t) -> uint32x4_t = if DOT {
            sdot(sums, w, x)
        } else {
            // Two products of -128 and 127 fit in 16 bits.
            let (w, x) = (vreinterpretq_s8_u32(w), vreinterpretq_s8_u32(x));
            let pairs = vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x));
            vreinterpretq_u32_s32(vpadalq_s16(vreinterpretq_s32_u32(sums), pairs))
        };
        fn convert(a: uint32x4_t) -> float32x4_t = vcvtq_f32_s32(vreinterpretq_s32_u32(a));
        fn as_floats(a: uint32x4_t) -> float32x4_t = vreinterpretq_f32_u32(a);
        fn as_words(a: float32x4_t) -> uint32x4_t = vreinterpretq_u32_f32(a);
        fn load_halves(bytes: &[u8]) -> float32x4_t = vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(bytes[..8].as_ptr())));
        fn split_halves(a: uint32x4_t) -> [float32x4_t; 2] = [
            vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(a))),
            vcvt_f32_f16(vreinterpret_f16_u16(vshrn_n_u32::<16>(a))),
        ];
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t = vaddq_f32(a, b);
        fn sub(a: float32x4_t, b: float32x4_t) -> float32x4_t = vsubq_f32(a, b);
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmulq_f32(a, b);
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t = vdivq_f32(a, b);
        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t = vfmaq_f32(c, a, b);
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmaxq_f32(a, b);
        fn min(a: float32x4_t, b: float32x4_t) -> float32x4_t = vminq_f32(a, b);
        fn largest(a: float32x4_t) -> f32 = vmaxvq_f32(a);
        fn sum(a: float32x4_t) -> f32 = vaddvq_f32(a);
        fn prefetch(address: *const u8) =
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
}
