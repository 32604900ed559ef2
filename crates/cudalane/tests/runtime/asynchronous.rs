//! Callbacks and futures.

use std::pin::pin;
use std::sync::mpsc;
use std::task::{Context, Waker};
use std::time::Duration;

use cudalane::{Device, ErrorKind, PoolOptions};
use pollster::block_on;
use testkit::{Suite, assert_error};

use crate::support::{Mixer, SLOW, block, ramp};

pub fn add(suite: &mut Suite) {
    suite.everywhere("callbacks_run_in_order", |device| {
        let (stream, (sender, receiver)) = (device.stream()?, mpsc::channel());
        for (index, sender) in vec![sender; 5].into_iter().enumerate() {
            stream.callback(move || sender.send(index).unwrap())?;
        }
        assert!(receiver.iter().eq(0..5));
        Ok(())
    });
    suite.everywhere("a_callback_that_panics_is_one_error", |device| {
        let stream = device.stream()?;
        stream.callback(|| std::panic::resume_unwind(Box::new("on purpose")))?;
        assert_error(stream.synchronize(), ErrorKind::Callback, &["on purpose"]);
        stream.synchronize()?;
        stream.callback(|| std::panic::resume_unwind(Box::new(7)))?;
        drop(stream);
        assert_error(device.synchronize(), ErrorKind::Callback, &["panicked"]);
        Ok(device.synchronize()?)
    });
    suite.everywhere("a_callback_may_drop_anything_but_call_nothing", |device| {
        let (stream, other, mixer) = (device.stream()?, device.stream()?, Mixer::new(device)?);
        let pool = device.create_pool(PoolOptions::new())?;
        let (source, mut target) = (stream.with_pool(&pool)?.upload(&ramp(9))?, stream.zeros(9)?);
        mixer.run(&other, &source, &mut target, SLOW)?;
        let (left, right) = source.split(3)?;
        let graph = device.capture(|stream| mixer.stall(stream))?;
        let owned = (left, right, graph, pool, mixer, other.record()?, device.pinned::<u8>(1)?);
        stream.callback(move || {
            assert_error(other.zeros::<u8>(1), ErrorKind::Misuse, &["inside a callback"]);
            assert_error(other.synchronize(), ErrorKind::Misuse, &["inside a callback"]);
            assert_error(Device::cuda(0), ErrorKind::Misuse, &["inside a callback"]);
            drop(owned);
        })?;
        assert_eq!(stream.download(&target)?, ramp(9));
        Ok(())
    });
    suite.everywhere("futures_resolve", |device| {
        let (stream, mixer) = (device.stream()?, Mixer::new(device)?);
        let mut data = stream.zeros(999)?;
        mixer.run(&stream, &stream.upload(&ramp(999))?, &mut data, SLOW)?;
        let (event, download) = (stream.record()?, stream.download_async(&data));
        stream.fill(&mut data, 0)?;
        block_on(event.completion())?;
        assert!(event.is_complete()?);
        assert_eq!(block_on(download)?, ramp(999));
        block_on(stream.completion())?;
        assert!(stream.is_idle()?);
        Ok(())
    });
    suite.on_drivers("a_long_wait_sleeps_and_follows_its_waker", |gpu| {
        let stream = gpu.stream()?;
        let held = block(&stream)?;
        let (mut future, mut polls) = (pin!(stream.completion()), 0);
        for _ in 0..2 {
            assert!(future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
            std::thread::sleep(Duration::from_millis(1));
        }
        std::thread::spawn(|| {
            std::thread::sleep(Duration::from_millis(30));
            drop(held)
        });
        block_on(std::future::poll_fn(|task| {
            polls += 1;
            future.as_mut().poll(task)
        }))?;
        assert!(polls <= 3, "{polls} polls");
        Ok(())
    });
    suite.on_drivers("an_abandoned_future_corrupts_nothing", |gpu| {
        testkit::sim::expect_leaks();
        let (stream, mixer) = (gpu.stream()?, Mixer::new(gpu)?);
        for forget in [false, true] {
            mixer.stall(&stream)?;
            let mut future = Box::pin(stream.download_async(&stream.upload(&ramp(999))?));
            drop(future.as_mut().poll(&mut Context::from_waker(Waker::noop())));
            if forget {
                std::mem::forget(future)
            } else {
                drop(future)
            }
            let (pinned, buffer) = (gpu.pinned::<u32>(999)?, gpu.stream()?.zeros::<u32>(999)?);
            gpu.synchronize()?;
            assert_eq!((pinned.to_vec()?, stream.download(&buffer)?), (vec![0; 999], vec![0; 999]));
        }
        Ok(())
    });
}
