//! Runs zksync-gpu-ffi's own wrappers: cudalane's NTT and MSM, with bellman-cuda's arithmetic.

use zksync_gpu_ffi::*;

const N: usize = 1 << 10;
type Element = [u64; 4];

/// 2^256 modulo the order of BN254's group, and modulo its base field: 1 in Montgomery form.
const SCALAR_ONE: Element =
    [0xac96341c4ffffffb, 0x36fc76959f60cd29, 0x666ea36f7879462e, 0x0e0a77c19a07df2f];
const ONE: Element =
    [0xd35d438dc58f0d9d, 0x0a78eb28f5c70b3d, 0x666ea36f7879462c, 0x0e0a77c19a07df2f];
const TWO: Element =
    [0xa6ba871b8b1e1b3a, 0x14f1d651eb8e167b, 0xccdd46def0f28c58, 0x1c14ef83340fbe5e];
const FOUR: Element =
    [0x115482203dbf392d, 0x926242126eaa626a, 0xe16a48076063c052, 0x07c5909386eddc93];
const SIXTEEN: Element =
    [0x45520880f6fce4b4, 0x49890849baa989a8, 0x85a9201d818f014a, 0x1f16424e1bb7724f];

fn bytes(elements: &[Element]) -> Vec<u8> {
    elements.iter().flatten().flat_map(|limb| limb.to_le_bytes()).collect()
}

/// The polynomial x^degree.
fn monomial(degree: usize) -> Vec<u8> {
    bytes(&(0..N).map(|i| if i == degree { SCALAR_ONE } else { [0; 4] }).collect::<Vec<_>>())
}

fn main() -> Result<(), GpuError> {
    // Every base is the generator, (1, 2).
    let context = GpuContext::init(0, &bytes(&[ONE, TWO].repeat(N)))?;
    let (stream, len) = (context.get_exec_stream(), 32 * N);

    // x^700 · x^324 is 1, modulo x^N − 1.
    let factors = [monomial(700), monomial(N - 700)];
    let [a, b] = factors.each_ref().map(|factor| alloc_and_copy(&context, factor, stream));
    let (a, b) = (a?, b?);
    raw_ntt(&context, a, len, false, false)?;
    raw_ntt(&context, b, len, false, false)?;
    raw_mul_assign(&context, a, b, len)?;
    raw_ntt(&context, a, len, true, true)?;
    let sums = raw_msm(&context, a, len)?;
    let mut product = vec![0; len];
    copy_and_free(&mut product, a, stream)?;
    stream.sync()?;
    context.get_d2h_stream().sync()?;
    assert!(product == monomial(0));
    // So the sum is the generator, which the library gives with z = 2.
    assert!(sums[..96] == bytes(&[FOUR, SIXTEEN, TWO]));
    assert!(sums.chunks(96).take(254).skip(1).all(|point| point[64..] == [0; 32]));
    println!("ok");
    Ok(())
}
