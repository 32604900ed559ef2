//! Copies between buffers and pinned memory, which never make the host wait.

use bytemuck::Pod;

use super::{Place, host_pointer};
use crate::backend::{Backend, call};
use crate::error::ensure;
use crate::operand::Declare;
use crate::stream::Reach;
use crate::{Result, Stream, View, ViewMut};

pub(super) fn ensure_same_length(operation: &'static str, from: usize, to: usize) -> Result<()> {
    ensure!(
        from == to,
        InvalidInput,
        operation,
        "the source has {from} elements, and the destination has {to}"
    );
    Ok(())
}

impl Stream {
    /// Queues a copy between two ranges of one length.
    ///
    /// Each may be device memory or [`Pinned`](crate::Pinned) host memory. Either may be another
    /// GPU's, with or without peer access; the copy is ordered against that GPU's streams too.
    pub fn copy<'a, 'b, T: Pod>(
        &self,
        source: impl Into<View<'a, T>>,
        destination: impl Into<ViewMut<'b, T>>,
    ) -> Result<()> {
        let operands = (source.into(), destination.into());
        let (source, destination) = (operands.0, operands.1.whole());
        ensure_same_length("copy", source.len(), destination.len())?;
        let (from, to, bytes) = (source.copy_address(), destination.copy_address(), source.bytes());
        // SAFETY: both ranges are host memory of this size, and `submit` orders the step.
        let on_host = move || unsafe { host_pointer(from).copy_to(host_pointer(to), bytes) };

        self.submit("copy", Reach::Copy, &operands.accesses(), || {
            let context = match self.device().0 {
                _ if bytes == 0 => return Ok(()),
                Backend::Cuda(context) => context,
                Backend::Cpu { .. } => {
                    return self.on_host(move || {
                        on_host();
                        Ok(())
                    });
                }
                Backend::DryRun(_) => return Ok(()),
            };
            let stream = self.handle();
            let owners = (source.device().context(), destination.device().context());
            match (source.allocation.place, destination.allocation.place, owners) {
                // The driver would make the caller wait for the stream.
                (Place::Host { .. }, Place::Host { .. }, _) if self.queue.capture.is_none() => {
                    self.queue_callback(Box::new(on_host))
                }
                (Place::Device, Place::Device, (Some(giver), Some(taker)))
                    if giver.ordinal != taker.ordinal && self.queue.capture.is_none() =>
                {
                    let (giver, taker) = (giver.handle.0, taker.handle.0);
                    // SAFETY: both ranges are live and of this size, and `submit` orders the copy.
                    unsafe {
                        call!(context, cuMemcpyPeerAsync(to, taker, from, giver, bytes, stream))
                    }
                }
                // SAFETY: as above.
                _ => unsafe { call!(context, on stream, cuMemcpyAsync(to, from, bytes, stream)) },
            }
        })
    }
}
