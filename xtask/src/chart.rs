//! Draws the README's chart from what `cudalane bench --json` prints.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// Each suite that is drawn, with its peer and its colour.
const SUITES: [(&str, &str, &str); 4] = [
    ("gemm", "cuBLAS", "#3b6fb6"),
    ("attention", "PyTorch", "#c8772e"),
    ("conv", "cuDNN", "#3f8f5b"),
    ("ntt", "sppark", "#8a5bb0"),
];
const ROW: usize = 46;
const LEFT: f64 = 190.0;
const PLOT: f64 = 480.0;

pub fn draw(reports: &[PathBuf]) -> Result<()> {
    let (mut card, mut rows) = (String::new(), Vec::new());
    for path in reports {
        let parse = || Ok::<Value, anyhow::Error>(serde_json::from_slice(&std::fs::read(path)?)?);
        let report = parse().with_context(|| path.display().to_string())?;
        card = report["name"].as_str().context("a report names no device")?.into();
        rows.extend(report["results"].as_array().into_iter().flatten().cloned());
    }
    let speedups = |suite: &str| -> Vec<f64> {
        // A forced portable kernel is not what the card would run.
        let chosen = |row: &&Value| !row["case"].to_string().contains("portable");
        let rows = rows.iter().filter(|row| row["suite"] == suite).filter(chosen);
        rows.filter_map(|row| row["peers"][0]["speedup"].as_f64()).collect()
    };
    let suites = SUITES.iter().map(|suite| (suite, speedups(suite.0)));
    let suites: Vec<_> = suites.filter(|(_, speedups)| !speedups.is_empty()).collect();
    ensure!(!suites.is_empty(), "no report has a kernel's time beside its peer's");
    let all = suites.iter().flat_map(|(_, speedups)| speedups);
    let most = all.fold(1.0f64, |most, &one| most.max(one)).ceil();
    let (x, bottom) = (|speedup: f64| LEFT + PLOT * speedup / most, 40 + ROW * suites.len());

    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 700 {}' font-family='sans-serif' font-size='14'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='10' y='22'>Speed over the peer's, with a dot for each case ({card})</text>\n",
        bottom + 30
    );
    for tick in 0..=most as usize {
        let (x, colour) = (x(tick as f64), if tick == 1 { "black" } else { "#ddd" });
        writeln!(svg, "<path d='M{x:.0} 40V{bottom}' stroke='{colour}'/>")?;
        writeln!(svg, "<text x='{x:.0}' y='{}' text-anchor='middle'>{tick}×</text>", bottom + 20)?;
    }
    for (index, ((suite, peer, colour), speedups)) in suites.iter().enumerate() {
        let y = 40 + ROW * index + ROW / 2;
        writeln!(svg, "<text x='10' y='{}'>{suite}, beside {peer}</text>", y + 5)?;
        for &speedup in speedups {
            writeln!(
                svg,
                "<circle cx='{:.1}' cy='{y}' r='6' fill='{colour}' fill-opacity='.55'/>",
                x(speedup)
            )?;
        }
    }
    Ok(std::fs::write(crate::workspace().join("docs/speedups.svg"), svg + "</svg>\n")?)
}
