use cudalane::{Device, Result};
use testkit::{Outcome, ensure};

use super::*;
use crate::field::Field;
use crate::merkle::Merkle;
use crate::poseidon2::Poseidon2;

/// Runs each kernel, on odd sizes that take several blocks and launches.
fn everything(device: &Device, hash: &Poseidon2) -> Result<Vec<u32>> {
    let stream = device.stream()?;
    let mut data = stream.upload(&(0..301 * hash.width() as u32).collect::<Vec<_>>())?;
    hash.permute(&stream, &mut data)?;
    let mut matrices = vec![Matrix::strided(&data, 301, 1, 1, 1)?; MOST_MATRICES];
    matrices.push(Matrix::row_major(&data, 301, hash.width())?);
    matrices.push(Matrix::strided(&data, 38, 3, 1, 38)?);
    let tree = Merkle::new(hash, hash)?.commit(&stream, &matrices)?;
    let mut output = stream.zeros(1 + 3 * tree.opening_len(&matrices))?;
    tree.open(&stream, &matrices, &stream.upload(&[0, 300, 301])?, output.slice_mut(1..)?)?;
    hash.grind(&stream, data.slice(..hash.width())?, 1, 7, 6, output.slice_mut(..1)?)?;
    Ok([stream.download(tree.cap())?, stream.download(&output)?].concat())
}

#[test]
#[ignore = "needs a GPU"]
fn every_plan() -> Outcome {
    for instance in &INSTANCES {
        let fields = [Field::baby_bear(), Field::koala_bear()];
        for field in fields.iter().filter(|field| field.modulus() == instance.p) {
            let hash = Poseidon2::new(field, instance.width)?;
            let (gpu, cpu) = (Device::cuda(0)?, Device::cpu());
            ensure!(everything(&gpu, &hash)? == everything(&cpu, &hash)?, "{hash:?} differs");
        }
    }
    Ok(())
}
