//! Checks each call, and sends it to the CPU's body or the GPU's kernels.

use cudalane::{DeviceKind, Result, Stream, View, ViewMut};

use super::cuda::Gpu;
use super::{Form, Pointwise, cpu};
use crate::dry_run;
use crate::field::{FiniteField, invalid};

/// A field, and the form of the data. In each method, no input means in place.
#[derive(Clone, Copy, Debug)]
pub(super) struct Problem<F> {
    pub(super) field: F,
    pub(super) form: Form,
}

impl<E: bytemuck::Pod + Eq + Send + Sync, F: FiniteField<Element = E>> Problem<F> {
    /// The Montgomery form of an input.
    #[inline(always)]
    pub(super) fn encode(&self, x: E) -> E {
        match self.form {
            Form::Plain => self.field.encode(x),
            Form::Montgomery => self.field.admit(x),
        }
    }

    /// The data's form of a Montgomery form.
    pub(super) fn decode(&self, x: E) -> E {
        match self.form {
            Form::Plain => self.field.decode(x),
            Form::Montgomery => x,
        }
    }

    /// The Montgomery form of a value from the host.
    fn scalar(&self, name: &str, x: E) -> Result<E> {
        self.field.check(name, x).map(|()| self.field.encode(x)).map_err(invalid)
    }

    /// The kernels, unless the CPU's branch serves `len` outputs.
    fn gpu<'a>(&self, stream: &'a Stream, len: usize) -> Option<Gpu<'a, F>> {
        let is_cpu = stream.device().kind() == DeviceKind::Cpu;
        (!is_cpu && !dry_run::is_hopeless::<E>(stream, len)).then(|| Gpu::new(stream, *self))
    }

    pub(super) fn pointwise(
        self,
        stream: &Stream,
        operation: Pointwise,
        a: Option<View<'_, E>>,
        b: View<'_, E>,
        output: ViewMut<'_, E>,
    ) -> Result<()> {
        check_len("first operand", a, output.len())?;
        check_len("second operand", Some(b), output.len())?;
        match self.gpu(stream, output.len()) {
            Some(gpu) => gpu.pointwise(operation, a, b, output),
            None => stream.compute("field", (a, b, output), move |(a, b, output)| {
                cpu::pointwise(self, operation, a, b, output);
                Ok(())
            }),
        }
    }

    pub(super) fn scale(
        self,
        stream: &Stream,
        input: Option<View<'_, E>>,
        factor: E,
        output: ViewMut<'_, E>,
    ) -> Result<()> {
        check_len("input", input, output.len())?;
        let factor = self.scalar("factor", factor)?;
        match self.gpu(stream, output.len()) {
            Some(gpu) => gpu.scale(input, factor, output),
            None => on_cpu(stream, input, output, move |data| cpu::scale(self, data, factor)),
        }
    }

    pub(super) fn powers(
        self,
        stream: &Stream,
        first: E,
        ratio: E,
        output: ViewMut<'_, E>,
    ) -> Result<()> {
        let first = self.decode(self.scalar("first term", first)?);
        let ratio = self.scalar("ratio", ratio)?;
        match self.gpu(stream, output.len()) {
            Some(gpu) => gpu.powers(first, ratio, output),
            None => on_cpu(stream, None, output, move |data| cpu::powers(self, first, ratio, data)),
        }
    }

    pub(super) fn invert(
        self,
        stream: &Stream,
        input: Option<View<'_, E>>,
        output: ViewMut<'_, E>,
    ) -> Result<()> {
        check_len("input", input, output.len())?;
        match self.gpu(stream, output.len()) {
            Some(gpu) => gpu.invert(input, output),
            None => on_cpu(stream, input, output, move |data| cpu::invert(self, data)),
        }
    }

    pub(super) fn prefix_product(
        self,
        stream: &Stream,
        input: Option<View<'_, E>>,
        output: ViewMut<'_, E>,
    ) -> Result<()> {
        check_len("input", input, output.len())?;
        match self.gpu(stream, output.len()) {
            Some(gpu) => gpu.prefix_product(input, output),
            None => on_cpu(stream, input, output, move |data| cpu::prefix_product(self, data)),
        }
    }

    pub(super) fn evaluate(
        self,
        stream: &Stream,
        coefficients: View<'_, E>,
        points: View<'_, E>,
        output: ViewMut<'_, E>,
    ) -> Result<()> {
        check_len("list of points", Some(points), output.len())?;
        match self.gpu(stream, output.len()) {
            Some(gpu) => gpu.evaluate(coefficients, points, output),
            None => {
                let operands = (coefficients, points, output);
                stream.compute("field", operands, move |(coefficients, points, output)| {
                    cpu::evaluate(self, coefficients, points, output);
                    Ok(())
                })
            }
        }
    }
}

fn check_len<E: bytemuck::Pod>(name: &str, input: Option<View<'_, E>>, len: usize) -> Result<()> {
    match input.map(|input| input.len()) {
        Some(actual) if actual != len => {
            Err(invalid(format!("the {name} has {actual} elements, but the output has {len}")))
        }
        _ => Ok(()),
    }
}

/// Runs `body` on the output, which first gets a copy of any input.
fn on_cpu<E: bytemuck::Pod + Send + Sync>(
    stream: &Stream,
    input: Option<View<'_, E>>,
    output: ViewMut<'_, E>,
    body: impl Fn(&mut [E]) + Send + Sync + 'static,
) -> Result<()> {
    stream.compute("field", (input, output), move |(input, output)| {
        cpu::copy(input, output);
        body(output);
        Ok(())
    })
}
