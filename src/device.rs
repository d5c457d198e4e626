//! The devices that a model can run on.

use crate::error::{Error, Result};
use crate::exec::{cpu, gpu};
use crate::profile::{Kind, Profile};

/// A GPU, several that work as one, or the CPU. Holding one takes none of its memory.
#[derive(Clone, Debug)]
pub struct Device {
    /// One for each of the profile's GPUs.
    pub(crate) adapters: Vec<gpu::Adapter>,
    profile: Profile,
    /// Why CUDA was passed over, if it was. It goes into the report of an engine.
    pub(crate) note: Option<String>,
}

/// How much of an app's own device an engine may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sharing {
    budget: u64,
    work: u64,
}

impl Sharing {
    /// So many bytes, with the driver's reserve; and 4 billion multiply-adds at a time.
    pub fn new(budget: u64) -> Self {
        Self { budget, work: 4_000_000_000 }
    }

    /// The multiply-adds after which the engine lets the app's work in. Reading a byte counts as 16. The batch is
    /// lowered so that no matrix takes more, and a frame waits for less than twice this.
    #[must_use]
    pub fn work(self, work: u64) -> Self {
        Self { work, ..self }
    }
}

impl Device {
    /// A discrete GPU, else an integrated one, else the CPU. Never a software adapter: the CPU executor is faster.
    pub async fn best() -> Result<Self> {
        let (cards, note) = Self::cards();
        Ok(Self { note, ..Self::ranked(cards).await.swap_remove(0) })
    }

    /// The best adapter that wgpu finds, even a software one.
    pub async fn gpu() -> Result<Self> {
        Self::ranked(Vec::new()).await.into_iter().find(|device| !device.adapters.is_empty()).ok_or_else(|| {
            Error::Device("no GPU was found\n  install a Vulkan driver for your GPU, or use --device cpu".into())
        })
    }

    /// The NVIDIA card with the most free memory, through CUDA. Where CUDA cannot be used this is [`Device::gpu`],
    /// and the engine's report says why.
    #[cfg(feature = "cuda")]
    pub async fn cuda() -> Result<Self> {
        let (cards, note) = Self::cards();
        match cards.into_iter().rev().max_by_key(|card| card.profile.memory) {
            Some(card) => Ok(card),
            None => match Self::gpu().await {
                Ok(device) => Ok(Self { note, ..device }),
                Err(error) => Err(Error::Device(format!("{}, and {error}", note.unwrap_or_default()))),
            },
        }
    }

    /// What CUDA finds, or else why it finds nothing.
    fn cards() -> (Vec<Self>, Option<String>) {
        #[cfg(feature = "cuda")]
        match crate::exec::cuda::Card::all() {
            Ok(cards) => {
                (cards.into_iter().map(|card| Self::of(gpu::Adapter::Cuda(card), host_memory())).collect(), None)
            }
            Err(cause) => (Vec::new(), Some(format!("CUDA is not used: {cause}"))),
        }
        #[cfg(not(feature = "cuda"))]
        (Vec::new(), None)
    }

    fn of(adapter: gpu::Adapter, host_memory: Option<u64>) -> Self {
        Self { profile: adapter.profile(host_memory), adapters: vec![adapter], note: None }
    }

    fn has_cuda(&self) -> bool {
        self.adapters.iter().any(|adapter| !matches!(adapter, gpu::Adapter::Wgpu(_)))
    }

    /// What stands in for one card on which CUDA has failed: that card through wgpu, or else the best other device.
    #[cfg(feature = "cuda")]
    pub(crate) async fn without_cuda(&self) -> Option<Self> {
        if !self.has_cuda() || self.adapters.len() > 1 {
            return None;
        }
        Self::ranked(Vec::new()).await.into_iter().min_by_key(|other| other.profile.name != self.profile.name)
    }

    /// A device that an app has opened, and goes on rendering with. Its handlers of errors and of loss stay its own.
    /// If it is lost, every request fails, and the app must load the model on its next device.
    ///
    /// # Errors
    /// If its limits are below WebGPU's defaults.
    pub fn from_wgpu(
        adapter: &wgpu::Adapter,
        device: &wgpu::Device,
        queue: &wgpu::Queue,
        sharing: Sharing,
    ) -> Result<Self> {
        let adapter = gpu::Adapter::Wgpu(gpu::WgpuAdapter::adopt(adapter, device, queue)?);
        let found = adapter.profile(host_memory());
        let memory = Some(sharing.budget.min(found.memory.unwrap_or(u64::MAX)));
        Ok(Self {
            profile: Profile { memory, max_work: Some(sharing.work), ..found },
            adapters: vec![adapter],
            note: None,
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
        Self { adapters: Vec::new(), profile, note: None }
    }

    /// Every device, the CPU included, best first: by kind, and within a kind CUDA first, then by free memory.
    pub async fn all() -> Vec<Self> {
        Self::ranked(Self::cards().0).await
    }

    /// These cards, wgpu's adapters and the CPU, best first.
    async fn ranked(cards: Vec<Self>) -> Vec<Self> {
        let cpu = Self::cpu();
        let host_memory = cpu.profile.host_memory;
        let adapters = gpu::WgpuAdapter::all().await.into_iter();
        let gpus = adapters.map(|adapter| Self::of(gpu::Adapter::Wgpu(adapter), host_memory));
        let mut devices: Vec<Self> = gpus.chain(cards).chain([cpu]).collect();
        // In whole GiB, so that one card seen through two APIs keeps wgpu's order.
        let free = |device: &Self| std::cmp::Reverse(device.profile.memory.unwrap_or(0) >> 30);
        devices.sort_by_key(|device| (device.profile.kind, !device.has_cuda(), free(device)));
        devices
    }

    /// Several GPUs as one device. A model's layers go to them in this order, in proportion to their memory.
    /// One that is given more than once has its memory divided evenly.
    #[cfg(not(target_family = "wasm"))]
    pub fn join(gpus: impl IntoIterator<Item = Self>) -> Result<Self> {
        let (mut adapters, mut profiles) = (Vec::new(), Vec::new());
        for Self { adapters: own, mut profile, .. } in gpus {
            if own.is_empty() {
                return Err(Error::Invalid(
                    "the CPU cannot be joined with GPUs\n  leave it out: it takes whatever they have no room for"
                        .into(),
                ));
            }
            let peers = std::mem::take(&mut profile.peers);
            adapters.extend(own);
            profiles.extend([profile].into_iter().chain(peers));
        }
        for (profile, adapter) in profiles.iter_mut().zip(&adapters) {
            let times = adapters.iter().filter(|&other| other == adapter).count();
            profile.memory = profile.memory.map(|bytes| bytes / times as u64);
        }
        let mut profiles = profiles.into_iter();
        let first =
            profiles.next().ok_or_else(|| Error::Invalid("there is no GPU to join\n  give at least one".into()))?;
        Ok(Self { adapters, profile: Profile { peers: profiles.collect(), ..first }, note: None })
    }

    /// The device's limits, and its free memory when it was found.
    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    /// The API and driver behind the device.
    pub fn driver(&self) -> String {
        self.adapters.first().map_or_else(|| format!("{} threads", cpu::default_threads()), gpu::Adapter::driver)
    }

    /// Measures the bytes a second that the device reads from its memory, the CPU with `threads` threads.
    /// This briefly takes up to 512 MiB. `None` where the device cannot be timed.
    pub async fn bandwidth(&self, threads: Option<usize>) -> Result<Option<f64>> {
        match self.adapters.first() {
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
