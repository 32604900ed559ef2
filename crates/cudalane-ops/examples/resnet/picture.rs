//! Turns a picture into the network's input, as `timm/resnet18.a1_in1k` expects it.

use std::path::Path;

use anyhow::Context;
use image::imageops::{self, FilterType};

use crate::tensor::Array;

const SIDE: u32 = 224;
/// The part of the shorter side that the central crop keeps.
const CROP: f64 = 0.95;
const MEAN: [f32; 3] = [0.485, 0.456, 0.406];
const DEVIATION: [f32; 3] = [0.229, 0.224, 0.225];

/// Reads a JPEG or PNG file as a batch of one.
pub fn read(path: &Path) -> anyhow::Result<Array<f32>> {
    let picture = image::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (width, height) = (picture.width(), picture.height());
    let kept = (f64::from(width.min(height)) * CROP).ceil() as u32;
    let square = picture.crop_imm((width - kept) / 2, (height - kept) / 2, kept, kept).into_rgb8();
    let resized = imageops::resize(&square, SIDE, SIDE, FilterType::CatmullRom);
    let values = (0..3).flat_map(|c| {
        resized.pixels().map(move |pixel| (f32::from(pixel[c]) / 255.0 - MEAN[c]) / DEVIATION[c])
    });
    Ok(Array { shape: vec![1, 3, SIDE as usize, SIDE as usize], values: values.collect() })
}
