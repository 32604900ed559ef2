//! The angles of the rotary embedding.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

#[derive(Clone, Copy, Debug)]
pub struct Rope {
    theta: f64,
    scaling: Scaling,
}

/// How a model whose context was extended slows its rotations.
#[derive(Clone, Copy, Debug)]
enum Scaling {
    None,
    Linear {
        factor: f64,
    },
    /// Pairs that turn under `low` times in the original `context` are slowed by `factor`. Those
    /// that turn over `high` times are not, and those between are blended.
    Llama3 {
        factor: f64,
        low: f64,
        high: f64,
        context: f64,
    },
}

impl Rope {
    /// From `rope_theta`, and `rope_scaling` or `rope_parameters`.
    pub fn parse(theta: Option<f64>, parameters: Option<Value>) -> Result<Self> {
        let parameters = parameters.unwrap_or_default();
        let number = |name: &str| {
            let number = parameters[name].as_f64().filter(|&number| number > 0.0);
            number.with_context(|| format!("the rope scaling needs a positive {name}"))
        };
        let scaling = match parameters["rope_type"].as_str().or(parameters["type"].as_str()) {
            None | Some("default") => Scaling::None,
            Some("linear") => Scaling::Linear { factor: number("factor")? },
            Some("llama3") => Scaling::Llama3 {
                factor: number("factor")?,
                low: number("low_freq_factor")?,
                high: number("high_freq_factor")?,
                context: number("original_max_position_embeddings")?,
            },
            Some(other) => {
                bail!("the rope scaling {other} is not supported, only linear and llama3")
            }
        };
        let theta = parameters["rope_theta"].as_f64().or(theta).unwrap_or(1e4);
        ensure!(theta > 0.0, "rope_theta is {theta}; it has to be positive");
        Ok(Self { theta, scaling })
    }

    /// For each position, the cosine of each pair's angle, and then each sine.
    pub fn table(&self, positions: usize, dimension: usize) -> Vec<f32> {
        let frequencies = (0..dimension / 2).map(|pair| self.frequency(pair, dimension));
        let frequencies: Vec<f64> = frequencies.collect();
        let row = |position: usize| {
            let angles = frequencies.iter().map(move |frequency| frequency * position as f64);
            angles.clone().map(f64::cos).chain(angles.map(f64::sin))
        };
        (0..positions).flat_map(row).map(|value| value as f32).collect()
    }

    /// In radians a position.
    fn frequency(&self, pair: usize, dimension: usize) -> f64 {
        let plain = self.theta.powf(-2.0 * pair as f64 / dimension as f64);
        match self.scaling {
            Scaling::None => plain,
            Scaling::Linear { factor } => plain / factor,
            Scaling::Llama3 { factor, low, high, context } => {
                let kept = ((context * plain / TAU - low) / (high - low)).clamp(0.0, 1.0);
                plain * (kept + (1.0 - kept) / factor)
            }
        }
    }
}
