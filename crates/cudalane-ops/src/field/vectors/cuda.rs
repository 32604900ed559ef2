//! Launches the kernels of `kernels/vectors.cu`, or plans them in a dry run.

use bytemuck::{Pod, Zeroable};
use cudalane::{Arguments, Grid, Result, Stream, Value, View, ViewMut};

use super::problem::Problem;
use super::{Form, Pointwise};
use crate::field::element::Arithmetic;
use crate::field::finite::Algebra;
use crate::field::limbs::{Limbs, bit_length};
use crate::field::{Constants, FiniteField};
use crate::jit::{self, Family, Twin, Unit, files, twin};

const THREADS: usize = 256;
const WARP: usize = 32;
/// About as many threads as the largest GPU holds at once.
const MOST_THREADS: usize = 1 << 18;
/// A thread that starts with a power of its own goes on for this many steps, to repay it.
const STEPS: usize = 32;
/// Up to this many inversions leave a GPU waiting on each one's chain, so fewer would gain nothing.
const MOST_INVERSIONS: usize = 1 << 14;

/// Its twin is in `vectors.cu`. Elements are the leading bytes of their fields.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Setup {
    constants: Constants,
    /// R and R², modulo p.
    one: Limbs,
    r_squared: Limbs,
    /// p − 2, and its length.
    exponent: Limbs,
    exponent_bits: u32,
    is_plain: u32,
}

/// The constants of `vectors.cu` that depend on the size of an element.
#[derive(Clone, Copy)]
struct Sizes {
    pack: usize,
    group: usize,
    segment: usize,
}

impl Sizes {
    const fn new(element_bytes: usize) -> Self {
        let pack = 16usize.div_ceil(element_bytes);
        Self { pack, group: 4 * pack, segment: 4 * WARP * if pack == 4 { 8 } else { 4 } }
    }
}

fn unit(family: &str, element_bytes: usize) -> Unit {
    const TWINS: &[Twin] = &[
        Constants::TWIN,
        twin!(Setup { constants, one, r_squared, exponent, exponent_bits, is_plain }),
    ];
    let files = files![
        "../kernels/vectors.cu",
        "../kernels/carry.cuh",
        "../kernels/fields.cuh",
        "../kernels/montgomery.cuh",
        "../kernels/monty31.cuh",
        "../kernels/pieces.cuh",
    ];
    let sizes = Sizes::new(element_bytes);
    Unit::new(Family::Portable, "field-vectors", files)
        .twins(TWINS)
        .expects("sizeof(Element)", element_bytes)
        .expects("THREADS", THREADS)
        .expects("PACK", sizes.pack)
        .expects("GROUP", sizes.group)
        .expects("SEGMENT", sizes.segment)
        .define("FIELD", family)
}

pub(crate) fn units() -> impl Iterator<Item = Unit> {
    let families = [
        ("Prime31", 4),
        ("Prime64", 8),
        ("Goldilocks", 8),
        ("Montgomery256", 32),
        ("BabyBear4", 16),
        ("KoalaBear4", 16),
    ];
    families.into_iter().map(|(family, element_bytes)| unit(family, element_bytes))
}

/// The kernels of one call. Each method's buffers have the lengths that it needs, and no input
/// means in place.
pub(super) struct Gpu<'a, F> {
    stream: &'a Stream,
    field: F,
    unit: Unit,
    setup: Value<Setup>,
}

impl<'a, E: Pod, F: FiniteField<Element = E>> Gpu<'a, F> {
    const SIZES: Sizes = Sizes::new(size_of::<E>());

    pub(super) fn new(stream: &'a Stream, Problem { field, form }: Problem<F>) -> Self {
        let modulus = &field.prime_field().modulus;
        let exponent = modulus.inverting_exponent().to_limbs();
        let setup = Setup {
            constants: Constants::new(modulus),
            one: modulus.one().to_limbs(),
            r_squared: modulus.r_squared.to_limbs(),
            exponent,
            exponent_bits: bit_length(exponent),
            is_plain: (form == Form::Plain).into(),
        };
        Self { stream, field, unit: unit(field.family(), size_of::<E>()), setup: Value(setup) }
    }

    /// Launches at least `threads` threads, in whole blocks.
    ///
    /// # Safety
    /// `arguments` suit the kernel, which stays within their memory on such a grid.
    unsafe fn launch(&self, entry: &str, threads: usize, arguments: impl Arguments) -> Result<()> {
        if threads == 0 {
            return Ok(());
        }
        let kernel = jit::load(self.stream.device(), &self.unit, entry)?;
        let grid = Grid::new(threads.div_ceil(THREADS), THREADS).overlap_previous(true);
        // SAFETY: the caller vouches for the arguments. Every kernel waits for the previous one.
        unsafe { self.stream.launch(&kernel, grid, arguments) }
    }

    pub(super) fn pointwise(
        &self,
        operation: Pointwise,
        a: Option<View<'_, E>>,
        b: View<'_, E>,
        output: ViewMut<'_, E>,
    ) -> Result<()> {
        let entry = match operation {
            Pointwise::Add => "vector_add",
            Pointwise::Sub => "vector_sub",
            Pointwise::Mul => "vector_mul",
        };
        let len = output.len();
        // SAFETY: the kernel stays within `len` elements of each buffer.
        unsafe {
            self.launch(entry, len.div_ceil(Self::SIZES.pack), (self.setup, a, b, output, len))
        }
    }

    /// `factor` is in Montgomery form.
    pub(super) fn scale(
        &self,
        input: Option<View<'_, E>>,
        factor: E,
        output: ViewMut<'_, E>,
    ) -> Result<()> {
        let len = output.len();
        let arguments = (self.setup, input, output, len, Value(factor));
        // SAFETY: the kernel stays within `len` elements of each buffer.
        unsafe { self.launch("vector_scale", len.div_ceil(Self::SIZES.pack), arguments) }
    }

    /// `first` is in the data's form, and `ratio` in Montgomery's.
    pub(super) fn powers(&self, first: E, ratio: E, output: ViewMut<'_, E>) -> Result<()> {
        let (len, pack) = (output.len(), Self::SIZES.pack);
        let threads = len.div_ceil(pack * STEPS).min(MOST_THREADS).next_multiple_of(THREADS);
        let leap = self.field.power(ratio, (threads * pack) as u64);
        let arguments = (self.setup, output, len, Value(first), Value(ratio), Value(leap));
        // SAFETY: the kernel stays within `len` elements.
        unsafe { self.launch("vector_powers", threads, arguments) }
    }

    pub(super) fn invert(&self, input: Option<View<'_, E>>, output: ViewMut<'_, E>) -> Result<()> {
        let len = output.len();
        let threads = len.div_ceil(Self::SIZES.group).next_multiple_of(THREADS);
        // Over a 31-bit prime, an inversion for each group costs less than another pass.
        let mut inverses = None;
        if size_of::<<F as Algebra<E>>::Base>() > 4 && threads > MOST_INVERSIONS {
            let source = input.unwrap_or(output.view());
            // SAFETY: the next kernel writes every element.
            let totals = inverses.insert(unsafe { self.stream.uninit(threads)? });
            let arguments = (self.setup, source, len, &mut *totals);
            // SAFETY: the kernel reads within `len` elements, and writes one for each thread.
            unsafe { self.launch("vector_group_products", threads, arguments)? };
            self.invert(None, totals.view_mut())?;
        }
        let arguments = (self.setup, input, output, len, inverses.as_ref());
        // SAFETY: the kernel stays within `len` elements, and reads one inverse for each thread.
        unsafe { self.launch("vector_invert", threads, arguments) }
    }

    pub(super) fn prefix_product(
        &self,
        input: Option<View<'_, E>>,
        output: ViewMut<'_, E>,
    ) -> Result<()> {
        let len = output.len();
        let segments = len.div_ceil(Self::SIZES.segment);
        let mut carries = None;
        if let count @ 1.. = segments.saturating_sub(1) {
            let source = input.unwrap_or(output.view());
            // SAFETY: the next kernel writes every element.
            let totals = carries.insert(unsafe { self.stream.uninit(count)? });
            let arguments = (self.setup, source, count, &mut *totals);
            // SAFETY: the kernel reads every segment but the last, and writes an element for each.
            unsafe { self.launch("vector_segment_products", count * WARP, arguments)? };
            let problem = Problem { field: self.field, form: Form::Montgomery };
            Self::new(self.stream, problem).prefix_product(None, totals.view_mut())?;
        }
        let arguments = (self.setup, input, output, len, carries.as_ref());
        // SAFETY: the kernel stays within `len` elements, and reads a carry for each segment but
        // the first.
        unsafe { self.launch("vector_prefix_product", segments * WARP, arguments) }
    }

    pub(super) fn evaluate(
        &self,
        coefficients: View<'_, E>,
        points: View<'_, E>,
        output: ViewMut<'_, E>,
    ) -> Result<()> {
        self.fold(coefficients, coefficients.len(), 0, points, output)
    }

    /// Evaluates a polynomial of `len` coefficients at each point. They lie `pitch` elements apart.
    fn fold(
        &self,
        source: View<'_, E>,
        len: usize,
        pitch: usize,
        points: View<'_, E>,
        output: ViewMut<'_, E>,
    ) -> Result<()> {
        let count = points.len();
        let bits = (len / STEPS).min(MOST_THREADS.checked_div(count).unwrap_or(0)).max(1).ilog2();
        let launch = |remainders: ViewMut<'_, E>| {
            let arguments = (self.setup, source, len, pitch, points, count, bits, remainders);
            // SAFETY: the kernel reads `len` coefficients for each point, and writes 2^`bits`.
            unsafe { self.launch("vector_fold", count << bits, arguments) }
        };
        if bits == 0 {
            return launch(output);
        }
        // SAFETY: the kernel writes every element.
        let mut remainders = unsafe { self.stream.uninit(count << bits)? };
        launch(remainders.view_mut())?;
        self.fold(remainders.view(), 1 << bits, 1 << bits, points, output)
    }
}
