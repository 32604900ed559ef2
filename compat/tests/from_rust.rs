//! A Rust program links two of the packaged archives beside its own standard library.

#[link(name = "cudalane_tfhe", kind = "static")]
#[link(name = "cudalane_zksync", kind = "static")]
extern "C" {
    fn cuda_get_number_of_gpus() -> i32;
    fn bc_get_device_count(count: &mut i32) -> i32;
}

fn main() {
    let mut count = 0;
    // SAFETY: these are the headers' signatures.
    unsafe {
        assert_eq!(bc_get_device_count(&mut count), 0);
        assert_eq!((count, cuda_get_number_of_gpus()), (2, 2));
    }
    assert!(std::panic::catch_unwind(|| panic!("this unwinds")).is_err());
}
