//! Each operation against its formula.

use std::fmt::Debug;
use std::iter::successors;

use bytemuck::Pod;
use cudalane::{Device, Stream};
use cudalane_ops::field::{FiniteField, Form, Vectors};
use testkit::{Context, Outcome, Rng, Suite, ensure};

use crate::exact::{in_place, out_of_place, same};
use crate::reference::Reference;

/// They straddle a vector, a warp's step and segment, a block's groups and the CPU's chunk.
const LENGTHS: [usize; 9] = [0, 1, 2, 5, 64, 257, 512, 1025, 4099];
const FORMS: [Form; 2] = [Form::Plain, Form::Montgomery];

pub fn add<F: FiniteField>(suite: &mut Suite, name: &str, reference: Reference<F>) {
    let other = reference.clone();
    suite.on_devices(&format!("{name}::matches_the_formulas"), move |device| {
        let (stream, rng) = (device.stream()?, &mut Rng::with_seed(1));
        for len in LENGTHS {
            let inputs = [reference.draws(rng, len), reference.units(rng, len)];
            let scalars = [reference.units(rng, 1)[0], reference.units(rng, 1)[0]];
            check(&stream, &reference, &FORMS, &inputs, scalars)
                .with_context(|| format!("length {len}"))?;
        }
        Ok(())
    });
    suite.on_gpu(&format!("{name}::long_vectors_match_the_cpu"), &[], move |gpu| {
        long_vectors(gpu, &other)
    });
}

/// Checks every operation. The prefix product is taken of both `a` and `b`.
pub fn check<E: Pod + Debug + Eq, F: FiniteField<Element = E>>(
    stream: &Stream,
    reference: &Reference<F>,
    forms: &[Form],
    [a, b]: &[Vec<E>; 2],
    [first, ratio]: [E; 2],
) -> Outcome {
    let zip = |combine: fn(&Reference<F>, E, E) -> E| -> Vec<E> {
        a.iter().zip(b).map(|(&a, &b)| combine(reference, a, b)).collect()
    };
    let [sums, differences, products] = [Reference::add, Reference::sub, Reference::mul].map(zip);
    let scaled: Vec<_> = a.iter().map(|&x| reference.mul(x, ratio)).collect();
    let powers = successors(Some(first), |&x| Some(reference.mul(x, ratio)));
    let powers: Vec<_> = powers.take(a.len()).collect();
    let prefixes = [a, b].map(|x| {
        let step = |product: &mut E, &x| {
            *product = reference.mul(*product, x);
            Some(*product)
        };
        x.iter().scan(reference.one(), step).collect::<Vec<_>>()
    });
    let points = [ratio, E::zeroed(), first];
    let values = points.map(|z| reference.evaluate(a, z));
    let cubic = &b[..b.len().min(4)];
    let cubic_values: Vec<_> = a.iter().map(|&z| reference.evaluate(cubic, z)).collect();

    // An inverse is unique, so the first that passes its check is the one to expect.
    let mut inverses = stream.upload(a)?;
    Vectors::new(&reference.field).invert_in_place(stream, &mut inverses)?;
    let inverses = stream.download(&inverses)?;
    for (&x, &y) in a.iter().zip(&inverses) {
        ensure!(reference.is_inverse(x, y), "{y:?} is not the inverse of {x:?}");
    }

    for &form in forms {
        let ops = Vectors::new(&reference.field).with_form(form);
        let store =
            |x: &[E]| if form == Form::Plain { x.to_vec() } else { reference.store(form, x) };
        let (a, b) = (&store(a), &store(b));
        let (on_a, on_b) = (&stream.upload(a)?, &stream.upload(b)?);
        macro_rules! both_ways {
            ($name:ident, $in_place:ident, $input:expr, $expected:expr $(, $operand:expr)?) => {
                let (expected, name) = (store($expected), format!("{}, {form:?}", stringify!($name)));
                out_of_place(stream, $input, &expected, |x, y| ops.$name(stream, x, $($operand,)? y))
                    .with_context(|| name.clone())?;
                in_place(stream, $input, &expected, |x| ops.$in_place(stream, x $(, $operand)?))
                    .with_context(|| name + ", in place")?;
            };
        }
        both_ways!(add, add_in_place, a, &sums, on_b);
        both_ways!(sub, sub_in_place, a, &differences, on_b);
        both_ways!(mul, mul_in_place, a, &products, on_b);
        both_ways!(scale, scale_in_place, a, &scaled, ratio);
        both_ways!(invert, invert_in_place, a, &inverses);
        both_ways!(prefix_product, prefix_product_in_place, a, &prefixes[0]);
        both_ways!(prefix_product, prefix_product_in_place, b, &prefixes[1]);
        in_place(stream, a, &store(&powers), |x| ops.powers(stream, first, ratio, x))
            .with_context(|| format!("powers, {form:?}"))?;
        out_of_place(stream, &store(&points), &store(&values), |z, y| {
            ops.evaluate(stream, on_a, z, y)
        })
        .with_context(|| format!("evaluate at a few points, {form:?}"))?;
        let cubic = on_b.slice(..cubic.len())?;
        out_of_place(stream, a, &store(&cubic_values), |z, y| ops.evaluate(stream, cubic, z, y))
            .with_context(|| format!("evaluate at many points, {form:?}"))?;
    }
    Ok(())
}

/// Long enough for three levels of each recursion.
fn long_vectors<F: FiniteField>(gpu: &Device, reference: &Reference<F>) -> Outcome {
    const LEN: usize = (1 << 20) + 2051;
    let rng = &mut Rng::with_seed(2);
    let [a, b] = [reference.draws(rng, 1000), reference.units(rng, 1000)]
        .map(|pool| (0..LEN).map(|_| pool[rng.usize(..pool.len())]).collect::<Vec<_>>());
    let run = |device: &Device, form| -> cudalane::Result<Vec<_>> {
        let (stream, ops) = (&device.stream()?, Vectors::new(&reference.field).with_form(form));
        let (on_a, on_b, mut out) = (&stream.upload(&a)?, &stream.upload(&b)?, stream.zeros(LEN)?);
        let step = |i| {
            match i {
                0 => ops.mul(stream, on_a, on_b, &mut out),
                1 => ops.invert_in_place(stream, &mut out),
                2 => ops.powers(stream, b[0], b[1], &mut out),
                3 => ops.prefix_product(stream, on_b, &mut out),
                4 => ops.evaluate(stream, on_a, on_b.slice(..1)?, out.slice_mut(..1)?),
                _ => ops.evaluate(
                    stream,
                    on_a.slice(..700)?,
                    on_b.slice(..999)?,
                    out.slice_mut(..999)?,
                ),
            }?;
            stream.download(&out)
        };
        (0..6).map(step).collect()
    };
    for form in FORMS {
        for (step, (found, expected)) in
            run(gpu, form)?.iter().zip(run(&Device::cpu(), form)?).enumerate()
        {
            same(found, &expected).with_context(|| format!("step {step}, {form:?}"))?;
        }
    }
    Ok(())
}
