//! What the safe layer costs beside the raw driver and raw cuBLAS.

mod raw;

use std::cell::RefCell;
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use cudalane::blas::{Blas, Product};
use cudalane::{Buffer, Grid, Kernel, Stream, sys};

use self::raw::Raw;
pub use self::raw::with_context;
use super::timing::{race, repeat, wall};
use super::{Bench, Measurement};

/// `sum[0] += a[0] + b[0]`, as PTX so that the suite needs only the driver.
const PTX: &str = "
.version 7.0
.target sm_75
.address_size 64
.visible .entry accumulate(.param .u64 a, .param .u64 b, .param .u64 sum) {
  .reg .u64 p;
  .reg .u32 x, y;
  ld.param.u64 p, [a];
  ld.u32 x, [p];
  ld.param.u64 p, [b];
  ld.u32 y, [p];
  add.u32 x, x, y;
  ld.param.u64 p, [sum];
  red.add.u32 [p], x;
  ret;
}";

const ROUNDS: usize = 101;
/// Calls in a round. They fit in the driver's queue, so the host's cost is not hidden by waiting.
const CALLS: usize = 250;
const GRAPH_KERNELS: usize = 20;

pub fn run(bench: &mut Bench) -> Result<()> {
    if !bench.is_gpu() {
        let (case, stream) = ("allocate and free 1 MiB", bench.stream.clone());
        if bench.begin(case) {
            ensure!(
                stream.download(&stream.zeros::<u8>(1 << 20)?)? == vec![0; 1 << 20],
                "{case} is wrong"
            );
            let ms = repeat(ROUNDS, || {
                each_call(&stream, || Ok(stream.zeros::<u8>(1 << 20).map(drop)?))
            })?;
            bench.record(case, ms, None, &[])?;
        }
        return Ok(());
    }
    let stream = bench.stream.clone();
    let raw = Raw::new(&stream, PTX, c"accumulate")?;
    let calls = |bench: &mut Bench, suffix| {
        launches(bench, &raw, suffix).and_then(|()| allocation(bench, &raw, suffix))
    };
    // A thread has no current context unless the CUDA runtime or `Device::make_current` gave it one.
    calls(bench, "")?;
    with_context(stream.device(), || calls(bench, ", context current"))?;
    pinned(bench, &raw)?;
    match sys::cublas() {
        Ok(_) => blas(bench, &raw),
        Err(error) => {
            bench.note(error);
            Ok(())
        }
    }
}

/// The host's time for one `call`, from a round that starts on an idle stream.
fn each_call(stream: &Stream, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let ms = wall(|| (0..CALLS).try_for_each(|_| call()))?;
    stream.synchronize()?;
    Ok(ms / CALLS as f64)
}

/// Races `ours` with `theirs`, which runs with the context current, as a raw caller's would be.
fn compare(
    bench: &mut Bench,
    (case, peer): (&str, &str),
    mut ours: impl FnMut() -> Result<()>,
    mut theirs: impl FnMut() -> Result<()>,
    check: impl FnOnce() -> Result<bool>,
) -> Result<()> {
    if !bench.begin(case) {
        return Ok(());
    }
    let stream = &bench.stream;
    let [our_ms, their_ms] = race(ROUNDS, |contender| match contender {
        0 => each_call(stream, &mut ours),
        _ => raw::with_context(stream.device(), || each_call(stream, &mut theirs)),
    })?;
    ensure!(check()?, "{case}: the result is wrong");
    bench.record(case, our_ms, None, &[Measurement::new(peer, their_ms, None)])
}

/// The kernel and its operands.
struct Accumulator {
    kernel: Kernel,
    terms: [Buffer<u32>; 2],
    sum: Buffer<u32>,
}

impl Accumulator {
    fn new(stream: &Stream) -> Result<Self> {
        let kernel = stream.device().load_ptx(PTX)?.kernel("accumulate")?;
        Ok(Self {
            kernel,
            terms: [stream.upload(&[1])?, stream.upload(&[2])?],
            sum: stream.zeros(1)?,
        })
    }

    fn launch(&mut self, stream: &Stream) -> cudalane::Result<()> {
        let [a, b] = &self.terms;
        // SAFETY: the kernel reads one element of each term, and writes one of the sum.
        unsafe { stream.launch(&self.kernel, Grid::new(1, 1), (a, b, &mut self.sum)) }
    }

    fn addresses(&self) -> [u64; 3] {
        [self.terms[0].address(), self.terms[1].address(), self.sum.address()]
    }
}

fn launches(bench: &mut Bench, raw: &Raw, suffix: &str) -> Result<()> {
    let stream = &bench.stream.clone();
    // Both contenders add 3 to one sum at each run, so it shows whether every run happened.
    let work = RefCell::new(Accumulator::new(stream)?);
    let addresses = work.borrow().addresses();
    let ran = |kernels: usize| {
        let sum = &mut work.borrow_mut().sum;
        let found = stream.download(&*sum)?[0] as usize;
        stream.fill(sum, 0)?;
        Ok(found == 3 * kernels * 2 * (ROUNDS + 1) * CALLS)
    };
    let launch = || Ok(work.borrow_mut().launch(stream)?);
    // SAFETY: the addresses are the kernel's operands, which only this stream uses.
    let launch_raw = || unsafe { raw.launch(addresses) };
    compare(
        bench,
        (&format!("launch with three buffers{suffix}"), "raw driver"),
        launch,
        launch_raw,
        || ran(1),
    )?;

    let awaited = || launch().and_then(|()| Ok(pollster::block_on(stream.completion())?));
    let synchronized = || launch().and_then(|()| Ok(stream.synchronize()?));
    compare(
        bench,
        (&format!("launch, then await{suffix}"), "launch, then synchronize"),
        awaited,
        synchronized,
        || ran(1),
    )?;

    let record =
        |stream: &Stream| (0..GRAPH_KERNELS).try_for_each(|_| work.borrow_mut().launch(stream));
    let graph = stream.device().capture(record)?;
    let raw_graph = raw.capture(|| (0..GRAPH_KERNELS).try_for_each(|_| launch_raw()))?;
    let replay = || Ok(stream.replay(&graph).and_then(|()| stream.synchronize())?);
    let replay_raw = || raw.replay(raw_graph).and_then(|()| raw.synchronize());
    let case = format!("replay {GRAPH_KERNELS} kernels, and wait{suffix}");
    compare(bench, (&case, "raw driver"), replay, replay_raw, || ran(GRAPH_KERNELS))
}

fn allocation(bench: &mut Bench, raw: &Raw, suffix: &str) -> Result<()> {
    const BYTES: usize = 1 << 20;
    let (stream, pool) = (bench.stream.clone(), bench.device().pool()?);
    stream.synchronize()?;
    let before = pool.statistics()?.used;
    // SAFETY: the memory is never read.
    let ours = || Ok(unsafe { stream.uninit::<u8>(BYTES) }.map(drop)?);
    let all_freed = || Ok(pool.statistics()?.used <= before);
    compare(
        bench,
        (&format!("allocate and free 1 MiB{suffix}"), "raw driver"),
        ours,
        || raw.allocate_and_free(BYTES),
        all_freed,
    )
}

fn pinned(bench: &mut Bench, raw: &Raw) -> Result<()> {
    const BYTES: usize = 1 << 20;
    let stream = &bench.stream.clone();
    let mut source = stream.device().pinned::<u8>(BYTES)?;
    source.write()?.fill(7);
    let (target, spare) = (stream.device().pinned(BYTES)?, stream.device().pinned::<u8>(BYTES)?);
    let mut device = stream.zeros::<u8>(BYTES)?;
    let (from, through, to) = (source.address(), device.address(), spare.address());
    let target = RefCell::new(target);
    let ours = || {
        stream.copy(&source, &mut device)?;
        stream.copy(&device, &mut *target.borrow_mut())?;
        Ok(stream.synchronize()?)
    };
    // SAFETY: all three hold this many bytes, and only this stream uses them.
    let theirs = || unsafe {
        raw.copy(from, through, BYTES)?;
        raw.copy(through, to, BYTES).and_then(|()| raw.synchronize())
    };
    let arrived = || Ok(*target.borrow().read()? == *source.read()?);
    compare(bench, ("pinned 1 MiB there and back, and wait", "raw driver"), ours, theirs, arrived)
}

fn blas(bench: &mut Bench, raw: &Raw) -> Result<()> {
    use sys::cublas::{CUBLAS_OP_N, CUBLAS_STATUS_SUCCESS};
    const N: usize = 256;
    let (stream, api) = (&bench.stream.clone(), sys::cublas()?);
    let blas = Blas::new(stream.device())?;
    let ones = stream.upload(&vec![1.0f32; N * N])?;
    let (ours, theirs) = (RefCell::new(stream.zeros::<f32>(N * N)?), stream.zeros::<f32>(N * N)?);
    let mut handle = null_mut();
    // SAFETY: the handle is writable, and then live, as is the stream.
    raw::with_context(stream.device(), || unsafe {
        ensure!(
            api.cublasCreate_v2()?(&mut handle) == CUBLAS_STATUS_SUCCESS,
            "cublasCreate failed"
        );
        let status = api.cublasSetStream_v2()?(handle, stream.as_raw().cast());
        ensure!(status == CUBLAS_STATUS_SUCCESS, "cublasSetStream failed");
        Ok(())
    })?;
    let (sgemm, n, a, c) =
        (api.cublasSgemm_v2()?, N as i32, ones.address() as _, theirs.address() as _);
    let raw_product = || {
        // SAFETY: all three are n × n, and only this stream uses them.
        let status = unsafe {
            sgemm(handle, CUBLAS_OP_N, CUBLAS_OP_N, n, n, n, &1.0, a, n, a, n, &0.0, c, n)
        };
        ensure!(status == CUBLAS_STATUS_SUCCESS, "cublasSgemm failed");
        raw.synchronize()
    };
    let product = || {
        blas.gemm(stream, Product::new(N, N, N), 1.0, &ones, &ones, 0.0, &mut *ours.borrow_mut())?;
        Ok(stream.synchronize()?)
    };
    let right = || Ok(stream.download(&*ours.borrow())? == vec![N as f32; N * N]);
    compare(bench, ("cuBLAS SGEMM 256³, and wait", "raw cuBLAS"), product, raw_product, right)
}
