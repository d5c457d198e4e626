//! A layout's buffers and kernels on a card, and the one stream that works on them.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys;
use rayon::prelude::*;

use super::card::{Card, Context};
use super::{Result, compile, driver};
use crate::exec::gpu::{Allocations, Command};
use crate::plan::program::{Extent, Layout, Purpose, Slice};

/// Submissions that can be waited for one by one; and one more than the dispatches that can be timed at once.
const EVENTS: usize = 65;
/// Passes that are remembered, and the fewest launches that are worth a graph.
const GRAPHS: (usize, usize) = (16, 8);

/// A dispatch of the layout, and its grid.
type Launch = (usize, [u32; 3]);

struct Buffer {
    /// Pinned host memory shares the card's address space.
    address: sys::CUdeviceptr,
    size: u64,
    is_pinned: bool,
}

/// What launching a dispatch takes.
struct Call {
    function: sys::CUfunction,
    threads: u32,
    arguments: Vec<sys::CUdeviceptr>,
}

pub(crate) struct Queue {
    stream: sys::CUstream,
    buffers: Vec<Buffer>,
    modules: Vec<sys::CUmodule>,
    calls: Vec<Call>,
    /// Each submission records the next, in a circle.
    events: Vec<sys::CUevent>,
    submitted: usize,
    /// Recent passes, the latest last. One that comes a second time gets a graph.
    passes: VecDeque<(Vec<Launch>, Option<sys::CUgraphExec>)>,
    can_time: bool,
    context: Context,
}

// SAFETY: the driver's handles can be used from any thread that has entered their context, as every method does.
unsafe impl Send for Queue {}
// SAFETY: the driver is thread-safe, and pinned memory is reached only through unsafe methods.
unsafe impl Sync for Queue {}

impl Queue {
    /// Allocates exactly the layout's buffers, and loads its kernels.
    pub(crate) fn create(card: &Card, layout: &Layout) -> Result<Self> {
        let cache = crate::file::user_cache();
        let compiled = layout.kernels.par_iter().with_max_len(1).map(|kernel| {
            let source = compile::source(kernel)?;
            Ok((compile::cubin(&source.text, card.architecture, cache.as_deref())?, source))
        });
        let compiled: Vec<_> = compiled.collect::<Result<_>>()?;

        let context = card.open()?;
        // SAFETY: the context is current, and each handle goes at once to `queue`, which frees it.
        unsafe {
            let mut queue = Self {
                stream: driver!(cuStreamCreate(sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32) -> value)?,
                buffers: Vec::new(),
                modules: Vec::new(),
                calls: Vec::new(),
                events: Vec::new(),
                submitted: 0,
                passes: VecDeque::new(),
                // Older drivers have the call under another name.
                can_time: card.version >= 12_080,
                context,
            };
            for planned in &layout.buffers {
                let (size, is_pinned) = (planned.size, matches!(planned.purpose, Purpose::Upload | Purpose::Readback));
                let address = if is_pinned {
                    driver!(cuMemHostAlloc(size.max(1) as usize, 0) -> value)?.expose_provenance() as u64
                } else {
                    driver!(cuMemAlloc_v2(size.max(1) as usize) -> value)?
                };
                queue.buffers.push(Buffer { address, size, is_pinned });
            }
            for _ in 0..EVENTS {
                queue.events.push(driver!(cuEventCreate(0) -> value)?);
            }
            let mut functions = Vec::new();
            for (cubin, _) in &compiled {
                let module = driver!(cuModuleLoadData(cubin.as_ptr().cast()) -> value)?;
                queue.modules.push(module);
                functions.push(driver!(cuModuleGetFunction(module, c"run".as_ptr()) -> value)?);
            }
            for dispatch in &layout.dispatches {
                let (function, source) = (functions[dispatch.kernel], &compiled[dispatch.kernel].1);
                let arguments = source.bindings.iter().map(|&number| {
                    let binding = dispatch.bindings.iter().find(|binding| binding.0 == number);
                    queue.address(binding.expect("a dispatch binds all that its kernel uses").2)
                });
                let arguments = arguments.collect();
                queue.calls.push(Call { function, threads: source.threads, arguments });
            }
            Ok(queue)
        }
    }

    fn address(&self, slice: Slice) -> sys::CUdeviceptr {
        self.buffers[slice.buffer].address + slice.offset
    }

    /// A slice of an upload or readback buffer, which may be used while no submission in flight copies it.
    pub(crate) fn pinned(&self, slice: Slice) -> *mut [u8] {
        let buffer = &self.buffers[slice.buffer];
        assert!(buffer.is_pinned && slice.offset + slice.size <= buffer.size);
        let start = std::ptr::with_exposed_provenance_mut(self.address(slice) as usize);
        std::ptr::slice_from_raw_parts_mut(start, slice.size as usize)
    }

    pub(crate) fn submit(&mut self, layout: &Layout, commands: &[Command]) -> Result<()> {
        self.context.enter()?;
        // SAFETY: the slices come from a checked plan, and their buffers outlive the stream's work.
        unsafe {
            for command in commands {
                match *command {
                    Command::Copy(from, to) => {
                        driver!(cuMemcpyAsync(self.address(to), self.address(from), from.size as usize, self.stream))?;
                    }
                    Command::Clear(buffer) => {
                        let Buffer { address, size, .. } = self.buffers[buffer];
                        driver!(cuMemsetD8Async(address, 0, size as usize, self.stream))?;
                    }
                    Command::Pass(ref dispatches, ref extent) => self.pass(launches(layout, dispatches, extent))?,
                }
            }
            self.submitted += 1;
            driver!(cuEventRecord(self.events[self.submitted % EVENTS], self.stream))
        }
    }

    /// The number of the latest submission, from 1.
    pub(crate) fn latest(&self) -> usize {
        self.submitted
    }

    /// Waits for a submission, or for a later one that has taken over its event.
    pub(crate) fn wait(&self, submission: usize) -> Result<()> {
        self.context.enter()?;
        // SAFETY: the event is alive.
        unsafe { driver!(cuEventSynchronize(self.events[submission % EVENTS])) }
    }

    /// Tokens and pages are in the batch, so a decoding step repeats the last one's launches until a grid grows.
    fn pass(&mut self, launches: Vec<Launch>) -> Result<()> {
        if launches.len() < GRAPHS.1 {
            return self.launch(&launches);
        }
        let known = self.passes.iter().position(|(known, _)| *known == launches);
        let graph = match known.and_then(|at| self.passes.remove(at)) {
            Some((_, Some(graph))) => Some(graph),
            Some((_, None)) => Some(self.capture(&launches)?),
            None => None,
        };
        // SAFETY: a graph is alive while it is listed. One that is destroyed in flight is freed when it has run.
        unsafe {
            let launched =
                graph.map_or_else(|| self.launch(&launches), |graph| driver!(cuGraphLaunch(graph, self.stream)));
            self.passes.push_back((launches, graph));
            if self.passes.len() > GRAPHS.0
                && let Some((_, Some(oldest))) = self.passes.pop_front()
            {
                driver!(cuGraphExecDestroy(oldest))?;
            }
            launched
        }
    }

    fn capture(&self, launches: &[Launch]) -> Result<sys::CUgraphExec> {
        let (mode, mut graph) = (sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, null_mut());
        // SAFETY: the capture is ended whatever happens, and its graph is not used after it is destroyed.
        unsafe {
            driver!(cuStreamBeginCapture_v2(self.stream, mode))?;
            let launched = self.launch(launches);
            driver!(cuStreamEndCapture(self.stream, &raw mut graph))?;
            let ready = launched.and_then(|()| driver!(cuGraphInstantiateWithFlags(graph, 0) -> value));
            _ = driver!(cuGraphDestroy(graph));
            ready
        }
    }

    fn launch(&self, launches: &[Launch]) -> Result<()> {
        let mut places = Vec::<*mut c_void>::new();
        for &(dispatch, [x, y, z]) in launches {
            let Call { function, threads, ref arguments } = self.calls[dispatch];
            places.clear();
            places.extend(arguments.iter().map(|argument| std::ptr::from_ref(argument).cast_mut().cast::<c_void>()));
            let (places, stream) = (places.as_mut_ptr(), self.stream);
            // SAFETY: there is one argument for each parameter. The kernels' indices come from a checked plan, and
            // from steps whose tokens and pages the engine has checked.
            unsafe { driver!(cuLaunchKernel(function, x, y, z, threads, 1, 1, 0, stream, places, null_mut()))? };
        }
        Ok(())
    }

    /// The seconds that each dispatch takes, if the driver can tell. Nothing may be in flight.
    pub(crate) fn time(&self, layout: &Layout, dispatches: &[usize], extent: &Extent) -> Result<Option<Vec<f64>>> {
        if !self.can_time {
            return Ok(None);
        }
        self.context.enter()?;
        let mut seconds = Vec::new();
        for group in dispatches.chunks(EVENTS - 1) {
            // SAFETY: the events and the stream are alive.
            unsafe {
                driver!(cuEventRecord(self.events[0], self.stream))?;
                for (&dispatch, &end) in group.iter().zip(&self.events[1..]) {
                    self.launch(&launches(layout, &[dispatch], extent))?;
                    driver!(cuEventRecord(end, self.stream))?;
                }
                driver!(cuStreamSynchronize(self.stream))?;
                for pair in self.events.windows(2).take(group.len()) {
                    seconds.push(f64::from(driver!(cuEventElapsedTime_v2(pair[0], pair[1]) -> value)?) / 1e3);
                }
            }
        }
        Ok(Some(seconds))
    }

    /// The driver does not tell how it rounds them.
    pub(crate) fn allocations(&self) -> Allocations {
        let bytes = self.buffers.iter().map(|buffer| buffer.size).sum();
        Allocations { buffers: self.buffers.len(), bytes, reserved: bytes }
    }
}

/// CUDA refuses an empty grid, which WebGPU skips.
fn launches(layout: &Layout, dispatches: &[usize], extent: &Extent) -> Vec<Launch> {
    let grid = |index: usize| layout.dispatches[index].grid.map(|axis| axis.workgroups(extent) as u32);
    dispatches.iter().map(|&index| (index, grid(index))).filter(|(_, grid)| !grid.contains(&0)).collect()
}

impl Drop for Queue {
    fn drop(&mut self) {
        // After an error these calls fail too, and the context takes everything with it.
        _ = self.context.enter();
        // SAFETY: the stream has stopped before anything is freed, and nothing is used again.
        unsafe {
            _ = driver!(cuStreamSynchronize(self.stream));
            self.passes.iter().filter_map(|pass| pass.1).for_each(|graph| _ = driver!(cuGraphExecDestroy(graph)));
            self.modules.iter().for_each(|&module| _ = driver!(cuModuleUnload(module)));
            self.events.iter().for_each(|&event| _ = driver!(cuEventDestroy_v2(event)));
            for &Buffer { address, is_pinned, .. } in &self.buffers {
                _ = if is_pinned {
                    driver!(cuMemFreeHost(std::ptr::with_exposed_provenance_mut(address as usize)))
                } else {
                    driver!(cuMemFree_v2(address))
                };
            }
            _ = driver!(cuStreamDestroy_v2(self.stream));
        }
    }
}
