// Entry `index` of the 16 bytes of TABLE, in every byte.
fn code(index: u32) -> vec4u {
    return vec4u(((vec4u(TABLE[0], TABLE[1], TABLE[2], TABLE[3])[index / 4] >> (8 * (index % 4))) & 0xff) * 0x01010101);
}

fn blend(zeros: vec4u, ones: vec4u, mask: vec4u) -> vec4u {
    return zeros ^ ((zeros ^ ones) & mask);
}

// Looks up the nibble at `shift` in each byte. WGSL cannot shuffle bytes, so each of its bits halves the candidates.
fn look_up(packed: vec4u, shift: u32) -> vec4u {
    var masks: array<vec4u, 4>;
#unroll i in 4
    masks[i] = bits(packed, shift + i, 1) * 0xff;
#end
    var fours: array<vec4u, 4>;
#unroll i in 4
    let low = blend(code(4 * i), code(4 * i + 1), masks[0]);
    fours[i] = blend(low, blend(code(4 * i + 2), code(4 * i + 3), masks[0]), masks[1]);
#end
    return blend(blend(fours[0], fours[1], masks[2]), blend(fours[2], fours[3], masks[2]), masks[3]);
}
