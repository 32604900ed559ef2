//! All that is kept for one GPU.

use std::cell::Cell;
use std::ops::Deref;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock, RwLock};

use cudalane_sys::driver::CUDA_ERROR_CONTEXT_IS_DESTROYED;

use super::{Backend, Device};
use crate::backend::{Primary, call, driver};
use crate::error::ensure;
use crate::memory::{PinnedCache, PoolCore, Pools, Staging};
use crate::order::{Deferred, EventCache, Registry};
use crate::stream::Watcher;
use crate::sync::{Finally, get_or_try, lock, unpoison};
use crate::{Result, Stream};

/// Releases queue frees of their own, so a wait that ran some is repeated, up to this often.
const MOST_ROUNDS: usize = 3;

static OPEN: Mutex<Vec<&Context>> = Mutex::new(Vec::new());

/// Never freed, so that handles need no reference count. A reset replaces it.
pub(crate) struct Context {
    primary: Primary,
    pub state: State,
}

/// All of it is made on first need.
#[derive(Default)]
pub(crate) struct State {
    pub pool: OnceLock<Arc<PoolCore>>,
    pub pools: Pools,
    pub default_stream: OnceLock<Stream>,
    service: OnceLock<Stream>,
    /// The number of captures in progress. Calls that would break one hold this for reading.
    pub captures: RwLock<usize>,
    /// The ordinals of the GPUs that can reach this one's unpooled memory.
    pub peers: Mutex<Vec<usize>>,
    pub timelines: Registry,
    pub events: EventCache,
    pub deferred: Deferred,
    pub pinned: PinnedCache,
    pub staging: Staging,
    pub watcher: Watcher,
}

impl Deref for Context {
    type Target = Primary;

    #[inline]
    fn deref(&self) -> &Primary {
        &self.primary
    }
}

impl Context {
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        let driver = driver::get("open device")?;
        let count = driver.count;
        ensure!(
            ordinal < count,
            InvalidInput,
            "open device",
            "there is no GPU {ordinal}: the driver has {count}, numbered from 0"
        );
        let mut open = lock(&OPEN);
        open.retain(|context| !context.was_reset());
        let known = open.iter().copied().find(|context| context.ordinal == ordinal);
        match known {
            Some(context) if !context.was_reset_by_others() => return Ok(context),
            Some(context) => context.mark_reset(),
            None => {}
        }
        let (primary, state) = (Primary::open(driver, ordinal)?, State::default());
        let context: &Self = Box::leak(Box::new(Self { primary, state }));
        known.inspect(|old| context.inherit_pool(old));
        open.push(context);
        Ok(context)
    }

    /// That of the GPU whose context is current on this thread, or of GPU 0 if none is.
    #[inline]
    pub fn current() -> Result<&'static Self> {
        thread_local!(static LAST: Cell<Option<&'static Context>> = const { Cell::new(None) });

        match LAST.get() {
            Some(last) if last.is_open() && last.is_current() => Ok(last),
            _ => Self::find_current().inspect(|&context| LAST.set(Some(context))),
        }
    }

    fn find_current() -> Result<&'static Self> {
        let driver = driver::get("current device")?;
        let (api, mut handle, mut ordinal) = (driver.api, null_mut(), 0);
        // SAFETY: `handle` is writable.
        driver::check(api, "cuCtxGetCurrent", unsafe { api.cuCtxGetCurrent()?(&mut handle) })?;
        if handle.is_null() {
            return Self::get(0);
        }
        // SAFETY: `ordinal` is writable.
        let status = unsafe { api.cuCtxGetDevice()?(&mut ordinal) };
        if status == CUDA_ERROR_CONTEXT_IS_DESTROYED {
            // Until it is opened again, only its handle says whose a context that was reset is.
            let known =
                lock(&OPEN).iter().find(|one| one.handle.0 == handle).map(|one| one.ordinal);
            for ordinal in known.into_iter().chain(0..driver.count) {
                let context = Self::get(ordinal)?;
                if context.handle.0 == handle {
                    return Ok(context);
                }
            }
        }
        driver::check(api, "cuCtxGetDevice", status)?;
        Self::get(ordinal as usize)
    }

    pub fn device(&'static self) -> Device {
        Device(Backend::Cuda(self))
    }

    /// A private stream that never waits for another, for allocations and frees that are no
    /// stream's own.
    pub fn service(&'static self) -> Result<&'static Stream> {
        get_or_try(&self.state.service, || self.device().stream())
    }

    /// Counts a capture until the result is dropped.
    pub fn count_capture(&self) -> impl Drop {
        *unpoison(self.state.captures.write()) += 1;
        Finally(|| *unpoison(self.state.captures.write()) -= 1)
    }

    pub fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both outputs are writable.
        unsafe { call!(self, cuMemGetInfo(&mut free, &mut total)) }.map(|()| free)
    }

    /// Waits for all of the device's work, and runs the releases that were waiting for it.
    pub fn settle(&self) -> Result<()> {
        for _ in 0..MOST_ROUNDS {
            let finished = self.synchronize();
            let released = self.release_all();
            finished?;
            if !released {
                break;
            }
        }
        Ok(())
    }

    pub fn release_caches(&self) -> Result<()> {
        self.state.pinned.clear();
        self.state.staging.clear();
        self.release_all();
        self.state.pool.get().map_or(Ok(()), |pool| pool.trim(0))
    }
}
