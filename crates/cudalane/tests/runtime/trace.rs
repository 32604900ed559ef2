//! NVTX, with the simulated driver standing in for a profiler.

use cudalane::trace::{self, Domain};
use testkit::{Suite, sim};

use crate::support::heap_allocations;

pub fn add(suite: &mut Suite) {
    let profiler = sim::path();
    let attached = [("NVTX_INJECTION64_PATH", profiler.to_str().unwrap())];
    suite.on_sim("a_profiler_receives_marks_and_ranges", &[], &attached, || {
        let domain = Domain::new("prover");
        let (outer, inner) = (trace::range("outer"), domain.range("in\0ner"));
        trace::mark("here");
        std::thread::spawn(|| drop(outer)).join().unwrap();
        drop(inner);
        drop(domain);
        let expected = "create 0 prover\nstart 0 outer\nstart 1 in ner\nmark 0 here\nend-2 0\nend-3 1\ndestroy 1";
        assert_eq!(sim::control("trace"), expected);
        Ok(())
    });
    #[cfg(feature = "tracing")]
    suite.on_sim("a_profiler_receives_tracing_spans", &[], &attached, || {
        use tracing_subscriber::layer::SubscriberExt;
        let subscriber = tracing_subscriber::registry().with(trace::NvtxLayer::new());
        tracing::subscriber::with_default(subscriber, || {
            tracing::info_span!("prove").in_scope(|| tracing::info!(rows = 8, "ready"))
        });
        assert_eq!(sim::control("trace"), "push 0 prove\nmark 0 ready rows=8\npop 0");
        Ok(())
    });
    suite.isolated(
        "tracing_without_a_profiler_does_nothing",
        &[],
        &[("NVTX_INJECTION64_PATH", "/missing")],
        || {
            trace::mark("the first call looks for a profiler");
            let before = heap_allocations();
            drop(Domain::new("quiet").range("range"));
            trace::mark("mark");
            assert_eq!(heap_allocations(), before);
            Ok(())
        },
    );
}
