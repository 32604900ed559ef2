//! Work that runs on every device, and ways to hold it up and to watch it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::mpsc;

use cudalane::{Device, DeviceKind, Grid, Kernel, Module, Result, Stream, View, ViewMut};

/// Long enough for the host to queue what should, but might not, wait for it.
pub const SLOW: u32 = 20_000;

pub fn module(device: &Device) -> Result<Module> {
    device.load_ptx(include_str!("kernels.ptx"))
}

pub fn ramp(len: usize) -> Vec<u32> {
    (0..len as u32).map(|i| i.wrapping_mul(0x9E37_79B9) | 1).collect()
}

/// What `mix` does.
pub fn mix(from: &[u32], to: &mut [u32]) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to = to.wrapping_mul(3).wrapping_add(*from));
}

/// The `mix` kernel, or its CPU body.
#[derive(Clone)]
pub struct Mixer(Option<Kernel>);

impl Mixer {
    pub fn new(device: &Device) -> Result<Self> {
        let has_kernels = device.kind() != DeviceKind::Cpu;
        Ok(Self(has_kernels.then(|| module(device)?.kernel("mix")).transpose()?))
    }

    /// Queues `to = 3 * to + from`, which on a GPU starts `delay` µs late.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        from: impl Into<View<'a, u32>>,
        to: impl Into<ViewMut<'a, u32>>,
        delay: u32,
    ) -> Result<()> {
        let (from, to) = (from.into(), to.into());
        let len = from.len().min(to.len());
        match &self.0 {
            // SAFETY: the kernel reads `from` and writes `to`, within the length passed.
            Some(kernel) => unsafe {
                stream.launch(kernel, Grid::new(len.min(8), 256), (from, to, len, delay))
            },
            None => stream.compute("mix", (from, to), |(from, to)| {
                mix(from, to);
                Ok(())
            }),
        }
    }

    /// Keeps a GPU's `stream` busy for a while.
    pub fn stall(&self, stream: &Stream) -> Result<()> {
        self.run(stream, &stream.zeros(1)?, &mut stream.zeros(1)?, SLOW)
    }
}

/// Stops a GPU's stream until the result is dropped. If that takes 10 s, the next wait is an error.
pub fn block(stream: &Stream) -> Result<mpsc::Sender<()>> {
    let (release, wait) = mpsc::channel();
    stream.callback(move || {
        let released = wait.recv_timeout(std::time::Duration::from_secs(10));
        assert_eq!(
            released,
            Err(mpsc::RecvTimeoutError::Disconnected),
            "the host waited for this stream"
        );
    })?;
    Ok(release)
}

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

/// How many times this thread has asked Rust's allocator for memory.
pub fn heap_allocations() -> usize {
    ALLOCATIONS.get()
}

pub struct CountingAllocator;

// SAFETY: it only counts, and then leaves everything to the system's allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the contract is the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}
