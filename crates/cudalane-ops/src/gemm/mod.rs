//! Matrix products.
//!
//! [`Gemm`] checks a call and turns it into a `Problem`, in which transposes are only strides. On a
//! GPU, `plan` gives that to the one of the `kernels` with the lowest estimated time.

mod call;
mod cpu;
mod epilogue;
mod kernels;
mod norm;
mod plan;
mod prepared;
mod problem;

use cudalane::blas::Product;
use cudalane::{DeviceKind, Error, ErrorKind, Result, Stream, View, ViewMut};

use self::call::{Call, RmsNorm};
pub use self::epilogue::Epilogue;
pub(crate) use self::kernels::units;
pub use self::prepared::PreparedGemm;
use self::problem::Problem;
use crate::cpu_product::Sums;
use crate::float::ElementType;
use crate::plan::Target;
use crate::{Activation, Float, Kernels, dry_run};

/// The product C = α·op(A)·op(B) + β·C of row-major matrices, where op(A) is m × k, op(B) is k × n
/// and C is m × n.
///
/// In f32, each element of the product is within (k + 16)·2⁻²⁴·Σ|a||b| of the exact one, however the
/// inputs are scaled. In bf16 and f16 the sums are f32, are within twice that, and are rounded once.
/// NaN and infinity spread as in IEEE arithmetic, and a call repeats its bits.
///
/// ```
/// use cudalane::Device;
/// use cudalane_ops::Gemm;
///
/// let stream = Device::auto()?.stream()?;
/// let a = stream.upload(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
/// let mut c = stream.zeros::<f32>(4)?;
/// Gemm::new(2, 2, 3).transpose_b(true).run(&stream, &a, &a, &mut c)?;
/// assert_eq!(stream.download(&c)?, [14.0, 32.0, 32.0, 77.0]);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use = "nothing happens until `run` is called"]
#[doc(
    alias = "SGEMM",
    alias = "HGEMM",
    alias = "matmul",
    alias = "bmm",
    alias = "split-K",
    alias = "3xTF32"
)]
pub struct Gemm {
    sizes: [usize; 3],
    batches: usize,
    transposes: [bool; 2],
    leading_dimensions: Option<[usize; 3]>,
    batch_strides: Option<[usize; 3]>,
    alpha: f32,
    beta: f32,
    gated: bool,
    kernels: Kernels,
    /// On the CPU.
    sums: Sums,
}

/// B, and where it came from.
enum Weights<'a, T: Float> {
    Given(View<'a, T>),
    /// With the packed copy, if there is one.
    Prepared(View<'a, T>, Option<View<'a, u8>>),
}

impl Gemm {
    /// C = A·B, for one dense m × k matrix A and one dense k × n matrix B.
    pub fn new(m: usize, n: usize, k: usize) -> Self {
        Self {
            sizes: [m, n, k],
            batches: 1,
            transposes: [false; 2],
            leading_dimensions: None,
            batch_strides: None,
            alpha: 1.0,
            beta: 0.0,
            gated: false,
            kernels: Kernels::Auto,
            sums: Sums::F32,
        }
    }

    /// Sets α, which is 1 by default. Zero is not special: a NaN in A or B still reaches C.
    pub fn alpha(mut self, alpha: f32) -> Self {
        self.alpha = alpha;
        self
    }

    /// Sets β. With the default, 0, the old contents of C are never read.
    pub fn beta(mut self, beta: f32) -> Self {
        self.beta = beta;
        self
    }

    /// Whether A is stored as k × m.
    pub fn transpose_a(mut self, transpose: bool) -> Self {
        self.transposes[0] = transpose;
        self
    }

    /// Whether B is stored as n × k.
    pub fn transpose_b(mut self, transpose: bool) -> Self {
        self.transposes[1] = transpose;
        self
    }

    /// Sets the distance, in elements, from one stored row of each matrix to the next. By default
    /// it is the length of a row.
    pub fn leading_dimensions(mut self, a: usize, b: usize, c: usize) -> Self {
        self.leading_dimensions = Some([a, b, c]);
        self
    }

    /// Computes `count` independent products of the same shape.
    pub fn batches(mut self, count: usize) -> Self {
        self.batches = count;
        self
    }

    /// Sets the distance, in elements, from one batch's matrix to the next. By default it is the
    /// number of stored rows times the leading dimension.
    ///
    /// A stride of 0 gives all batches the same A or B. The matrices of C lie one after another, or
    /// side by side within the leading dimension.
    pub fn batch_strides(mut self, a: usize, b: usize, c: usize) -> Self {
        self.batch_strides = Some([a, b, c]);
        self
    }

    /// Whether op(B) has 2n columns: n for a gate, and then n for a value. C still has n.
    ///
    /// With [gate, value] = α·op(A)·op(B) + bias, C = activation(gate)·value + β·C + residual. The
    /// activation, the bias and the residual are the [`Epilogue`]'s.
    ///
    /// ```
    /// use cudalane_ops::{Activation, Epilogue, Gemm};
    ///
    /// let stream = cudalane::Device::auto()?.stream()?;
    /// let (x, w) = (stream.upload(&[2.0f32])?, stream.upload(&[1.0, -1.0, 5.0, 7.0])?);
    /// let (relu, mut y) = (Epilogue::new().activation(Activation::Relu), stream.zeros(2)?);
    /// Gemm::new(1, 2, 1).gated(true).run_with(&stream, &x, &w, relu, &mut y)?;
    /// assert_eq!(stream.download(&y)?, [20.0, 0.0]);
    /// # Ok::<(), cudalane::Error>(())
    /// ```
    #[doc(alias = "SwiGLU", alias = "GeGLU", alias = "GLU", alias = "gate_up_proj")]
    pub fn gated(mut self, gated: bool) -> Self {
        self.gated = gated;
        self
    }

    /// Forces a family of GPU kernels. In f32 the Hopper kernels serve k from 16 and the Ampere ones
    /// from 64. The portable kernels serve whatever a family does not.
    pub fn kernels(mut self, kernels: Kernels) -> Self {
        self.kernels = kernels;
        self
    }

    /// Queues the product on `stream`, without waiting for it.
    ///
    /// The workspace comes from the stream's pool, and is at most 1 MiB larger than A and B would be
    /// in f32. A norm can add two copies of A, and a gate two of C in f32.
    ///
    /// # Errors
    /// [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if a buffer is too short, a leading
    /// dimension is less than the length of a row, or the batches of C overlap.
    /// [`Overflow`](cudalane::ErrorKind::Overflow) if a matrix does not fit in the address space.
    pub fn run<'a, T: Float>(
        &self,
        stream: &Stream,
        a: impl Into<View<'a, T>>,
        b: impl Into<View<'a, T>>,
        c: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.run_with(stream, a, b, Epilogue::new(), c)
    }

    /// Like [`run`](Self::run), and applies `epilogue`. Its bias, residual and activation take no
    /// further pass over C.
    ///
    /// ```
    /// use cudalane_ops::{Activation, Epilogue, Gemm};
    ///
    /// let stream = cudalane::Device::auto()?.stream()?;
    /// let (x, w) = (stream.upload(&[2.0f32])?, stream.upload(&[1.0, -3.0])?);
    /// let (bias, mut y) = (stream.upload(&[0.5, 0.5])?, stream.zeros(2)?);
    /// let epilogue = Epilogue::new().bias(&bias).activation(Activation::Relu);
    /// Gemm::new(1, 2, 1).run_with(&stream, &x, &w, epilogue, &mut y)?;
    /// assert_eq!(stream.download(&y)?, [2.5, 0.0]);
    /// # Ok::<(), cudalane::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of `run`, and [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if the bias or the
    /// norm's weight has the wrong length, the residual is too short, or the norm's epsilon is
    /// negative or not finite.
    pub fn run_with<'a, T: Float>(
        &self,
        stream: &Stream,
        a: impl Into<View<'a, T>>,
        b: impl Into<View<'a, T>>,
        epilogue: Epilogue<'a, T>,
        c: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.queue(stream, a.into(), Weights::Given(b.into()), epilogue, c.into())
    }

    /// Like [`run`](Self::run), but C is f32 whatever the inputs are, so the sums are not rounded.
    ///
    /// ```
    /// use cudalane_ops::{Gemm, bf16};
    ///
    /// let stream = cudalane::Device::auto()?.stream()?;
    /// let (a, mut c) = (stream.upload(&[16.0, 1.0].map(bf16::from_f32))?, stream.zeros(1)?);
    /// Gemm::new(1, 1, 2).run_to_f32(&stream, &a, &a, &mut c)?;
    /// assert_eq!(stream.download(&c)?, [257.0]);
    /// # Ok::<(), cudalane::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of `run`.
    #[doc(alias = "mixed precision", alias = "out_dtype")]
    pub fn run_to_f32<'a, T: Float>(
        &self,
        stream: &Stream,
        a: impl Into<View<'a, T>>,
        b: impl Into<View<'a, T>>,
        c: impl Into<ViewMut<'a, f32>>,
    ) -> Result<()> {
        self.run_to_f32_with(stream, a, b, Epilogue::new(), c)
    }

    /// Like [`run_to_f32`](Self::run_to_f32), and applies `epilogue`, which has the inputs' type.
    ///
    /// # Errors
    /// Those of [`run_with`](Self::run_with).
    pub fn run_to_f32_with<'a, T: Float>(
        &self,
        stream: &Stream,
        a: impl Into<View<'a, T>>,
        b: impl Into<View<'a, T>>,
        epilogue: Epilogue<'a, T>,
        c: impl Into<ViewMut<'a, f32>>,
    ) -> Result<()> {
        self.queue(stream, a.into(), Weights::Given(b.into()), epilogue, c.into())
    }

    /// Queues the work that depends only on B, and returns the product for any number of rows.
    /// Every option is kept but m, which each run is given.
    ///
    /// The result has its own copy of B, gaps included. In f32, on a GPU with tensor-core kernels, it
    /// has a second one, split for them. Later changes to `b` reach neither.
    ///
    /// ```
    /// let stream = cudalane::Device::auto()?.stream()?;
    /// let w = stream.upload(&[1.0f32, 10.0])?;
    /// let layer = cudalane_ops::Gemm::new(0, 1, 2).prepare(&stream, &w)?;
    ///
    /// let (x, mut y) = (stream.upload(&[1.0, 2.0, 3.0, 4.0])?, stream.zeros(2)?);
    /// layer.run(&stream, 2, &x, &mut y)?;
    /// assert_eq!(stream.download(&y)?, [21.0, 43.0]);
    /// # Ok::<(), cudalane::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`run`](Self::run) that do not depend on m, A or C.
    pub fn prepare<'a, T: Float>(
        &self,
        stream: &Stream,
        b: impl Into<View<'a, T>>,
    ) -> Result<PreparedGemm<T>> {
        PreparedGemm::new(self, stream, b.into())
    }

    /// `C` is `T` or f32.
    fn queue<'a, T: Float, C: Float>(
        &self,
        stream: &'a Stream,
        a: View<'a, T>,
        weights: Weights<'a, T>,
        epilogue: Epilogue<'a, T>,
        c: ViewMut<'a, C>,
    ) -> Result<()> {
        let (b, packed_b, b_is_constant) = match weights {
            Weights::Given(b) => (b, None, false),
            Weights::Prepared(b, packed) => (b, packed, true),
        };
        let mut problem = self.problem([a.len(), b.len(), c.len()], epilogue.activation)?;
        problem.c_is_f32 = u32::from(C::ELEMENT_TYPE == ElementType::F32);
        epilogue.check(&problem)?;
        if [problem.a.rows, problem.b.rows, problem.batches].contains(&0) {
            return Ok(());
        }
        let norm = match epilogue.rms_norm.filter(|_| problem.k > 0) {
            Some((weight, epsilon)) => Some(RmsNorm { weight: weight.cast()?, epsilon }),
            None => None,
        };
        let bytes = |view: Option<View<'a, T>>| view.map(View::cast).transpose();
        let (bias, residual) = (bytes(epilogue.bias)?, bytes(epilogue.residual)?);
        let (element, a, b, c) = (T::ELEMENT_TYPE, a.cast()?, b.cast()?, c.cast()?);
        let call = Call {
            stream,
            problem,
            element,
            a,
            b,
            packed_b,
            b_is_constant,
            norm,
            bias,
            residual,
            c,
        };
        if stream.device().kind() == DeviceKind::Cpu
            || dry_run::is_hopeless::<C>(stream, problem.outputs())
        {
            norm::before(call, |call| cpu::run(call, epilogue.activation, self.sums))
        } else {
            plan::run(call, Target::new(OPERATION, stream.device(), element, self.kernels)?)
        }
    }

    pub(crate) fn sums(self, sums: Sums) -> Self {
        Self { sums, ..self }
    }

    fn with_rows(mut self, m: usize) -> Self {
        self.sizes[0] = m;
        self
    }

    /// Checks the call against buffers of `lengths`.
    fn problem(&self, lengths: [usize; 3], activation: Option<Activation>) -> Result<Problem> {
        let [m, n, _] = self.sizes;
        let layouts = if self.gated {
            let message =
                || format!("a gated B of 2 × {n} columns does not fit in the address space");
            let columns = n.checked_mul(2);
            let columns =
                columns.ok_or_else(|| Error::new(ErrorKind::Overflow, OPERATION, message()))?;
            // B is checked as that of a wider product, whose A and C are empty.
            let leading = self.leading_dimensions.map(|[a, b, _]| [a, b, columns]);
            let [_, b, _] = self.product(0, columns, leading).layouts(lengths)?;
            let [a, _, c] = self.product(m, n, self.leading_dimensions).layouts(lengths)?;
            [a, b, c]
        } else {
            self.product(m, n, self.leading_dimensions).layouts(lengths)?
        };
        Ok(Problem::new(layouts, self.alpha, self.beta, activation))
    }

    fn product(&self, m: usize, n: usize, leading_dimensions: Option<[usize; 3]>) -> Product {
        let Self { sizes: [.., k], transposes: [flip_a, flip_b], .. } = *self;
        let mut product =
            Product::new(m, n, k).transpose_a(flip_a).transpose_b(flip_b).batches(self.batches);
        if let Some([a, b, c]) = leading_dimensions {
            product = product.leading_dimensions(a, b, c);
        }
        if let Some([a, b, c]) = self.batch_strides {
            product = product.batch_strides(a, b, c);
        }
        product
    }
}

const OPERATION: &str = "gemm";
