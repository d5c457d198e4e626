// What every dispatch is told: its own constant `part`, and the step's `batch`. `kernel/layout.rs` writes both.

// The share of an op that one dispatch covers.
struct Part {
    // Output columns, embedding rows or KV heads.
    first: u32,
    count: u32,
    // Elements a token in the output.
    stride: u32,
    // The pages that the bound KV pool holds.
    first_page: u32,
    pages: u32,
    // The positions whose keys are attended to.
    first_key: u32,
    end_key: u32,
    // Whether an earlier dispatch has begun this op's work on the same heads.
    resume: u32,
    // A norm's epsilon, the scale of attention scores, or the magnitude of a rotation.
    scalar: f32,
}

struct Draw {
    row: u32,
    cell: u32,
    limit: u32,
    noise: u32,
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    repeat_penalty: f32,
    recent_at: u32,
    recent_count: u32,
}

struct Batch {
    token_count: u32,
    draw_count: u32,
    runs_at: u32,
    draws: array<Draw, 8>,
    // Three words a token, then two a run, then page lists and recent tokens.
    words: array<u32>,
}

struct Token {
    // An id, or DRAWN with a cell.
    id: u32,
    position: u32,
    pages_at: u32,
}

@group(0) @binding(0) var<uniform> part: Part;
@group(0) @binding(1) var<storage> batch: Batch;

fn token_at(index: u32) -> Token {
    return Token(batch.words[3 * index], batch.words[3 * index + 1], batch.words[3 * index + 2]);
}
