// A KV pool: [page, head, keys then values], f16, in units of 8 elements.
// A page's keys are [unit, token] and its values [token, unit], because threads divide keys by token and values by unit.

#import lib/step

const PAGE = 64u;
const UNITS = SIZE / 8;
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
    return (page * part.count + head) * 2 * UNITS * PAGE;
}

fn key_at(base: u32, slot: u32, unit: u32) -> u32 {
    return base + unit * PAGE + slot;
}

fn value_at(base: u32, slot: u32, unit: u32) -> u32 {
    return base + (PAGE + slot) * UNITS + unit;
}

fn widen(unit: vec4u) -> mat2x4f {
    return mat2x4f(
        vec4f(unpack2x16float(unit.x), unpack2x16float(unit.y)),
        vec4f(unpack2x16float(unit.z), unpack2x16float(unit.w)),
    );
}
