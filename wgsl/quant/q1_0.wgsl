#import quant/spread

// A scale and 128 bits, each set for a positive weight.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let signs = wide(block, 0)[member];
    return Group(spread(signs, 1), spread(signs >> 16, 1), vec2f(lone_half(block)), vec2f(0));
}
