//! Random public calls inside and beside graph captures.
//!
//! None may crash, hang, fail or spoil a graph. glibc is told to overwrite freed memory, which makes a
//! use after free inside the driver show.

use std::process::{Command, ExitCode};

use cudalane::blas::{Blas, Product};
use cudalane::{Device, ErrorKind, PinnedOptions, PoolOptions, Result, Stream};
use cudalane_ops::ntt::{Field, Ntt};
use cudalane_ops::{Attention, Gemm};
use testkit::{Context, Need, Outcome, Rng, Suite, assert_error, ensure, sim};

const MIB: usize = 1 << 20;

/// Takes a stream that is not being captured, one that may be, and a size.
type Action = fn(&Stream, &Stream, usize) -> Result<()>;

const ACTIONS: &[Action] = &[
    |_, any, size| {
        let (side, a) = (1 + size % 200, any.zeros::<f32>(200 * 200)?);
        Gemm::new(side, side, 200).run(any, &a, &a, &mut any.zeros(side * side)?)
    },
    |_, any, _| {
        let q = any.zeros::<f32>(70 * 64)?;
        Attention::new(1, 1, 70, 70, 64).run(any, &q, &q, &q, &mut any.zeros(70 * 64)?)
    },
    |free, any, _| {
        Ntt::new(free, &Field::baby_bear(), 1 << 12)?
            .forward_in_place(any, &mut any.zeros(1 << 12)?)
    },
    |free, _, _| free.device().stream()?.zeros::<u8>(9).map(drop),
    |free, _, _| free.device().default_stream()?.zeros::<u8>(9).map(drop),
    |free, any, size| any.fill(&mut free.upload(&vec![1u8; size])?, 2),
    |free, any, size| free.download(&any.zeros::<u8>(size)?).map(drop),
    |free, _, size| free.zeros::<u8>(size).map(|data| drop(free.download_async(&data))),
    |free, any, size| {
        any.fill(&mut free.device().pinned_with::<u8>(size, PinnedOptions::new().mapped(true))?, 5)
    },
    |free, _, size| {
        Ok(free.device().register(vec![0u8; size], PinnedOptions::new())?.into_vec().map(drop)?)
    },
    |free, any, size| {
        any.copy(
            &free.device().register(vec![0u8; size], PinnedOptions::new())?,
            &mut any.zeros(size)?,
        )
    },
    |free, _, size| {
        let (graph, _) = free.device().arena().capture_returning(|stream| {
            drop(stream.zeros::<u8>(size)?);
            stream.zeros::<u8>(size)
        })?;
        free.replay(&graph)
    },
    |_, any, size| {
        any.with_pool(&any.device().create_pool(PoolOptions::new())?)?.zeros::<u8>(size).map(drop)
    },
    |_, any, _| {
        let small = any.with_pool(&any.device().create_pool(PoolOptions::new().limit(10))?)?;
        assert_error(small.zeros::<u8>(11), ErrorKind::OutOfMemory, &["limit"]);
        Ok(())
    },
    |_, any, _| match Blas::new(any.device()) {
        Err(error) if error.kind() == ErrorKind::Unavailable => Ok(()),
        blas => {
            let a = any.zeros::<f32>(64)?;
            blas?.gemm(any, Product::new(8, 8, 8), 1.0, &a, &a, 0.0, &mut any.zeros(64)?)
        }
    },
    |free, _, _| {
        free.device().load_ptx(".version 8.0\n.target sm_75\n.address_size 64\n").map(drop)
    },
    |free, _, _| free.callback(|| {}),
    |free, _, _| free.is_idle().map(drop),
    |free, _, _| free.synchronize(),
    |free, _, _| free.device().synchronize(),
    |free, _, _| free.device().pool()?.trim(0),
    |free, _, _| free.device().trim(),
];

fn act(rng: &mut Rng, free: &Stream, any: &Stream) -> Outcome {
    let (index, shift) = (rng.usize(..ACTIONS.len()), rng.usize(..3) * 5);
    let size = 1 + rng.usize(..(6 * MIB) >> shift);
    ACTIONS[index](free, any, size).with_context(|| format!("action {index} of size {size}"))
}

/// A capture with actions in its middle, from this thread and from another.
fn round(streams: &[Stream; 3], seed: u64) -> Outcome {
    let ([main, free, far], rng) = (streams, &mut Rng::with_seed(seed));
    let (device, value) = (main.device(), rng.u64(..));
    let (mut out, mut acted, mut other) = (device.pinned::<u64>(999)?, Ok(()), rng.fork());
    let graph = std::thread::scope(|scope| {
        let count = rng.usize(..4);
        let beside = scope.spawn(move || (0..count).try_for_each(|_| act(&mut other, far, far)));
        let graph = device.capture(|captured| {
            let mut data = captured.zeros(rng.usize(999..MIB))?;
            captured.fill(&mut data, value)?;
            acted = (0..rng.usize(1..5)).try_for_each(|_| {
                let any = if rng.bool() { captured } else { free };
                act(rng, free, any)
            });
            captured.copy(data.slice(..999)?, &mut out)
        });
        beside.join().unwrap().and_then(|()| Ok(graph?))
    });
    acted?;
    main.replay(&graph?)?;
    ensure!(*out.read()? == [value; 999], "the graph's result is wrong");
    Ok(())
}

fn rounds(seeds: std::ops::Range<u64>) -> Outcome {
    let device = Device::cuda(0)?;
    let streams = [device.stream()?, device.stream()?, device.stream()?];
    seeds.into_iter().try_for_each(|seed| round(&streams, seed).context(format!("seed {seed}")))?;
    device.trim()?;
    ensure!(device.pool()?.statistics()?.used == 0, "memory is left in use");
    Ok(())
}

/// Runs with an empty kernel cache, and then runs itself with the cache that this has filled.
fn cold_then_warm() -> Outcome {
    const WARM: &str = "CUDALANE_TEST_WARM";
    if std::env::var_os(WARM).is_some() {
        return rounds(150..300);
    }
    let cache = tempfile::tempdir()?;
    // SAFETY: no other thread reads the environment.
    unsafe { std::env::set_var("CUDALANE_CACHE", cache.path()) };
    rounds(0..150)?;
    ensure!(
        Command::new(std::env::current_exe()?).env(WARM, "1").status()?.success(),
        "the warm run failed"
    );
    Ok(())
}

fn main() -> ExitCode {
    let mut suite = Suite::new();
    let perturbed = [
        ("MALLOC_PERTURB_", "165"),
        ("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0"),
        ("CUDALANE_KERNELS", ""),
    ];
    suite.isolated(
        "cuda::random_calls_in_captures",
        &[Need::Gpu, Need::Nvrtc],
        &perturbed,
        cold_then_warm,
    );
    let driver_only = [
        ("CUDALANE_NVRTC", "/missing"),
        ("CUDALANE_CUBLAS", "/missing"),
        ("CUDALANE_KERNELS", ""),
        ("CUDALANE_CACHE", "/dev/null/cache"),
    ];
    suite.on_sim("random_calls_in_captures", &[], &driver_only, || {
        // Modules stay loaded.
        sim::expect_leaks();
        rounds(0..300)
    });
    suite.run()
}
