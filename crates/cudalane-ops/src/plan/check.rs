//! Supports the tests that run every plan that a planner weighs, and not only its choice.
//!
//! They plan for a GPU of a few multiprocessors. Small shapes then reach every kernel and fill its
//! pipeline, so the tests are quick even under compute-sanitizer's racecheck.

use std::marker::PhantomData;

use cudalane::{Device, Result, Stream, ViewMut};
use testkit::{Outcome, anyhow, ensure, relative_error};

use super::{Kernels, Target};
use crate::Float;
use crate::float::{ElementType, ViaF32};

/// Both sides round, so this is the sum of their usual bounds.
fn tolerance(element: ElementType) -> f64 {
    match element {
        ElementType::F32 => 2e-6,
        ElementType::F16 => 6e-4,
        ElementType::Bf16 => 5e-3,
    }
}

/// A stream of GPU 0, and a target like it that has only so many `multiprocessors`.
pub(crate) fn gpu(multiprocessors: usize) -> Result<(Stream, Target)> {
    let device = Device::cuda(0)?;
    let target = Target::new("test", &device, ElementType::F32, Kernels::Auto)?;
    Ok((device.stream()?, Target { multiprocessors, ..target }))
}

/// The CPU body's result, which every plan has to match.
pub(crate) struct Expected<T = f32>(Vec<f64>, PhantomData<T>);

impl<T: Float> Expected<T> {
    pub fn new(
        len: usize,
        work: impl FnOnce(&Stream, ViewMut<T>) -> Result<()>,
    ) -> anyhow::Result<Self> {
        let values = output(&Device::cpu().stream()?, len, |stream, to| work(stream, to))?;
        Ok(Self(values.into_iter().map(f64::from).collect(), PhantomData))
    }

    pub fn check(&self, stream: &Stream, work: impl FnOnce(ViewMut<T>) -> Result<()>) -> Outcome {
        let error = relative_error(&output(stream, self.0.len(), |_, to| work(to))?, &self.0);
        ensure!(error <= tolerance(T::ELEMENT_TYPE), "the relative error is {error:e}");
        Ok(())
    }
}

fn output<T: Float>(
    stream: &Stream,
    len: usize,
    work: impl FnOnce(&Stream, ViewMut<T>) -> Result<()>,
) -> Result<Vec<f32>> {
    let mut output = stream.upload(&vec![T::narrow(f32::NAN); len])?;
    work(stream, output.view_mut())?;
    Ok(stream.download(&output)?.into_iter().map(T::widen).collect())
}
