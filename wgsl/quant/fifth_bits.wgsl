// Moves each of the low 16 bits to bit 4 of a byte of its own. The product lays four copies of a nibble 7 bits apart.
fn fifth_bits(packed: u32) -> vec4u {
    let nibbles = (vec4u(packed) >> vec4u(0, 4, 8, 12)) & vec4u(15);
    return ((nibbles * 0x00204081) & vec4u(0x01010101)) << vec4u(4);
}
