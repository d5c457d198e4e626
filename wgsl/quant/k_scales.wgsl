// The two bytes that belong to a group, out of 16.
fn byte_pair(bytes: vec4u, group: u32) -> vec2u {
    let eight = select(bytes.xy, bytes.zw, group >= 4);
    let pair = select(eight.x, eight.y, (group & 2) != 0) >> (16 * (group % 2));
    return vec2u(pair, pair >> 8) & vec2u(0xff);
}

// A group's scale and offset in Q4_K and Q5_K. The header has two f16 factors, then eight 6-bit scales and eight
// 6-bit minimums: the first four of each in bytes of their own, whose top bits extend the nibbles of the last four.
fn scale_and_offset(header: vec4u, group: u32) -> vec2f {
    let bytes = header.yzw >> vec3u(8 * (group % 4));
    let early = bytes.xy & vec2u(63);
    let late = (vec2u(bytes.z, bytes.z >> 4) & vec2u(15)) | ((bytes.xy >> vec2u(2)) & vec2u(48));
    return unpack2x16float(header.x) * vec2f(vec2i(select(early, late, group >= 4))) * vec2f(1, -1);
}
