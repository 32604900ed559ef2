//! The prover's public face.

use std::fmt;
use std::marker::PhantomData;
use std::sync::mpsc;
use std::thread;

use cudalane::{Buffer, Device, DeviceKind, Error, ErrorKind, Profile, Result, Stream, Usage};
use p3_air::Air;
use p3_matrix::dense::{DenseMatrix, DenseStorage};
use p3_uni_stark::{PreprocessedVerifierKey, Proof};

use crate::config::Config;
use crate::field::{Field, words};
use crate::prover::{
    Builder, Description, Plan, Stage, Stopwatch, check_height, check_matrix, check_public_values,
    invalid,
};

/// Proves that `trace` satisfies `air`, as `p3_uni_stark::prove` does, on `stream`'s device.
///
/// The proof is the one that Plonky3 makes on one thread, bit for bit. An AIR's preprocessed
/// columns are committed to as well. To do that, and to read the AIR, only once for many proofs,
/// use a [`Prover`]. To keep the trace, pass `trace.as_view()`.
///
/// # Errors
/// [`InvalidInput`](ErrorKind::InvalidInput) if the trace's shape or the number of public values is
/// wrong, or the trace breaks a constraint; [`Unsupported`](ErrorKind::Unsupported) for a parameter
/// out of range; and [`OutOfMemory`](ErrorKind::OutOfMemory), which [`dry_run`] foretells.
pub fn prove<SC: Config>(
    stream: &Stream,
    config: &SC,
    air: &impl Air<Builder<SC::Field>>,
    trace: DenseMatrix<SC::Field, impl DenseStorage<SC::Field>>,
    public_values: &[SC::Field],
) -> Result<Proof<SC>> {
    let height = trace.values.borrow().len() / trace.width.max(1);
    check_matrix("trace", &trace, height, air.width())?;
    // An AIR that reads more of them than it declares would panic.
    check_public_values(public_values.len(), air.num_public_values())?;
    refuse_dry_run(stream)?;
    while_uploading(stream, trace.values, |uploaded| {
        let prover = Prover::new(stream, config, air, height)?;
        prover.plan.prove(uploaded()?, public_values, &mut Stopwatch::default()).map(SC::proof)
    })
}

/// The device memory that [`prove`] takes for a trace of `height` rows, and whether that fits on
/// the GPU of `profile`. It needs neither a GPU nor a trace.
///
/// # Errors
/// As [`Prover::new`], except that too little memory is not an error.
pub fn dry_run<SC: Config>(
    profile: Profile,
    config: &SC,
    air: &impl Air<Builder<SC::Field>>,
    height: usize,
) -> Result<Usage> {
    let stream = Device::dry_run(profile).stream()?;
    let (settings, air) = (config.settings()?, Description::of(air, height)?);
    let public_values = vec![SC::Field::default(); air.layout.num_public_values];
    check_height(&air, &settings.fri)?;
    // `prove` uploads the trace while it makes the plan.
    let trace = stream.zeros(height.saturating_mul(air.layout.main_width))?;
    Plan::new(&stream, settings, air)?.prove(trace, &public_values, &mut Stopwatch::default())?;
    stream.device().usage().ok_or_else(|| invalid("the dry run kept no count".into()))
}

/// Proves many traces of one AIR and one height.
///
/// It holds the compiled constraints and, on the device, the committed preprocessed columns.
pub struct Prover<SC: Config> {
    plan: Plan<SC::Field>,
    config: PhantomData<fn() -> SC>,
}

impl<SC: Config> Prover<SC> {
    /// Reads `config` and `air`, and commits to the preprocessed columns, if there are any.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if `height` is not a power of two, is too great for
    /// the field or too small for FRI's final polynomial, or does not suit the preprocessed or
    /// periodic columns; [`Unsupported`](ErrorKind::Unsupported) for a parameter out of range, or a
    /// dry run's stream.
    pub fn new(
        stream: &Stream,
        config: &SC,
        air: &impl Air<Builder<SC::Field>>,
        height: usize,
    ) -> Result<Self> {
        refuse_dry_run(stream)?;
        let plan = Plan::new(stream, config.settings()?, Description::of(air, height)?)?;
        Ok(Self { plan, config: PhantomData })
    }

    /// What `p3_uni_stark::verify_with_preprocessed` takes, if the AIR has preprocessed columns.
    /// It equals the key from `p3_uni_stark::setup_preprocessed`.
    #[doc(alias = "setup_preprocessed")]
    pub fn verifier_key(&self) -> Option<PreprocessedVerifierKey<SC>> {
        let (shape, cap) = (&self.plan.shape, self.plan.preprocessed_cap()?);
        Some(SC::key(shape.preprocessed_width, shape.log_degree, cap.clone()))
    }

    /// Proves one trace.
    ///
    /// # Errors
    /// As [`prove`].
    #[doc(alias = "prove_with_preprocessed")]
    pub fn prove(
        &self,
        trace: DenseMatrix<SC::Field, impl DenseStorage<SC::Field>>,
        public_values: &[SC::Field],
    ) -> Result<Proof<SC>> {
        self.run(trace, public_values, &mut Stopwatch::default())
    }

    /// Proves one trace, and says how long each stage took. It waits for the stream after each.
    ///
    /// # Errors
    /// As [`prove`].
    pub fn prove_timed(
        &self,
        trace: DenseMatrix<SC::Field, impl DenseStorage<SC::Field>>,
        public_values: &[SC::Field],
    ) -> Result<(Proof<SC>, Vec<Stage>)> {
        let mut stopwatch = Stopwatch::start(&self.plan.stream)?;
        let proof = self.run(trace, public_values, &mut stopwatch)?;
        stopwatch.lap("finish freeing the trace")?;
        Ok((proof, stopwatch.stages))
    }

    fn run(
        &self,
        trace: DenseMatrix<SC::Field, impl DenseStorage<SC::Field>>,
        public_values: &[SC::Field],
        stopwatch: &mut Stopwatch,
    ) -> Result<Proof<SC>> {
        let Plan { stream, shape, .. } = &self.plan;
        check_matrix("trace", &trace, 1 << shape.log_degree, shape.main_width)?;
        while_uploading(stream, trace.values, |uploaded| {
            let trace = uploaded()?;
            stopwatch.lap("upload the trace")?;
            self.plan.prove(trace, public_values, stopwatch).map(SC::proof)
        })
    }
}

impl<SC: Config> fmt::Debug for Prover<SC> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Plan { stream, shape, .. } = &self.plan;
        f.debug_struct("Prover")
            .field("stream", stream)
            .field("shape", shape)
            .finish_non_exhaustive()
    }
}

fn refuse_dry_run(stream: &Stream) -> Result<()> {
    if stream.device().kind() == DeviceKind::DryRun {
        let message = "a dry run makes no proof; `dry_run` tells whether one fits";
        return Err(Error::new(ErrorKind::Unsupported, "prove", message));
    }
    Ok(())
}

/// Runs `work` while another thread uploads `values` and then frees them. Freeing a large trace can
/// take as long as proving it. `work` is given a way to wait for the upload.
fn while_uploading<F: Field, R>(
    stream: &Stream,
    values: impl DenseStorage<F>,
    work: impl FnOnce(&dyn Fn() -> Result<Buffer<u32>>) -> Result<R>,
) -> Result<R> {
    let failed = |cause: &dyn fmt::Display| {
        Error::new(ErrorKind::Io, "prove", format!("the thread that uploads the trace: {cause}"))
    };
    thread::scope(|scope| {
        // The channel holds nothing, so freeing starts only when `work` takes the upload. Unmapping
        // blocks every thread that grows its heap, as reading an AIR does all the time.
        let (sender, receiver) = mpsc::sync_channel(0);
        let upload = move || drop(sender.send(stream.upload(words(values.borrow()))));
        let builder = thread::Builder::new().name("cudalane-trace".into());
        builder.spawn_scoped(scope, upload).map_err(|cause| failed(&cause))?;
        work(&|| receiver.recv().map_err(|cause| failed(&cause))?)
    })
}
