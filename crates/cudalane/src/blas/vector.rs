//! Vector routines. Their results stay on the device, so that the host never waits.

use std::ffi::c_int;

use bytemuck::Pod;
use cudalane_sys::cublas::*;

use super::handle::narrow;
use super::{Blas, Real};
use crate::error::ensure;
use crate::{Buffer, Result, Stream, View, ViewMut};

/// Every `step`-th element of a view, from the first. A plain buffer or view converts with step 1.
#[derive(Clone, Copy, Debug)]
pub struct Strided<V> {
    view: V,
    step: usize,
}

impl<V> Strided<V> {
    /// `view` is a [`View`] or a [`ViewMut`], and `step` is at least 1.
    pub fn new(view: V, step: usize) -> Self {
        Self { view, step }
    }
}

macro_rules! dense {
    ($($from:ty => $view:ident),*) => {$(
        impl<'a, T: Pod> From<$from> for Strided<$view<'a, T>> {
            fn from(memory: $from) -> Self {
                Self::new(memory.into(), 1)
            }
        }
    )*};
}
dense!(View<'a, T> => View, &'a Buffer<T> => View, ViewMut<'a, T> => ViewMut, &'a mut Buffer<T> => ViewMut);

/// The count and the step of a vector in `len` elements.
fn measure(operation: &'static str, len: usize, step: usize) -> Result<(c_int, c_int)> {
    ensure!(step > 0, InvalidInput, operation, "a vector's step is zero");
    narrow(operation, len)?;
    Ok((narrow(operation, len.div_ceil(step))?, narrow(operation, step)?))
}

fn ensure_equal(operation: &'static str, x: c_int, y: c_int) -> Result<()> {
    ensure!(x == y, InvalidInput, operation, "x has {x} elements, and y has {y}");
    Ok(())
}

fn ensure_single(operation: &'static str, len: usize) -> Result<()> {
    ensure!(len == 1, InvalidInput, operation, "the result is one element, not {len}");
    Ok(())
}

fn doubles<T: Real>(x: &[T], step: usize) -> impl Iterator<Item = f64> + Clone {
    x.iter().step_by(step).map(|x| x.to_double())
}

impl Blas {
    /// Queues y = α·x + y.
    pub fn axpy<'a, T: Real>(
        &self,
        stream: &Stream,
        alpha: T,
        x: impl Into<Strided<View<'a, T>>>,
        y: impl Into<Strided<ViewMut<'a, T>>>,
    ) -> Result<()> {
        let (Strided { view: x, step: x_step }, Strided { view: y, step: y_step }) =
            (x.into(), y.into());
        let ((n, incx), (y_count, incy)) =
            (measure("axpy", x.len(), x_step)?, measure("axpy", y.len(), y_step)?);
        ensure_equal("axpy", n, y_count)?;
        self.run(
            ("axpy", stream, CUBLAS_POINTER_MODE_HOST),
            (x, y),
            |api, handle, (x, y)| {
                // SAFETY: both operands hold `n` elements at their steps.
                Ok(unsafe { T::axpy(api)?(handle, n, &alpha, x.cast(), incx, y.cast(), incy) })
            },
            move |(x, y)| {
                let pairs = y.iter_mut().step_by(y_step).zip(x.iter().step_by(x_step));
                pairs.for_each(|(y, &x)| *y = alpha * x + *y);
                Ok(())
            },
        )
    }

    /// Queues x = α·x.
    pub fn scal<'a, T: Real>(
        &self,
        stream: &Stream,
        alpha: T,
        x: impl Into<Strided<ViewMut<'a, T>>>,
    ) -> Result<()> {
        let Strided { view: x, step } = x.into();
        let (n, incx) = measure("scal", x.len(), step)?;
        self.run(
            ("scal", stream, CUBLAS_POINTER_MODE_HOST),
            x,
            // SAFETY: the operand holds `n` elements at its step.
            |api, handle, x| Ok(unsafe { T::scal(api)?(handle, n, &alpha, x.cast(), incx) }),
            move |x| {
                x.iter_mut().step_by(step).for_each(|x| *x = alpha * *x);
                Ok(())
            },
        )
    }

    /// Queues Σ x·y, into the one element of `result`.
    pub fn dot<'a, T: Real>(
        &self,
        stream: &Stream,
        x: impl Into<Strided<View<'a, T>>>,
        y: impl Into<Strided<View<'a, T>>>,
        result: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        let (Strided { view: x, step: x_step }, Strided { view: y, step: y_step }) =
            (x.into(), y.into());
        let ((n, incx), (y_count, incy)) =
            (measure("dot", x.len(), x_step)?, measure("dot", y.len(), y_step)?);
        let result = result.into();
        ensure_equal("dot", n, y_count)?;
        ensure_single("dot", result.len())?;
        self.run(
            ("dot", stream, CUBLAS_POINTER_MODE_DEVICE),
            (x, y, result),
            // SAFETY: both operands hold `n` elements at their steps, and the result holds one.
            |api, handle, (x, y, result)| unsafe {
                Ok(T::dot(api)?(handle, n, x.cast(), incx, y.cast(), incy, result.cast()))
            },
            move |(x, y, result)| {
                let products = doubles(x, x_step).zip(doubles(y, y_step)).map(|(x, y)| x * y);
                result[0] = T::from_double(products.fold(0.0, |sum, product| sum + product));
                Ok(())
            },
        )
    }

    /// Queues √(Σ x²), into the one element of `result`. The squares cannot overflow.
    pub fn nrm2<'a, T: Real>(
        &self,
        stream: &Stream,
        x: impl Into<Strided<View<'a, T>>>,
        result: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        let (Strided { view: x, step }, result) = (x.into(), result.into());
        let (n, incx) = measure("nrm2", x.len(), step)?;
        ensure_single("nrm2", result.len())?;
        self.run(
            ("nrm2", stream, CUBLAS_POINTER_MODE_DEVICE),
            (x, result),
            // SAFETY: the operand holds `n` elements at its step, and the result holds one.
            |api, handle, (x, result)| unsafe {
                Ok(T::nrm2(api)?(handle, n, x.cast(), incx, result.cast()))
            },
            move |(x, result)| {
                let largest = doubles(x, step).fold(0.0, |largest: f64, x| largest.max(x.abs()));
                let scale = if largest > 0.0 && largest.is_finite() { largest } else { 1.0 };
                let squares = doubles(x, step).fold(0.0, |sum, x| sum + (x / scale).powi(2));
                result[0] = T::from_double(scale * squares.sqrt());
                Ok(())
            },
        )
    }
}
