#import quant/spread

// Q4_1 with a word that holds each weight's fifth bit.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let q = wide(block, 0);
    let factors = unpack2x16float(word(block, 0));
    let top = word(block, 1);
    return Group(bits(q, 0, 15) | spread(top, 4), bits(q, 4, 15) | spread(top >> 16, 4), factors.xx, factors.yy);
}
