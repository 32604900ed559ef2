//! Times cudarc's copies, as `cudalane bench transfers` times its own.
//!
//! Each argument is `DIRECTION:BYTES:RUNS:CASE`. Each run is one copy and a wait for the stream.

use std::error::Error;
use std::time::Instant;

use cudarc::driver::CudaContext;

fn main() -> Result<(), Box<dyn Error>> {
    let stream = CudaContext::new(0)?.new_stream()?;
    for argument in std::env::args().skip(1) {
        let [direction, bytes, runs, case] = argument.splitn(4, ':').collect::<Vec<_>>()[..] else {
            return Err(format!("`{argument}` is not DIRECTION:BYTES:RUNS:CASE").into());
        };
        let mut host = vec![1u8; bytes.parse()?];
        let mut device = stream.clone_htod(&host)?;
        let mut samples = Vec::new();
        for _ in 0..runs.parse()? {
            let (start, mut fresh) = (Instant::now(), Vec::new());
            match direction {
                "Upload" => stream.memcpy_htod(&host, &mut device)?,
                "Download" => stream.memcpy_dtoh(&device, &mut host)?,
                _ => fresh = stream.clone_dtoh(&device)?,
            }
            stream.synchronize()?;
            samples.push(1e3 * start.elapsed().as_secs_f64());
            drop(fresh);
        }
        samples.sort_by(f64::total_cmp);
        let ms = samples.get(samples.len() / 2).ok_or("no runs")?;
        println!(r#"{{"case": "{case}", "peer": "cudarc", "ms": {ms}, "error": null}}"#);
    }
    Ok(())
}
