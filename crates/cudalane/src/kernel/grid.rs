//! The shape of a launch.

use crate::Result;
use crate::error::{ensure, error, out_of_line};

mod sealed {
    pub trait Sealed {
        /// Wide and signed, so that a wrong value survives to be named in the error.
        fn axes(self) -> [i64; 3];
    }
}

/// A size along x, or along x and y, or along all three: an integer, or a tuple or array of them.
pub trait Extent: sealed::Sealed {}

macro_rules! extents {
    ($($integer:ty),*) => {$(
        extents!($integer: $integer => |x| [x, 1, 1]);
        extents!($integer: ($integer, $integer) => |(x, y)| [x, y, 1]);
        extents!($integer: ($integer, $integer, $integer) => |(x, y, z)| [x, y, z]);
        extents!($integer: [$integer; 2] => |[x, y]| [x, y, 1]);
        extents!($integer: [$integer; 3] => |[x, y, z]| [x, y, z]);
    )*};
    ($integer:ty: $type:ty => |$pattern:pat_param| $axes:expr) => {
        impl Extent for $type {}

        impl sealed::Sealed for $type {
            #[inline]
            fn axes(self) -> [i64; 3] {
                let $pattern = self;
                $axes.map(|size: $integer| (size as i128).min(i64::MAX as i128) as i64)
            }
        }
    };
}
extents!(i32, u32, u64, usize);

/// A launch's blocks and threads, and its options. The launch checks it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    blocks: [i64; 3],
    threads: [i64; 3],
    cluster: Option<[i64; 3]>,
    pub(super) shared: usize,
    pub(super) cooperative: bool,
    pub(super) overlap: bool,
}

impl Grid {
    /// `blocks` of `threads` each. A launch of no blocks does nothing.
    #[inline]
    pub fn new(blocks: impl Extent, threads: impl Extent) -> Self {
        let (blocks, threads) = (blocks.axes(), threads.axes());
        Self { blocks, threads, cluster: None, shared: 0, cooperative: false, overlap: false }
    }

    /// Enough blocks of 256 threads to give each of `elements` a thread.
    #[inline]
    pub fn cover(elements: usize) -> Self {
        Self::new(elements.div_ceil(256), 256)
    }

    /// Gives each block `bytes` of dynamic shared memory. More than 48 KiB needs nothing special.
    #[must_use]
    pub fn shared_memory(mut self, bytes: usize) -> Self {
        self.shared = bytes;
        self
    }

    /// Groups the blocks into clusters of this size, which has to divide the grid. Needs sm_90.
    #[must_use]
    pub fn cluster(mut self, blocks: impl Extent) -> Self {
        self.cluster = Some(blocks.axes());
        self
    }

    /// Whether all blocks are resident at once, so that they can wait for each other.
    #[must_use]
    pub fn cooperative(mut self, cooperative: bool) -> Self {
        self.cooperative = cooperative;
        self
    }

    /// Whether the kernel may start before the stream's previous kernel ends, on sm_90 and later.
    ///
    /// The kernel then has to run `griddepcontrol.wait` before it touches its operands, and before
    /// it exits. The option is ignored for a kernel compiled for an older architecture.
    #[must_use]
    pub fn overlap_previous(mut self, overlap: bool) -> Self {
        self.overlap = overlap;
        self
    }

    #[inline]
    pub(super) fn check(&self, kernel: &str, max_threads: u32) -> Result<()> {
        within(kernel, "blocks", &self.blocks, 0, &[i32::MAX as i64, 65535, 65535])?;
        within(kernel, "threads", &self.threads, 1, &[1024, 1024, 64])?;
        let count: u32 = self.threads().iter().product();
        ensure!(
            count <= max_threads,
            InvalidInput,
            "launch",
            "`{kernel}` can have {max_threads} threads in a block, not {count}"
        );
        let (Some(cluster), blocks) = (&self.cluster, &self.blocks) else { return Ok(()) };
        within(kernel, "blocks in a cluster", cluster, 1, &[16; 3])?;
        ensure!(
            (0..3).all(|axis| blocks[axis] % cluster[axis] == 0),
            InvalidInput,
            "launch",
            "clusters of {cluster:?} do not divide `{kernel}`'s grid of {blocks:?}"
        );
        Ok(())
    }
}

/// The sizes of a grid that has been checked.
impl Grid {
    #[inline]
    pub(super) fn blocks(&self) -> [u32; 3] {
        self.blocks.map(|size| size as u32)
    }

    #[inline]
    pub(super) fn threads(&self) -> [u32; 3] {
        self.threads.map(|size| size as u32)
    }

    #[inline]
    pub(super) fn cluster_blocks(&self) -> Option<[u32; 3]> {
        self.cluster.map(|sizes| sizes.map(|size| size as u32))
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        let [x, y, z] = self.blocks;
        x == 0 || y == 0 || z == 0
    }
}

#[inline(always)]
fn within(kernel: &str, what: &str, sizes: &[i64; 3], least: i64, most: &[i64; 3]) -> Result<()> {
    if (0..3).all(|axis| (least..=most[axis]).contains(&sizes[axis])) {
        return Ok(());
    }
    Err(out_of_line(move || {
        let range = format_args!("each axis runs from {least} to {most:?}");
        error!(InvalidInput, "launch", "`{kernel}` cannot have {sizes:?} {what}: {range}")
    }))
}
