//! The backward pass, on each device.

use cudalane::{Result, Stream, Value, View, ViewMut};

use super::{CHECKS, Softmax};
use crate::Float;
use crate::float::{ElementType, ViaF32};
use crate::jit::{self, Unit};
use crate::rows::gradient::{self, Layout};
use crate::rows::{host, sources, team};

pub(super) fn unit(variant: (ElementType, usize)) -> Unit {
    let unit = |family| Unit::new(family, "rows-softmax-backward", sources!["backward.cu"]);
    gradient::variant(team::unit(false, unit), variant)
}

impl Softmax {
    /// Queues the gradient of x, from the forward pass's `out` and its gradient. Each gradient has
    /// the row stride of its array.
    ///
    /// ```
    /// let stream = cudalane::Device::auto()?.stream()?;
    /// let (out, d_out) = (stream.upload(&[0.5f32, 0.5])?, stream.upload(&[4.0, 0.0])?);
    /// let mut d_x = stream.zeros(2)?;
    /// cudalane_ops::Softmax::new(1, 2).backward(&stream, &out, &d_out, &mut d_x)?;
    /// assert_eq!(stream.download(&d_x)?, [1.0, -1.0]);
    /// # Ok::<(), cudalane::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`run`](Self::run), where it is the rows of `d_x` that may not overlap.
    #[doc(alias = "gradient", alias = "vjp")]
    pub fn backward<'a, T: Float>(
        &self,
        stream: &Stream,
        out: impl Into<View<'a, T>>,
        d_out: impl Into<View<'a, T>>,
        d_x: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        let (out, d_out, d_x) = (out.into(), d_out.into(), d_x.into());
        let Self { shape, scale, is_log, strides, .. } = *self;
        self.check_scale()?;
        let layout = Layout::check(CHECKS, shape, strides, (Some(d_x.len()), d_out.len()))?;
        CHECKS.input("the output", shape, strides[1], out.len())?;
        if shape.is_empty() {
            return Ok(());
        }
        if host::takes::<T>(stream, d_x.len()) {
            return stream.compute(CHECKS.0, (out, d_out, d_x), move |(out, d_out, d_x)| {
                on_cpu(layout, (scale, is_log), out, d_out, d_x);
                Ok(())
            });
        }
        let (width, layout) =
            layout.in_chunks::<T>(&[out.address(), d_out.address(), d_x.address()]);
        let kernel =
            jit::load(stream.device(), &unit((T::ELEMENT_TYPE, width)), "softmax_backward")?;
        let arguments = (out, d_out, d_x, Value(layout), scale, is_log);
        // SAFETY: the layout stays within its buffers, whose rows are whole aligned chunks.
        unsafe { stream.launch(&kernel, layout.teams(), arguments) }
    }
}

fn on_cpu<T: Float>(
    layout: Layout,
    (scale, is_log): (f32, bool),
    out: &[T],
    d_out: &[T],
    d_x: &mut [T],
) {
    let rows = host::rows_mut(d_x, layout.shape(), layout.x_stride);
    host::for_each(rows, layout.chunks, |_, row, d_x| {
        let pairs = layout.of_out(out, row).iter().zip(layout.of_out(d_out, row));
        let pairs = pairs.map(|(y, slope)| (y.widen(), slope.widen()));
        let term = |(y, slope): (f32, f32)| f64::from(if is_log { slope } else { slope * y });
        let sum = pairs.clone().map(term).sum::<f64>() as f32;
        for (d_x, (y, slope)) in d_x.iter_mut().zip(pairs) {
            *d_x =
                T::narrow(scale * if is_log { slope - y.exp() * sum } else { y * (slope - sum) });
        }
    });
}
