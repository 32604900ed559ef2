//! `Gather`.

use cudalane::Stream;
use cudalane_ops::{Float, Gather};
use testkit::{Outcome, Rng};

use crate::matrix::{Layout, Matrix};

pub fn layouts<T: Float>(stream: &Stream) -> Outcome {
    let mut rng = Rng::with_seed(4);
    for (layout, table_rows) in Layout::all().zip([3, 0, 1, 2, 5].into_iter().cycle()) {
        let Layout { rows, columns, stride, .. } = layout;
        let table = Layout { rows: table_rows, ..layout.wider() };
        let table = Matrix::<T>::random(stream, table, &mut rng)?;
        let draw = |row| if row == 4 { u32::MAX } else { rng.u32(..=table_rows as u32) };
        let indices: Vec<_> = (0..rows).map(draw).collect();
        let mut out = Matrix::blank(stream, layout)?;
        let gather = Gather::new(rows, columns).row_strides(table.layout.stride, stride);
        gather.run(stream, table.view(), &stream.upload(&indices)?, out.view_mut())?;
        out.check(stream, |row| {
            let index = indices[row] as usize;
            let values = if index < table_rows { table.row(index) } else { vec![0.0; columns] };
            values.into_iter().map(|value| (value, 0.0))
        })?;
    }
    Ok(())
}
