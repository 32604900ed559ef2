//! One part of a transform, and its way to the device and back.

use cudalane::{Buffer, Result, Stream};
use cudalane_ops::ntt::Ntt;

use super::{Configuration, Element};
use crate::execution::{download, on_device, upload};

pub struct Part<'a> {
    configuration: &'a Configuration,
    pub stream: Stream,
    /// Where the values are, until a step has put them in `target`.
    source: Option<Buffer<Element>>,
    target: Buffer<Element>,
    to_host: bool,
}

impl<'a> Part<'a> {
    /// Queues the upload, if the inputs are on the host.
    ///
    /// # Safety
    /// The handles are live, and both pointers hold `len` values until the work has run.
    pub unsafe fn open(
        configuration: &'a Configuration,
        stream: Stream,
        len: usize,
    ) -> Result<Self> {
        let Configuration { inputs, outputs, can_overwrite_inputs, .. } = *configuration;
        // SAFETY: by the caller's promise.
        let (input, output) =
            unsafe { (on_device(&stream, inputs, len)?, on_device(&stream, outputs, len)?) };
        let (from_host, to_host) = (input.is_none(), output.is_none());
        let in_place = from_host || inputs == outputs || (to_host && can_overwrite_inputs);
        let (source, target) = if in_place { (None, output.or(input)) } else { (input, output) };
        // SAFETY: the upload or the first step writes all of it.
        let mut target = target.map_or_else(|| unsafe { stream.uninit(len) }, Ok)?;
        if from_host {
            // SAFETY: by the caller's promise.
            unsafe {
                upload(&stream, inputs, &mut target)?;
                configuration.uploaded.give(&stream)?;
            }
        }
        Ok(Self { configuration, stream, source, target, to_host })
    }

    /// The values, where a step may replace them.
    pub fn values(&mut self) -> Result<&Buffer<Element>> {
        if let Some(source) = self.source.take() {
            self.stream.copy(&source, &mut self.target)?;
        }
        Ok(&self.target)
    }

    pub fn transform(&mut self, plan: &Ntt<Element>) -> Result<()> {
        let (stream, target) = (&self.stream, &mut self.target);
        match (&self.source.take(), self.configuration.inverse) {
            (Some(source), false) => plan.forward(stream, source, target),
            (Some(source), true) => plan.inverse(stream, source, target),
            (None, false) => plan.forward_in_place(stream, target),
            (None, true) => plan.inverse_in_place(stream, target),
        }
    }

    /// Queues the download, if the outputs are on the host.
    ///
    /// # Safety
    /// As for [`open`](Self::open).
    pub unsafe fn finish(self) -> Result<()> {
        if !self.to_host {
            return Ok(());
        }
        // SAFETY: by the caller's promise.
        unsafe {
            download(&self.stream, &self.target, self.configuration.outputs)?;
            self.configuration.downloaded.give(&self.stream)
        }
    }
}
