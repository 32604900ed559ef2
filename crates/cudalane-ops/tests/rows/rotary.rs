//! `Rotary`.

use cudalane::Stream;
use cudalane_ops::{Float, Rotary};
use testkit::{Context, Outcome, Rng};

use crate::matrix::{Expected, Layout, Matrix, ROUNDING};

const POSITIONS: usize = 11;

#[derive(Clone, Copy, Debug)]
struct Case {
    tokens: usize,
    heads: usize,
    key_heads: usize,
    dimension: usize,
    pairs: usize,
    interleaved: bool,
    pages: usize,
    page_size: usize,
    offset: usize,
}

impl Case {
    /// A token's heads, given the table's row for its position.
    fn rotated(&self, token: Vec<f64>, angles: Vec<f64>) -> Vec<Expected> {
        let mut rotated: Vec<_> = token.iter().map(|&value| (value, 0.0)).collect();
        for head in 0..self.heads + self.key_heads {
            for pair in 0..self.pairs {
                let at = if self.interleaved {
                    [2 * pair, 2 * pair + 1]
                } else {
                    [pair, pair + self.pairs]
                };
                let at = at.map(|channel| head * self.dimension + channel);
                let ([x, y], cos, sin) =
                    (at.map(|at| token[at]), angles[pair], angles[self.pairs + pair]);
                let slack = ROUNDING * (x.abs() + y.abs());
                rotated[at[0]] = (x * cos - y * sin, slack);
                rotated[at[1]] = (y * cos + x * sin, slack);
            }
        }
        rotated
    }

    fn check<T: Float>(&self, stream: &Stream, appends: bool, rng: &mut Rng) -> Outcome {
        let Self { tokens, heads, key_heads, dimension, pairs, pages, page_size, offset, .. } =
            *self;
        let table =
            Matrix::<f32>::new(stream, Layout::dense(POSITIONS, 2 * pairs), |position, at| {
                let angle = position as f32 * 0.7f32.powi((at % pairs) as i32);
                if at < pairs { angle.cos() } else { angle.sin() }
            })?;
        let positions: Vec<_> = (0..tokens).map(|_| rng.u32(..=POSITIONS as u32)).collect();
        let mut slots: Vec<_> =
            (0..(pages * page_size + tokens) as u32).chain([u32::MAX]).collect();
        rng.shuffle(&mut slots);
        slots.truncate(tokens);

        let layout =
            Layout { offset, ..Layout::dense(tokens, (heads + 2 * key_heads) * dimension) };
        let mut qkv = Matrix::<T>::random(stream, layout.wider(), rng)?;
        // K's cache is dense. V's has its heads side by side, and gaps between positions.
        let mut k =
            Matrix::random(stream, Layout::dense(pages * key_heads * page_size, dimension), rng)?;
        let of_v = Layout::dense(pages * page_size, key_heads * dimension).wider();
        let mut v = Matrix::random(stream, of_v, rng)?;
        let rotary = Rotary::new(tokens, heads, dimension)
            .key_heads(key_heads)
            .rotary_dimension(2 * pairs)
            .interleaved(self.interleaved)
            .row_stride(qkv.layout.stride)
            .pages(pages, page_size)
            .v_strides([page_size * of_v.stride, dimension, of_v.stride]);
        let (at, to) = (stream.upload(&positions)?, stream.upload(&slots)?);
        if appends {
            let caches = (k.view_mut(), v.view_mut());
            rotary.run_and_append(stream, table.view(), &at, &to, qkv.view_mut(), caches)?;
        } else {
            rotary.run(stream, table.view(), &at, qkv.view_mut())?;
        }

        let expected = |token: usize| match positions[token] as usize {
            POSITIONS => self.rotated(qkv.row(token), vec![f64::NAN; 2 * pairs]),
            position => self.rotated(qkv.row(token), table.row(position)),
        };
        // A cache's row, which holds the channels from `start` of any token in that slot.
        let cached = |slot: usize, start: usize, before: Vec<f64>| match slots
            .iter()
            .position(|&taken| appends && taken as usize == slot)
        {
            Some(token) => expected(token)[start * dimension..].to_vec(),
            None => before.into_iter().map(|value| (value, 0.0)).collect(),
        };
        qkv.check(stream, expected)?;
        k.check(stream, |row| {
            let slot = row / (key_heads * page_size) * page_size + row % page_size;
            cached(slot, heads + row / page_size % key_heads, k.row(row))
        })?;
        v.check(stream, |slot| cached(slot, heads + key_heads, v.row(slot)))
    }
}

pub fn seeded_shapes<T: Float>(stream: &Stream) -> Outcome {
    let mut rng = Rng::with_seed(10);
    for _ in 0..200 {
        let dimension = [0, 1, 2, 7, 12, 20, 64, 80, 128][rng.usize(..9)];
        let case = Case {
            tokens: rng.usize(..20),
            heads: rng.usize(..6),
            key_heads: rng.usize(..4),
            dimension,
            pairs: [dimension / 2, dimension / 8 * 4, dimension / 4, 0][rng.usize(..7) / 2],
            interleaved: rng.bool(),
            pages: rng.usize(..6),
            page_size: rng.usize(..9),
            offset: rng.usize(..5) / 4,
        };
        case.check::<T>(stream, rng.usize(..4) > 0, &mut rng)
            .with_context(|| format!("{case:?}"))?;
    }
    Ok(())
}
