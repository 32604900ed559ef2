//! Every operation together, from each place that kernels can come from.
//!
//! The simulated driver computes nothing here, but it checks each launch against the compiled
//! kernel's parameters, and each workspace's lifetime.

use std::process::ExitCode;

use cudalane::{Buffer, Device, ErrorKind, Result, Stream};
use cudalane_ops::field::Vectors;
use cudalane_ops::ntt::{Element, Field, Lde, Negacyclic, Ntt, Order, Ring, Word};
use cudalane_ops::{Attention, Conv, ConvWeights, Gemm, Kernels, Operation};
use testkit::{Context, Need, Outcome, Rng, Suite, assert_error, gaussian, relative_error, sim};

const DRIVER_ONLY: [(&str, &str); 3] = [
    ("CUDALANE_NVRTC", "/missing"),
    ("CUDALANE_KERNELS", ""),
    ("CUDALANE_CACHE", "/dev/null/cache"),
];

/// Runs shapes that take different kernels, on leading parts of `data`.
fn reals(stream: &Stream, kernels: Kernels, data: &Buffer<f32>) -> Result<Vec<Buffer<f32>>> {
    let mut outputs = Vec::new();
    for [m, n, k] in [[300, 260, 200], [1, 70, 900], [16, 40, 3000]] {
        let mut c = stream.zeros(m * n)?;
        Gemm::new(m, n, k).kernels(kernels).run(stream, data, data, &mut c)?;
        outputs.push(c);
    }
    for [queries, keys, dimension] in [[200, 200, 64], [1, 900, 128], [70, 90, 200]] {
        let (q, k) =
            (data.slice(..2 * queries * dimension)?, data.slice(1..=2 * keys * dimension)?);
        let mut out = stream.zeros(q.len())?;
        Attention::new(1, 2, queries, keys, dimension)
            .causal(true)
            .kernels(kernels)
            .run(stream, q, k, k, &mut out)?;
        outputs.push(out);
    }
    for (filters, groups) in [([64, 32, 3, 3], 1), ([32, 1, 3, 3], 32), ([96, 32, 1, 1], 1)] {
        let (shape, weights) = ([2, 32, 20, 20], data.slice(..filters.iter().product::<usize>())?);
        let conv = Conv::new(filters).groups(groups).padding([1, 1]).kernels(kernels);
        let mut y = stream.zeros(conv.output_shape(shape)?.iter().product())?;
        let x = data.slice(..shape.iter().product::<usize>())?;
        conv.prepare(stream, ConvWeights::new(weights))?.run(stream, shape, x, &mut y)?;
        outputs.push(y);
    }
    Ok(outputs)
}

fn transforms<E: Element>(stream: &Stream, field: Field<E>) -> Result<Vec<u8>> {
    const LEN: usize = 1 << 13;
    let powers: Vec<E> =
        (0..LEN as u64).map(|power| field.pow(field.generator(), power * power)).collect();
    let (mut data, mut extended) = (stream.upload(&powers)?, stream.zeros(2 * LEN)?);
    Ntt::new(stream, &field, LEN)?.with_order(Order::Rn).inverse_in_place(stream, &mut data)?;
    Lde::new(stream, &field, LEN, 2)?.extend(stream, &data, &mut extended)?;
    Vectors::new(&field).invert_in_place(stream, &mut extended)?;
    stream.download(extended.view().cast()?)
}

fn rings<E: Word + From<u32>>(stream: &Stream) -> Result<Vec<u8>> {
    let plan =
        Negacyclic::new(stream, &Ring::new(256, &[3329, 7681].map(E::from)).with_residue_len(2))?;
    let values: Vec<E> = (0..512).map(E::from).collect();
    let (x, mut y) = (stream.upload(&values)?, stream.zeros(512)?);
    plan.forward(stream, &x, &mut y)?;
    plan.mul_in_place(stream, &mut y, &x)?;
    stream.download(y.view().cast()?)
}

type Results = (Vec<Vec<f32>>, Vec<Vec<u8>>);

/// The real operations run in a graph, whose replay is on another stream.
fn run(device: &Device, kernels: Kernels) -> Result<Results> {
    let (stream, other) = (device.stream()?, device.stream()?);
    let (data, mut outputs) =
        (stream.upload(&gaussian(&mut Rng::with_seed(1), 1 << 18))?, Vec::new());
    let graph =
        device.capture(|stream| reals(stream, kernels, &data).map(|made| outputs = made))?;
    other.replay(&graph)?;
    drop(reals(&stream, kernels, &data)?);
    let exact = vec![
        transforms(&stream, Field::baby_bear())?,
        transforms(&stream, Field::koala_bear())?,
        transforms(&stream, Field::goldilocks())?,
        transforms(&stream, Field::bn254())?,
        transforms(&stream, Field::bls12_381())?,
        rings::<u32>(&stream)?,
        rings::<u64>(&stream)?,
    ];
    Ok((outputs.iter().map(|output| stream.download(output)).collect::<Result<_>>()?, exact))
}

fn matches_the_cpu() -> Outcome {
    let (found, expected) =
        (run(&Device::cuda(0)?, Kernels::Auto)?, run(&Device::cpu(), Kernels::Auto)?);
    for (index, (found, expected)) in found.0.iter().zip(expected.0).enumerate() {
        let error = relative_error(found, &expected.into_iter().map(f64::from).collect::<Vec<_>>());
        assert!(error < 3e-6, "output {index} has error {error}");
    }
    assert!(found.1 == expected.1);
    Ok(())
}

fn launches_on_sim(kernels: Kernels) -> Outcome {
    run(&Device::cuda(0)?, kernels)?;
    assert!(sim::calls("cuLaunchKernel") + sim::calls("cuLaunchKernelEx") >= 28);
    // Modules stay loaded, and everything else has to go.
    sim::expect_leaks();
    Device::cuda(0)?.trim()?;
    assert_eq!(Device::cuda(0)?.pool()?.statistics()?.used, 0);
    Ok(())
}

fn main() -> ExitCode {
    let mut suite = Suite::new();
    suite.on_gpu("built_ins_replay_as_a_graph", &[], |_| matches_the_cpu());
    suite.isolated("cuda::the_driver_alone_is_enough", &[Need::Gpu], &DRIVER_ONLY, matches_the_cpu);
    for capability in ["75", "90"] {
        let variables = [&DRIVER_ONLY[..], &[("SIM_CAPABILITY", capability)]].concat();
        suite.on_sim(
            &format!("the_driver_alone_is_enough_on_sm_{capability}"),
            &[],
            &variables,
            move || {
                for kernels in [Kernels::Hopper, Kernels::Ampere] {
                    match capability {
                        "90" => launches_on_sim(kernels)?,
                        _ => assert_error(
                            run(&Device::cuda(0)?, kernels),
                            ErrorKind::Unsupported,
                            &["sm_"],
                        ),
                    }
                }
                launches_on_sim(Kernels::Auto)
            },
        );
    }
    // Its graphs have no programmatic dependent launch, either.
    let old = [&DRIVER_ONLY[..], &[("SIM_CAPABILITY", "90"), ("SIM_VERSION", "12000")]].concat();
    suite.on_sim("a_12_0_driver_is_enough", &[], &old, || launches_on_sim(Kernels::Auto));
    suite.on_sim(
        "what_the_driver_cannot_load_is_passed_over",
        &[Need::Nvrtc],
        &[("SIM_VERSION", "12080"), ("CUDALANE_KERNELS", "")],
        || {
            let folder = tempfile::tempdir()?;
            let sources = cudalane_ops::sources("sm_80").into_iter();
            let mut sources = sources.filter(|(id, _)| id.starts_with("ntt-Prime31"));
            sources.next().context("there is no such unit")?.1.precompile("sm_80", &folder)?;
            // SAFETY: this process has one thread.
            unsafe {
                std::env::set_var("CUDALANE_KERNELS", folder.path());
                std::env::set_var("CUDALANE_CACHE", folder.path());
            }
            launches_on_sim(Kernels::Auto)
        },
    );
    let hopper = [&DRIVER_ONLY[..], &[("SIM_CAPABILITY", "90")]].concat();
    suite.on_sim("no_call_loads_after_a_preload", &[], &hopper, || {
        cudalane_ops::preload(&Device::cuda(0)?, Operation::ALL)?;
        let loads = sim::calls("cuLibraryLoadData");
        [Kernels::Auto, Kernels::Portable, Kernels::Ampere]
            .into_iter()
            .try_for_each(launches_on_sim)?;
        assert_eq!(sim::calls("cuLibraryLoadData"), loads);
        Ok(())
    });
    suite.on_sim(
        "a_precompiled_folder_has_every_kernel",
        &[Need::Nvrtc],
        &[("SIM_CAPABILITY", "90")],
        || {
            let (folder, cache) = (tempfile::tempdir()?, tempfile::tempdir()?);
            // SAFETY: this process has one thread.
            unsafe {
                std::env::set_var("CUDALANE_KERNELS", folder.path());
                std::env::set_var("CUDALANE_CACHE", cache.path());
            }
            let mut reports = Vec::new();
            cudalane_ops::precompile("sm_90", &folder, |done, all| reports.push((done, all)))?;
            let files = folder.path().read_dir()?.count();
            assert_eq!(reports, (1..=files).map(|done| (done, files)).collect::<Vec<_>>());
            [Kernels::Hopper, Kernels::Portable, Kernels::Auto]
                .into_iter()
                .try_for_each(launches_on_sim)?;
            assert_eq!(cache.path().read_dir()?.count(), 0, "NVRTC was needed");
            Ok(())
        },
    );
    suite.run()
}
