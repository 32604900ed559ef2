//! A Llama-family language model on cudalane's built-in operations alone.
//!
//! [`Config`], [`Weights`] and [`Text`] read a Hugging Face folder. A [`Model`] holds the weights
//! on a device, and a [`Session`] generates from a ragged batch of prompts.

#![forbid(unsafe_code)]

mod cache;
mod config;
mod files;
mod model;
mod rope;
mod sampling;
mod session;
mod text;
mod weights;

pub use config::Config;
pub use model::Model;
pub use sampling::Sampling;
pub use session::Session;
pub use text::Text;
pub use weights::Weights;
