//! Errors, graphs, dry runs and launches.

use cudalane::{Device, ErrorKind, Profile, Result};
use cudalane_ops::field::Field;
use cudalane_ops::merkle::{Matrix, Merkle};
use cudalane_ops::poseidon2::Poseidon2;
use testkit::{Need, Outcome, Suite, assert_error, ensure, sim};

pub fn add(suite: &mut Suite) {
    suite.test("bad_parameters_are_named", &[], bad_parameters);
    suite.on_devices("bad_buffers_are_named", bad_buffers);
    suite.on_devices("words_past_p_do_no_harm", words_past_p);
    suite.on_devices("a_graph_commits_to_new_data", graph);
    suite.test("a_dry_run_counts_the_tree", &[], dry_run);
    suite.on_sim("small_trees_take_few_launches", &[Need::Nvrtc], &[], launches);
}

fn narrow() -> Result<Poseidon2> {
    Poseidon2::new(&Field::koala_bear(), 16)
}

fn merkle() -> Result<Merkle> {
    Merkle::new(&narrow()?, &narrow()?)
}

#[track_caller]
fn refused<T>(result: Result<T>, words: &[&str]) {
    assert_error(result, ErrorKind::InvalidInput, words);
}

fn bad_parameters() -> Outcome {
    refused(Poseidon2::new(&Field::new(17, 3)?, 16), &["modulus 17"]);
    refused(Poseidon2::new(&Field::baby_bear(), 32), &["width is 32"]);
    let (hash, p) = (narrow()?, Field::koala_bear().modulus());
    for (initial, terminal) in [(0, 0), (16, 32), (17, 17), (80, 80)] {
        let result = hash.with_round_constants(&vec![0; initial], &[], &vec![0; terminal]);
        refused(result, &[&format!("{initial} initial and {terminal} terminal")]);
    }
    refused(hash.with_round_constants(&[0; 16], &[0; 97], &[0; 16]), &["97 partial"]);
    refused(hash.with_round_constants(&[0; 16], &[p], &[0; 16]), &["constant", &p.to_string()]);
    refused(hash.permute_on_host(&mut [0; 17]), &["17 words"]);
    let other = Poseidon2::new(&Field::baby_bear(), 16)?;
    refused(Merkle::new(&hash, &other), &["KoalaBear", "BabyBear"]);
    ensure!(hash == narrow()? && hash != other);
    Ok(())
}

fn bad_buffers(device: &Device) -> Outcome {
    let (stream, hash, merkle) = (device.stream()?, narrow()?, merkle()?);
    let (data, mut output) = (stream.zeros::<u32>(16)?, stream.zeros::<u32>(17)?);
    refused(hash.permute(&stream, &mut output), &["17 words"]);
    refused(hash.grind(&stream, &data, 0, 0, 1, &mut output), &["witness has 17"]);
    let mut grind = |len, input, at, bits| {
        hash.grind(&stream, data.slice(..len)?, input, at, bits, output.slice_mut(..1)?)
    };
    refused(grind(15, 0, 0, 1), &["state has 15"]);
    refused(grind(16, 16, 0, 1), &["no element 16"]);
    refused(grind(16, 0, 20, 1), &["no element 20"]);
    refused(grind(16, 0, 0, 31), &["31 bits"]);

    refused(Matrix::row_major(&data, 3, 5), &["16 elements", "3 × 5"]);
    refused(Matrix::column_major(&data, usize::MAX, 2), &["16 elements"]);
    refused(Matrix::strided(&data, 3, 3, 7, 1), &["reaches past"]);
    refused(Matrix::strided(&data, 3, 3, usize::MAX / 2 + 1, 1), &["reaches past"]);
    let tall = |rows| Matrix::strided(&data, rows, 1, 0, 0);
    refused(merkle.commit(&stream, &[]), &["at least one row"]);
    refused(merkle.commit(&stream, &[tall(0)?]), &["at least one row"]);
    refused(merkle.commit(&stream, &[tall(usize::MAX)?]), &["past the limit"]);
    for rows in [0, 3, 6] {
        refused(merkle.commit(&stream, &[tall(7)?, tall(rows)?]), &[&format!("of {rows} "), "7"]);
    }
    refused(merkle.hash_rows(&stream, &[], &mut output), &["17 words"]);
    refused(merkle.hash_rows(&stream, &[tall(3)?], output.slice_mut(1..)?), &["3 rows", "2 dig"]);
    merkle.hash_rows(&stream, &[tall(0)?], output.slice_mut(..0)?)?;
    refused(merkle.commit_hashed(&stream, &[data.view(), data.view()]), &["two lists"]);

    let (tree, none) = (merkle.commit(&stream, &[tall(4)?])?, data.slice(..0)?);
    refused(tree.open(&stream, &[tall(3)?], &data, &mut output), &["height of 3"]);
    refused(tree.open(&stream, &[], &data, &mut output), &["17 words", "256"]);
    refused(Matrix::strided(&data, 4, usize::MAX, 0, 0), &["a row of", "16 elements"]);
    tree.open(&stream, &[], none, output.slice_mut(..0)?)?;

    let stream = Device::dry_run(Profile::h100()).stream()?;
    let (long, mut output) = (stream.zeros(1 << 33)?, stream.zeros(8)?);
    let tree = merkle.commit(&stream, &[Matrix::strided(&long, 4, 1, 0, 0)?])?;
    let wide = [Matrix::strided(&long, 4, long.len(), 0, 1)?];
    assert_error(tree.open(&stream, &wide, &long, &mut output), ErrorKind::Overflow, &[]);
    Ok(())
}

fn words_past_p(device: &Device) -> Outcome {
    let stream = device.stream()?;
    let mut data = stream.upload(&[u32::MAX; 160])?;
    let tree = merkle()?.commit(&stream, &[Matrix::row_major(&data, 10, 16)?])?;
    narrow()?.permute(&stream, &mut data)?;
    ensure!(stream.download(tree.cap())?.len() == 8);
    Ok(())
}

fn graph(device: &Device) -> Outcome {
    let (stream, hash, merkle) = (device.stream()?, narrow()?, merkle()?);
    let (mut data, index) = (stream.zeros::<u32>(1001 * 16)?, stream.upload(&[1000])?);
    let work = |stream: &cudalane::Stream, data: &cudalane::Buffer<u32>| {
        let mut matrices = vec![Matrix::row_major(data, 1001, 16)?; 17];
        matrices.push(Matrix::strided(data, 251, 3, 1, 1)?);
        let tree = merkle.commit(stream, &matrices)?;
        let mut output = stream.zeros(1 + tree.opening_len(&matrices))?;
        tree.open(stream, &matrices, &index, output.slice_mut(1..)?)?;
        let (witness, opening) = output.view_mut().split_at(1)?;
        hash.grind(stream, opening.slice(opening.len() - 16..)?, 0, 7, 5, witness)?;
        Ok(output)
    };
    let (graph, output) = device.capture_returning(|stream| work(stream, &data))?;
    for _ in 0..2 {
        hash.permute(&stream, &mut data)?;
        stream.replay(&graph)?;
        ensure!(stream.download(&output)? == stream.download(&work(&stream, &data)?)?);
    }
    Ok(())
}

fn dry_run() -> Outcome {
    for (log_rows, fits) in [(23, true), (32, false)] {
        let device = Device::dry_run(Profile::h100());
        let (stream, rows) = (device.stream()?, 1usize << log_rows);
        let data = stream.zeros(rows * 16)?;
        let matrices = [Matrix::column_major(&data, rows, 16)?];
        let tree = merkle()?.commit(&stream, &matrices)?;
        let usage = device.usage().unwrap();
        ensure!((usage.peak_bytes, usage.fits) == (128 * rows - 32, fits), "{usage:?}");
        let mut opening = stream.zeros(tree.opening_len(&matrices))?;
        tree.open(&stream, &matrices, data.slice(..1)?, &mut opening)?;
    }
    let stream = Device::dry_run(Profile::h100()).stream()?;
    Ok(narrow()?.permute(&stream, &mut stream.zeros(1 << 50)?)?)
}

fn launches() -> Outcome {
    let (stream, merkle) = (Device::cuda(0)?.stream()?, merkle()?);
    let data = stream.zeros(8)?;
    let launches = || sim::calls("cuLaunchKernel") + sim::calls("cuLaunchKernelEx");
    for (rows, expected) in [(1, 1), (256, 2), (1024, 3)] {
        let before = launches();
        merkle.commit(&stream, &[Matrix::strided(&data, rows, 8, 0, 1)?])?;
        ensure!(launches() - before == expected, "{rows} rows took {}", launches() - before);
    }
    // The built-in kernels stay loaded.
    sim::expect_leaks();
    Ok(())
}
