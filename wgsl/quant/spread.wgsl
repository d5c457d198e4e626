// Moves each of the low 16 bits to bit `to` of a byte of its own. The product lays four copies of a nibble 7 bits apart.
fn spread(packed: u32, to: u32) -> vec4u {
    return ((fields(packed, 4, 15) * 0x00204081) & vec4u(0x01010101)) << vec4u(to);
}
