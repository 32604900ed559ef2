//! The host's half of a large transfer: threads that copy pieces to and from the staging chunks.

use std::sync::{Arc, LazyLock, Mutex, RwLock};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::Result;
use crate::backend::host;
use crate::sync::{Finally, lock, unpoison};

/// A thread has to move this much to repay waking it.
const BYTES_PER_THREAD: usize = 512 << 10;
const MOST_THREADS: usize = 16;

/// Starting a thread costs as much as copying a megabyte, so these are kept. They are not rayon's
/// global ones, because lanes block on the device. Without them, the caller does all the work.
static HELPERS: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let builder = ThreadPoolBuilder::new().thread_name(|_| "cudalane-copy".into());
    builder.num_threads(host::threads().min(MOST_THREADS) - 1).build().ok()
});

/// Runs `lane` on as many threads as `bytes` repays. Each takes numbered pieces until none is left.
pub(super) fn in_lanes<P>(
    bytes: usize,
    pieces: impl Iterator<Item = P> + Send,
    lane: impl Fn(&dyn Fn() -> Option<(usize, P)>) -> Result<()> + Sync,
) -> Result<()> {
    let pieces = Mutex::new(pieces.enumerate());
    let run = || lane(&|| lock(&pieces).next());
    let threads = (bytes / BYTES_PER_THREAD).min(MOST_THREADS).min(host::threads());
    let Some(helpers) = (threads > 1).then(|| HELPERS.as_ref()).flatten() else { return run() };
    let failure = Mutex::new(Ok(()));
    let help = || {
        if let Err(error) = run() {
            *lock(&failure) = Err(error);
        }
    };
    with_help(helpers, threads - 1, &help, run).and(lock(&failure).clone())
}

/// Runs `own`, and meanwhile `help` on up to `count` helpers.
///
/// A scope would also wait for helpers that have not started. They may be held up by another
/// stream's transfer, so here they find the offer withdrawn.
fn with_help<R>(
    helpers: &ThreadPool,
    count: usize,
    help: &(dyn Fn() + Sync),
    own: impl FnOnce() -> R,
) -> R {
    // SAFETY: a helper uses `help` only under the read lock, and it is withdrawn under the write
    // lock before this call returns or unwinds.
    let help: &'static (dyn Fn() + Sync) = unsafe { std::mem::transmute(help) };
    let offer = Arc::new(RwLock::new(Some(help)));
    let _withdraw = Finally(|| *unpoison(offer.write()) = None);
    for _ in 0..count {
        let offer = offer.clone();
        helpers.spawn(move || unpoison(offer.read()).iter().for_each(|help| help()));
    }
    own()
}

/// Copies to memory that only the device will read, so it bypasses the caches where it can.
///
/// # Safety
/// `to` is aligned to 16 bytes, and has room for `from`.
pub(super) unsafe fn copy_for_device(from: &[u8], to: *mut u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: by the caller's promise. The fence orders the stores before any later use.
    let (from, to) = unsafe {
        use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
        let (vectors, rest) = from.as_chunks::<16>();
        for (index, vector) in vectors.iter().enumerate() {
            _mm_stream_si128(
                to.cast::<__m128i>().add(index),
                _mm_loadu_si128(vector.as_ptr().cast()),
            );
        }
        _mm_sfence();
        (rest, to.add(from.len() - rest.len()))
    };
    // SAFETY: by the caller's promise.
    unsafe { to.copy_from_nonoverlapping(from.as_ptr(), from.len()) };
}
