//! Failures of queued work that the driver knows nothing of, kept for the next wait to report.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Timeline;
use crate::sync::lock;
use crate::{Device, Error, Result};

struct Failure {
    device: Device,
    stream: u64,
    error: Error,
}

static FAILURES: Mutex<Vec<Failure>> = Mutex::new(Vec::new());
static ANY: AtomicBool = AtomicBool::new(false);

/// Keeps the first failure of each stream.
pub(crate) fn report(timeline: &Timeline, error: Error) {
    let mut failures = lock(&FAILURES);
    if failures.iter().all(|failure| failure.stream != timeline.id) {
        failures.push(Failure { device: timeline.device.clone(), stream: timeline.id, error });
    }
    ANY.store(true, Ordering::Release);
}

/// Returns, once, the failure of `stream`, or the first of all of `device`'s.
#[inline]
pub(crate) fn take(device: &Device, stream: Option<&Timeline>) -> Result<()> {
    if !ANY.load(Ordering::Acquire) {
        return Ok(());
    }
    let mut failures = lock(&FAILURES);
    let matches = |failure: &mut Failure| {
        failure.device == *device && stream.is_none_or(|stream| stream.id == failure.stream)
    };
    let first = failures.extract_if(.., matches).reduce(|first, _| first);
    ANY.store(!failures.is_empty(), Ordering::Release);
    first.map_or(Ok(()), |failure| Err(failure.error))
}
