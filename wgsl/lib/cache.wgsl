// A KV pool: [page, head, keys then values then scales]. Each 16 bytes of keys or values are a pack: a unit of
// 8 elements, of PACK consecutive tokens, which is one in f16, two in 8 bits and four in 4 bits.
// A page's keys are [unit, token] and its values [token, unit], because threads divide keys by token and values by unit.
// Scales are [block of four units, token] words, each with a key's bf16 below a value's.

#import lib/step

const PAGE = 64u;
const UNITS = SIZE / 8;
const PAGE_PACKS = PAGE / PACK;
// The code that stands for zero.
const ZERO = f32(1u << (16 / PACK - 1));
// Query heads to a KV head.
const GROUP = HEADS / KV_HEADS;

// The page that holds a position, counted within this pool. It is in another pool unless below `part.pages`.
fn page_of(token: Token, position: u32) -> u32 {
    return batch.words[select(token.window_pages_at, token.pages_at, WINDOW == 0) + position / PAGE] - part.first_page;
}

// The earliest position that a query sees.
fn horizon(position: u32) -> u32 {
    return select(max(position + 1, WINDOW) - WINDOW, 0, WINDOW == 0);
}

fn page_base(page: u32, head: u32) -> u32 {
    return (page * part.count + head) * (2 * UNITS * PAGE_PACKS + BLOCKS * PAGE / 4);
}

fn key_at(base: u32, slot: u32, unit: u32) -> u32 {
    return base + unit * PAGE_PACKS + slot / PACK;
}

fn value_at(base: u32, slot: u32, unit: u32) -> u32 {
    return base + (PAGE_PACKS + slot / PACK) * UNITS + unit;
}

fn scales_at(base: u32, slot: u32, unit: u32) -> u32 {
    return base + 2 * UNITS * PAGE_PACKS + unit / 4 * (PAGE / 4) + slot / 4;
}
