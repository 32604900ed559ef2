//! Sends the `tracing` crate's spans and events to the profiler.

use std::fmt::{Debug, Write};

use cudalane_sys::nvtx::{Attributes, profiler};
use tracing_core::field::Field;
use tracing_core::span::Id;
use tracing_core::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

use super::{DEFAULT, terminated};

/// A `tracing` layer that shows each entered span as a range, and each event as a mark.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct NvtxLayer;

impl NvtxLayer {
    /// A layer for the default domain.
    pub fn new() -> Self {
        Self
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for NvtxLayer {
    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        if let Some(push) = profiler().and_then(|api| api.range_push) {
            let name = terminated(context.metadata(id).map_or("span", |span| span.name()));
            // SAFETY: the default domain is always live, and the name outlives the call.
            unsafe { push(DEFAULT.0.0, &Attributes::new(name.as_ptr())) };
        }
    }

    fn on_exit(&self, _: &Id, _: Context<'_, S>) {
        if let Some(pop) = profiler().and_then(|api| api.range_pop) {
            // SAFETY: the default domain is always live, and an unmatched pop is only reported.
            unsafe { pop(DEFAULT.0.0) };
        }
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if profiler().is_some() {
            let mut text = String::new();
            event.record(&mut |field: &Field, value: &dyn Debug| {
                // Writing to a string cannot fail.
                let _ = match field.name() {
                    "message" => write!(text, "{value:?} "),
                    name => write!(text, "{name}={value:?} "),
                };
            });
            super::mark(text.trim_end());
        }
    }
}
