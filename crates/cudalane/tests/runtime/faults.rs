//! Device faults, failing driver calls, and forks.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use cudalane::blas::Blas;
use cudalane::{Device, ErrorKind, Grid, Implicit, PinnedOptions, PoolOptions};
use pollster::block_on;
use testkit::{Context, Need, Outcome, Suite, assert_error, sim};

use crate::support::{Mixer, mix, module, ramp};

/// Queues a trap, then a callback whose closure reports being dropped, and waits in one way.
fn traps(by_future: bool) -> Outcome {
    sim::expect_leaks();
    let device = Device::cuda(0)?;
    let (stream, mixer, trap) =
        (device.stream()?, Mixer::new(&device)?, module(&device)?.kernel("trap")?);
    let (buffer, mut pinned) = (stream.upload(&ramp(9))?, device.pinned(9)?);
    let graph = device.capture(|stream| mixer.stall(stream))?;
    // Pinning can wait for the device, so the download below finds its memory in the cache.
    drop(device.pinned::<u32>(9)?);
    let ((ran, dropped), captured) = (mpsc::channel(), stream.zeros::<u8>(1)?);
    let held = crate::support::block(&stream)?;
    std::thread::spawn(|| {
        std::thread::sleep(Duration::from_millis(300));
        drop(held)
    });
    // SAFETY: the kernel touches no memory.
    unsafe { stream.launch(&trap, Grid::new(1, 1), ()) }?;
    stream.copy(&buffer, &mut pinned)?;
    stream.callback(move || ran.send(captured).unwrap())?;
    let (completion, download) = (stream.completion(), stream.download_async(&buffer));

    if by_future {
        assert!(block_on(download).unwrap_err().is_fatal());
    }
    assert_eq!(
        dropped.recv_timeout(Duration::from_secs(60)).unwrap_err(),
        mpsc::RecvTimeoutError::Disconnected
    );
    let error = block_on(completion).unwrap_err();
    assert!(error.is_fatal() && error.native_code().is_some(), "{error}");
    assert_error(device.stream(), ErrorKind::Fault, &[error.native_name().unwrap()]);
    assert_error(pinned.read(), ErrorKind::Fault, &[]);
    drop((stream, mixer, trap, buffer, pinned, graph));
    Ok(())
}

fn forks() -> Outcome {
    let device = Device::cuda(0)?;
    let (stream, mixer) = (device.stream()?, Mixer::new(&device)?);
    let (buffer, pinned, event) =
        (stream.upload(&ramp(9))?, device.pinned::<u8>(1)?, stream.record()?);
    // SAFETY: the child only makes refused calls and drops, and leaves with `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let results = [
            stream.download(&buffer).err(),
            pinned.read().err(),
            event.synchronize().err(),
            Device::cuda(0).err(),
        ];
        let refused = results
            .iter()
            .all(|error| error.as_ref().is_some_and(|e| e.to_string().contains("fork")));
        drop((stream, mixer, buffer, pinned, event));
        // SAFETY: it ends the process.
        unsafe { libc::_exit(i32::from(!refused)) };
    }
    let mut status = -1;
    // SAFETY: `status` is writable.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!((status, stream.download(&buffer)?), (0, ramp(9)));
    Ok(())
}

/// Uses nearly every driver call. `witness` is captured by a callback.
fn workload(witness: Arc<()>) -> cudalane::Result<bool> {
    let (device, peer) = (Device::cuda(0)?, Device::cuda(1)?);
    let pool = device.create_pool(PoolOptions::new().limit(8 << 20))?;
    let (a, b, far) = (device.stream()?.with_pool(&pool)?, device.stream()?, peer.stream()?);
    let (mixer, module) = (Mixer::new(&device)?, module(&device)?);
    let (source, _rest) = a.upload(&ramp(200_000))?.split(100)?;
    let mut total = b.upload(&[1; 100])?;
    let (graph, _moved) = device.arena().capture_returning(|stream| {
        drop(stream.zeros::<u8>(2 << 20)?);
        mixer.run(stream, &source, &mut total, 0)?;
        stream.zeros::<u8>(2 << 20)
    })?;
    a.replay(&graph)?;
    b.callback(move || drop((witness, graph)))?;
    mixer.run(&b, &source, &mut total, 0)?;

    let mut counters = module.global::<u32>("counters")?;
    // SAFETY: the kernel touches only the global.
    unsafe {
        a.launch(
            &module.kernel("bump")?,
            Grid::new(1, 1).cooperative(true),
            (Implicit(&mut counters),),
        )
    }?;
    let mut scaled = a.upload(&[2.0f32])?;
    Blas::new(&device)?.scal(&b, 3.0, &mut scaled)?;

    let mut copy = far.zeros(100)?;
    let mut registered = peer.register(vec![0; 100], PinnedOptions::new().mapped(true))?;
    far.copy(&total, &mut copy)?;
    far.copy(&copy, &mut registered)?;
    let mut expected = vec![1; 100];
    (0..2).for_each(|_| mix(&ramp(100), &mut expected));
    let right =
        registered.into_vec()? == expected && block_on(b.download_async(&counters))? == [1; 4];
    Ok(right && a.download(&scaled)? == [6.0])
}

/// A release that fails, or that cannot be ordered after the work that it follows, has to leak.
fn may_leak(function: &str) -> bool {
    let releases = ["Free", "Destroy", "Unload", "Unregister", "Unmap", "Release", "EndCapture"];
    let prerequisites = ["cuCtx", "cuEventCreate", "cuEventRecord", "cuStreamWaitEvent"];
    releases.iter().chain(&prerequisites).any(|part| function.contains(part))
}

fn settle_devices() -> Outcome {
    Ok([0, 1, 0, 1].into_iter().try_for_each(|ordinal| Device::cuda(ordinal)?.trim())?)
}

fn fails_each_call() -> Outcome {
    sim::expect_leaks();
    let census =
        || sim::live().into_iter().filter(|(kind, _)| kind != "events").collect::<Vec<_>>();
    assert!(workload(Arc::default())?);
    settle_devices()?;
    sim::control("called");
    assert!(workload(Arc::default())?);
    settle_devices()?;
    let calls = sim::counts("called");
    assert!(calls.len() > 40, "{calls:?}");
    for (function, nth) in
        calls.iter().flat_map(|(name, &count)| (1..=count).map(move |nth| (name, nth)))
    {
        let (before, witness, case) = (census(), Arc::new(()), format!("call {nth} of {function}"));
        sim::control(&format!("fail {nth} {function}"));
        let (result, in_workload) = (workload(witness.clone()), !sim::control("failed").is_empty());
        drop(settle_devices());
        sim::control("fail 0");
        // A capture that could not be ended breaks the next wait for its device.
        drop(Device::cuda(0)?.stream()?.is_idle());
        settle_devices().and_then(|()| sim::check_violations()).context(case.clone())?;

        // Only a drop, or a poll that is repeated, has no one to tell of its failure.
        let is_poll =
            ["Query", "PoolTrimTo", "PoolGetAttribute"].iter().any(|part| function.contains(part));
        let unseen = !in_workload || may_leak(function) || is_poll;
        match result {
            Ok(right) => assert!(right && unseen, "{case} gave no error"),
            Err(error) => assert!(in_workload && !error.is_fatal(), "{case}: {error}"),
        }
        assert_eq!(Arc::strong_count(&witness), 1, "{case}");
        assert!(may_leak(function) || census() == before, "{case}: {:?}, not {before:?}", census());
    }
    Ok(())
}

pub fn add(suite: &mut Suite) {
    for (name, test) in [
        ("a_trap_wakes_futures", (|| traps(true)) as fn() -> Outcome),
        ("a_trap_frees_callbacks_unasked", || traps(false)),
        ("a_forked_child_is_refused", forks),
    ] {
        suite.on_sim(name, &[], &[], test);
        suite.isolated(&format!("cuda::{name}"), &[Need::Gpu], &[], test);
    }
    let library = sim::path();
    suite.on_sim(
        "each_driver_call_may_fail",
        &[],
        &[("CUDALANE_CUBLAS", library.to_str().unwrap())],
        fails_each_call,
    );
}
