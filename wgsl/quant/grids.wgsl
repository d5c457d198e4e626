// The formats whose weights are points of a grid, four or eight at a time. `quant/tables.rs` lays the grids out.

#import quant/signs
#import quant/spread

fn points(index: vec4u) -> vec4u {
    return vec4u(grid[index.x], grid[index.y], grid[index.z], grid[index.w]);
}

// 2 * n + 1
fn odd(n: vec2u) -> vec2f {
    return vec2f(vec2i(2 * n + 1));
}

// 32 signs from four times seven. Every eighth makes the count of negative weights even.
fn even_signs(sevens: vec4u) -> u32 {
    let bytes = (sevens | ((countOneBits(sevens) & vec4u(1)) << vec4u(7))) << vec4u(0, 8, 16, 24);
    return bytes.x | bytes.y | bytes.z | bytes.w;
}

fn signed_group(low: vec4u, high: vec4u, signs: u32, scale: vec2f) -> Group {
    return Group(with_signs(low, spread(signs, 0)), with_signs(high, spread(signs >> 16, 0)), scale, vec2f(0));
}

// The words of two points of eight weights, whose last four lie two bits above their first.
fn unfold(pair: vec2u, mask: u32) -> vec4u {
    return (pair.xxyy >> vec4u(0, 2, 0, 2)) & vec4u(mask * 0x01010101);
}

fn iq2_group(index: vec4u, signs: u32, scale: vec2f) -> Group {
    const EIGHTS = vec4u(0x08080808);
    let four = points(index);
    return signed_group(unfold(four.xy, 0x33) | EIGHTS, unfold(four.zw, 0x33) | EIGHTS, signs, scale / 8);
}

// An index has a `low` byte and three `high` bits. The weights are -1, 0 and 1, shifted up by an eighth, or down
// where `down` is 1.
fn iq1_group(low: vec4u, high: vec4u, down: vec4u, scale: vec2f) -> Group {
    let four = points(low | ((high & vec4u(3)) << vec4u(8))) >> (high & vec4u(4));
    let up = (down - 1) & vec4u(0x02020202);
    return Group(8 * unfold(four.xy, 3) + up.xxyy, 8 * unfold(four.zw, 3) + up.zzww, scale / 8, vec2f(0));
}
