// What happens to a finished dot product: scale, bias, gate, residual, store.
// With PAIRED, a shard's tiles alternate between 8 rows of the gate matrix and the same 8 rows of the up matrix.

#import lib/step
#import lib/activation

@group(0) @binding(6) var<storage, read_write> output: array<f32>;
#if BIAS
@group(0) @binding(7) var<storage> bias: array<f32>;
#end
#if SCALE
@group(0) @binding(9) var<storage> scale: array<f32>;
#end

// Where the workgroup's expert starts in the shard.
var<private> expert_row: u32 = 0;

// Rows of one expert in the shard, or of the whole shard, padding included.
fn stored_rows() -> u32 {
    return ((part.count + 7) / 8 * 8) << PAIRED;
}

// Threads past the last row repeat it, and store nothing.
fn shard_row(row: u32) -> u32 {
    return expert_row + min(row, stored_rows() - 1);
}

fn biased(row: u32, product: f32) -> f32 {
    var sum = product;
#if SCALE
    sum *= scale[expert_row + row];
#end
#if BIAS
    sum += bias[expert_row + row];
#end
    return sum;
}

// `up` is the product for row + 8, and is used with PAIRED.
fn finish(token: u32, row: u32, sum: f32, up: f32) {
    let column = select(row, row / 16 * 8 + row % 8, PAIRED == 1);
    if column >= part.count {
        return;
    }
    let at = token * part.stride + part.first + column;
#if PAIRED
    output[at] = gated(biased(row, sum), biased(row + 8, up));
#elif GATE
    output[at] = gated(output[at], biased(row, sum));
#elif ACTIVATE
    output[at] = activate(biased(row, sum));
#elif RESIDUAL
    output[at] += biased(row, sum);
#elif CAP
    output[at] = soft_cap(biased(row, sum), part.cap);
#else
    output[at] = biased(row, sum);
#end
}
