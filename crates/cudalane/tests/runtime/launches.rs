//! Modules, kernels and launches.

use cudalane::{Attribute, Device, ErrorKind, Grid, Implicit, Source, Value};
use testkit::{Need, Suite, assert_error};

use crate::support::{Mixer, heap_allocations, module, ramp};

const SUM: &str = r#"
#include "pair.cuh"
extern "C" __global__ void sum(Pair pair, const float *extra, float *out) {
  *out = SCALE * (pair.values[0] + pair.values[1]) + (extra ? *extra : 0);
}"#;

const RANKS: &str = r#"
extern "C" __global__ void ranks(unsigned *out) {
  asm volatile("griddepcontrol.wait;");
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(out[blockIdx.x]));
}"#;

fn sum_source() -> Source {
    Source::new(SUM).header("pair.cuh", "struct Pair { float values[2]; };").define("SCALE", 10)
}

/// A fatbin of one cubin: its own header, the entry's header, then the cubin.
fn fatbin(cubin: &[u8], architecture: u32) -> Vec<u8> {
    let size = cubin.len().next_multiple_of(8) as u32;
    let outer = [0xBA55_ED50, 0x0010_0001, 64 + size, 0];
    let entry =
        [0x0101_0002, 64, size, 0, 0, 0, 0x0001_0008, architecture, 0, 0, 0x11, 0, 0, 0, 0, 0];
    let mut image = [bytemuck::cast_slice(&outer), bytemuck::cast_slice(&entry), cubin].concat();
    image.resize(80 + size as usize, 0);
    image
}

pub fn add(suite: &mut Suite) {
    suite.on_drivers("arguments_are_checked_before_the_launch", |gpu| {
        let (stream, mix) = (gpu.stream()?, module(gpu)?.kernel("mix")?);
        let (from, mut to, grid) =
            (stream.upload(&[1u32])?, stream.zeros::<u32>(1)?, Grid::cover(1));
        // SAFETY: none of these is launched.
        let [missing, narrow, extra] = unsafe {
            [
                stream.launch(&mix, grid, (&from, &mut to, 1u64)),
                stream.launch(&mix, grid, (&from, &mut to, 1u32, 0u32)),
                stream.launch(&mix, grid, (&from, &mut to, 1u64, 0u32, 0u32)),
            ]
        };
        assert_error(missing, ErrorKind::InvalidInput, &["parameter 3", "`mix`", "missing"]);
        assert_error(narrow, ErrorKind::InvalidInput, &["parameter 2", "8 bytes", "has 4"]);
        assert_error(extra, ErrorKind::InvalidInput, &["parameter 4", "does not exist"]);
        assert_eq!(stream.download(&to)?, [0]);
        Ok(())
    });
    suite.on_drivers("grids_are_checked", |gpu| {
        let (stream, bump) = (gpu.stream()?, module(gpu)?.kernel("bump")?);
        for (grid, word) in [
            (Grid::new((1, 65536), 1), "65535"),
            (Grid::new(1u64 << 31, 1), "2147483647"),
            (Grid::new(-1, 1), "-1"),
            (Grid::new(1, 0), "threads"),
            (Grid::new(1, (64, 32)), "not 2048"),
            (Grid::new(3, 1).cluster(2), "divide"),
            (Grid::new(1, 1).shared_memory(1 << 20), "not 1048576"),
        ] {
            // SAFETY: it is not launched.
            assert_error(
                unsafe { stream.launch(&bump, grid, ()) },
                ErrorKind::InvalidInput,
                &[word],
            );
        }
        Ok(stream.synchronize()?)
    });
    suite.on_drivers("bad_code_and_names_are_errors", |gpu| {
        assert_error(module(gpu)?.kernel("nonesuch"), ErrorKind::InvalidInput, &["`nonesuch`"]);
        assert_error(module(gpu)?.global::<u8>("no\0ne"), ErrorKind::InvalidInput, &["no global"]);
        assert_error(gpu.load_ptx(".version 7.0\nnonsense"), ErrorKind::Compile, &[]);
        assert_error(gpu.load_ptx(""), ErrorKind::InvalidInput, &["not PTX"]);
        assert_error(module(&Device::cpu()), ErrorKind::Unsupported, &["needs a GPU"]);
        Ok(gpu.synchronize()?)
    });
    suite.on_drivers("a_global_is_ordered_and_never_freed", |gpu| {
        let (a, b, module) = (gpu.stream()?, gpu.stream()?, module(gpu)?);
        let bump = module.kernel("bump")?;
        Mixer::new(gpu)?.stall(&a)?;
        a.fill(&mut module.global::<u32>("counters")?, 41)?;
        let mut counters = module.global::<u32>("counters")?;
        // SAFETY: the kernel touches only the global.
        unsafe { b.launch(&bump, Grid::new(1, 1), (Implicit(&mut counters),)) }?;
        assert_error(module.global::<[u8; 3]>("counters"), ErrorKind::InvalidInput, &["16 bytes"]);
        let overlapping =
            a.copy(module.global::<u32>("counters")?.slice(1..)?, counters.slice_mut(..3)?);
        assert_error(overlapping, ErrorKind::InvalidInput, &["passed twice"]);
        drop((module, bump));
        let counters = counters.split(1).unwrap_err().into_inner();
        assert_eq!(a.download(&counters)?, [42; 4]);
        Ok(())
    });
    suite.on_drivers("large_shared_memory_needs_no_ceremony", |gpu| {
        let (stream, reverse) = (gpu.stream()?, module(gpu)?.kernel("reverse")?);
        let bytes = gpu.attribute(Attribute::MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize;
        let mut data = stream.upload(&ramp(bytes / 4))?;
        let grid = Grid::new(1, reverse.suggested_threads(bytes)?).shared_memory(bytes);
        // SAFETY: the data and the shared memory each hold the count that is passed.
        unsafe { stream.launch(&reverse, grid, (&mut data, bytes as u32 / 4)) }?;
        assert!(stream.download(&data)?.into_iter().rev().eq(ramp(bytes / 4)));
        Ok(())
    });
    suite.on_drivers("a_cooperative_grid_has_a_named_maximum", |gpu| {
        let (stream, arrive) = (gpu.stream()?, module(gpu)?.kernel("arrive")?);
        let most = arrive.blocks_per_multiprocessor(256, 0)?
            * gpu.attribute(Attribute::MULTIPROCESSOR_COUNT)?;
        let mut count = stream.zeros::<u32>(1)?;
        // SAFETY: the kernel touches only the count.
        let mut launch = |blocks| unsafe {
            stream.launch(&arrive, Grid::new(blocks, 256).cooperative(true), (&mut count,))
        };
        launch(most)?;
        assert_error(launch(most + 1), ErrorKind::InvalidInput, &[&format!("at most {most} ")]);
        assert_eq!(stream.download(&count)?, [most]);
        Ok(())
    });
    suite.on_drivers("a_launch_does_not_allocate", |gpu| {
        let (stream, mixer) = (gpu.stream()?, Mixer::new(gpu)?);
        let (from, mut to) = (stream.upload(&[1])?, stream.zeros(1)?);
        let before = heap_allocations();
        (0..100).try_for_each(|_| mixer.run(&stream, &from, &mut to, 0))?;
        assert_eq!(heap_allocations(), before);
        Ok(())
    });
    suite.on_sim("a_kernel_belongs_to_its_device", &[], &[], || {
        let (first, second) = (Device::cuda(0)?, Device::cuda(1)?);
        assert_error(
            Mixer::new(&first)?.stall(&second.stream()?),
            ErrorKind::InvalidInput,
            &["cuda:0", "cuda:1"],
        );
        // SAFETY: it is not launched.
        let clustered = unsafe {
            first.stream()?.launch(&module(&first)?.kernel("bump")?, Grid::new(2, 1).cluster(2), ())
        };
        assert_error(clustered, ErrorKind::Unsupported, &["no clusters"]);
        Ok(())
    });
    suite.test("compile_errors_hold_the_log", &[Need::Nvrtc], || {
        let source = Source::new("__global__ void f() { oops; }").name("mine.cu");
        assert_error(source.compile_for("sm_80"), ErrorKind::Compile, &["mine.cu(1)", "oops"]);
        assert_error(source.compile_for("sm_1"), ErrorKind::Compile, &["sm_1"]);
        assert_error(source.compile_for("gfx90"), ErrorKind::InvalidInput, &["gfx90"]);
        assert_error(Source::new("\0").compile_for("sm_80"), ErrorKind::InvalidInput, &["NUL"]);
        Ok(())
    });
    suite.on_gpu("source_ptx_cubin_and_fatbin_all_run", &[Need::Nvrtc], |gpu| {
        let (stream, (major, minor)) = (gpu.stream()?, gpu.capability().unwrap());
        let cubin = sum_source().compile_for(&format!("sm_{major}{minor}"))?;
        let fatbin = fatbin(&cubin, 10 * major + minor);
        let ptx = String::from_utf8(sum_source().compile_for("compute_75")?)?;
        // SAFETY: the cubin is NVRTC's, and the cut images are refused before the driver sees them.
        let binaries = unsafe {
            for cut in [&cubin[..cubin.len() - 1], &cubin[..9], &fatbin[..fatbin.len() / 2]] {
                assert_error(gpu.load_binary(cut), ErrorKind::InvalidInput, &["truncated"]);
            }
            [gpu.load_binary(&cubin)?, gpu.load_binary(&fatbin)?]
        };
        for module in [gpu.compile(sum_source())?, gpu.load_ptx(&ptx)?].into_iter().chain(binaries)
        {
            let (sum, extra, mut out) =
                (module.kernel("sum")?, stream.upload(&[0.5f32])?, stream.zeros::<f32>(2)?);
            for (index, extra) in [None, Some(&extra)].into_iter().enumerate() {
                // SAFETY: the kernel reads `extra` unless it is null, and writes one element.
                unsafe {
                    stream.launch(
                        &sum,
                        Grid::new(1, 1),
                        (Value([1.0f32, 2.0]), extra, out.slice_mut(index..)?),
                    )
                }?;
            }
            assert_eq!(stream.download(&out)?, [30.0, 30.5]);
        }
        Ok(())
    });
    suite.on_gpu("clusters_form", &[Need::Hopper, Need::Nvrtc], |gpu| {
        let (stream, ranks) = (gpu.stream()?, gpu.compile(RANKS)?.kernel("ranks")?);
        for size in [2, 16] {
            let mut out = stream.zeros::<u32>(32)?;
            // SAFETY: each block writes its own element, after waiting for the previous kernel.
            unsafe {
                stream.launch(
                    &ranks,
                    Grid::new(32, 1).cluster(size).overlap_previous(true),
                    (&mut out,),
                )
            }?;
            assert!(stream.download(&out)?.into_iter().eq((0..32).map(|block| block % size)));
        }
        Ok(())
    });
}
