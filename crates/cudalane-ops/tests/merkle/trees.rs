//! Trees and their openings, against the definition.

use cudalane::{Buffer, Device, Result, Stream};
use cudalane_ops::merkle::{Matrix, Merkle};
use testkit::{Context, Outcome, Rng, Suite, ensure};

use crate::reference::{Reference, Rows, fields, layers};

/// Each matrix's rows and columns.
type Shapes = [(usize, usize)];

pub fn add(suite: &mut Suite) {
    suite.on_devices("trees::every_small_height", |device| {
        (1..=20)
            .try_for_each(|height| check(device, height as u64, &[(height, height)], height % 3))
    });
    suite.on_devices("trees::every_width_around_the_rates", |device| {
        (0..=33).try_for_each(|columns| check(device, columns as u64, &[(3, columns)], 0))
    });
    suite.on_devices("trees::mixed_heights", |device| {
        let shapes = [(5, 2), (37, 9), (1, 3), (37, 0), (19, 17), (5, 15), (37, 8), (2, 0), (3, 1)];
        (0..8).try_for_each(|cap_height| check(device, cap_height as u64, &shapes, cap_height))
    });
    suite.on_devices("trees::layers_of_several_blocks", |device| {
        check(device, 0, &[(1025, 1), (513, 1), (9, 2), (5, 1), (3, 1)], 0)?;
        check(device, 5, &[(512, 3), (2, 1), (1, 1)], 0)
    });
    suite.on_devices("trees::more_matrices_than_a_launch_takes", |device| {
        let shapes = |count, columns: fn(usize) -> usize| -> Vec<_> {
            (0..count).map(|i| (6, columns(i))).chain([(3, 2); 17]).collect()
        };
        check(device, 0, &shapes(16, |_| 1), 0)?;
        check(device, 1, &shapes(17, |i| usize::from(i < 16)), 0)?;
        check(device, 2, &shapes(17, |i| usize::from(i < 5)), 0)?;
        check(device, 3, &shapes(50, |i| i % 7), 1)
    });
    suite.on_gpu("large::like_the_cpu", &[], like_the_cpu);
    suite.on_gpu("large::past_32_bits", &[], past_32_bits);
}

/// The leaves' permutation and the compression's. Eight seeds in a row give every kind.
fn references(seed: u64) -> [Reference; 2] {
    let (rng, field) = (&mut Rng::with_seed(seed), fields()[seed as usize % 2]);
    [2, 4].map(|bit| Reference::new(rng, field, if seed & bit == 0 { 16 } else { 24 }))
}

fn ours([leaves, compression]: &[Reference; 2]) -> Result<Merkle> {
    Merkle::new(&leaves.ours()?, &compression.ours()?)
}

/// A matrix in a random layout, at a random offset, with junk in its gaps.
struct Placed {
    data: Buffer<u32>,
    offset: usize,
    shape: (usize, usize),
    strides: (usize, usize),
}

impl Placed {
    fn new(stream: &Stream, rng: &mut Rng, matrix: &Rows) -> Result<Self> {
        let (rows, columns, gap) = (matrix.len(), matrix[0].len(), rng.usize(..3));
        let strides = rng.choice([(columns + gap, 1), (1, rows + gap), (2 * columns + gap, 2)]);
        let (strides, offset) = (strides.unwrap_or_default(), rng.usize(..4));
        let mut data = vec![u32::MAX; offset + rows * strides.0 + columns * strides.1];
        for (i, j) in (0..rows).flat_map(|i| (0..columns).map(move |j| (i, j))) {
            data[offset + i * strides.0 + j * strides.1] = matrix[i][j];
        }
        Ok(Self { data: stream.upload(&data)?, offset, shape: (rows, columns), strides })
    }

    fn matrix(&self) -> Result<Matrix<'_>> {
        let Self { shape: (rows, columns), strides, .. } = *self;
        Matrix::strided(self.data.slice(self.offset..)?, rows, columns, strides.0, strides.1)
    }
}

/// Commits in one step and in two, and opens every leaf and two that are not there.
fn check(device: &Device, seed: u64, shapes: &Shapes, cap_height: usize) -> Outcome {
    let (stream, rng, hashes) = (device.stream()?, &mut Rng::with_seed(seed), references(seed));
    let draw = |&(rows, columns)| (0..rows).map(|_| hashes[0].draw(rng, columns)).collect();
    let rows: Vec<Rows> = shapes.iter().map(draw).collect();
    let layers = layers(&hashes[0], &hashes[1], &rows);
    let (below, cap) = layers.split_at((layers.len() - 1).saturating_sub(cap_height));

    let placed = rows.iter().map(|m| Placed::new(&stream, rng, m)).collect::<Result<Vec<_>>>()?;
    let matrices = placed.iter().map(Placed::matrix).collect::<Result<Vec<_>>>()?;
    let merkle = ours(&hashes)?.with_cap_height(cap_height);
    let trees = [merkle.commit(&stream, &matrices)?, in_two_steps(&stream, &merkle, &matrices)?];

    let height = rows.iter().map(Vec::len).max().context("no matrices")?;
    let row_of = |index: usize, matrix: &Rows| {
        let halvings = height.next_power_of_two() / matrix.len().next_power_of_two();
        matrix[index / halvings].clone()
    };
    let opening = |index: usize| {
        let path = below.iter().enumerate().map(|(k, layer)| layer[(index >> k) ^ 1].clone());
        rows.iter().map(|matrix| row_of(index, matrix)).chain(path).flatten().collect::<Vec<_>>()
    };
    let mut expected: Vec<u32> = (0..height).rev().flat_map(opening).collect();
    expected.extend(vec![0; 2 * opening(0).len()]);
    let indices: Vec<u32> = (0..height as u32).rev().chain([height as u32, u32::MAX]).collect();
    for tree in trees {
        ensure!(stream.download(tree.cap())? == cap[0].concat(), "the cap of {shapes:?} differs");
        ensure!((tree.height(), tree.path_len()) == (height, below.len()));
        let mut openings =
            stream.upload(&vec![7; 1 + indices.len() * tree.opening_len(&matrices)])?;
        tree.open(&stream, &matrices, &stream.upload(&indices)?, openings.slice_mut(1..)?)?;
        ensure!(
            stream.download(openings.slice(1..)?)? == expected,
            "openings of {shapes:?} differ"
        );
    }
    Ok(())
}

fn in_two_steps(
    stream: &Stream,
    merkle: &Merkle,
    matrices: &[Matrix<'_>],
) -> Result<cudalane_ops::merkle::Tree> {
    let mut sorted = matrices.to_vec();
    sorted.sort_by_key(Matrix::rows);
    let hash = |alike: &[Matrix<'_>]| {
        let mut digests = stream.zeros(1 + 8 * alike[0].rows())?;
        merkle.hash_rows(stream, alike, digests.slice_mut(1..)?).map(|()| digests)
    };
    let digests = sorted.chunk_by(|a, b| a.rows() == b.rows()).map(hash);
    let digests = digests.collect::<Result<Vec<_>>>()?;
    let views = digests.iter().map(|list| list.slice(1..)).collect::<Result<Vec<_>>>()?;
    merkle.commit_hashed(stream, &views)
}

/// Heights whose lowest layers have a launch each, and more indices than a grid has blocks.
fn like_the_cpu(gpu: &Device) -> Outcome {
    for (seed, height) in [(0, 1 << 17), (3, 150_001), (5, 70_000), (6, (1 << 17) - 1)] {
        let hashes = references(seed);
        let data = hashes[0].draw(&mut Rng::with_seed(seed), height * 11);
        let run = |device: &Device| {
            let stream = device.stream()?;
            let data = stream.upload(&data)?;
            let mut matrices = vec![Matrix::column_major(&data, height, 11)?];
            for layer in [1, 2, 4, 11, 16] {
                matrices.push(Matrix::strided(&data, height.div_ceil(1 << layer), 2, 3, 1)?);
            }
            let tree = ours(&hashes)?.commit(&stream, &matrices)?;
            let indices = stream.upload(&(0..height as u32).collect::<Vec<_>>())?;
            let mut openings = stream.zeros(height * tree.opening_len(&matrices))?;
            tree.open(&stream, &matrices, &indices, &mut openings)?;
            Ok::<_, cudalane::Error>([stream.download(tree.cap())?, stream.download(&openings)?])
        };
        ensure!(run(gpu)? == run(&Device::cpu())?, "a height of {height} differs");
    }
    Ok(())
}

/// The last row of a matrix of over 2^32 elements, in either layout, leads to the root.
fn past_32_bits(gpu: &Device) -> Outcome {
    let (stream, hashes) = (gpu.stream()?, references(1));
    let less = ((20 << 30) / gpu.total_memory() * 2).max(1).ilog2();
    let (rows, columns) = (1usize << (26 - less), 65);
    let mut data = stream.zeros::<u32>(rows * columns)?;
    stream.fill(data.slice_mut(rows * columns - 1..)?, 5)?;
    let row = [vec![0; columns - 1], vec![5]].concat();
    for layout in [Matrix::row_major, Matrix::column_major] {
        let matrices = [layout(&data, rows, columns)?];
        let tree = ours(&hashes)?.commit(&stream, &matrices)?;
        let mut opening = stream.zeros(tree.opening_len(&matrices))?;
        tree.open(&stream, &matrices, &stream.upload(&[rows as u32 - 1])?, &mut opening)?;
        let opening = stream.download(&opening)?;
        let climb = |node: Vec<u32>, left| hashes[1].compress(left, &node);
        let root = opening[columns..].chunks(8).fold(hashes[0].hash(&row), climb);
        ensure!(opening[..columns] == row && stream.download(tree.cap())? == root);
    }
    drop(data);
    Ok(gpu.trim()?)
}
