//! Times the stages of a proof.

use std::time::{Duration, Instant};

use cudalane::{Result, Stream};

/// One stage of [`Prover::prove_timed`](crate::Prover::prove_timed).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Stage {
    /// What it does. The names may change from one release to the next.
    pub name: &'static str,
    /// By the host's clock, until the device had finished it too.
    pub time: Duration,
}

pub(super) struct Stages {
    /// The stream to wait for, and when the last stage ended.
    clock: Option<(Stream, Instant)>,
    list: Vec<Stage>,
}

impl Stages {
    pub fn untimed() -> Self {
        Self { clock: None, list: Vec::new() }
    }

    pub fn timed(stream: &Stream) -> Result<Self> {
        stream.synchronize()?;
        Ok(Self { clock: Some((stream.clone(), Instant::now())), list: Vec::new() })
    }

    pub fn end(&mut self, name: &'static str) -> Result<()> {
        if let Some((stream, start)) = &mut self.clock {
            stream.synchronize()?;
            self.list.push(Stage { name, time: start.elapsed() });
            *start = Instant::now();
        }
        Ok(())
    }

    pub fn into_list(self) -> Vec<Stage> {
        self.list
    }
}
