//! The stages that cross the parts. Each stream takes a share of the columns, in every part.

use cudalane::{Buffer, Result, Stream};
use cudalane_ops::ntt::columns::Columns;

use super::Element;
use super::part::Part;

/// Row r of the matrix is part `rows[r]`.
pub fn run(parts: &mut [Part], rows: &[usize], columns: Columns) -> Result<()> {
    let mut streams: Vec<Stream> = Vec::new();
    for Part { stream, .. } in &*parts {
        let is_same =
            |known: &Stream| known.as_raw() == stream.as_raw() && known.device() == stream.device();
        if !streams.iter().any(is_same) {
            streams.push(stream.clone());
        }
    }
    let len = parts[0].values()?.len();
    let starts = rows.iter().map(|&part| Ok(parts[part].values()?.address()));
    let starts = starts.collect::<Result<Vec<_>>>()?;

    join(&streams)?;
    let queued = streams.iter().enumerate().try_for_each(|(index, stream)| {
        let [first, end] = [index, index + 1].map(|share| share * len / streams.len());
        let offset = (first * size_of::<Element>()) as u64;
        // SAFETY: the columns are within each part and are this stream's alone, and the joins order
        // them with the parts' other uses. The caller has let its GPUs reach each other's memory.
        let adopt = |start| unsafe { Buffer::from_raw(stream, start + offset, end - first) };
        let mut rows = starts.iter().map(adopt).collect::<Result<Vec<_>>>()?;
        let Columns { field, shift, ratio, .. } = columns;
        let shift = field.mul(shift, field.pow(ratio, first as u64));
        Columns { shift, ..columns }.run(stream, rows.iter_mut().map(Buffer::view_mut).collect())
    });
    // After a failure too, so that no part's scratch is freed while another stream uses it.
    queued.and(join(&streams))
}

/// Makes each stream wait for all that the others have queued.
fn join(streams: &[Stream]) -> Result<()> {
    let [hub, others @ ..] = streams else { return Ok(()) };
    if others.is_empty() {
        return Ok(());
    }
    others.iter().try_for_each(|other| hub.wait(&other.record()?))?;
    let all = hub.record()?;
    others.iter().try_for_each(|other| other.wait(&all))
}
