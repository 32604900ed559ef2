//! Orders work across streams.
//!
//! Each stream numbers its operations on a [`Timeline`]. Each allocation keeps, in a [`Ledger`],
//! the number of its last read and last write on every stream that used it. An operation waits
//! only for a conflict that no earlier wait covers, so work on one stream costs no driver call.

mod deferred;
pub(crate) mod failures;
mod gate;
mod ledger;
mod marker;
mod timeline;

pub(crate) use deferred::{Cost, Deferred};
pub(crate) use gate::{Gate, Gates};
pub(crate) use ledger::{Ledger, Point};
pub(crate) use marker::{EventCache, Marker};
pub(crate) use timeline::{Registry, Timeline, Waited};
