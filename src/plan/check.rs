//! Proves a layout sound before anything is allocated. A failure here is a fault in the planner.

use std::collections::HashSet;

use super::Sizes;
use super::program::{ALIGNMENT, Access, Binding, Content, Dispatch, Extent, Layout, MAX_GRID, Purpose, Stage};
use crate::graph::Graph;
use crate::profile::Profile;
use crate::step::PAGE;

/// Storage buffers that default WebGPU lets one kernel bind.
const MAX_STORAGE_BINDINGS: usize = 8;

type Verdict = Result<(), String>;

fn require(holds: bool, complaint: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(complaint()) }
}

pub(super) fn check(layout: &Layout, graph: &Graph, profile: &Profile, sizes: Sizes) -> Verdict {
    for buffer in &layout.buffers {
        require(buffer.size <= profile.max_buffer, || format!("the buffer of {} is over the limit", buffer.label))?;
    }
    constants_cover_the_weights(layout, graph)?;
    // The head and the sampler follow any body, so they may read what every body writes.
    let mut written = HashSet::new();
    for program in &layout.programs {
        if matches!(program.stage, Stage::Body(_)) {
            written.clear();
        }
        let count = program.limit;
        let (depth, highest_page) = (sizes.pages * PAGE, sizes.pages);
        let largest = Extent { tokens: count, draws: count, runs: count, longest_run: count, depth, highest_page };
        for dispatch in &layout.dispatches[program.dispatches.clone()] {
            let verdict = dispatch_is_sound(layout, profile, dispatch, &largest, &mut written);
            verdict.map_err(|complaint| format!("{} {complaint}", layout.kernels[dispatch.kernel].label()))?;
        }
    }
    Ok(())
}

fn dispatch_is_sound(
    layout: &Layout,
    profile: &Profile,
    dispatch: &Dispatch,
    largest: &Extent,
    written: &mut HashSet<usize>,
) -> Verdict {
    let Dispatch { grid, bindings, .. } = dispatch;
    require(grid.iter().all(|axis| axis.workgroups(largest) <= MAX_GRID), || "has too large a grid".into())?;
    let storage = bindings.iter().filter(|binding| binding.1 != Access::Uniform).count();
    require(storage <= MAX_STORAGE_BINDINGS, || "binds too many buffers".into())?;
    for &Binding(at, access, slice) in bindings {
        let buffer = &layout.buffers[slice.buffer];
        let complain = |problem: &'static str| move || format!("{problem} {} at binding {at}", buffer.label);
        require(slice.size <= profile.max_binding, complain("binds too much of"))?;
        require(slice.offset.is_multiple_of(ALIGNMENT), complain("misaligns"))?;
        require(slice.offset + slice.size <= buffer.size, complain("overruns"))?;
        if matches!(access, Access::Read | Access::Update) && buffer.purpose == Purpose::Scratch {
            require(written.contains(&slice.buffer), complain("reads, before anything wrote it,"))?;
        }
        if matches!(access, Access::Write | Access::Update) {
            require(buffer.purpose != Purpose::Weights, complain("writes to"))?;
            require(bindings.iter().filter(|other| other.2.buffer == slice.buffer).count() == 1, complain("aliases"))?;
            written.insert(slice.buffer);
        }
    }
    Ok(())
}

/// No two constants overlap, and every matrix goes up whole and once.
fn constants_cover_the_weights(layout: &Layout, graph: &Graph) -> Verdict {
    let mut ends = vec![0; layout.buffers.len()];
    let mut rows_placed = vec![0; graph.weights.len()];
    for (slice, content) in &layout.contents {
        require(slice.offset >= ends[slice.buffer], || "two constants overlap".into())?;
        ends[slice.buffer] = slice.offset + slice.size;
        let Content::Tiles { sources, .. } = content else { continue };
        for source in sources {
            let (placed, name) = (&mut rows_placed[source.weight.0], &graph.weight(source.weight).tensor.name);
            require(source.rows.start == *placed, || format!("the shards of {name} leave a gap or overlap"))?;
            *placed = source.rows.end;
        }
    }
    graph.weights.iter().zip(rows_placed).try_for_each(|(weight, placed)| {
        let tensor = &weight.tensor;
        require((tensor.rows == 1 && placed == 0) || placed == tensor.rows, || {
            format!("the shards of {} stop short", tensor.name)
        })
    })
}
