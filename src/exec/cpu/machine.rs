//! What this machine's processor and memory can do.

use std::hint::black_box;
use std::time::Instant;

use super::memory::Memory;
use super::pool::Pool;
use crate::error::Result;
use crate::simd::{Level, Simd, Words, with_simd};
use crate::step::mix;

/// The physical cores, or fewer where the process is limited to fewer.
pub(crate) fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    sysinfo::System::physical_core_count().map_or(allowed, |cores| cores.clamp(1, allowed))
}

/// The bytes a second that `threads` threads read from memory: the best of a few passes over 512 MiB.
pub(crate) fn bandwidth(threads: usize) -> Result<f64> {
    let (level, mut memory) = (Level::best(), Memory::new(512 << 20)?);
    let mut pool = Pool::new(threads, Memory::default())?;
    // Pages of zeros may be merged or compressed.
    pool.run_on(memory.view_mut::<u32>(), 1 << 18, |index, piece, _| {
        piece.iter_mut().zip((index as u32) << 18..).for_each(|(word, at)| *word = mix(at));
    });
    let pass = |_| {
        let start = Instant::now();
        pool.run_on(memory.view_mut(), 1 << 20, |_, piece, _| with_simd!(level, simd => read(simd, piece)));
        memory.bytes() as f64 / start.elapsed().as_secs_f64()
    };
    Ok((0..5).map(pass).fold(0.0, f64::max))
}

#[inline(always)]
fn read<S: Simd>(simd: S, bytes: &[u8]) {
    let mut all = Words::splat(simd, 0);
    for line in bytes.as_chunks::<64>().0 {
        simd.prefetch(line.as_ptr().wrapping_add(super::product::AHEAD));
        all = all | Words::load(simd, line);
    }
    black_box(all);
}
