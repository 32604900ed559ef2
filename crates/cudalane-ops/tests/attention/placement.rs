//! How arrays lie in their buffers.

use testkit::Rng;

use crate::case::POISON;

#[derive(Clone, Copy, Debug)]
pub enum Layout {
    Dense,
    /// `[batch, sequence, heads, dimension]`.
    SequenceFirst,
    /// Starts at `buffer[gap..]`, and leaves `gap` elements after each row, head and batch entry.
    Gaps(usize),
}

impl Layout {
    pub fn draw(rng: &mut Rng) -> Self {
        [Self::Dense, Self::SequenceFirst, Self::Gaps(1), Self::Gaps(4), Self::Gaps(8)]
            [rng.usize(..5)]
    }
}

/// Where the rows of a dense `[batch, heads, positions, dimension]` lie in a buffer.
pub struct Placement {
    pub start: usize,
    pub strides: [usize; 3],
    /// The buffer ends with the last element.
    len: usize,
    dimension: usize,
    rows: Vec<Option<usize>>,
}

impl Placement {
    /// The buffer holds `stored` batch entries or pages, and positions. `find` gives those two for
    /// a batch entry and a position of the dense array, if it is stored.
    pub fn new(
        [batch, heads, positions, dimension]: [usize; 4],
        stored: [usize; 2],
        layout: Layout,
        find: impl Fn(usize, usize) -> Option<[usize; 2]>,
    ) -> Self {
        let spaced = |gap| {
            let head = stored[1] * (dimension + gap) + gap;
            (gap, [heads * head + gap, head, dimension + gap])
        };
        let (start, strides) = match layout {
            Layout::Dense => spaced(0),
            Layout::Gaps(gap) => spaced(gap),
            Layout::SequenceFirst => {
                (0, [stored[1] * heads * dimension, dimension, heads * dimension])
            }
        };
        let place =
            |index: [usize; 3]| start + (0..3).map(|i| index[i] * strides[i]).sum::<usize>();
        let row = |row: usize| {
            let [outer, position] = find(row / positions / heads, row % positions)?;
            Some(place([outer, row / positions % heads, position]))
        };
        let sizes = [stored[0], heads, stored[1]];
        let len = if sizes.contains(&0) { start } else { place(sizes.map(|n| n - 1)) + dimension };
        let rows = (0..batch * heads * positions).map(row).collect();
        Self { start, strides, len, dimension, rows }
    }

    /// A buffer that holds poison except for `values`.
    pub fn scatter(&self, values: &[f32]) -> Vec<f32> {
        let mut buffer = vec![POISON; self.len];
        for (place, row) in self.rows.iter().zip(values.chunks(self.dimension.max(1))) {
            place.iter().for_each(|&place| buffer[place..][..row.len()].copy_from_slice(row));
        }
        buffer
    }

    /// The dense array, with zeros for rows that are not stored. `None` if the rest is not
    /// `poison`.
    pub fn gather(&self, mut buffer: Vec<f32>, poison: f32) -> Option<Vec<f32>> {
        let mut dense = vec![0.0; self.rows.len() * self.dimension];
        for (place, row) in self.rows.iter().zip(dense.chunks_mut(self.dimension.max(1))) {
            let Some(place) = *place else { continue };
            row.fill(poison);
            row.swap_with_slice(&mut buffer[place..][..self.dimension]);
        }
        buffer.iter().all(|value| value.to_bits() == poison.to_bits()).then_some(dense)
    }
}
