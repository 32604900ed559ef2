//! Other people's streams and memory, and resetting the device.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use cudalane::sys::driver::*;
use cudalane::{Buffer, Device, ErrorKind, Pool, PoolOptions, Stream};
use testkit::{Need, Outcome, Suite, assert_error, sim};

use crate::support::{Mixer, SLOW, ramp};

fn resets() -> Outcome {
    sim::expect_leaks();
    let old = Device::cuda(0)?;
    let stream = old.stream()?;
    let (pinned, mixer) = (old.pinned::<u8>(8)?, Mixer::new(&old)?);
    let survivors = (stream.upload(&ramp(100_000))?, stream.record()?);
    // SAFETY: nothing else uses the GPU.
    unsafe { old.reset() }?;
    assert_error(stream.synchronize(), ErrorKind::Misuse, &["was reset"]);
    assert_error(pinned.read(), ErrorKind::Misuse, &["was reset"]);

    let new = Device::cuda(0)?.stream()?;
    assert_error(new.download(&survivors.0), ErrorKind::Misuse, &["was reset"]);
    drop((stream, pinned, mixer, survivors));
    let mut target = new.zeros(100_000)?;
    Mixer::new(new.device())?.run(&new, &new.upload(&ramp(100_000))?, &mut target, 0)?;
    assert!(new.download(&target)? == ramp(100_000));
    Ok(())
}

fn others_reset() -> Outcome {
    sim::expect_leaks();
    let api = cudalane::sys::driver()?;
    for reopen in [Device::current, || Device::cuda(0)] {
        let old = Device::cuda(0)?;
        old.make_current()?;
        let (stream, pool) = (Device::current()?.stream()?, old.pool()?);
        Mixer::new(&old)?.run(&stream, &stream.upload(&ramp(9))?, &mut stream.zeros(9)?, 0)?;
        drop(stream.zeros::<u8>(64 << 20)?);
        old.synchronize()?;
        // SAFETY: nothing else uses the GPU.
        assert_eq!(unsafe { api.cuDevicePrimaryCtxReset()?(0) }, CUDA_SUCCESS);

        let new = reopen()?;
        assert!(new != old && new == Device::current()? && new == Device::cuda(0)?);
        assert_error(stream.synchronize(), ErrorKind::Misuse, &["was reset"]);
        // The pool outlasts the reset, and its idle memory is not lost.
        assert_eq!(new.pool()?.as_raw(), pool.as_raw());
        assert!(new.pool()?.statistics()?.reserved < 64 << 20);
        let stream = new.stream()?;
        let mut target = stream.zeros(100_000)?;
        Mixer::new(&new)?.run(&stream, &stream.upload(&ramp(100_000))?, &mut target, 0)?;
        assert!(stream.download(&target)? == ramp(100_000));
    }
    Ok(())
}

fn adopts_a_pool(gpu: &Device) -> Outcome {
    let (owner, stream) = (gpu.create_pool(PoolOptions::new())?, gpu.stream()?);
    // SAFETY: the owner outlives all that is made from this.
    let adopted = unsafe { Pool::from_raw(gpu, owner.as_raw()) }?;
    let buffer = stream.with_pool(&adopted)?.zeros::<u8>(1 << 20)?;
    assert_eq!(owner.statistics()?.used, 1 << 20);
    drop((buffer, adopted));
    stream.synchronize()?;
    assert_eq!(stream.download(&stream.with_pool(&owner)?.zeros::<u8>(2)?)?, [0, 0]);
    // SAFETY: a null pool is refused.
    let null = unsafe { Pool::from_raw(gpu, std::ptr::null_mut()) };
    assert_error(null, ErrorKind::InvalidInput, &["null"]);
    Ok(())
}

/// A caching allocator for one stream, as PyTorch has: a block is free again as soon as it is dropped.
#[derive(Clone)]
struct Cache(Arc<Mutex<Vec<u64>>>);

struct Block(Cache, u64);

impl Drop for Block {
    fn drop(&mut self) {
        self.0.0.lock().unwrap().push(self.1)
    }
}

/// Counts its drops, and tries the device in each.
struct Owner(Arc<AtomicUsize>, Device);

impl Drop for Owner {
    fn drop(&mut self) {
        assert!(self.1.stream().is_err() || self.1 == Device::cpu());
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}

fn keeps_an_owner(device: &Device) -> Outcome {
    let (stream, mixer, drops) =
        (device.stream()?, Mixer::new(device)?, Arc::new(AtomicUsize::new(0)));
    let (memory, mut total) = (stream.upload(&ramp(9))?, stream.zeros(9)?);
    let (address, owner) = (memory.address(), (memory, Owner(drops.clone(), device.clone())));
    // SAFETY: the owner holds the memory, which was uploaded on this stream.
    let adopted = unsafe {
        let refused = Buffer::<u32>::from_owner(&stream, address + 1, 1, owner).unwrap_err();
        Buffer::<u32>::from_owner(&stream, address, 9, refused.into_inner())?
    };
    let graph = device.capture(|stream| mixer.run(stream, &adopted, &mut total, SLOW))?;
    drop(adopted);
    device.synchronize()?;
    device.stream()?.replay(&graph)?;
    assert_eq!(drops.load(Ordering::SeqCst), 0);
    drop(graph);
    assert_eq!(stream.download(&total)?, ramp(9));
    device.synchronize()?;
    assert_eq!(drops.load(Ordering::SeqCst), 1);
    Ok(())
}

fn runs_in_a_foreign_capture(gpu: &Device) -> Outcome {
    let (theirs, ours, drops) = (gpu.stream()?, gpu.stream()?, Arc::new(AtomicUsize::new(0)));
    let (blocks, result) = (theirs.zeros::<u32>(64)?, theirs.zeros::<u32>(9)?);
    let (raw, cache) = (theirs.as_raw(), Cache(Arc::new(Mutex::new(vec![blocks.address()]))));
    let (mut weights, mixer) = (ours.zeros(9)?, Mixer::new(gpu)?);
    mixer.run(&ours, &ours.upload(&ramp(9))?, &mut weights, SLOW)?;
    let (address, owner) = (weights.address(), (weights, Owner(drops.clone(), gpu.clone())));
    // SAFETY: the owner holds the memory, which this stream wrote.
    let weights = unsafe { Buffer::<u32>::from_owner(&ours, address, 9, owner) }?;

    let work = || {
        let cache = cache.clone();
        let allocate = move |_| {
            let address = cache.0.lock().unwrap().pop().expect("the last block was not given back");
            Ok((address, Block(cache.clone(), address)))
        };
        // SAFETY: the stream is live, the block is large enough, and only this stream uses `result`.
        unsafe {
            Stream::with_raw(gpu, raw, allocate, |stream| {
                let (mixer, mut out) =
                    (Mixer::new(gpu)?, Buffer::from_raw(stream, result.address(), 9)?);
                (0..2).try_for_each(|_| {
                    let mut workspace = stream.zeros(9)?;
                    mixer.run(stream, &weights, &mut workspace, 0)?;
                    mixer.run(stream, &workspace, &mut out, 0)
                })
            })
        }
    };
    let (mut graph, mut executable) = (std::ptr::null_mut(), std::ptr::null_mut());
    let call = |call: &mut dyn FnMut(&Api) -> _| gpu.call_driver("foreign", call);
    // SAFETY: the stream is live, and each handle is used between its making and its destruction.
    unsafe {
        call(&mut |api| Ok(api.cuStreamBeginCapture()?(raw, CU_STREAM_CAPTURE_MODE_GLOBAL)))?;
        assert_error(Stream::from_raw(gpu, raw), ErrorKind::Misuse, &["with_raw"]);
        work()?;
        call(&mut |api| Ok(api.cuStreamEndCapture()?(raw, &mut graph)))?;
        work()?;
        drop(weights);
        gpu.trim()?;
        assert_eq!(drops.load(Ordering::SeqCst), 0);
        call(&mut |api| Ok(api.cuGraphInstantiateWithFlags()?(&mut executable, graph, 0)))?;
        call(&mut |api| Ok(api.cuGraphLaunch()?(executable, raw)))?;
        call(&mut |api| Ok(api.cuGraphDestroy()?(graph)))?;
        call(&mut |api| Ok(api.cuGraphExecDestroy()?(executable)))?;
    }
    let expected: Vec<_> = ramp(9).iter().map(|value| value.wrapping_mul(27 + 9 + 3 + 1)).collect();
    assert_eq!(theirs.download(&result)?, expected);
    let start = Instant::now();
    while drops.load(Ordering::SeqCst) == 0 {
        assert!(start.elapsed() < Duration::from_secs(60), "the graph's memory was never released");
        gpu.synchronize()?;
    }
    // The driver's thread may still be dropping the rest.
    std::thread::sleep(Duration::from_millis(100));
    Ok(())
}

pub fn add(suite: &mut Suite) {
    suite.on_drivers("foreign_streams_and_memory_are_adopted", |gpu| {
        let (ours, pool, raw) = (gpu.stream()?, gpu.pool()?, gpu.stream()?.into_raw());
        let mut result = ours.zeros::<u32>(9)?;
        // SAFETY: the stream and the memory outlive their adopters, and are released in order.
        unsafe {
            let address = pool.allocate_raw(36, raw)?;
            gpu.call_driver("fill", |api| Ok(api.cuMemsetD32Async()?(address, 5, 9, raw)))?;
            let theirs = Stream::from_raw(gpu, raw)?;
            assert_error(
                Buffer::<u32>::from_raw(&theirs, address + 1, 1),
                ErrorKind::InvalidInput,
                &["aligned"],
            );
            assert_error(
                Buffer::<u32>::from_raw(&theirs, 0, 1),
                ErrorKind::InvalidInput,
                &["null"],
            );
            Mixer::new(gpu)?.run(
                &theirs,
                &Buffer::from_raw(&theirs, address, 9)?,
                &mut result,
                SLOW,
            )?;
            drop(theirs);
            pool.free_raw(address, raw)?;
            gpu.call_driver("destroy", |api| Ok(api.cuStreamDestroy()?(raw)))?;
        }
        assert_eq!(ours.download(&result)?, [5; 9]);
        Ok(())
    });
    suite.everywhere("adopted_memory_keeps_its_owner_alive", keeps_an_owner);
    suite.on_drivers("work_joins_another_librarys_capture", runs_in_a_foreign_capture);
    suite.on_drivers("a_lent_streams_capture_survives_our_waits", |gpu| {
        let stream = gpu.stream()?;
        let (raw, mut data, mut graph) =
            (stream.as_raw(), stream.zeros::<u32>(9)?, std::ptr::null_mut());
        let call = |call: &mut dyn FnMut(&Api) -> _| gpu.call_driver("foreign", call);
        // SAFETY: the stream is live, nothing is allocated, and the graph is never launched.
        unsafe {
            call(&mut |api| Ok(api.cuStreamBeginCapture()?(raw, CU_STREAM_CAPTURE_MODE_GLOBAL)))?;
            Stream::with_raw(
                gpu,
                raw,
                |_| Ok((0, ())),
                |lent| {
                    assert_error(
                        lent.fill(&mut data, 1),
                        ErrorKind::Misuse,
                        &["synchronize it first"],
                    );
                    assert_error(gpu.trim(), ErrorKind::Misuse, &["synchronize it first"]);
                    Ok(())
                },
            )?;
            call(&mut |api| Ok(api.cuStreamEndCapture()?(raw, &mut graph)))?;
            Ok(call(&mut |api| Ok(api.cuGraphDestroy()?(graph)))?)
        }
    });
    suite.on_sim("an_owners_drop_can_wait_for_a_capture", &[], &[], || {
        struct Waits(mpsc::Sender<()>, mpsc::Receiver<()>);
        impl Drop for Waits {
            fn drop(&mut self) {
                self.0.send(()).unwrap();
                self.1.recv_timeout(Duration::from_secs(20)).expect("the capture could not start");
                self.0.send(()).unwrap();
            }
        }
        let (gpu, (tell, told), (answer, answered)) =
            (Device::cuda(0)?, mpsc::channel(), mpsc::channel());
        let stream = gpu.stream()?;
        // SAFETY: it has no elements.
        drop(
            unsafe { Buffer::<u8>::from_owner(&stream, 0, 0, Waits(tell, answered)) }
                .map_err(cudalane::Error::from)?,
        );
        let waiter = std::thread::spawn(move || stream.synchronize());
        told.recv()?;
        gpu.capture(|_| Ok(()))?;
        answer.send(())?;
        told.recv()?;
        Ok(waiter.join().unwrap()?)
    });
    suite.on_drivers("each_backend_refuses_the_others_work", |gpu| {
        assert_error(
            Device::cpu().stream()?.enqueue("mine", (), |_, ()| Ok(())),
            ErrorKind::Unsupported,
            &["mine"],
        );
        assert_error(
            gpu.stream()?.compute("mine", (), |()| Ok(())),
            ErrorKind::Unsupported,
            &["mine"],
        );
        Ok(())
    });
    suite.on_sim("a_reset_ends_old_handles", &[], &[], resets);
    suite.isolated("cuda::a_reset_ends_old_handles", &[Need::Gpu], &[], resets);
    suite.on_sim("a_reset_by_other_code_is_noticed", &[], &[], others_reset);
    suite.isolated("cuda::a_reset_by_other_code_is_noticed", &[Need::Gpu], &[], others_reset);
    suite.on_drivers("an_adopted_pool_stays_its_owners", adopts_a_pool);
}
