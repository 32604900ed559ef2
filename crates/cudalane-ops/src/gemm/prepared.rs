//! A product whose B is fixed, as a layer's weights are.

use cudalane::{Buffer, DeviceKind, Result, Stream, View, ViewMut};

use super::kernels::f16x3;
use super::{Epilogue, Gemm, OPERATION, Weights};
use crate::float::ElementType;
use crate::plan::Target;
use crate::{Float, dry_run};

/// A product with its B, ready to run on the device that prepared it. See [`Gemm::prepare`].
#[derive(Debug)]
#[doc(alias = "weights", alias = "prepacked")]
pub struct PreparedGemm<T: Float> {
    gemm: Gemm,
    b: Buffer<T>,
    /// An f32 B again, split for the tensor cores.
    packed: Option<Buffer<u8>>,
}

impl<T: Float> PreparedGemm<T> {
    pub(super) fn new(gemm: &Gemm, stream: &Stream, given: View<T>) -> Result<Self> {
        // With no rows, only B is checked.
        let gemm = gemm.with_rows(0);
        let problem = gemm.problem([0, given.len(), 0], None)?.ungated();
        let given = given.slice(..problem.b.extent(problem.k, problem.batches))?;
        let on_cpu = stream.device().kind() == DeviceKind::Cpu
            || dry_run::is_hopeless::<T>(stream, given.len());
        let packed = if on_cpu || given.is_empty() {
            None
        } else {
            let target = Target::new(OPERATION, stream.device(), T::ELEMENT_TYPE, gemm.kernels)?;
            match T::ELEMENT_TYPE {
                ElementType::F32 => f16x3::prepare(stream, &problem, given.cast()?, &target)?,
                ElementType::Bf16 | ElementType::F16 => None,
            }
        };
        // SAFETY: the copy writes all of it.
        let mut b = unsafe { stream.uninit(given.len())? };
        stream.copy(given, &mut b)?;
        Ok(Self { gemm, b, packed })
    }

    /// Queues the product for an op(A) and a C of `m` rows, without waiting for it.
    ///
    /// # Errors
    /// Those of [`Gemm::run`].
    pub fn run<'a>(
        &self,
        stream: &Stream,
        m: usize,
        a: impl Into<View<'a, T>>,
        c: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.run_with(stream, m, a, Epilogue::new(), c)
    }

    /// Like [`run`](Self::run), and applies `epilogue`.
    ///
    /// # Errors
    /// Those of [`Gemm::run_with`].
    pub fn run_with<'a>(
        &self,
        stream: &Stream,
        m: usize,
        a: impl Into<View<'a, T>>,
        epilogue: Epilogue<'a, T>,
        c: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.gemm.with_rows(m).queue(
            stream,
            a.into(),
            self.weights(),
            epilogue,
            c.into().view_mut(),
        )
    }

    /// Like [`run`](Self::run), but C is f32 whatever the inputs are.
    ///
    /// # Errors
    /// Those of [`Gemm::run`].
    pub fn run_to_f32<'a>(
        &self,
        stream: &Stream,
        m: usize,
        a: impl Into<View<'a, T>>,
        c: impl Into<ViewMut<'a, f32>>,
    ) -> Result<()> {
        self.run_to_f32_with(stream, m, a, Epilogue::new(), c)
    }

    /// Like [`run_to_f32`](Self::run_to_f32), and applies `epilogue`.
    ///
    /// # Errors
    /// Those of [`Gemm::run_with`].
    pub fn run_to_f32_with<'a>(
        &self,
        stream: &Stream,
        m: usize,
        a: impl Into<View<'a, T>>,
        epilogue: Epilogue<'a, T>,
        c: impl Into<ViewMut<'a, f32>>,
    ) -> Result<()> {
        self.gemm.with_rows(m).queue(
            stream,
            a.into(),
            self.weights(),
            epilogue,
            c.into().view_mut(),
        )
    }

    fn weights(&self) -> Weights<'_, T> {
        Weights::Prepared(self.b.view(), self.packed.as_ref().map(Buffer::view))
    }
}
