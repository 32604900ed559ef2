//! Uses cudalane and cudarc in one program. Both use the GPU's primary context, so each can work on
//! the other's memory with no copy.

use cudalane::{Buffer, Device, Stream};
use cudarc::driver::{CudaContext, DevicePtrMut, result};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::cuda(0)?;
    let their_stream = CudaContext::new(0)?.new_stream()?;
    let mut their_slice = their_stream.clone_htod(&[1u32, 2, 3, 4])?;

    // cudalane works on cudarc's memory, in the order of cudarc's stream.
    {
        let (address, _record_use) = their_slice.device_ptr_mut(&their_stream);
        // SAFETY: the stream and the slice outlive this block, and cudarc's later uses of the slice
        // follow the work that is queued on its stream here.
        let (stream, mut adopted) = unsafe {
            let stream = Stream::from_raw(&device, their_stream.cu_stream().cast())?;
            let adopted = Buffer::<u32>::from_raw(&stream, address, 4)?;
            (stream, adopted)
        };
        stream.fill(adopted.slice_mut(2..)?, 9)?;
    }
    assert_eq!(their_stream.clone_dtoh(&their_slice)?, [1, 2, 9, 9]);

    // cudarc works on cudalane's memory, as one of cudalane's ordered operations.
    let (stream, mut outcome) = (device.stream()?, Ok(()));
    let mut ours = stream.zeros::<u8>(3)?;
    stream.enqueue("cudarc memset", &mut ours, |raw, bytes| {
        // SAFETY: this writes the bytes that were declared, on the stream that was lent.
        outcome =
            unsafe { result::memset_d8_async(bytes.addr() as u64, 7, bytes.len(), raw.cast()) };
        Ok(())
    })?;
    outcome?;
    assert_eq!(stream.download(&ours)?, [7; 3]);
    println!("cudalane and cudarc shared memory both ways on {}", device.name());
    Ok(())
}
