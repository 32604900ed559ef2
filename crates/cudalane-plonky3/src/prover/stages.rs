//! Where a proof's time goes.

use std::time::{Duration, Instant};

use cudalane::{Result, Stream};

/// One stage of a proof, from [`Prover::prove_timed`](crate::Prover::prove_timed).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Stage {
    /// What it does, for people to read. The stages and their names may change.
    pub name: &'static str,
    /// How long it took, on the host and the device together.
    pub time: Duration,
}

/// Times stages, if it is running. Otherwise it does not even wait for the stream.
#[derive(Default)]
pub(crate) struct Stopwatch {
    running: Option<(Stream, Instant)>,
    pub stages: Vec<Stage>,
}

impl Stopwatch {
    pub fn start(stream: &Stream) -> Result<Self> {
        stream.synchronize()?;
        Ok(Self { running: Some((stream.clone(), Instant::now())), stages: Vec::new() })
    }

    /// Ends a stage.
    pub fn lap(&mut self, name: &'static str) -> Result<()> {
        if let Some((stream, start)) = &mut self.running {
            stream.synchronize()?;
            let previous = std::mem::replace(start, Instant::now());
            self.stages.push(Stage { name, time: *start - previous });
        }
        Ok(())
    }
}
