//! Automatic ordering across streams.

use cudalane::{Device, ErrorKind};
use testkit::{Suite, assert_error, sim};

use crate::support::{Mixer, SLOW, block, ramp};

pub fn add(suite: &mut Suite) {
    suite.everywhere("a_free_follows_every_reader", |device| {
        let (mixer, [a, b, c]) =
            (Mixer::new(device)?, [device.stream()?, device.stream()?, device.stream()?]);
        let source = a.upload(&ramp(4096))?;
        let (mut on_b, mut on_c) = (b.zeros(4096)?, c.zeros(4096)?);
        mixer.run(&b, &source, &mut on_b, SLOW)?;
        mixer.run(&c, &source, &mut on_c, 2 * SLOW)?;
        drop(source);
        let successors: Vec<_> = (0..4).map(|_| a.upload(&[7u32; 4096])).collect();
        a.synchronize()?;
        assert_eq!((a.download(&on_b)?, a.download(&on_c)?), (ramp(4096), ramp(4096)));
        drop(successors);
        Ok(())
    });
    suite.everywhere("each_kind_of_conflict_waits", |device| {
        let (mixer, a, b) = (Mixer::new(device)?, device.stream()?, device.stream()?);
        let (ones, mut shared, mut copy) = (a.upload(&[1; 64])?, a.zeros(64)?, b.zeros(64)?);
        mixer.run(&a, &ones, &mut shared, SLOW)?;
        mixer.run(&b, &ones, &mut shared, SLOW)?;
        mixer.run(&a, &shared, &mut copy, SLOW)?;
        b.fill(&mut shared, 0)?;
        assert_eq!((b.download(&copy)?, a.download(&shared)?), (vec![4; 64], vec![0; 64]));
        Ok(())
    });
    suite.everywhere("a_dropped_stream_is_still_waited_for", |device| {
        let (mixer, keeper) = (Mixer::new(device)?, device.stream()?);
        let (ones, mut total) = (keeper.upload(&[1; 8])?, device.stream()?.zeros(8)?);
        (0..3).try_for_each(|_| mixer.run(&device.stream()?, &ones, &mut total, SLOW))?;
        drop(mixer);
        assert_eq!(keeper.download(&total)?, [13; 8]);
        Ok(())
    });
    suite.on_sim("one_stream_needs_no_events", &[], &[], || {
        let stream = Device::cuda(0)?.stream()?;
        let mixer = Mixer::new(stream.device())?;
        for _ in 0..10 {
            mixer.run(&stream, &stream.upload(&[1])?, &mut stream.zeros(1)?, 0)?;
        }
        assert_eq!((sim::calls("cuEventRecord"), sim::calls("cuStreamWaitEvent")), (0, 0));
        Ok(())
    });
    suite.on_drivers("a_wait_is_made_only_once", |gpu| {
        let (mixer, a, b) = (Mixer::new(gpu)?, gpu.stream()?, gpu.stream()?);
        let (first, second, mut sum) = (a.upload(&[1])?, a.upload(&[2])?, b.zeros(1)?);
        [&first, &second, &first]
            .into_iter()
            .try_for_each(|term| mixer.run(&b, term, &mut sum, 0))?;
        assert_eq!(b.implicit_waits(), 1);

        let third = a.upload(&[3])?;
        b.wait(&a.record()?)?;
        mixer.run(&b, &third, &mut sum, 0)?;
        mixer.run(&a, &first, &mut a.zeros(1)?, 0)?;
        assert_eq!((a.implicit_waits(), b.implicit_waits(), b.download(&sum)?), (0, 1, vec![51]));
        Ok(())
    });
    suite.on_drivers("a_wait_covers_what_its_event_had_waited_for", |gpu| {
        let (a, b, c) = (gpu.stream()?, gpu.stream()?, gpu.stream()?);
        Mixer::new(gpu)?.stall(&a)?;
        let (early, ready) = (a.upload(&[1])?, a.record()?);
        let late = a.upload(&[2])?;
        b.wait(&ready)?;
        let relayed = b.record()?;
        b.wait(&a.record()?)?;
        c.wait(&relayed)?;
        let mut copies = c.zeros(2)?;
        c.copy(&early, copies.slice_mut(..1)?)?;
        assert_eq!(c.implicit_waits(), 0);
        c.copy(&late, copies.slice_mut(1..)?)?;
        assert_eq!((c.implicit_waits(), c.download(&copies)?), (1, vec![1, 2]));
        Ok(())
    });
    suite.on_drivers("drops_never_wait", |gpu| {
        let (a, b) = (gpu.stream()?, gpu.stream()?);
        let (mixer, mut pinned) = (Mixer::new(gpu)?, gpu.pinned::<u32>(8)?);
        let (source, mut target) = (b.upload(&ramp(8))?, b.zeros(8)?);
        let held = block(&a)?;
        mixer.run(&a, &source, &mut target, 0)?;
        a.copy(&target, &mut pinned)?;
        let last = a.record()?;
        drop((source, target, mixer, pinned, a));
        assert!(!last.is_complete()?);
        drop(held);
        Ok(last.synchronize()?)
    });
    suite.on_drivers("split_parts_are_ordered_apart", |gpu| {
        let (a, b) = (gpu.stream()?, gpu.stream()?);
        let rejected = a.upload(&ramp(100))?.split(101).unwrap_err();
        let (mut left, mut right) = rejected.into_inner().split(40)?;
        assert_eq!(b.download(&right)?, ramp(100)[40..]);
        let held = block(&a)?;
        a.fill(&mut left, 1)?;
        b.fill(&mut right, 2)?;
        assert_eq!(b.download(&right)?, [2; 60]);
        drop((right, held));
        assert_eq!(b.download(&left)?, [1; 40]);
        Ok(())
    });
    suite.everywhere("a_long_chain_of_splits_drops", |device| {
        let mut rest = device.stream()?.zeros::<u8>(100_000)?;
        while rest.len() > 1 {
            rest = rest.split(1)?.1;
        }
        assert_eq!(device.stream()?.download(&rest)?, [0]);
        Ok(())
    });
    suite.everywhere("threads_share_streams_and_readers", |device| {
        let (mixer, shared) = (Mixer::new(device)?, device.stream()?);
        let source = shared.upload(&ramp(256))?;
        let read = |own: bool| {
            for _ in 0..50 {
                let stream = if own { device.stream()? } else { shared.clone() };
                let mut target = stream.zeros(256)?;
                mixer.run(&stream, &source, &mut target, 0)?;
                assert_eq!(shared.download(&target)?, ramp(256));
            }
            testkit::Outcome::Ok(())
        };
        std::thread::scope(|scope| {
            let threads = [true, false, true, false].map(|own| scope.spawn(move || read(own)));
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })
    });
    suite.on_drivers("foreign_work_is_stamped_even_if_it_unwinds", |gpu| {
        let (a, b) = (gpu.stream()?, gpu.stream()?);
        let mut buffer = a.zeros::<u8>(4)?;
        a.synchronize()?;
        Mixer::new(gpu)?.stall(&a)?;
        let fill_then_panic = || {
            a.enqueue("fill", &mut buffer, |raw, bytes| {
                assert_error(a.synchronize(), ErrorKind::Misuse, &["inside another operation"]);
                // SAFETY: this writes the four bytes that were declared.
                unsafe {
                    cudalane::sys::driver()?.cuMemsetD8Async()?(bytes.addr() as u64, 9, 4, raw)
                };
                std::panic::resume_unwind(Box::new(()))
            })
        };
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(fill_then_panic)).is_err());
        assert_eq!(b.download(&buffer)?, [9; 4]);
        Ok(())
    });
}
