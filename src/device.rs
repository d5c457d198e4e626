//! The devices that a model can run on.

use crate::error::{Error, Result};
use crate::exec::{cpu, gpu};
use crate::profile::{Kind, Profile};

/// A GPU, or the CPU. Holding one takes none of its memory.
#[derive(Clone, Debug)]
pub struct Device {
    pub(crate) adapter: Option<gpu::Adapter>,
    profile: Profile,
}

impl Device {
    /// A discrete GPU, else an integrated one, else the CPU. Never a software adapter: the CPU executor is faster.
    pub async fn best() -> Result<Self> {
        Ok(Self::all().await.into_iter().next().unwrap_or_else(Self::cpu))
    }

    /// The best adapter that wgpu finds, even a software one.
    pub async fn gpu() -> Result<Self> {
        Self::all().await.into_iter().find(|device| device.adapter.is_some()).ok_or_else(|| {
            Error::Device("no GPU was found\n  install a Vulkan driver for your GPU, or use --device cpu".into())
        })
    }

    /// The CPU executor, which needs no driver.
    pub fn cpu() -> Self {
        let (name, host_memory) = (format!("CPU ({})", cpu::simd_name()), host_memory());
        let unlimited = isize::MAX as u64;
        let profile = Profile {
            name,
            kind: Kind::Cpu,
            memory: host_memory,
            max_buffer: unlimited,
            max_binding: unlimited,
            host_memory,
            ..Profile::default()
        };
        Self { adapter: None, profile }
    }

    /// Every device, the CPU included, best first: by kind, and within a kind by free memory.
    pub async fn all() -> Vec<Self> {
        let cpu = Self::cpu();
        let host_memory = cpu.profile.host_memory;
        let adapters = gpu::Adapter::all().await.into_iter();
        let gpus = adapters.map(|adapter| Self { profile: adapter.profile(host_memory), adapter: Some(adapter) });
        let mut devices: Vec<Self> = gpus.chain([cpu]).collect();
        // In whole GiB, so that one card seen through two APIs keeps wgpu's order.
        let free = |device: &Self| std::cmp::Reverse(device.profile.memory.unwrap_or(0) >> 30);
        devices.sort_by_key(|device| (device.profile.kind, free(device)));
        devices
    }

    /// The device's limits, and its free memory when it was found.
    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    /// The API and driver behind the device.
    pub fn driver(&self) -> String {
        self.adapter.as_ref().map_or_else(|| format!("{} threads", cpu::default_threads()), gpu::Adapter::driver)
    }

    /// Measures the bytes a second that the device reads from its memory, the CPU with `threads` threads.
    /// This briefly takes up to 512 MiB. `None` where the device cannot be timed.
    pub async fn bandwidth(&self, threads: Option<usize>) -> Result<Option<f64>> {
        match &self.adapter {
            Some(adapter) => gpu::bandwidth(adapter, &self.profile).await,
            #[cfg(not(target_family = "wasm"))]
            None => cpu::bandwidth(threads.unwrap_or_else(cpu::default_threads)).map(Some),
            #[cfg(target_family = "wasm")]
            None => Ok(threads.and(None)),
        }
    }
}

/// Memory that this process can take without swapping, within its container's limit.
#[cfg(not(target_family = "wasm"))]
fn host_memory() -> Option<u64> {
    let mut system = sysinfo::System::new().ok()?;
    system.refresh_memory_specifics(sysinfo::MemoryRefreshKind::nothing().with_ram());
    // A container's usage counts file pages, which give way; only anonymous memory is really taken.
    let contained = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    Some(system.available_memory().min(contained.unwrap_or(u64::MAX))).filter(|&bytes| bytes > 0)
}

#[cfg(target_family = "wasm")]
fn host_memory() -> Option<u64> {
    None
}
