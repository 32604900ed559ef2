//! Starts the worker threads, within any cap on the address space (`ulimit -v`).

use std::num::NonZero;

use rayon::ThreadPoolBuilder;

/// A cap allows one thread for each part of this size, which leaves most of it to the data.
const CAP_PER_THREAD: usize = 64 << 20;

pub fn start() {
    let mut pool = ThreadPoolBuilder::new();
    if let Some(cap) = address_space_cap() {
        // Otherwise glibc reserves 64 MiB for each thread, whatever the thread needs.
        // SAFETY: there is no other thread yet.
        #[cfg(target_env = "gnu")]
        unsafe {
            libc::mallopt(libc::M_ARENA_MAX, 1)
        };
        let asked = std::env::var("RAYON_NUM_THREADS").ok().and_then(|count| count.parse().ok());
        let wanted = asked.or(std::thread::available_parallelism().ok()).map_or(1, NonZero::get);
        pool = pool.num_threads((cap / CAP_PER_THREAD).clamp(1, wanted));
    }
    // If threads cannot be had, rayon would panic at its first use.
    if pool.build_global().is_err() {
        std::mem::forget(ThreadPoolBuilder::new().num_threads(1).use_current_thread().build());
    }
}

fn address_space_cap() -> Option<usize> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` is writable.
    unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur as usize)
}
