// In each byte, ZERO plus the magnitude, or minus it where `negative` is 1. ZERO is a larger power of two.
fn with_signs(magnitudes: vec4u, negative: vec4u) -> vec4u {
    return ((magnitudes | vec4u(ZERO * 0x01010101)) ^ (negative * (2 * ZERO - 1))) + negative;
}
