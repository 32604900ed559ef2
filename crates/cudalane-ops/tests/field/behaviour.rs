//! Host arithmetic, errors, odd input, graphs, dry runs and the public header.

use cudalane::{Device, ErrorKind, Grid, Profile, Source, Stream};
use cudalane_ops::field::{Field, FiniteField, Form, MONTY31_HEADER, Quartic, Vectors};
use testkit::{Need, Outcome, Rng, Suite, assert_error};

use crate::exact::{in_place, poison, same};
use crate::formulas::check;
use crate::reference::Reference;

pub fn add(suite: &mut Suite) {
    suite.test("host_arithmetic", &[], host_arithmetic);
    suite.test("dry_run", &[], dry_run);
    suite.on_devices("errors", errors);
    suite.on_devices("unreduced_goldilocks", unreduced_goldilocks);
    suite.on_devices("unreduced_input_stays_in_its_place", |device| {
        unreduced(&device.stream()?, Field::new(3u32, 2)?)?;
        unreduced(&device.stream()?, Field::new(17u64, 3)?)?;
        unreduced(&device.stream()?, Field::bn254())?;
        unreduced(&device.stream()?, Quartic::koala_bear())
    });
    suite.on_devices("powers_of_zero", |device| {
        let (stream, ops) = (&device.stream()?, Vectors::new(&Field::baby_bear()));
        in_place(stream, &[9; 6], &[5, 0, 0, 0, 0, 0], |x| ops.powers(stream, 5, 0, x))
    });
    suite.on_devices("limb_alignment", limb_alignment);
    suite.on_devices("graphs", graphs);
    suite.on_gpu("the_header_serves_a_users_kernel", &[Need::Nvrtc], header);
    suite.on_gpu("large::past_2_31_elements", &[], past_2_31_elements);
}

fn host_arithmetic() -> Outcome {
    macro_rules! compare {
        ($reference:expr) => {
            let (reference, rng) = ($reference, &mut Rng::with_seed(3));
            let field = reference.field;
            for _ in 0..200 {
                let (a, b) = (reference.draw(rng), reference.draw(rng));
                assert_eq!(field.add(a, b), reference.add(a, b));
                assert_eq!(field.sub(a, b), reference.sub(a, b));
                assert_eq!(field.mul(a, b), reference.mul(a, b));
                assert_eq!(field.pow(a, 3), reference.mul(a, reference.mul(a, a)));
                assert!(reference.is_inverse(a, field.inverse(a)), "{a:?}");
            }
        };
    }
    compare!(Reference::prime(Field::koala_bear()));
    compare!(Reference::prime(Field::goldilocks()));
    compare!(Reference::prime(Field::bls12_381()));
    compare!(Reference::quartic(Quartic::baby_bear(), 11));
    compare!(Reference::quartic(Quartic::koala_bear(), 3));
    Ok(())
}

fn errors(device: &Device) -> Outcome {
    let (stream, field, invalid) = (&device.stream()?, Field::baby_bear(), ErrorKind::InvalidInput);
    let (ops, p) = (Vectors::new(&field), field.modulus());
    let (short, long, mut out) = (&stream.zeros(3)?, &stream.zeros(4)?, stream.upload(&[7; 4])?);
    assert_error(
        ops.add(stream, short, long, &mut out),
        invalid,
        &["first operand has 3", "has 4"],
    );
    assert_error(ops.mul_in_place(stream, &mut out, short), invalid, &["second operand has 3"]);
    assert_error(ops.scale(stream, short, 1, &mut out), invalid, &["input has 3"]);
    assert_error(ops.invert(stream, short, &mut out), invalid, &["input has 3"]);
    assert_error(ops.prefix_product(stream, short, &mut out), invalid, &["input has 3"]);
    assert_error(ops.evaluate(stream, long, short, &mut out), invalid, &["points has 3"]);
    assert_error(ops.scale_in_place(stream, &mut out, p), invalid, &["factor", "not below"]);
    assert_error(ops.powers(stream, p, 1, &mut out), invalid, &["first term", "not below"]);
    let (quartic, elements) = (Vectors::new(&Quartic::baby_bear()), out.view_mut().cast()?);
    assert_error(quartic.powers(stream, [1; 4], [0, 0, 0, p], elements), invalid, &["ratio"]);
    same(&stream.download(&out)?, &[7; 4])
}

fn unreduced_goldilocks(device: &Device) -> Outcome {
    let (reference, rng) = (Reference::prime(Field::goldilocks()), &mut Rng::with_seed(4));
    let p = reference.field.modulus();
    let a = (0..600).map(|_| [p, u64::MAX, rng.u64(p..), rng.u64(..)][rng.usize(..4)]).collect();
    let b = (0..600).map(|_| rng.u64(p + 1..)).collect();
    check(&device.stream()?, &reference, &[Form::Plain], &[a, b], [3, p - 1])
}

/// One element with every bit set spoils no more than the results that depend on it.
fn unreduced<F: FiniteField>(stream: &Stream, field: F) -> Outcome {
    for form in [Form::Plain, Form::Montgomery] {
        let (ops, zero) = (Vectors::new(&field).with_form(form), bytemuck::Zeroable::zeroed());
        let (x, mut y) = (&stream.upload(&[zero, poison(), zero])?, stream.zeros(3)?);
        ops.evaluate(stream, x, x, &mut y)?;
        ops.prefix_product(stream, x, &mut y)?;
        ops.invert(stream, x, &mut y)?;
        ops.add_in_place(stream, &mut y, x)?;
        ops.mul_in_place(stream, &mut y, x)?;
        let y = stream.download(&y)?;
        same(&[y[0], y[2]], &[zero; 2])?;
    }
    Ok(())
}

/// Elements of several limbs, in buffers that are aligned only as one limb is.
fn limb_alignment(device: &Device) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(5));
    macro_rules! invert_twice_and_square {
        ($reference:expr) => {
            let (reference, ops) = ($reference, Vectors::new(&$reference.field));
            let x = reference.draws(rng, 700);
            let squares: Vec<_> = x.iter().map(|&x| reference.mul(x, x)).collect();
            in_place(stream, x.as_flattened(), squares.as_flattened(), |limbs| {
                assert_ne!(limbs.address() % 16, 0);
                let mut data = limbs.cast()?;
                ops.invert_in_place(stream, data.view_mut())?;
                ops.invert_in_place(stream, data.view_mut())?;
                ops.mul_in_place(stream, data, &stream.upload(&x)?)
            })?;
        };
    }
    invert_twice_and_square!(Reference::prime(Field::bn254()));
    invert_twice_and_square!(Reference::quartic(Quartic::baby_bear(), 11));
    Ok(())
}

/// Each of these operations takes scratch on a GPU.
fn graphs(device: &Device) -> Outcome {
    const LEN: usize = 1 << 18;
    let (stream, field) = (device.stream()?, Field::goldilocks());
    let (mut x, mut y, one) = (stream.zeros(LEN)?, stream.zeros(1)?, stream.upload(&[1])?);
    let graph = device.capture(|stream| {
        let ops = Vectors::new(&field);
        ops.invert_in_place(stream, &mut x)?;
        ops.prefix_product_in_place(stream, &mut x)?;
        ops.evaluate(stream, &x, &one, &mut y)
    })?;
    for c in [3, 10] {
        stream.fill(&mut x, c)?;
        stream.replay(&graph)?;
        // The sum of c^−i, for i from 1 to LEN.
        let last = field.pow(field.inverse(c), LEN as u64);
        same(&stream.download(&y)?, &[field.mul(field.sub(1, last), field.inverse(c - 1))])?;
    }
    Ok(())
}

fn dry_run() -> Outcome {
    for len in [1 << 24, 1 << 50] {
        let stream = &Device::dry_run(Profile::h100()).stream()?;
        let (ops, mut x, z) = (Vectors::new(&Field::bn254()), stream.zeros(len)?, stream.zeros(1)?);
        let mut y = stream.zeros(1)?;
        let peak = || stream.device().usage().unwrap().peak_bytes;
        let data = peak();
        ops.powers(stream, [1, 0, 0, 0], [2, 0, 0, 0], &mut x)?;
        ops.scale_in_place(stream, &mut x, [2, 0, 0, 0])?;
        assert_eq!(peak(), data);
        ops.prefix_product_in_place(stream, &mut x)?;
        assert!(peak() - data <= data / 500);
        ops.evaluate(stream, &x, &z, &mut y)?;
        assert!((1..=9 << 20).contains(&(peak() - data)));
        ops.invert_in_place(stream, &mut x)?;
        assert!(peak() - data <= data / 3);
    }
    Ok(())
}

fn header(gpu: &Device) -> Outcome {
    const TEXT: &str = r#"
        #include "monty31.cuh"
        extern "C" __global__ void mix(cudalane::Quartic<cudalane::KoalaBear>* data) {
            const auto seven = cudalane::KoalaBear::from_plain(7);
            auto& x = data[threadIdx.x];
            x = (-power(x, 3) + seven) * x.inverse() * seven.inverse() - seven;
        }"#;
    let (stream, reference) = (gpu.stream()?, Reference::quartic(Quartic::koala_bear(), 3));
    let kernel =
        gpu.compile(Source::new(TEXT).header("monty31.cuh", MONTY31_HEADER))?.kernel("mix")?;
    let (field, seven, x) =
        (reference.field, [7, 0, 0, 0], reference.draws(&mut Rng::with_seed(6), 256));
    let mix = |&x| {
        let quotient =
            field.mul(field.sub(seven, field.pow(x, 3)), field.inverse(field.mul(x, seven)));
        field.sub(quotient, seven)
    };
    let expected: Vec<_> = x.iter().map(mix).collect();
    let mut data = stream.upload(&reference.store(Form::Montgomery, &x))?;
    // SAFETY: each thread takes one of the buffer's elements.
    unsafe { stream.launch(&kernel, Grid::new(1u32, x.len()), (&mut data,))? };
    same(&stream.download(&data)?, &reference.store(Form::Montgomery, &expected))
}

/// It takes 8 GiB. Each step leaves powers of g, so any element is easy to check.
fn past_2_31_elements(gpu: &Device) -> Outcome {
    const LEN: usize = (1 << 31) + 5000;
    let (stream, field) = (&gpu.stream()?, Field::baby_bear());
    let (ops, g, mut x) = (Vectors::new(&field), field.generator(), stream.zeros(LEN)?);
    let expect = |x: &cudalane::Buffer<u32>, value: &dyn Fn(u64) -> u32| {
        [0, 1 << 30, 1 << 31, LEN - 1]
            .into_iter()
            .try_for_each(|i| same(&stream.download(x.slice(i..=i)?)?, &[value(i as u64)]))
    };
    ops.powers(stream, 1, g, &mut x)?;
    expect(&x, &|i| field.pow(g, i))?;
    let mut sum = stream.zeros(1)?;
    ops.evaluate(stream, &x, &stream.upload(&[2])?, &mut sum)?;
    let series = field.mul(field.sub(field.pow(2 * g, LEN as u64), 1), field.inverse(2 * g - 1));
    same(&stream.download(&sum)?, &[series])?;
    ops.scale_in_place(stream, &mut x, g)?;
    ops.prefix_product_in_place(stream, &mut x)?;
    ops.invert_in_place(stream, &mut x)?;
    expect(&x, &|i| field.inverse(field.pow(g, (i + 1) * (i + 2) / 2)))?;
    drop(x);
    Ok(gpu.trim()?)
}
