#import quant/signs

// The E2M1 floats in the bytes' low nibbles, doubled to integers: the magnitudes are 0, 1, 2, 3, 4, 6, 8 and 12.
fn fp4(packed: vec4u) -> vec4u {
    let past_four = packed & (bits(packed, 2, 1) * 3);
    let seventh = past_four & (past_four << vec4u(1));
    return with_signs(bits(packed, 0, 7) + past_four + seventh, bits(packed, 3, 1));
}
