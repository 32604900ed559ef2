//! What the tests of every operation do with a case.

use std::fmt::Debug;

use cudalane::{Buffer, Result, Stream};
use cudalane_ops::probe::ViaF32;
use cudalane_ops::{Float, Kernels, bf16, f16};
use testkit::{Context, Outcome, Rng, anyhow, ensure, gaussian, relative_error};

use crate::common::Target;

/// The inputs of an operation, and last the gradient of its output.
pub type Arrays = Vec<Vec<f32>>;

/// The arrays on a device, with room for the output and for each input's gradient.
pub struct Buffers<T: Float> {
    pub arrays: Vec<Buffer<T>>,
    pub out: Buffer<T>,
    pub gradients: Vec<Buffer<T>>,
}

pub trait Case: Debug {
    /// The relative error allowed in f32. In 16 bits it is that of two roundings.
    const TOLERANCE: f64;
    /// The arrays beside those of the element type.
    type Tables;

    /// The lengths of the [`Arrays`].
    fn lengths(&self) -> Vec<usize>;

    /// Each input's gradient, with NaN wherever nothing is to be written.
    fn reference(&self, arrays: &Arrays) -> Vec<Vec<f64>>;

    fn tables<T: Float>(&self, stream: &Stream) -> Result<Self::Tables>;

    /// Queues both passes.
    fn run<T: Float>(
        &self,
        on: (&Stream, Kernels),
        tables: &Self::Tables,
        buffers: &mut Buffers<T>,
    ) -> Result<()>;

    fn arrays(&self) -> Arrays {
        let mut rng = Rng::with_seed(self.lengths().iter().sum::<usize>() as u64);
        self.lengths().into_iter().map(|len| gaussian(&mut rng, len)).collect()
    }
}

impl<T: Float> Buffers<T> {
    /// What is to be written starts as NaN.
    pub fn new(stream: &Stream, arrays: &Arrays) -> Result<Self> {
        let upload =
            |array: &Vec<f32>| stream.upload(&Vec::from_iter(array.iter().map(|&x| T::narrow(x))));
        let blanks = arrays.iter().map(|array| upload(&vec![f32::NAN; array.len()]));
        let mut gradients = blanks.collect::<Result<Vec<_>>>()?;
        let out = gradients.pop().expect("the output has a gradient");
        Ok(Self { arrays: arrays.iter().map(upload).collect::<Result<_>>()?, out, gradients })
    }

    /// The gradients, and last the output.
    fn results(&self, stream: &Stream) -> Result<Arrays> {
        let widened =
            |buffer| Ok(stream.download::<T>(buffer)?.into_iter().map(T::widen).collect());
        self.gradients.iter().chain([&self.out]).map(widened).collect()
    }
}

/// The gradients, and last the output.
pub fn results<T: Float>(case: &impl Case, target: &Target, arrays: &Arrays) -> Result<Arrays> {
    let Target { stream, kernels } = target;
    let mut buffers = Buffers::<T>::new(stream, arrays)?;
    case.run((stream, *kernels), &case.tables::<T>(stream)?, &mut buffers)?;
    buffers.results(stream)
}

pub fn queue_in_every_type(case: &impl Case, target: &Target) -> Outcome {
    results::<f32>(case, target, &case.arrays())?;
    results::<bf16>(case, target, &case.arrays())?;
    Ok(results::<f16>(case, target, &case.arrays()).map(drop)?)
}

pub fn compare(found: &Arrays, expected: Vec<Vec<f64>>, tolerance: f64) -> Outcome {
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        let pairs = || found.iter().copied().zip(expected.iter().copied());
        let is_kept = pairs().all(|(found, expected)| found.is_nan() || !expected.is_nan());
        ensure!(is_kept, "a gap of gradient {index} was written");
        let (found, expected): (Vec<_>, Vec<_>) = pairs().filter(|pair| !pair.1.is_nan()).unzip();
        let error = relative_error(&found, &expected);
        ensure!(error <= tolerance, "gradient {index} has the error {error:.2e}");
    }
    Ok(())
}

fn check_as<T: Float>(
    case: &impl Case,
    target: &Target,
    arrays: &Arrays,
    tolerance: f64,
) -> Outcome {
    let rounded = |array: &Vec<f32>| array.iter().map(|&x| T::narrow(x).widen()).collect();
    let arrays = arrays.iter().map(rounded).collect();
    compare(&results::<T>(case, target, &arrays)?, case.reference(&arrays), tolerance)
}

/// A graph has to give the bits that the calls do.
pub fn replays_in_a_graph<T: Float>(case: &impl Case, target: &Target) -> Outcome {
    let (arrays, stream) = (case.arrays(), &target.stream);
    let found = results::<T>(case, target, &arrays)?;
    let (tables, mut buffers) = (case.tables::<T>(stream)?, Buffers::<T>::new(stream, &arrays)?);
    let work = |stream: &Stream| case.run((stream, target.kernels), &tables, &mut buffers);
    stream.replay(&stream.device().capture(work)?)?;
    let bits = |arrays: Arrays| Vec::from_iter(arrays.concat().into_iter().map(f32::to_bits));
    ensure!(bits(found) == bits(buffers.results(stream)?), "the bits did not repeat in {case:?}");
    Ok(())
}

pub fn check_f32<C: Case>(case: &C, target: &Target, arrays: &Arrays) -> Outcome {
    check_as::<f32>(case, target, arrays, C::TOLERANCE).with_context(|| format!("in f32, {case:?}"))
}

/// In every type.
pub fn check(case: &impl Case, target: &Target) -> Outcome {
    let arrays = case.arrays();
    check_f32(case, target, &arrays)?;
    check_as::<bf16>(case, target, &arrays, 4e-3).with_context(|| format!("in bf16, {case:?}"))?;
    check_as::<f16>(case, target, &arrays, 5e-4).with_context(|| format!("in f16, {case:?}"))
}

/// Holds each gradient to the slope of the device's own forward pass, in a seeded direction.
pub fn finite_differences(case: &impl Case, target: &Target) -> Outcome {
    const STEP: f32 = 1.0 / 256.0;
    let (arrays, mut rng) = (case.arrays(), Rng::with_seed(5));
    let dot = |a: &[f32], b: &[f32]| {
        let terms = a.iter().zip(b).filter(|(a, _)| !a.is_nan());
        terms.map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>()
    };
    let (found, last) = (results::<f32>(case, target, &arrays)?, arrays.len() - 1);
    for (index, gradient) in found[..last].iter().enumerate() {
        let direction = gaussian(&mut rng, gradient.len());
        let loss = |step: f32| -> anyhow::Result<f64> {
            let mut moved = arrays.clone();
            moved[index].iter_mut().zip(&direction).for_each(|(x, along)| *x += step * along);
            Ok(dot(&results::<f32>(case, target, &moved)?[last], &arrays[last]))
        };
        let slope = (loss(STEP)? - loss(-STEP)?) / f64::from(2.0 * STEP);
        let (own, size) = (dot(gradient, &direction), dot(gradient, gradient).sqrt());
        ensure!(
            size > 0.0 && (own - slope).abs() < 2e-3 * size,
            "gradient {index} gives {own} where the slope is {slope}, in {case:?}"
        );
    }
    Ok(())
}
