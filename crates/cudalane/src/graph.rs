//! Graphs: work that is captured once and replayed cheaply.
//!
//! A replay borrows nothing, so the graph keeps alive all that it captured and stamps it each time.
//! While it does, every use of that memory passes a gate.

use std::any::Any;
use std::collections::HashMap;
use std::fmt;
use std::ptr::null_mut;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use cudalane_sys::driver::*;

use crate::backend::{Context, call};
use crate::error::ensure;
use crate::memory::Allocation;
use crate::operand::{Access, Accesses};
use crate::stream::Reach;
use crate::sync::{Finally, Handle, lock, unpoison};
use crate::{Device, Result, Stream, StreamOptions};

type Step = Box<dyn Fn() -> Result<()> + Send + Sync>;

/// Captured work, which [`Stream::replay`] queues with one call.
///
/// It keeps alive the memory and the kernels that it uses. Replays of one graph run one at a time.
pub struct Graph {
    device: Device,
    executable: Handle<CUgraphExec_st>,
    /// What a replay does on the CPU.
    steps: Vec<Step>,
    retained: Vec<Retained>,
}

/// An allocation that a graph uses.
struct Retained {
    allocation: Arc<Allocation>,
    write: bool,
    /// Whether a kernel follows its address, which for another GPU's needs peer access each time.
    direct: bool,
}

impl Retained {
    fn new(allocation: Arc<Allocation>, write: bool) -> Self {
        allocation.gate.graphs.fetch_add(1, Ordering::AcqRel);
        Self { allocation, write, direct: false }
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        self.allocation.gate.graphs.fetch_sub(1, Ordering::AcqRel);
    }
}

/// The driver's graph and the code that it runs, released after the last replay.
struct Executable {
    context: &'static Context,
    handle: Handle<CUgraphExec_st>,
    _code: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: this was the last owner.
        let _ = unsafe { call!(self.context, cuGraphExecDestroy(self.handle.0)) };
    }
}

/// The state of a stream that captures.
pub(crate) struct Capture {
    thread: ThreadId,
    /// Makes the capture's allocations, which are real and outside the driver's graph.
    pub side: Stream,
    /// `None` once the capture has ended.
    recording: Mutex<Option<Recording>>,
}

#[derive(Default)]
struct Recording {
    /// By the allocation's own address.
    retained: HashMap<usize, Retained>,
    code: Vec<Arc<dyn Any + Send + Sync>>,
    steps: Vec<Step>,
}

impl Capture {
    pub fn check(&self, operation: &'static str) -> Result<()> {
        let open = lock(&self.recording).is_some();
        ensure!(open, Misuse, operation, "the stream's graph capture has ended");
        let here = thread::current().id() == self.thread;
        ensure!(here, Misuse, operation, "a graph capture cannot be used from another thread");
        Ok(())
    }

    fn edit(&self, change: impl FnOnce(&mut Recording)) {
        lock(&self.recording).as_mut().map(change);
    }

    pub fn retain(&self, accesses: &[Access], reach: Reach) {
        self.edit(|recording| {
            for &Access { allocation, write } in accesses {
                let entry = recording.retained.entry(Arc::as_ptr(allocation).addr());
                let retained = entry.or_insert_with(|| Retained::new(allocation.clone(), write));
                retained.write |= write;
                retained.direct |= reach == Reach::Direct;
            }
        });
    }

    pub fn keep_code(&self, code: Arc<dyn Any + Send + Sync>) {
        self.edit(|recording| recording.code.push(code));
    }

    pub fn add_step(&self, step: Step) {
        self.edit(|recording| recording.steps.push(step));
    }
}

impl Device {
    /// Captures, without running it, the work that `record` queues on the stream that it is lent.
    ///
    /// That stream works only on this thread and during this call. It refuses plain slices,
    /// callbacks, events and waits; copy from [`Pinned`](crate::Pinned) memory to give a graph new
    /// input. What it allocates is real, zeroed memory that the graph keeps.
    ///
    /// ```
    /// # let device = cudalane::Device::cpu();
    /// let stream = device.stream()?;
    /// let mut x = stream.zeros::<u32>(2)?;
    /// let graph = device.capture(|stream| stream.fill(&mut x, 7))?;
    /// assert_eq!(stream.download(&x)?, [0, 0]);
    /// stream.replay(&graph)?;
    /// assert_eq!(stream.download(&x)?, [7, 7]);
    /// # Ok::<(), cudalane::Error>(())
    /// ```
    pub fn capture(&self, record: impl FnOnce(&Stream) -> Result<()>) -> Result<Graph> {
        let side = self.stream()?;
        side.ready("capture")?;
        let recording = Mutex::new(Some(Recording::default()));
        let capture = Capture { thread: thread::current().id(), side, recording };
        let stream = Stream::create(self, StreamOptions::new(), Some(capture))?;
        let close = || stream.queue.capture.as_ref().and_then(|c| lock(&c.recording).take());
        let _close_on_failure = Finally(|| drop(close()));

        let executable = match self.context() {
            Some(context) => context.capture(stream.handle(), || record(&stream))?,
            None => record(&stream).map(|()| null_mut())?,
        };
        let executable = Handle(executable);
        let Recording { retained, code, steps } = close().unwrap_or_default();
        let owner =
            self.context().map(|context| Executable { context, handle: executable, _code: code });
        // Every replay writes the token, which is what makes replays take turns.
        let token = Retained::new(Allocation::token(self, owner), true);
        let retained = retained.into_values().chain([token]).collect();
        Ok(Graph { device: self.clone(), executable, steps, retained })
    }
}

impl Context {
    fn capture(
        &self,
        stream: CUstream,
        record: impl FnOnce() -> Result<()>,
    ) -> Result<CUgraphExec> {
        *unpoison(self.state.captures.write()) += 1;
        let _uncount = Finally(|| *unpoison(self.state.captures.write()) -= 1);
        // SAFETY: the stream is live. Relaxed mode lets `record` allocate and load kernels.
        unsafe { call!(self, cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED)) }?;

        let (graph, mut ended) = (std::cell::Cell::<CUgraph>::new(null_mut()), Ok(()));
        let _destroy = Finally(|| {
            if !graph.get().is_null() {
                // SAFETY: the executable does not depend on the graph that it was made from.
                let _ = unsafe { call!(self, cuGraphDestroy(graph.get())) };
            }
        });
        {
            // A capture has to be ended even if it failed or unwound.
            let _end = Finally(|| {
                // SAFETY: the stream is live, and `graph` is writable.
                ended = unsafe { call!(self, cuStreamEndCapture(stream, graph.as_ptr())) }
            });
            self.bound("capture", record)?;
        }
        ended?;
        let mut executable = null_mut();
        // SAFETY: the graph is live, and `executable` is writable.
        unsafe { call!(self, cuGraphInstantiateWithFlags(&mut executable, graph.get(), 0)) }?;
        Ok(executable)
    }
}

impl Stream {
    /// Queues `graph`'s work, ordered like any other operation on the memory that it uses.
    ///
    /// It is an error while the host holds a conflicting guard on pinned memory that it uses.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        self.ready_outside_capture("replay")?;
        let (ours, theirs) = (self.device(), &graph.device);
        ensure!(ours == theirs, InvalidInput, "replay", "the graph is for {theirs}, not {ours}");
        for used in graph.retained.iter().filter(|used| used.direct) {
            used.allocation.check_reach("replay", ours, Reach::Direct)?;
        }
        let accesses = graph.retained.iter();
        let accesses: Accesses = accesses
            .map(|used| Access { allocation: &used.allocation, write: used.write })
            .collect();
        self.submit("replay", Reach::Replay, &accesses, || match ours.context() {
            Some(context) => {
                let stream = self.handle();
                // SAFETY: the executable and its memory are live, and `submit` orders them.
                unsafe { call!(context, cuGraphLaunch(graph.executable.0, stream)) }
            }
            None => graph.steps.iter().try_for_each(|step| step()),
        })
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Graph").field("device", &self.device).finish_non_exhaustive()
    }
}
