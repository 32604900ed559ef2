//! Copies of plain vectors, beside cudarc's. Each run is one copy and a wait for the stream.

use anyhow::{Result, ensure};
use cudalane::Stream;
use indicatif::BinaryBytes;

use super::timing::{repeat, wall};
use super::{Bench, Measurement};

/// A busy host changes speed between the peer's turn and ours. So the two take this many turns at
/// the short copies, and the round with the median ratio counts.
const ROUNDS: usize = 7;
const LARGEST_REPEATED: usize = 4 << 20;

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
    let mut pattern = vec![0u8; largest];
    fastrand::Rng::with_seed(1).fill(&mut pattern);

    let mut rounds = vec![Vec::new(); cases.len()];
    for round in 0..ROUNDS {
        let is_due = |case: &Case| round == 0 || case.bytes <= LARGEST_REPEATED;
        let arguments = cases.iter().filter(|case| is_due(case)).map(|case| {
            let Case { name, direction, bytes, runs } = case;
            format!("{direction:?}:{bytes}:{runs}:{name}")
        });
        let mut peers = bench.run_peer("cudarc/peer", arguments)?;
        let alone = peers.is_empty();
        for (case, rounds) in cases.iter().zip(&mut rounds).filter(|(case, _)| is_due(case)) {
            bench.begin(&case.name);
            let ms = case.time(&bench.stream, &pattern[..case.bytes])?;
            rounds.push((ms, peers.remove(&case.name).unwrap_or_default()));
        }
        if alone {
            break;
        }
    }
    for (case, mut rounds) in cases.iter().zip(rounds) {
        let ratio =
            |(ms, peers): &(f64, Vec<Measurement>)| peers.first().map_or(1.0, |peer| peer.ms / ms);
        rounds.sort_by(|a, b| ratio(a).total_cmp(&ratio(b)));
        let (ms, peers) = &rounds[rounds.len() / 2];
        bench.record(&case.name, *ms, None, peers)?;
    }
    Ok(())
}

impl Case {
    fn time(&self, stream: &Stream, source: &[u8]) -> Result<f64> {
        let (mut device, mut host) = (stream.upload(source)?, vec![1u8; source.len()]);
        stream.download_into(&device, &mut host)?;
        ensure!(host == source, "{}: the result is wrong", self.name);
        repeat(self.runs, || {
            wall(|| match self.direction {
                Direction::Upload => {
                    stream.upload_into(source, &mut device)?;
                    Ok(stream.synchronize().map(|()| Vec::new())?)
                }
                Direction::Download => {
                    Ok(stream.download_into(&device, &mut host).map(|()| Vec::new())?)
                }
                Direction::DownloadToNew => Ok(stream.download(&device)?),
            })
        })
    }
}
