// What the host reads back after a step. Later steps take their tokens from here, without waiting for the host.

// Log probabilities: of a draw's token, and of the likeliest.
struct Scores {
    taken: f32,
    ids: array<u32, 20>,
    top: array<f32, 20>,
}

struct Results {
    proof: u32,
    cells: array<u32, 32>,
    scores: array<Scores, 8>,
}

// Marks a token as the index of a cell.
const DRAWN = 0x80000000u;
// Stands in a cell when the logits held NaN or infinity.
const NOT_FINITE = 0xffffffffu;

@group(0) @binding(2) var<storage, read_write> results: Results;

fn resolve(token: u32) -> u32 {
    if (token & DRAWN) != 0 {
        return results.cells[token & 31];
    }
    return token;
}
