//! Checks each call, and hands it to the CPU body or the kernels. Points are lists of limbs here.

use cudalane::{Buffer, DeviceKind, Result, Stream, View, ViewMut};

use super::curves::Group;
use super::windows::Windows;
use super::{Scalar, cpu, cuda, invalid};
use crate::dry_run;
use crate::field::limbs::{bit_length, is_less};
use crate::field::{Form, Modulus};

/// No piece of a sum is shorter than this, whatever the limit on scratch memory.
pub(super) const SHORTEST_PIECE: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub(super) struct Problem {
    pub group: &'static Group,
    /// Arithmetic modulo r.
    pub order: Modulus<Scalar>,
    pub point_form: Form,
    pub scalar_form: Form,
    pub scratch_limit: Option<usize>,
}

/// `len` bases, each as `copies` points.
#[derive(Clone, Copy)]
pub(super) struct Bases<'a> {
    pub points: View<'a, u64>,
    pub len: usize,
    pub copies: usize,
    pub form: Form,
}

impl Problem {
    pub fn new(group: &'static Group) -> Self {
        let (order, form) = ((group.scalar_field)().modulus, Form::Plain);
        Self { group, order, point_form: form, scalar_form: form, scratch_limit: None }
    }

    /// The bits that the windows cover: r's, and one for the sign of the top digit.
    pub fn bits(&self) -> u32 {
        bit_length(self.order.p) + 1
    }

    /// The plain value of a scalar, below r.
    pub fn plain(&self, scalar: Scalar) -> Scalar {
        match self.scalar_form {
            Form::Plain if is_less(scalar, self.order.p) => scalar,
            Form::Plain => self.order.decode(self.order.encode(scalar)),
            Form::Montgomery => self.order.decode(scalar),
        }
    }

    pub fn scratch_limit(&self, stream: &Stream) -> usize {
        self.scratch_limit.unwrap_or_else(|| stream.device().total_memory() / 4)
    }

    /// Bases as the user gives them.
    pub fn bases<'a>(&self, points: View<'a, u64>) -> Bases<'a> {
        Bases { points, len: points.len() / self.group.limbs(), copies: 1, form: self.point_form }
    }

    /// If `adds`, the sums are added to what `output` has.
    pub fn sum(
        &self,
        stream: &Stream,
        bases: Bases<'_>,
        scalars: View<'_, Scalar>,
        output: ViewMut<'_, u64>,
        adds: bool,
    ) -> Result<()> {
        check_lengths(bases.len, scalars.len(), output.len() / self.group.limbs())?;
        if scalars.is_empty() {
            return stream.fill(output, 0);
        }
        if !runs_on_host(stream, 4 * scalars.len()) {
            return cuda::sum(self, stream, bases, scalars, output, adds);
        }
        let (problem, form, piece) = (*self, bases.form, self.host_piece(stream, 1));
        stream.compute("msm", (bases.points, scalars, output), move |(bases, scalars, output)| {
            let sum = cpu::Sum { problem: &problem, bases, form, scalars, piece, adds };
            (problem.group.cpu.sum)(sum, output)
        })
    }

    /// How many bases, with their scalars in `vectors`, take a third of the scratch memory.
    pub fn host_piece(&self, stream: &Stream, vectors: usize) -> usize {
        let bytes = 8 * self.group.limbs() + size_of::<Scalar>() * vectors;
        (self.scratch_limit(stream) / 3 / bytes).max(SHORTEST_PIECE)
    }

    pub fn sum_from_host(
        &self,
        stream: &Stream,
        bases: &[u64],
        scalars: &[Scalar],
        mut output: ViewMut<'_, u64>,
    ) -> Result<()> {
        let limbs = self.group.limbs();
        let (len, vectors) = (bases.len() / limbs, output.len() / limbs);
        check_lengths(len, scalars.len(), vectors)?;
        if scalars.is_empty() {
            return stream.fill(output, 0);
        }
        let (piece, mut points, mut factors) =
            shrinking(self.host_piece(stream, vectors), len, |n| {
                // SAFETY: each piece uploads the part of both that it then reads.
                unsafe { Ok((n, stream.uninit(n * limbs)?, stream.uninit(n * vectors)?)) }
            })?;
        let held = size_of::<u64>() * points.len() + size_of::<Scalar>() * factors.len();
        let rest =
            Self { scratch_limit: Some(self.scratch_limit(stream).saturating_sub(held)), ..*self };
        for start in (0..len).step_by(piece) {
            let n = piece.min(len - start);
            stream.upload_into(
                &bases[start * limbs..][..n * limbs],
                points.slice_mut(..n * limbs)?,
            )?;
            for (i, vector) in scalars.chunks(len).enumerate() {
                stream
                    .upload_into(&vector[start..][..n], factors.slice_mut(i * n..(i + 1) * n)?)?;
            }
            let (bases, scalars) =
                (self.bases(points.slice(..n * limbs)?), factors.slice(..n * vectors)?);
            rest.sum(stream, bases, scalars, output.view_mut(), start > 0)?;
        }
        Ok(())
    }

    /// The table, and how many points it has for each base.
    pub fn prepare(
        &self,
        stream: &Stream,
        points: View<'_, u64>,
        budget: usize,
    ) -> Result<(Buffer<u64>, usize)> {
        let (bases, on_host) = (self.bases(points), runs_on_host(stream, points.len()));
        let multiples = if on_host { 0 } else { budget.checked_div(8 * points.len()).unwrap_or(0) };
        let copies = Windows::best_copies(self.bits(), bases.len, multiples + 1);
        // SAFETY: either branch writes every point.
        let mut table = unsafe { stream.uninit(points.len() * copies) }?;
        if on_host {
            let (encode, form) = (self.group.cpu.encode, self.point_form);
            stream.compute("msm", (points, &mut table), move |(points, table)| {
                encode(points, form, table);
                Ok(())
            })?;
        } else {
            cuda::prepare(self, stream, bases, copies, table.view_mut())?;
        }
        Ok((table, copies))
    }

    pub fn multiples(
        &self,
        stream: &Stream,
        base: &[u64],
        scalars: View<'_, Scalar>,
        output: ViewMut<'_, u64>,
    ) -> Result<()> {
        let (problem, group, outputs) = (*self, self.group, output.len() / self.group.limbs());
        if outputs != scalars.len() {
            return Err(invalid(format!(
                "there are {} scalars for {outputs} outputs",
                scalars.len()
            )));
        }
        if let Some((_, defect)) = (group.cpu.check)(base, Form::Plain, group.b, None) {
            return Err(invalid(format!("the base {}", defect.describe(group))));
        }
        let mut encoded = base.to_vec();
        (group.cpu.encode)(base, Form::Plain, &mut encoded);
        if !runs_on_host(stream, output.len()) {
            return cuda::multiples(self, stream, &encoded, scalars, output);
        }
        stream.compute("msm", (scalars, output), move |(scalars, output)| {
            (group.cpu.multiples)(&problem, &encoded, scalars, output);
            Ok(())
        })
    }
}

fn check_lengths(bases: usize, scalars: usize, outputs: usize) -> Result<()> {
    if bases.checked_mul(outputs) != Some(scalars) {
        return Err(invalid(format!(
            "there are {scalars} scalars, not one for each of {bases} bases and {outputs} outputs"
        )));
    }
    Ok(())
}

/// `allocate` for pieces of `piece` of `len` bases, or for shorter ones while memory runs out.
pub(super) fn shrinking<T>(
    piece: usize,
    len: usize,
    allocate: impl Fn(usize) -> Result<T>,
) -> Result<T> {
    // Pieces of one size, so that the last is not a sliver.
    let mut piece = len.div_ceil(len.div_ceil(piece));
    loop {
        match allocate(piece) {
            Err(error)
                if error.kind() == cudalane::ErrorKind::OutOfMemory && piece > SHORTEST_PIECE =>
            {
                piece = piece.div_ceil(2)
            }
            result => return result,
        }
    }
}

/// Whether a call on this many limbs takes the CPU's branch.
pub(super) fn runs_on_host(stream: &Stream, limbs: usize) -> bool {
    stream.device().kind() == DeviceKind::Cpu || dry_run::is_hopeless::<u64>(stream, limbs)
}
