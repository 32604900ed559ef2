//! Awaits a device from several tokio tasks, without blocking the runtime's threads.

use cudalane::{Device, Result};

async fn fill_and_fetch(device: Device, value: u64) -> Result<u64> {
    let stream = device.stream()?;
    let mut buffer = stream.zeros::<u64>(1 << 20)?;
    stream.fill(&mut buffer, value)?;
    Ok(stream.download_async(&buffer).await?.into_iter().sum())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::auto()?;
    let tasks: Vec<_> =
        (1..=4).map(|value| (value, tokio::spawn(fill_and_fetch(device.clone(), value)))).collect();
    for (value, task) in tasks {
        let sum = task.await??;
        assert_eq!(sum, value << 20);
        println!("task {value} on {device}: sum {sum}");
    }
    Ok(())
}
