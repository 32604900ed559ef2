//! Runs the peers that are programs of their own.
//!
//! A peer prints a line of JSON for each measurement: `{"case", "peer", "ms", "error"}`.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Bench, Measurement};

/// Each case's measurements, in the order that the peer printed them.
pub type PeerResults = HashMap<String, Vec<Measurement>>;

impl Bench {
    /// Gives `program` the device's memory and its `requests`, then reports our `timings` of exact
    /// results, each with its case, beside the program's.
    pub fn record_beside(
        &mut self,
        program: &str,
        requests: Vec<String>,
        timings: Vec<(f64, String)>,
    ) -> Result<()> {
        self.device().trim()?;
        let peers = match requests.is_empty() {
            true => PeerResults::new(),
            false => self.run_peer(program, requests)?,
        };
        timings.into_iter().try_for_each(|(ms, case)| {
            self.record(&case, ms, None, peers.get(&case).map_or(&[], Vec::as_slice))
        })
    }

    /// Runs `program`, a path within the folder of peers. Off a GPU, or where it is not there, the
    /// results are empty. A Python script runs in `CUDALANE_PYTHON`, or else in `python3`.
    pub fn run_peer(
        &self,
        program: &str,
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<PeerResults> {
        let mut results = PeerResults::new();
        let Some(ordinal) = self.device().ordinal() else { return Ok(results) };
        let Some(path) =
            self.peers.as_ref().map(|folder| folder.join(program)).filter(|path| path.exists())
        else {
            self.note(format_args!("the peer {program} was not found; --peers names its folder"));
            return Ok(results);
        };
        let mut command = Command::new(&path);
        if path.extension() == Some("py".as_ref()) {
            command = Command::new(std::env::var_os("CUDALANE_PYTHON").unwrap_or("python3".into()));
            command.arg(&path);
        }
        // A peer uses its GPU 0, so that has to be the one that we use.
        let visible = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
        let ours = visible.split(',').nth(ordinal).filter(|name| !name.is_empty());
        command.env("CUDA_VISIBLE_DEVICES", ours.map_or(ordinal.to_string(), str::to_owned));

        self.device().synchronize()?;
        let output =
            command.args(arguments).output().with_context(|| format!("starting {program}"))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        if complaint.contains("No module named 'torch'") {
            self.note(format_args!(
                "{program} needs PyTorch; CUDALANE_PYTHON names its interpreter"
            ));
            return Ok(results);
        }
        ensure!(output.status.success(), "{program} failed ({}):\n{complaint}", output.status);
        for line in
            String::from_utf8_lossy(&output.stdout).lines().filter(|line| line.starts_with('{'))
        {
            let (case, measurement) =
                parse(line).with_context(|| format!("{program} printed {line}"))?;
            results.entry(case).or_default().push(measurement);
        }
        Ok(results)
    }
}

fn parse(line: &str) -> Option<(String, Measurement)> {
    let row: Value = serde_json::from_str(line).ok()?;
    let measurement =
        Measurement::new(row["peer"].as_str()?, row["ms"].as_f64()?, row["error"].as_f64());
    Some((row["case"].as_str()?.into(), measurement))
}
