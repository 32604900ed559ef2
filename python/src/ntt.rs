//! Number-theoretic transforms along an array's last axis of elements.

use cudalane::{Buffer, Device, DeviceKind, Error, ErrorKind, Result, Stream};
use cudalane_ops::ntt::{self, Batch, Element, Field};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::{exception, require};
use crate::library::{Library, Object};

/// Takes the input and the output, and whether it is the inverse.
type Run = dyn Fn(&Stream, [Array; 2], bool) -> Result<()> + Send + Sync;

/// The tables for one field and one length, on one device.
#[pyclass(frozen)]
pub struct Ntt {
    field: String,
    word_bits: u8,
    run: Box<Run>,
}

#[pymethods]
impl Ntt {
    /// For arrays whose shape ends in `last_axes`.
    #[new]
    fn new(py: Python, gpu: Option<usize>, field: &str, last_axes: Vec<usize>) -> PyResult<Self> {
        py.detach(|| match field {
            "babybear" => Self::of(gpu, field, Field::baby_bear(), &last_axes),
            "koalabear" => Self::of(gpu, field, Field::koala_bear(), &last_axes),
            "goldilocks" => Self::of(gpu, field, Field::goldilocks(), &last_axes),
            "bn254" => Self::of(gpu, field, Field::bn254(), &last_axes),
            "bls12-381" => Self::of(gpu, field, Field::bls12_381(), &last_axes),
            _ => Err(PyValueError::new_err(format!(
                "the field {field:?} is none of babybear, koalabear, goldilocks, bn254 and bls12-381"
            ))),
        })
    }

    fn run<'py>(
        &self,
        library: Library<'py>,
        x: &Object<'py>,
        inverse: bool,
    ) -> PyResult<Object<'py>> {
        let (Self { field, word_bits, run }, input) = (self, library.array(x, "x")?);
        let dtype = input.dtype;
        require!(
            dtype.is_integer(*word_bits),
            PyTypeError,
            "x is {dtype}, but {field} takes uint{word_bits}"
        );
        let (gpu, (out, result)) = (input.gpu, library.empty(x, &input.shape, None)?);
        let arrays = [library.dense(x, input, None)?, result];
        library.run(gpu, move |stream| run(stream, arrays, inverse))?;
        Ok(out)
    }
}

impl Ntt {
    fn of<E: Element>(
        gpu: Option<usize>,
        name: &str,
        field: Field<E>,
        axes: &[usize],
    ) -> PyResult<Self> {
        let len = match (size_of::<E>(), axes) {
            (..=8, &[.., len]) | (32, &[.., len, 4]) => len,
            (bytes, _) => {
                let limbs = if bytes > 8 { ", 4" } else { "" };
                let message = format!("x must have the shape (…, n{limbs}) for {name}");
                return Err(PyValueError::new_err(message));
            }
        };
        let device = gpu.map_or(Ok(Device::cpu()), Device::cuda);
        let plan = device.and_then(|device| ntt::Ntt::new(&device.stream()?, &field, len));
        let plan = plan.map_err(exception)?;
        // Goldilocks takes any word, and a GPU's values could not be seen without waiting for it.
        let checks = name != "goldilocks";
        let run = move |stream: &Stream, [x, y]: [Array; 2], inverse| {
            let (x, mut y) = (x.buffer::<E>(stream)?, y.buffer::<E>(stream)?);
            if checks && stream.device().kind() == DeviceKind::Cpu {
                check_values(stream, field, &x)?;
            }
            let plan = plan.with_batch(Batch::Contiguous(x.len() / len));
            if inverse {
                plan.inverse(stream, &x, &mut y)
            } else {
                plan.forward(stream, &x, &mut y)
            }
        };
        Ok(Self {
            field: name.into(),
            word_bits: 8 * size_of::<E>().min(8) as u8,
            run: Box::new(run),
        })
    }
}

fn check_values<E: Element>(stream: &Stream, field: Field<E>, x: &Buffer<E>) -> Result<()> {
    stream.compute("ntt", x, move |x| {
        x.iter().position(|&value| !field.contains(value)).map_or(Ok(()), |index| {
            let message = format!("element {index} of x is outside the field");
            Err(Error::new(ErrorKind::InvalidInput, "ntt", message))
        })
    })
}
