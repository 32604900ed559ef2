//! All of the simulation's state, behind one lock.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};

use cudalane_sys::driver::*;

use crate::clock::{Clock, Point};
use crate::kernels::{Kernel, Library};
use crate::memory::{Block, Mapping, Pool};
use crate::nccl::Communicator;
use crate::schedule::{Stream, Work};

pub type Outcome<T = ()> = Result<T, CUresult>;

pub const MEMORY: usize = 256 << 20;
/// Handles count up from here. Those below are contexts and default streams.
pub const FIRST_HANDLE: usize = 0x1000;
pub const FIRST_CONTEXT: usize = 0x100;

thread_local! {
    /// The GPU whose context is current.
    pub static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
    pub static CAPTURE_MODE: Cell<CUstreamCaptureMode> = const { Cell::new(CU_STREAM_CAPTURE_MODE_GLOBAL) };
    pub static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

pub fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).ok().and_then(|value| value.parse().ok()).unwrap_or(default)
}

#[derive(Default)]
pub struct Gpu {
    /// How often it was reset, and whether its context has yet to be retained again.
    pub resets: u64,
    pub is_reset: bool,
    pub default_pool: Option<usize>,
    pub fault: Option<CUresult>,
    /// The GPUs that can reach this one's unpooled memory.
    pub peers: Vec<usize>,
}

pub struct Event {
    pub gpu: usize,
    pub timing: bool,
    pub recorded: Option<(Point, Clock)>,
}

#[derive(Default)]
pub struct World {
    pub version: usize,
    pub queue_limit: usize,
    pub gpus: Vec<Gpu>,
    pub streams: BTreeMap<usize, Stream>,
    pub events: HashMap<usize, Event>,
    pub blocks: BTreeMap<u64, Block>,
    /// Reserved addresses, with their sizes.
    pub windows: BTreeMap<u64, usize>,
    pub mappings: BTreeMap<u64, Mapping>,
    pub pools: HashMap<usize, Pool>,
    pub libraries: HashMap<usize, Library>,
    pub kernels: HashMap<usize, Kernel>,
    /// Graphs, and executable ones.
    pub graphs: HashMap<usize, Vec<Work>>,
    /// Each cuBLAS handle's stream.
    pub blas: HashMap<usize, usize>,
    pub communicators: HashMap<usize, Communicator>,
    /// All that the host has seen finish.
    pub host: Clock,
    pub handles: usize,
    pub random: fastrand::Rng,
    pub violations: Vec<String>,
    pub trace: Vec<String>,
    pub calls: HashMap<&'static str, u64>,
    pub fail_in: u64,
    /// The one function whose calls count towards the failure, unless it is empty.
    pub fail_only: String,
    pub failed: &'static str,
    pub skip_wait_in: u64,
}

static WORLD: LazyLock<Mutex<World>> = LazyLock::new(|| {
    let gpus = (0..setting("SIM_GPUS", 2)).map(|_| Gpu::default()).collect();
    let (version, random) = (setting("SIM_VERSION", 13000), fastrand::Rng::with_seed(0));
    let queue_limit = setting("SIM_QUEUE", usize::MAX);
    Mutex::new(World { version, queue_limit, gpus, random, ..World::default() })
});
/// Signalled when a host function returns, and after each of NCCL's calls.
pub static PROGRESS: Condvar = Condvar::new();

/// The world's lock, which can be given up for a while.
pub struct Locked(Option<MutexGuard<'static, World>>);

impl Locked {
    pub fn await_progress(&mut self) {
        let wait = |guard| PROGRESS.wait(guard).unwrap_or_else(PoisonError::into_inner);
        self.0 = self.0.take().map(wait);
    }
}

impl Deref for Locked {
    type Target = World;

    fn deref(&self) -> &World {
        self.0.as_ref().expect("the lock is only given up inside a wait")
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut World {
        self.0.as_mut().expect("the lock is only given up inside a wait")
    }
}

/// Runs one call from the program, unless it is the one chosen to fail.
pub fn enter(function: &'static str, body: impl FnOnce(&mut Locked) -> Outcome) -> CUresult {
    let mut world = World::lock();
    *world.calls.entry(function).or_default() += 1;
    if IN_HOST_FUNCTION.get() {
        world.violation(format!("{function} was called inside a host function"));
        return CUDA_ERROR_NOT_PERMITTED;
    }
    // Failing to describe a failure would only hide it.
    let counts = ["", function].contains(&&*world.fail_only) && !function.starts_with("cuGetError");
    if counts && counts_down(&mut world.fail_in) {
        world.failed = function;
        return CUDA_ERROR_UNKNOWN;
    }
    body(&mut world).err().unwrap_or(CUDA_SUCCESS)
}

/// Whether a countdown ends now. One of 0 is not running.
pub fn counts_down(countdown: &mut u64) -> bool {
    let ends = *countdown == 1;
    *countdown = countdown.saturating_sub(1);
    ends
}

pub fn require(condition: bool, status: CUresult) -> Outcome {
    if condition { Ok(()) } else { Err(status) }
}

impl World {
    pub fn lock() -> Locked {
        Locked(Some(WORLD.lock().unwrap_or_else(PoisonError::into_inner)))
    }

    pub fn new_handle(&mut self) -> usize {
        self.handles += 1;
        FIRST_HANDLE + self.handles
    }

    pub fn violation(&mut self, text: String) {
        if setting("SIM_ABORT", 0) == 1 {
            eprintln!("sim-driver: {text}");
            std::process::abort();
        }
        self.violations.push(text);
    }

    /// Reports a handle that was never made or is already destroyed.
    pub fn stale(&mut self, kind: &str, handle: usize) -> CUresult {
        self.violation(format!("use after free: {kind} {handle:#x} does not exist"));
        CUDA_ERROR_INVALID_HANDLE
    }

    pub fn healthy(&self, gpu: usize) -> Outcome<usize> {
        self.gpus.get(gpu).ok_or(CUDA_ERROR_INVALID_DEVICE)?.fault.map_or(Ok(gpu), Err)
    }

    /// The current context's GPU.
    pub fn current(&self) -> Outcome<usize> {
        self.healthy(self.context(0)?)
    }

    /// The GPU of a context that has not been destroyed. Null is the current one.
    pub fn context(&self, handle: usize) -> Outcome<usize> {
        let gpu = handle.checked_sub(FIRST_CONTEXT).or(CURRENT.get());
        let gpu = gpu.ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
        require(!self.gpus[gpu].is_reset, CUDA_ERROR_CONTEXT_IS_DESTROYED).map(|()| gpu)
    }

    pub fn census(&self) -> String {
        let created = |(id, stream): &(&usize, &Stream)| **id >= FIRST_HANDLE && !stream.destroyed;
        let blocks = |on_host| {
            let live = self.blocks.values().filter(|block| !block.freed);
            live.filter(|block| block.is_on_host() == on_host).count()
        };
        let counts = [
            ("streams", self.streams.iter().filter(created).count()),
            ("events", self.events.len()),
            ("device_allocations", blocks(false)),
            ("host_allocations", blocks(true)),
            ("pools", self.pools.values().filter(|pool| !pool.destroyed).count()),
            ("windows", self.windows.len()),
            ("libraries", self.libraries.len()),
            ("graphs", self.graphs.len()),
            ("blas_handles", self.blas.len()),
            ("communicators", self.communicators.values().filter(|one| !one.freed).count()),
        ];
        counts.map(|(kind, count)| format!("{kind} {count}")).join("\n")
    }
}
