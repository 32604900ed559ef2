//! Large inputs made from a short run of values, and checks of large results by samples.

use anyhow::Result;
use cudalane::{Buffer, Stream};
use cudalane_ops::Float;
use cudalane_ops::probe::ViaF32;

pub use crate::plans::cases::log_uniform;

/// An operand repeats this many Gaussian values. It is prime, so that no two rows are alike.
const PERIOD: usize = 2_000_003;

/// One period of an operand's values, on the host and on the device.
pub struct Values<T: Float = f32> {
    host: Vec<T>,
    device: Buffer<T>,
}

impl<T: Float> Values<T> {
    pub fn new(stream: &Stream, seed: u64) -> Result<Self> {
        let host: Vec<_> = super::data::gaussian(seed, PERIOD).into_iter().map(T::narrow).collect();
        Ok(Self { device: stream.upload(&host)?, host })
    }

    /// Element `index` of the operand.
    pub fn at(&self, index: usize) -> f64 {
        self.host[index % PERIOD].widen().into()
    }

    /// The operand's first `length` elements.
    pub fn repeated(&self, stream: &Stream, length: usize) -> Result<Buffer<T>> {
        let mut buffer = stream.zeros(length)?;
        for start in (0..length).step_by(PERIOD) {
            let count = PERIOD.min(length - start);
            stream.copy(self.device.slice(..count)?, buffer.slice_mut(start..start + count)?)?;
        }
        Ok(buffer)
    }
}

/// Stretches of a result in f64, each with its start.
pub struct Stretches(pub Vec<(usize, Vec<f64>)>);

impl Stretches {
    /// The relative L2 error of `result` over the stretches.
    pub fn error<T: Float>(&self, stream: &Stream, result: &Buffer<T>) -> Result<f64> {
        let (mut error, mut norm) = (0.0, 0.0);
        for (start, expected) in &self.0 {
            let actual = stream.download(result.slice(*start..start + expected.len())?)?;
            for (&actual, expected) in actual.iter().zip(expected) {
                error += (f64::from(actual.widen()) - expected).powi(2);
                norm += expected * expected;
            }
        }
        Ok((error / norm).sqrt())
    }
}
