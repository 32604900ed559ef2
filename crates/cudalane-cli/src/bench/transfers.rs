//! Copies of plain vectors, beside cudarc's. Each run is one copy and a wait for the stream.

use anyhow::{Result, ensure};
use indicatif::BinaryBytes;

use super::Bench;
use super::timing::{race, wall};

#[derive(Clone, Copy, Debug)]
enum Direction {
    Upload,
    Download,
    DownloadToNew,
}

struct Case {
    name: String,
    direction: Direction,
    bytes: usize,
    runs: usize,
}

fn cases(on_gpu: bool) -> Vec<Case> {
    let largest = if on_gpu { 1 << 30 } else { 64 << 20 };
    let small = [2, 8, 12, 14, 16, 17, 18, 19, 20, 21, 22].map(|log| 1usize << log);
    let case = |direction, bytes: usize| {
        let size = BinaryBytes(bytes as u64).to_string().replace(".00", "");
        let name = match direction {
            Direction::Upload => format!("upload {size}"),
            Direction::Download => format!("download {size}"),
            Direction::DownloadToNew => format!("download {size} to a new Vec"),
        };
        Case { name, direction, bytes, runs: ((256 << 20) / bytes).clamp(3, 1001) }
    };
    let sizes = || small.into_iter().filter(|_| on_gpu).chain([largest]);
    let uploads = sizes().map(|bytes| case(Direction::Upload, bytes));
    let downloads = sizes().map(|bytes| case(Direction::Download, bytes));
    uploads.chain(downloads).chain([case(Direction::DownloadToNew, largest)]).collect()
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let mut cases = cases(bench.is_gpu());
    cases.retain(|case| bench.begin(&case.name));
    let Some(largest) = cases.iter().map(|case| case.bytes).max() else { return Ok(()) };
    let arguments = cases.iter().map(|case| {
        let Case { name, direction, bytes, runs } = case;
        format!("{direction:?}:{bytes}:{runs}:{name}")
    });
    let mut peers = bench.run_peer("cudarc/peer", arguments)?;

    let stream = bench.stream.clone();
    let mut pattern = vec![0u8; largest];
    fastrand::Rng::with_seed(1).fill(&mut pattern);
    for Case { name, direction, bytes, runs } in cases {
        bench.begin(&name);
        let source = &pattern[..bytes];
        let (mut device, mut host) = (stream.upload(source)?, vec![1u8; bytes]);
        stream.download_into(&device, &mut host)?;
        ensure!(host == source, "{name}: the result is wrong");
        let [ms] = race(runs, |_| {
            wall(|| match direction {
                Direction::Upload => {
                    stream.upload_into(source, &mut device)?;
                    Ok(stream.synchronize().map(|()| Vec::new())?)
                }
                Direction::Download => {
                    Ok(stream.download_into(&device, &mut host).map(|()| Vec::new())?)
                }
                Direction::DownloadToNew => Ok(stream.download(&device)?),
            })
        })?;
        bench.record(&name, ms, None, &peers.remove(&name).unwrap_or_default())?;
    }
    Ok(())
}
