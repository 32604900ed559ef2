//! Negacyclic transforms over the limbs of a residue number system.

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use cudalane::{Device, DeviceKind, Result, Stream, View, ViewMut};
use rayon::prelude::*;

use super::cuda::RnsGpu;
use super::invalid;
use super::plan::{check_batch, check_device};
use super::ring::{Checked, Ring, Word};
use super::rns::Limb;
use super::task::Task;
use crate::dry_run;
use crate::field::{Pointwise, pointwise};

/// The fewest elements that a thread of the CPU takes.
const LEAST_WORK: usize = 1 << 12;

/// A plan for transforms and arithmetic in one [`Ring`], on one device.
///
/// A buffer holds the batch's polynomials one after another, and each holds its limbs one after
/// another. The forward transform takes a limb's n coefficients in natural order, and gives its
/// values in bit-reversed order: X\[i\] = Σ x\[j\]·ψ^((2·rev(i) + 1)·j). That turns a product modulo
/// Xⁿ + 1 into [`mul`](Self::mul). Inputs must be below their limb's modulus; otherwise that limb's
/// results are unspecified.
///
/// As with [`Ntt`](super::Ntt), clones and the `with_` methods share the plan's tables.
///
/// # Errors
/// Each operation fails if a buffer's length does not suit the batch, or the stream is on another
/// device. The operand `b` may also be a single polynomial, which then meets each of the batch's.
///
/// ```
/// use cudalane_ops::ntt::{Negacyclic, Ring};
///
/// let stream = cudalane::Device::auto()?.stream()?;
/// let plan = Negacyclic::new(&stream, &Ring::new(4, &[17u32, 41]))?;
/// // (1 + X³)², which is 1 − X² + 2X³.
/// let mut a = stream.upload(&[1, 0, 0, 1, 1, 0, 0, 1])?;
/// let mut square = stream.zeros(8)?;
/// plan.forward_in_place(&stream, &mut a)?;
/// plan.mul(&stream, &a, &a, &mut square)?;
/// plan.inverse_in_place(&stream, &mut square)?;
/// assert_eq!(stream.download(&square)?, [1, 0, 16, 2, 1, 0, 40, 2]);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing happens until a plan is run"]
#[doc(alias = "RNS", alias = "FHE", alias = "negative wrapped convolution")]
pub struct Negacyclic<E: Word>(Plan<E>);

impl<E: Word> Negacyclic<E> {
    /// Plans for one polynomial with all of the ring's limbs.
    ///
    /// This loads the kernels and uploads the tables, so call it outside a graph's capture.
    ///
    /// # Errors
    /// If the length is not a power of two up to 2^24, a modulus is not a prime or has no root of
    /// the order needed, or a chosen root has another order. The message names the limb.
    pub fn new(stream: &Stream, ring: &Ring<E>) -> Result<Self> {
        let Checked { log_len, log_residue, limbs } = ring.check().map_err(invalid)?;
        let roots = limbs.iter().map(|(modulus, root)| modulus.decode(*root)).collect();
        let limb = |(modulus, root)| Limb::new(modulus, root, log_len - log_residue);
        let limbs = limbs.into_iter().map(limb).collect::<Result<Arc<[_]>>>()?;
        Ok(Self(Plan {
            task: Task { log_len, log_residue, limbs: limbs.len(), ..Task::ONE },
            first_limb: 0,
            roots,
            device: stream.device().clone(),
            tables: match stream.device().kind() {
                DeviceKind::Cpu => Tables::Cpu(limbs),
                _ => Tables::Gpu(Arc::new(RnsGpu::new(stream, &limbs)?)),
            },
        }))
    }

    /// This plan for several polynomials at once.
    pub fn with_batch(&self, polynomials: usize) -> Self {
        Self(Plan { task: Task { batch: polynomials, ..self.0.task }, ..self.0.clone() })
    }

    /// This plan for polynomials that have only some of its limbs, as after a rescaling.
    ///
    /// # Errors
    /// If `limbs` is empty, or reaches past this plan's.
    #[doc(alias = "level")]
    pub fn with_limbs(&self, limbs: impl RangeBounds<usize>) -> Result<Self> {
        let count = self.0.task.limbs;
        let bounds = (limbs.start_bound().cloned(), limbs.end_bound().cloned());
        let (Some(first), Some([_, rest @ ..])) =
            ((0..count).find(|limb| limbs.contains(limb)), self.roots().get(bounds))
        else {
            return Err(invalid(format!("the range is empty, or past the plan's {count} limbs")));
        };
        let task = Task { limbs: 1 + rest.len(), ..self.0.task };
        Ok(Self(Plan { task, first_limb: self.0.first_limb + first, ..self.0.clone() }))
    }

    /// Each limb's root ψ, as a plain integer.
    pub fn roots(&self) -> &[E] {
        &self.0.roots[self.0.limbs()]
    }

    /// Transforms the coefficients in `input`.
    pub fn forward<'a, 'b>(
        &self,
        stream: &Stream,
        input: impl Into<View<'a, E>>,
        output: impl Into<ViewMut<'b, E>>,
    ) -> Result<()> {
        self.0.transform(stream, false, Some(input.into()), output.into())
    }

    /// [`forward`](Self::forward), replacing its input.
    pub fn forward_in_place<'a>(
        &self,
        stream: &Stream,
        data: impl Into<ViewMut<'a, E>>,
    ) -> Result<()> {
        self.0.transform(stream, false, None, data.into())
    }

    /// Finds the coefficients whose transform is `input`.
    pub fn inverse<'a, 'b>(
        &self,
        stream: &Stream,
        input: impl Into<View<'a, E>>,
        output: impl Into<ViewMut<'b, E>>,
    ) -> Result<()> {
        self.0.transform(stream, true, Some(input.into()), output.into())
    }

    /// [`inverse`](Self::inverse), replacing its input.
    pub fn inverse_in_place<'a>(
        &self,
        stream: &Stream,
        data: impl Into<ViewMut<'a, E>>,
    ) -> Result<()> {
        self.0.transform(stream, true, None, data.into())
    }

    pointwise!(E, Add, add, add_in_place, "`a` + `b`, for coefficients or for transforms.");
    pointwise!(E, Sub, sub, sub_in_place, "`a` − `b`, for coefficients or for transforms.");
    pointwise!(
        E,
        Mul,
        mul,
        mul_in_place,
        "The pointwise product of two plain transforms, which is the transform of the product."
    );
}

#[derive(Clone)]
enum Tables<E: Word> {
    Cpu(Arc<[Limb<E>]>),
    Gpu(Arc<RnsGpu<E>>),
}

/// In each method, no input means in place.
#[derive(Clone)]
struct Plan<E: Word> {
    task: Task,
    first_limb: usize,
    /// For all of the ring's limbs, as the tables are.
    roots: Arc<[E]>,
    device: Device,
    tables: Tables<E>,
}

impl<E: Word> Plan<E> {
    fn limbs(&self) -> Range<usize> {
        self.first_limb..self.first_limb + self.task.limbs
    }

    fn polynomial_len(&self) -> usize {
        self.task.limbs << self.task.log_len
    }

    /// Checks a call, and returns whether it has work to do or to plan.
    fn check(&self, stream: &Stream, input: Option<View<'_, E>>, outputs: usize) -> Result<bool> {
        check_device(&self.device, stream)?;
        let inputs = input.map_or(outputs, |input| input.len());
        check_batch("input", inputs, self.task.batch, self.polynomial_len())?;
        check_batch("output", outputs, self.task.batch, self.polynomial_len())?;
        Ok(outputs > 0 && !dry_run::is_hopeless::<E>(stream, outputs))
    }

    fn transform(
        &self,
        stream: &Stream,
        inverse: bool,
        input: Option<View<'_, E>>,
        output: ViewMut<'_, E>,
    ) -> Result<()> {
        if !self.check(stream, input, output.len())? {
            return Ok(());
        }
        let (task, range) = (Task { inverse, ..self.task }, self.limbs());
        match self.tables.clone() {
            Tables::Gpu(gpu) => gpu.transform(stream, task, range.start, input, output),
            Tables::Cpu(limbs) => stream.compute("ntt", (input, output), move |(input, output)| {
                for_each_limb(&task, &limbs[range.clone()], output, |limb, place, output| {
                    limb.transform(&task, input.map(|input| &input[place]), output);
                });
                Ok(())
            }),
        }
    }

    fn pointwise(
        &self,
        stream: &Stream,
        operation: Pointwise,
        a: Option<View<'_, E>>,
        b: View<'_, E>,
        output: ViewMut<'_, E>,
    ) -> Result<()> {
        let has_work = self.check(stream, a, output.len())?;
        if b.len() != self.polynomial_len() {
            check_batch("second operand", b.len(), self.task.batch, self.polynomial_len())?;
        }
        let (task, range) = (self.task, self.limbs());
        match self.tables.clone() {
            _ if !has_work => Ok(()),
            Tables::Gpu(gpu) => gpu.pointwise(stream, task, range.start, operation, (a, b, output)),
            Tables::Cpu(limbs) => stream.compute("ntt", (a, b, output), move |(a, b, output)| {
                for_each_limb(&task, &limbs[range.clone()], output, |limb, place, output| {
                    let b = &b[place.start % b.len()..][..output.len()];
                    if let Some(a) = a {
                        output.copy_from_slice(&a[place]);
                    }
                    limb.pointwise(operation, task.log_residue, output, b);
                });
                Ok(())
            }),
        }
    }
}

/// Calls `body` with each limb of each polynomial in `data`, its constants and its place.
fn for_each_limb<E: Word>(
    task: &Task,
    limbs: &[Limb<E>],
    data: &mut [E],
    body: impl Fn(&Limb<E>, Range<usize>, &mut [E]) + Sync,
) {
    let len = 1 << task.log_len;
    let rows = data.par_chunks_mut(len).with_min_len(LEAST_WORK / len).enumerate();
    rows.for_each(|(i, row)| body(&limbs[i % limbs.len()], i * len..(i + 1) * len, row));
}

impl<E: Word> fmt::Debug for Plan<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("log_len", &self.task.log_len)
            .field("residue_len", &(1 << self.task.log_residue))
            .field("limbs", &self.limbs())
            .field("batch", &self.task.batch)
            .field("device", &self.device)
            .finish_non_exhaustive()
    }
}
