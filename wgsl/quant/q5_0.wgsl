#import quant/spread

// Q4_0 with a word that holds each weight's fifth bit.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let q = wide(block, 0);
    let top = word(block, 0);
    let low = bits(q, 0, 15) | spread(top, 4);
    let high = bits(q, 4, 15) | spread(top >> 16, 4);
    return Group(low, high, vec2f(lone_half(block)), vec2f(0));
}
