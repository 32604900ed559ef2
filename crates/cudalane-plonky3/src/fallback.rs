//! What `Dft` and `Mmcs` do about errors, which Plonky3's traits cannot return.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudalane::{Device, DeviceKind, Error, ErrorKind, Result, Stream};

/// Runs work on a device, and again on the CPU if that fails. Clones share their record of failures.
#[derive(Clone, Debug)]
pub(crate) struct Fallback {
    stream: Stream,
    cpu: Stream,
    first_failure: Arc<Mutex<Option<Error>>>,
}

impl Fallback {
    pub fn new(stream: &Stream) -> Result<Self> {
        if stream.device().kind() == DeviceKind::DryRun {
            let message = "Plonky3's traits return data, and a dry run has none";
            return Err(Error::new(ErrorKind::Unsupported, "plonky3", message));
        }
        let (stream, cpu) = (stream.clone(), Device::cpu().stream()?);
        Ok(Self { stream, cpu, first_failure: Arc::default() })
    }

    /// On [`Device::auto`], or on the CPU if even that fails.
    pub fn auto() -> Self {
        let on = |device: Device| Self::new(&device.stream()?);
        Device::auto().and_then(on).unwrap_or_else(|error| {
            let fallback = or_panic(on(Device::cpu()));
            fallback.record(error);
            fallback
        })
    }

    pub fn device(&self) -> &Device {
        self.stream.device()
    }

    /// The stream for memory that `run` left on `device`.
    pub fn stream_of(&self, device: &Device) -> &Stream {
        if device == self.device() { &self.stream } else { &self.cpu }
    }

    pub fn run<T>(&self, work: impl Fn(&Stream) -> Result<T>) -> T {
        self.recover(work(&self.stream), work)
    }

    /// The device's result, or else that of `on_cpu`.
    ///
    /// # Panics
    /// If the CPU fails too. Then the input is one that Plonky3 panics on, or the host is out of
    /// memory or threads.
    pub fn recover<T>(&self, result: Result<T>, on_cpu: impl FnOnce(&Stream) -> Result<T>) -> T {
        result.unwrap_or_else(|error| {
            let result = or_panic(on_cpu(&self.cpu));
            self.record(error);
            result
        })
    }

    fn record(&self, error: Error) {
        tracing::warn!(%error, "the device failed, so cudalane used the CPU");
        lock(&self.first_failure).get_or_insert(error);
    }

    pub fn take_failure(&self) -> Option<Error> {
        lock(&self.first_failure).take()
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn or_panic<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|error| panic!("{error}"))
}
