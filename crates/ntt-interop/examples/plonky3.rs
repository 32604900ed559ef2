//! Extends the columns of a Plonky3 trace, with no conversion on the way in or out.

use cudalane::Device;
use cudalane_ops::ntt::{Basis, Batch, Field, Lde};
use p3_baby_bear::BabyBear;
use p3_dft::{Radix2Dit, TwoAdicSubgroupDft};
use p3_field::{Field as _, PrimeCharacteristicRing};
use p3_matrix::dense::RowMajorMatrix;

const HEIGHT: usize = 1 << 12;
const WIDTH: usize = 37;
const ADDED_BITS: usize = 1;

/// The elements as they lie in memory, in Montgomery form.
fn words(elements: &mut [BabyBear]) -> &mut [u32] {
    // SAFETY: `BabyBear` is a transparent wrapper of a `u32`, and our results are below p.
    unsafe { std::slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), elements.len()) }
}

fn main() -> cudalane::Result<()> {
    let cells = (0..HEIGHT * WIDTH).map(|i| BabyBear::from_usize(i).cube());
    let mut trace = RowMajorMatrix::new(cells.collect(), WIDTH);
    let expected =
        Radix2Dit::default().coset_lde_batch(trace.clone(), ADDED_BITS, BabyBear::GENERATOR);

    let stream = Device::auto()?.stream()?;
    let lde = Lde::new(&stream, &Field::baby_bear(), HEIGHT, 1 << ADDED_BITS)?
        .with_input(Basis::Evaluations)
        .with_batch(Batch::Interleaved(WIDTH));
    let mut extended = BabyBear::zero_vec((HEIGHT * WIDTH) << ADDED_BITS);
    let mut output = stream.zeros(extended.len())?;
    lde.extend(&stream, &stream.upload(words(&mut trace.values))?, &mut output)?;
    stream.download_into(&output, words(&mut extended))?;

    assert!(extended == expected.values);
    println!("{WIDTH} columns extended on {} match Plonky3", stream.device());
    Ok(())
}
