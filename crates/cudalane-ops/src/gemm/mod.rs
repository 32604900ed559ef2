//! Matrix products.
//!
//! [`Gemm`] checks a call and turns it into a `Problem`, in which transposes are only strides. On a
//! GPU, `plan` gives that to the one of the `kernels` with the lowest estimated time.

mod call;
mod cpu;
mod epilogue;
mod kernels;
mod plan;
mod prepared;
mod problem;

use cudalane::blas::Product;
use cudalane::{DeviceKind, Result, Stream, View, ViewMut};

use self::call::Call;
pub use self::epilogue::Epilogue;
pub(crate) use self::kernels::units;
pub use self::prepared::PreparedGemm;
use self::problem::Problem;
use crate::float::ElementType;
use crate::plan::Target;
use crate::{Activation, Float, Kernels, dry_run};

/// The product C = α·op(A)·op(B) + β·C of row-major matrices, where op(A) is m × k, op(B) is k × n
/// and C is m × n.
///
/// Each element of the product is within (k + 16)·2⁻²⁴·Σ|a||b| of the exact one, however the inputs
/// are scaled. NaN and infinity spread as in IEEE arithmetic, and a call repeats its bits.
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
#[doc(alias = "SGEMM", alias = "matmul", alias = "bmm", alias = "split-K", alias = "3xTF32")]
pub struct Gemm {
    sizes: [usize; 3],
    batches: usize,
    transposes: [bool; 2],
    leading_dimensions: Option<[usize; 3]>,
    batch_strides: Option<[usize; 3]>,
    alpha: f32,
    beta: f32,
    kernels: Kernels,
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
            kernels: Kernels::Auto,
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

    /// Forces a family of GPU kernels. The Hopper kernels serve k from 16 and the Ampere ones from
    /// 64, and the portable kernels serve the rest in any case.
    pub fn kernels(mut self, kernels: Kernels) -> Self {
        self.kernels = kernels;
        self
    }

    /// Queues the product on `stream`, without waiting for it.
    ///
    /// The workspace comes from the stream's pool, and is at most 1 MiB larger than A and B
    /// together.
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

    /// Like [`run`](Self::run), and applies `epilogue` as it writes C, with no further pass.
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
    /// Those of `run`, and [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if the bias does not
    /// have n elements or the residual is too short.
    pub fn run_with<'a, T: Float>(
        &self,
        stream: &Stream,
        a: impl Into<View<'a, T>>,
        b: impl Into<View<'a, T>>,
        epilogue: Epilogue<'a, T>,
        c: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.queue(stream, a.into(), (b.into(), None), epilogue, c.into())
    }

    /// Queues the work that depends only on B, and returns the product for any number of rows.
    /// Every option is kept but m, which each run is given.
    ///
    /// The result has its own copy of B, gaps included. On a GPU with tensor-core kernels it has a
    /// second one, split for them. Later changes to `b` reach neither.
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

    fn queue<'a, T: Float>(
        &self,
        stream: &'a Stream,
        a: View<'a, T>,
        (b, packed_b): (View<'a, T>, Option<View<'a, u8>>),
        epilogue: Epilogue<'a, T>,
        c: ViewMut<'a, T>,
    ) -> Result<()> {
        let Epilogue { bias, residual, activation } = epilogue;
        let problem = self.problem([a.len(), b.len(), c.len()], activation)?;
        epilogue.check(&problem)?;
        if [problem.a.rows, problem.b.rows, problem.batches].contains(&0) {
            return Ok(());
        }
        let (a, b, c, bias, residual) = match T::ELEMENT_TYPE {
            ElementType::Bf16 | ElementType::F16 => {
                let kind = cudalane::ErrorKind::Unsupported;
                return Err(cudalane::Error::new(kind, "run", "there are no 16-bit kernels"));
            }
            ElementType::F32 => {
                let cast = |view: Option<View<'a, T>>| view.map(View::cast::<f32>).transpose();
                (a.cast::<f32>()?, b.cast::<f32>()?, c.cast::<f32>()?, cast(bias)?, cast(residual)?)
            }
        };
        if stream.device().kind() == DeviceKind::Cpu
            || dry_run::is_hopeless::<T>(stream, problem.outputs())
        {
            stream.compute(
                OPERATION,
                (a, b, bias, residual, c),
                move |(a, b, bias, residual, c)| {
                    cpu::multiply(&problem, cpu::Inputs { a, b, bias, residual, activation }, c);
                    Ok(())
                },
            )
        } else {
            let target = Target::new(OPERATION, stream.device(), T::ELEMENT_TYPE, self.kernels)?;
            plan::run(Call { stream, problem, a, b, packed_b, bias, residual, c }, target)
        }
    }

    fn with_rows(mut self, m: usize) -> Self {
        self.sizes[0] = m;
        self
    }

    /// Checks the call against buffers of `lengths`.
    fn problem(&self, lengths: [usize; 3], activation: Option<Activation>) -> Result<Problem> {
        let Self { sizes: [m, n, k], transposes: [flip_a, flip_b], .. } = *self;
        let mut product =
            Product::new(m, n, k).transpose_a(flip_a).transpose_b(flip_b).batches(self.batches);
        if let Some([a, b, c]) = self.leading_dimensions {
            product = product.leading_dimensions(a, b, c);
        }
        if let Some([a, b, c]) = self.batch_strides {
            product = product.batch_strides(a, b, c);
        }
        Ok(Problem::new(product.layouts(lengths)?, self.alpha, self.beta, activation))
    }
}

const OPERATION: &str = "gemm";
