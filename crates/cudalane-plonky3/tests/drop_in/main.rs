//! `Dft`, `Mmcs` and the permutations under them, against Plonky3's own.

#[path = "../../../cudalane-ops/tests/common/orders.rs"]
mod orders;
mod raw;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;

use cudalane::{Device, ErrorKind, PoolOptions, Profile, Stream};
use cudalane_ops::poseidon2::Poseidon2;
use cudalane_plonky3::{Dft, Field, Hashing, Mmcs};
use p3_baby_bear::{BabyBear, default_babybear_poseidon2_16, default_babybear_poseidon2_24};
use p3_commit::{BatchOpeningRef, Mmcs as _};
use p3_dft::{Radix2Dit, TwoAdicSubgroupDft};
use p3_koala_bear::{
    KoalaBear, Poseidon2KoalaBear, default_koalabear_poseidon2_16, default_koalabear_poseidon2_24,
};
use p3_matrix::Matrix;
use p3_matrix::bitrev::BitReversibleMatrix;
use p3_matrix::dense::RowMajorMatrix;
use p3_merkle_tree::MerkleTreeMmcs;
use p3_symmetric::{PaddingFreeSponge, Permutation, TruncatedPermutation};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use testkit::{Context, Outcome, Rng, Suite, assert_error, ensure};

fn main() -> ExitCode {
    let mut suite = Suite::new();
    suite.test("default_constants_are_plonky3s", &[], default_constants);
    suite.on_devices("transforms_match", |device| {
        transforms::<BabyBear>(device).and_then(|()| transforms::<KoalaBear>(device))
    });
    suite.on_devices("trees_match", |device| {
        (0..4).try_for_each(|cap_height| trees(device, baby_bear_trees(cap_height)))?;
        (0..4).try_for_each(|cap_height| trees(device, koala_bear_trees(cap_height)))
    });
    suite.on_gpu("large_matrices_match", &[], large_matrices);
    suite.on_devices("a_device_that_fails_gives_way_to_the_cpu", failures);
    suite.test("misuse_is_named", &[], misuse);
    raw::add(&mut suite);
    suite.run()
}

/// Makes a `MerkleTreeMmcs` from a field, the sponge's width and rate, and the compression's width.
macro_rules! stock {
    ($field:ty, $sizes:tt, $leaves:expr, $compression:expr, $cap_height:expr) => {{
        type Packing = <$field as p3_field::Field>::Packing;
        const SIZES: [usize; 3] = $sizes;
        MerkleTreeMmcs::<Packing, Packing, _, _, 2, 8>::new(
            PaddingFreeSponge::<_, { SIZES[0] }, { SIZES[1] }, 8>::new($leaves),
            TruncatedPermutation::<_, 2, 8, { SIZES[2] }>::new($compression),
            $cap_height,
        )
    }};
}

fn baby_bear_trees(cap_height: usize) -> impl Hashing<BabyBear> {
    let (leaves, compression) = (default_babybear_poseidon2_24(), default_babybear_poseidon2_16());
    stock!(BabyBear, [24, 16, 16], leaves, compression, cap_height)
}

/// With the user's own constants and numbers of rounds.
fn koala_bear_trees(cap_height: usize) -> impl Hashing<KoalaBear> {
    let rng = &mut SmallRng::seed_from_u64(1);
    let leaves = Poseidon2KoalaBear::<16>::new_from_rng_128(rng);
    let compression = Poseidon2KoalaBear::<24>::new_from_rng(6, 31, rng);
    stock!(KoalaBear, [16, 8, 24], leaves, compression, cap_height)
}

fn matrix<F: Field>(height: usize, width: usize) -> RowMajorMatrix<F> {
    let mut rng = Rng::with_seed((height << 20 | width) as u64);
    RowMajorMatrix::new((0..height * width).map(|_| F::from_u32(rng.u32(..))).collect(), width)
}

fn default_constants() -> Outcome {
    fn compare<F: Field, const WIDTH: usize>(stock: impl Permutation<[F; WIDTH]>) -> Outcome {
        let state: [F; WIDTH] = std::array::from_fn(|i| F::from_usize(i * i));
        let mut words = state.map(|x| x.to_unique_u32());
        let field = cudalane_ops::field::Field::new(F::ORDER_U32, F::GENERATOR.as_canonical_u32())?;
        Poseidon2::new(&field, WIDTH)?.permute_on_host(&mut words)?;
        ensure!(words == stock.permute(state).map(|x| x.to_unique_u32()), "width {WIDTH} differs");
        Ok(())
    }
    compare::<BabyBear, 16>(default_babybear_poseidon2_16())?;
    compare::<BabyBear, 24>(default_babybear_poseidon2_24())?;
    compare::<KoalaBear, 16>(default_koalabear_poseidon2_16())?;
    compare::<KoalaBear, 24>(default_koalabear_poseidon2_24())
}

/// The result of each kind of transform.
fn transform<F: Field>(
    dft: &impl TwoAdicSubgroupDft<F>,
    input: &RowMajorMatrix<F>,
) -> Vec<RowMajorMatrix<F>> {
    let (x, shift) = (|| input.clone(), F::from_u32(123_456_789));
    let evaluations = [
        dft.dft_batch(x()),
        dft.coset_dft_batch(x(), shift),
        dft.coset_dft_batch(x(), F::ZERO),
        dft.lde_batch(x(), 0),
        dft.coset_lde_batch(x(), 1, F::GENERATOR),
        dft.coset_lde_batch(x(), 3, shift),
        dft.coset_lde_batch(x(), 1, F::ZERO),
        dft.coset_lde_batch_with_transform(x(), 2, shift, |matrix, _| matrix.values[0] += F::ONE),
    ];
    let coefficients = [dft.idft_batch(x()), dft.coset_idft_batch(x(), shift)];
    evaluations.into_iter().map(Matrix::to_row_major_matrix).chain(coefficients).collect()
}

fn transforms<F: Field>(device: &Device) -> Outcome {
    let (ours, stock) = (Dft::<F>::new(&device.stream()?)?, Radix2Dit::default());
    for (height, width) in [(1, 1), (1, 5), (2, 3), (64, 1), (16, 45), (2048, 7)] {
        let input = matrix(height, width);
        ensure!(
            transform(&ours, &input) == transform(&stock, &input),
            "{height} × {width} differs"
        );
    }
    ours.take_failure().map_or(Ok(()), |error| Err(error.into()))
}

/// Commits with both, opens single leaves and sets of them, and verifies.
fn compare<F: Field, S: Hashing<F>, M: Matrix<F> + Clone>(
    ours: &Mmcs<S>,
    stock: &S,
    matrices: Vec<M>,
) -> Outcome {
    let shapes: Vec<_> = matrices.iter().map(Matrix::dimensions).collect();
    let ((cap, data), (expected, theirs)) = (ours.commit(matrices.clone()), stock.commit(matrices));
    ensure!(cap == expected, "the cap of {shapes:?} differs");
    let (height, mut rng) = (ours.get_max_height(&data), Rng::with_seed(1));
    for index in [0, height / 2, height - 1] {
        let (mut rows, path) = ours.open_batch(index, &data).unpack();
        ensure!((rows.clone(), path.clone()) == stock.open_batch(index, &theirs).unpack());
        let verifies = |rows: &[Vec<F>]| {
            ours.verify_batch(&cap, &shapes, index, BatchOpeningRef::new(rows, &path)).is_ok()
        };
        ensure!(verifies(&rows));
        rows[0][0] += F::ONE;
        ensure!(!verifies(&rows));
    }
    for count in [0, 1, 5, 40] {
        let indices: Vec<_> = (0..count).map(|_| rng.usize(..height)).collect();
        let (rows, proof) = ours.open_multi_batch(&indices, &data);
        let expected = stock.open_multi_batch(&indices, &theirs);
        ensure!(rows == expected.0 && proof.sibling_hashes == expected.1.sibling_hashes);
        ensure!(ours.verify_multi_batch(&cap, &shapes, &indices, &rows, &proof).is_ok());
    }
    Ok(())
}

fn trees<F: Field>(device: &Device, stock: impl Hashing<F>) -> Outcome {
    let ours = Mmcs::new(&device.stream()?, stock.clone())?;
    let cases: [&[_]; 7] = [
        &[(1, 1)],
        &[(3, 8), (3, 9)],
        &[(64, 16), (1, 2), (32, 33), (64, 1), (4, 5)],
        &[(59, 7), (8, 1), (30, 17), (15, 24), (59, 30), (2, 3)],
        &[(1000, 3), (63, 2)],
        &[(8, 3); 40],
        &[(128, 300), (128, 1)],
    ];
    for shapes in cases {
        let matrices = shapes.iter().map(|&(height, width)| matrix::<F>(height, width));
        compare(&ours, &stock, matrices.collect())?;
    }
    let stored = matrix::<F>(32, 5);
    let reordered = stored.as_view().bit_reverse_rows();
    let (cap, _) = ours.commit_matrix(reordered);
    ensure!(cap == stock.commit_matrix(stored.as_view().bit_reverse_rows()).0);
    ours.take_failure().map_or(Ok(()), |error| Err(error.into()))
}

/// Matrices that reach the device in three batches, and a row that is longer than a piece.
fn large_matrices(gpu: &Device) -> Outcome {
    let (stream, stock) = (gpu.stream()?, baby_bear_trees(0));
    let (dft, ours) = (Dft::new(&stream)?, Mmcs::new(&stream, stock.clone())?);
    let input = matrix::<BabyBear>(1 << 15, 1100);
    let extended = dft.lde_batch(input.clone(), 1).bit_reverse_rows();
    ensure!(extended.split_rows(1 << 15).0.bit_reverse_rows().to_row_major_matrix() == input);
    let other = matrix(1 << 16, 3);
    compare(&ours, &stock, vec![extended.as_view(), input.as_view(), other.as_view()])?;
    compare(&ours, &stock, vec![matrix(1, 600_000)])?;
    dft.take_failure().or(ours.take_failure()).map_or(Ok(()), |error| Err(error.into()))
}

/// The stream's pool has room for a small commitment, and is then filled.
fn failures(device: &Device) -> Outcome {
    const LIMIT: usize = 64 << 10;
    let pool = device.create_pool(PoolOptions::new().limit(LIMIT))?;
    let (stream, stock) = (device.stream()?.with_pool(&pool)?, baby_bear_trees(0));
    let (dft, ours) = (Dft::new(&stream)?, Mmcs::new(&stream, stock.clone())?);
    let ran_out = |failure: Option<cudalane::Error>| {
        assert_error::<()>(Err(failure.context("nothing failed")?), ErrorKind::OutOfMemory, &[]);
        Outcome::Ok(())
    };
    let (small, large) = (matrix::<BabyBear>(16, 4), matrix(1024, 32));

    ensure!(transform(&dft.clone(), &large) == transform(&Radix2Dit::default(), &large));
    ran_out(dft.take_failure())?;
    compare(&ours, &stock, vec![large])?;
    ran_out(ours.take_failure())?;

    let (data, theirs) = (ours.commit_matrix(small.clone()).1, stock.commit_matrix(small).1);
    ensure!(dft.take_failure().is_none() && ours.take_failure().is_none());
    let _ballast: Vec<_> = std::iter::from_fn(|| stream.zeros::<u8>(64).ok()).collect();
    ensure!(ours.open_batch(9, &data).unpack() == stock.open_batch(9, &theirs).unpack());
    ran_out(ours.take_failure())
}

/// The message with which `work` panics.
fn panic_of<T>(work: impl FnOnce() -> T) -> String {
    let payload = catch_unwind(AssertUnwindSafe(work)).err();
    payload.and_then(|payload| payload.downcast_ref().cloned()).unwrap_or_default()
}

fn misuse() -> Outcome {
    let (stream, dry): (Stream, _) = (Device::cpu().stream()?, Device::dry_run(Profile::h100()));
    assert_error(Dft::<BabyBear>::new(&dry.stream()?), ErrorKind::Unsupported, &["dry run"]);
    assert_error(Mmcs::new(&dry.stream()?, baby_bear_trees(0)), ErrorKind::Unsupported, &["dry"]);
    let (wide, narrow) = (default_babybear_poseidon2_24(), default_babybear_poseidon2_16());
    let slow = Mmcs::new(&stream, stock!(BabyBear, [24, 8, 16], wide, narrow, 0));
    assert_error(slow, ErrorKind::Unsupported, &["rate of 16, not 8"]);

    let (dft, ours) = (Dft::<BabyBear>::default(), Mmcs::new(&stream, baby_bear_trees(0))?);
    ensure!(panic_of(|| dft.dft_batch(matrix(3, 1))).contains("3 is not a power of two"));
    ensure!(panic_of(|| dft.lde_batch(matrix(1, 1), usize::MAX)).contains("two-adicity"));
    ensure!(panic_of(|| ours.commit(vec![matrix(7, 1), matrix(3, 1)])).contains("height of 3"));
    let (_, data) = ours.commit_matrix(matrix(5, 1));
    ensure!(panic_of(|| ours.open_batch(5, &data)).contains("index 5 out of bounds"));
    ensure!(dft.take_failure().is_none() && ours.take_failure().is_none());
    Ok(())
}
