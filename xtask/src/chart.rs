//! Draws the README's charts from what `cudalane bench --json` prints.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const BLUE: &str = "#3b6fb6";
const ORANGE: &str = "#c8772e";
const GREEN: &str = "#3f8f5b";
const PURPLE: &str = "#8a5bb0";
const RED: &str = "#b8433f";

/// A suite's name, its label and its colour.
type Suite = (&'static str, &'static str, &'static str);

/// Each chart's file, and its suites.
const CHARTS: [(&str, &[Suite]); 2] = [
    (
        "docs/jobs.svg",
        &[
            ("llama", "Llama, beside torch.compile", RED),
            ("pytorch", "f32 models, beside PyTorch", RED),
            ("attention-backward", "attention backward, beside PyTorch", ORANGE),
            ("conv-backward", "convolution backward, beside cuDNN", GREEN),
            ("gemm-bf16", "bf16 GEMM, beside cuBLAS", BLUE),
            ("attention-bf16", "bf16 attention, beside cuDNN", ORANGE),
            ("conv-bf16", "bf16 convolution, beside cuDNN", GREEN),
            ("attention-decode", "paged decode, beside a copy", ORANGE),
            ("rows", "row operations, beside a copy", BLUE),
            ("plonky3", "STARK proof, beside Plonky3", RED),
            ("groth16", "Groth16 and the CPU, beside arkworks", RED),
            ("msm", "MSM, beside sppark", PURPLE),
            ("merkle", "Merkle tree, beside SP1", PURPLE),
            ("field", "field vectors, beside a copy", PURPLE),
        ],
    ),
    (
        "docs/speedups.svg",
        &[
            ("gemm", "gemm, beside cuBLAS", BLUE),
            ("attention", "attention, beside PyTorch", ORANGE),
            ("conv", "conv, beside cuDNN", GREEN),
            ("ntt", "ntt, beside sppark", PURPLE),
        ],
    ),
];
/// Each line of a suite: the end of its suite's name, the word in its cases' names, and its label.
const LINES: [(&str, &str, &str); 4] = [
    ("", "", ""),
    ("-shapes", "", "odd shapes"),
    ("", "ampere", "forced mma.sync"),
    ("", "portable", "forced portable"),
];
const ROW: usize = 24;
const LEFT: f64 = 270.0;
const PLOT: f64 = 450.0;

struct Line {
    label: String,
    colour: &'static str,
    /// The base-2 logarithm of each case's speed-up.
    doublings: Vec<f64>,
}

/// Draws each chart that the reports have rows for.
pub fn draw(reports: &[PathBuf]) -> Result<()> {
    let (mut cards, mut rows) = (BTreeSet::new(), Vec::new());
    for path in reports {
        let parse = || Ok::<Value, anyhow::Error>(serde_json::from_slice(&std::fs::read(path)?)?);
        let report = parse().with_context(|| path.display().to_string())?;
        cards.insert(report["name"].as_str().context("a report names no device")?.to_owned());
        rows.extend(report["results"].as_array().into_iter().flatten().cloned());
    }
    // Some cases are held to another of our own, which is no peer.
    let cases: Vec<_> = rows.iter().map(|row| row["case"].clone()).collect();
    rows.retain(|row| !cases.contains(&row["peers"][0]["name"]));
    let cards = Vec::from_iter(cards).join(", ");
    let charts = CHARTS.map(|(file, suites)| (file, lines(suites, &rows)));
    let charts: Vec<_> = charts.into_iter().filter(|(_, lines)| !lines.is_empty()).collect();
    ensure!(!charts.is_empty(), "no report has a kernel's time beside its peer's");
    for (file, lines) in charts {
        std::fs::write(crate::workspace().join(file), svg(&cards, &lines)?)?;
    }
    Ok(())
}

fn lines(suites: &[Suite], rows: &[Value]) -> Vec<Line> {
    let doublings = |suite: String, family: &str| -> Vec<f64> {
        let is_of_family = |row: &&Value| {
            let forced = LINES.iter().rfind(|line| row["case"].to_string().contains(line.1));
            forced.is_some_and(|line| line.1 == family)
        };
        let rows = rows.iter().filter(|row| row["suite"] == suite).filter(is_of_family);
        rows.filter_map(|row| Some(row["peers"][0]["speedup"].as_f64()?.log2())).collect()
    };
    let lines = suites.iter().flat_map(|suite| LINES.iter().map(move |line| (suite, line)));
    let lines = lines.map(|(&(suite, title, colour), &(ending, family, label))| Line {
        label: if label.is_empty() { title.into() } else { format!("\u{2003}{label}") },
        colour,
        doublings: doublings(format!("{suite}{ending}"), family),
    });
    lines.filter(|line| !line.doublings.is_empty()).collect()
}

fn svg(cards: &str, lines: &[Line]) -> Result<String> {
    let all = || lines.iter().flat_map(|line| line.doublings.iter().copied());
    let (least, most) = (all().fold(-1.0, f64::min).floor(), all().fold(1.0, f64::max).ceil());
    let x = |doublings: f64| LEFT + PLOT * (doublings - least) / (most - least);
    let bottom = 40 + ROW * lines.len();

    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 750 {}' font-family='sans-serif' font-size='14'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='10' y='22'>Speed over the peer's, with a dot for each case ({cards})</text>\n",
        bottom + 30
    );
    for tick in least as i32..=most as i32 {
        let (x, colour) = (x(tick.into()), if tick == 0 { "black" } else { "#ddd" });
        let (factor, y) = (1u64 << tick.abs(), bottom + 20);
        let speedup = if tick < 0 { format!("1/{factor}") } else { format!("{factor}×") };
        writeln!(svg, "<path d='M{x:.0} 40V{bottom}' stroke='{colour}'/>")?;
        writeln!(svg, "<text x='{x:.0}' y='{y}' text-anchor='middle'>{speedup}</text>")?;
    }
    for (index, Line { label, colour, doublings }) in lines.iter().enumerate() {
        let y = 40 + ROW * index + ROW / 2;
        writeln!(svg, "<text x='10' y='{}'>{label}</text>", y + 5)?;
        write!(svg, "<g fill='{colour}' fill-opacity='.45'>")?;
        for &speedup in doublings {
            write!(svg, "<circle cx='{:.1}' cy='{y}' r='5'/>", x(speedup))?;
        }
        writeln!(svg, "</g>")?;
    }
    Ok(svg + "</svg>\n")
}
