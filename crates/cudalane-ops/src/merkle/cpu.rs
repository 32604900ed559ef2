//! Trees on the host.

use rayon::prelude::*;

use super::DIGEST_LEN;
use super::matrix::Layout;
use super::problem::{Joins, Shape};
use crate::poseidon2::cpu::{LANES, Rounds, States};

/// The digests that one vector of states gives.
const GROUP: usize = LANES * DIGEST_LEN;

/// Puts every `stride`-th digest of `words` in a lane of `part`, while both last.
fn gather(part: &mut [[u32; LANES]], words: &[u32], stride: usize) {
    for (lane, digest) in words.chunks(DIGEST_LEN).step_by(stride).take(LANES).enumerate() {
        part.iter_mut().zip(digest).for_each(|(lanes, &word)| lanes[lane] = word);
    }
}

fn scatter(states: &States, digests: &mut [u32]) {
    for (lane, digest) in digests.chunks_mut(DIGEST_LEN).enumerate() {
        states.iter().zip(digest).for_each(|(lanes, word)| *word = lanes[lane]);
    }
}

/// `digests` has one for each row of the matrices.
pub(super) fn hash_rows(hash: &Rounds, layouts: &[Layout], data: &[&[u32]], digests: &mut [u32]) {
    let rate = hash.instance.width - DIGEST_LEN;
    digests.par_chunks_mut(GROUP).enumerate().for_each(|(group, digests)| {
        let (mut states, mut filled) = (States::default(), 0);
        let rows = (group * LANES..).take(digests.len() / DIGEST_LEN);
        for (layout, data) in layouts.iter().zip(data) {
            for column in 0..layout.columns {
                for (word, row) in states[filled].iter_mut().zip(rows.clone()) {
                    *word = data[row * layout.row_stride + column * layout.column_stride];
                }
                filled = (filled + 1) % rate;
                if filled == 0 {
                    hash.permute(&mut states);
                }
            }
        }
        if filled > 0 {
            hash.permute(&mut states);
        }
        scatter(&states, digests);
    });
}

/// Computes every layer above the leaves.
pub(super) fn hash_layers(hash: &Rounds, joins: Joins, joining: &[u32], tree: &mut [u32]) {
    let shape = joins.shape;
    for layer in 1..=shape.top {
        let (below, above) = tree.split_at_mut(shape.words(layer).start);
        let (children, joining) = (&below[shape.words(layer - 1)], &joining[joins.words(layer)]);
        let above = &mut above[..shape.words(layer).len()];
        let (nodes, padding) = above.split_at_mut(shape.nodes(layer) * DIGEST_LEN);
        padding.fill(0);
        nodes.par_chunks_mut(GROUP).enumerate().for_each(|(group, nodes)| {
            let (mut states, pairs) = (States::default(), &children[2 * group * GROUP..]);
            gather(&mut states, pairs, 2);
            let mut compress_with = |right: &[u32], stride| {
                states[DIGEST_LEN..].fill([0; LANES]);
                gather(&mut states[DIGEST_LEN..], right, stride);
                hash.permute(&mut states);
            };
            compress_with(&pairs[DIGEST_LEN..], 2);
            if !joining.is_empty() {
                compress_with(&joining[group * GROUP..], 1);
            }
            scatter(&states, nodes);
        });
    }
}

/// Writes one index's opening. `layers` has each matrix's.
pub(super) fn open(
    shape: Shape,
    tree: &[u32],
    (layouts, layers, data): (&[Layout], &[u32], &[&[u32]]),
    index: usize,
    opening: &mut [u32],
) {
    if index >= shape.height {
        return opening.fill(0);
    }
    let rows = layouts.iter().zip(layers).zip(data).flat_map(|((layout, layer), data)| {
        let Layout { row_stride, column_stride, columns, .. } = *layout;
        (0..columns)
            .map(move |column| &data[(index >> layer) * row_stride + column * column_stride])
    });
    let path = (0..shape.top).flat_map(|layer| {
        &tree[shape.words(layer)][((index >> layer) ^ 1) * DIGEST_LEN..][..DIGEST_LEN]
    });
    opening.iter_mut().zip(rows.chain(path)).for_each(|(to, &word)| *to = word);
}
