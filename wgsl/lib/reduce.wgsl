// Sums and maxima, four at once, over a workgroup of THREADS, a multiple of 8. All threads get the same result.
// Nothing here assumes a subgroup size, or which threads share a subgroup.

struct Thread {
    @builtin(local_invocation_index) index: u32,
#if SUBGROUPS
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(subgroup_invocation_id) lane: u32,
#end
}

fn combine(a: vec4f, b: vec4f, maximum: bool) -> vec4f {
    return select(a + b, max(a, b), maximum);
}

#if SUBGROUPS
var<workgroup> reduced: array<vec4f, THREADS / 4>;

fn reduce(thread: Thread, value: vec4f, maximum: bool) -> vec4f {
    let own = select(subgroupAdd(value), subgroupMax(value), maximum);
    workgroupBarrier();
    if thread.lane == 0 {
        reduced[thread.subgroup] = own;
    }
    workgroupBarrier();
    var total = reduced[0];
    for (var i = 1u; i < thread.subgroups; i++) {
        total = combine(total, reduced[i], maximum);
    }
    return total;
}
#else
var<workgroup> unreduced: array<vec4f, THREADS>;
var<workgroup> reduced: array<vec4f, 8>;

fn reduce(thread: Thread, value: vec4f, maximum: bool) -> vec4f {
    unreduced[thread.index] = value;
    workgroupBarrier();
    if thread.index < 8 {
        var own = value;
        for (var i = thread.index + 8; i < THREADS; i += 8) {
            own = combine(own, unreduced[i], maximum);
        }
        reduced[thread.index] = own;
    }
    workgroupBarrier();
    var total = reduced[0];
#unroll i in 7
    total = combine(total, reduced[i + 1], maximum);
#end
    return total;
}
#end

fn workgroup_sum(thread: Thread, value: vec4f) -> vec4f {
    return reduce(thread, value, false);
}

fn workgroup_max(thread: Thread, value: vec4f) -> vec4f {
    return reduce(thread, value, true);
}
