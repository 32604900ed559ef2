//! Three modules of sp1-gpu-sys, without the rest of SP1, which they need for only one type.

extern crate self as sp1_primitives;

pub type SP1Field = u32;

pub mod dft {
    include!(concat!(env!("SOURCES"), "/dft.rs"));
}
pub mod runtime {
    include!(concat!(env!("SOURCES"), "/runtime.rs"));
}
pub mod transpose {
    include!(concat!(env!("SOURCES"), "/transpose.rs"));
}
