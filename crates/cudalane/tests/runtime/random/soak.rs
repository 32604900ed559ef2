//! Runs random programs on many threads, and watches for growth.

use std::time::{Duration, Instant};

use cudalane::Device;
use testkit::{Context, Outcome, ensure};

use super::program::Machine;

const THREADS: u64 = 16;
const PHASES: u32 = 6;
/// How much the driver and the allocator may move without anything leaking.
const HOST_SLACK_KIB: usize = 32 << 10;
const DEVICE_SLACK_KIB: usize = 8 << 10;

#[derive(Debug)]
struct Sample {
    host_kib: usize,
    device_kib: usize,
    pool_bytes: usize,
    files: usize,
    threads: usize,
}

fn sample(device: &Device) -> testkit::anyhow::Result<Sample> {
    device.trim()?;
    // The watcher's thread lingers for a moment.
    std::thread::sleep(Duration::from_millis(150));
    let status = std::fs::read_to_string("/proc/self/status")?;
    let field = |key| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
    };
    Ok(Sample {
        host_kib: field("VmRSS:").context("no VmRSS")?,
        device_kib: (device.total_memory() - device.free_memory()?) >> 10,
        pool_bytes: device.pool()?.statistics()?.used,
        files: std::fs::read_dir("/proc/self/fd")?.count(),
        threads: field("Threads:").context("no Threads")?,
    })
}

/// `CUDALANE_SOAK_SECONDS` overrides the length.
pub fn run(seconds: u64) -> Outcome {
    let seconds =
        std::env::var("CUDALANE_SOAK_SECONDS").map_or(Ok(seconds), |text| text.parse())?;
    let device = Device::cuda(0)?;
    let machine = Machine::new(std::slice::from_ref(&device))?;
    let mut samples = Vec::new();
    for phase in 0..PHASES {
        let end = Instant::now() + Duration::from_secs(seconds) / PHASES;
        let work = |thread: u64| {
            let seeds =
                (u64::from(phase) << 40 | thread << 32..).take_while(|_| Instant::now() < end);
            seeds
                .map(|seed| machine.run(seed).with_context(|| format!("seed {seed}")))
                .try_fold(0, |n, ran| ran.map(|()| n + 1))
        };
        let programs = std::thread::scope(|scope| {
            let threads: Vec<_> =
                (0..THREADS).map(|thread| scope.spawn(move || work(thread))).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap())
                .sum::<testkit::anyhow::Result<u64>>()
        })?;
        samples.push(sample(&device)?);
        println!("{programs} programs, then {:?}", samples[phase as usize]);
    }
    // The first phase fills the caches.
    let (early, last) = (&samples[1], &samples[samples.len() - 1]);
    let flat = last.host_kib <= early.host_kib + HOST_SLACK_KIB
        && last.device_kib <= early.device_kib + DEVICE_SLACK_KIB
        && (last.pool_bytes, last.files) == (0, early.files)
        && last.threads <= early.threads;
    ensure!(flat, "{early:?} grew to {last:?}");
    Ok(())
}
