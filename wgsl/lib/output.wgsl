// What happens to a finished dot product: bias, gate, residual, store.
// With PAIRED, a shard's tiles alternate between 8 rows of the gate matrix and the same 8 rows of the up matrix.

#import lib/step

@group(0) @binding(6) var<storage, read_write> output: array<f32>;
#if BIAS
@group(0) @binding(7) var<storage> bias: array<f32>;
#end

// The shard's last row, padding included. Threads past it repeat it and store nothing.
fn last_row() -> u32 {
    return ((part.count + 7) / 8 * 8 << PAIRED) - 1;
}

// Both activations are x * sigmoid(t). The bound keeps exp finite, which WGSL does not promise otherwise.
fn activate(x: f32) -> f32 {
#if GELU
    let t = 1.5957691216 * x * fma(0.044715 * x, x, 1);
#else
    let t = x;
#end
    return x / (1 + exp(min(-t, 80)));
}

fn biased(row: u32, sum: f32) -> f32 {
#if BIAS
    return sum + bias[row];
#else
    return sum;
#end
}

// `up` is the product for row + 8, and is used with PAIRED.
fn finish(token: u32, row: u32, sum: f32, up: f32) {
    let column = select(row, row / 16 * 8 + row % 8, PAIRED == 1);
    if column >= part.count {
        return;
    }
    let at = token * part.stride + part.first + column;
#if PAIRED
    output[at] = activate(biased(row, sum)) * biased(row + 8, up);
#elif GATE
    output[at] = activate(output[at]) * biased(row, sum);
#elif RESIDUAL
    output[at] += biased(row, sum);
#else
    output[at] = biased(row, sum);
#end
}
