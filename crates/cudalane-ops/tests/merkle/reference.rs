//! Poseidon2 and Merkle trees from their definitions, on plain integers.

use cudalane::Result;
use cudalane_ops::field::Field;
use cudalane_ops::poseidon2::Poseidon2;
use testkit::Rng;

pub fn fields() -> [Field<u32>; 2] {
    [Field::baby_bear(), Field::koala_bear()]
}

/// A permutation with random round constants. Its methods take and give Montgomery form.
pub struct Reference {
    field: Field<u32>,
    pub width: usize,
    degree: usize,
    diagonal: Vec<u64>,
    constants: [Vec<u32>; 3],
}

impl Reference {
    /// With the default numbers of rounds of KoalaBear's width 16.
    pub fn new(rng: &mut Rng, field: Field<u32>, width: usize) -> Self {
        Self::with_rounds(rng, field, width, 4, 20)
    }

    pub fn with_rounds(
        rng: &mut Rng,
        field: Field<u32>,
        width: usize,
        half_full: usize,
        partial: usize,
    ) -> Self {
        let is_baby_bear = field == Field::baby_bear();
        let (positive, negative): (&[u32], &[u32]) = match (is_baby_bear, width) {
            (true, 16) => (&[8, 2, 3, 27], &[8, 4, 27]),
            (true, _) => (&[8, 2, 3, 4, 7, 9, 27], &[8, 2, 3, 4, 5, 6, 7, 27]),
            (false, 16) => (&[8, 3, 24], &[8, 3, 4, 24]),
            (false, _) => (&[8, 2, 3, 4, 5, 6, 24], &[8, 3, 4, 5, 6, 7, 9, 24]),
        };
        let p = field.modulus();
        let over = |k: &u32| field.pow(1 << k, u64::from(p) - 2);
        let integers = [p - 2, 1, 2, over(&1), 3, 4, p - over(&1), p - 3, p - 4].into_iter();
        let fractions = positive.iter().map(over).chain(negative.iter().map(|k| p - over(k)));
        Self {
            field,
            width,
            degree: if is_baby_bear { 7 } else { 3 },
            diagonal: integers.chain(fractions).map(u64::from).collect(),
            constants: [half_full * width, partial, half_full * width].map(|n| draw(rng, p, n)),
        }
    }

    pub fn ours(&self) -> Result<Poseidon2> {
        let [initial, partial, terminal] = &self.constants;
        Poseidon2::new(&self.field, self.width)?.with_round_constants(initial, partial, terminal)
    }

    pub fn draw(&self, rng: &mut Rng, len: usize) -> Vec<u32> {
        draw(rng, self.field.modulus(), len)
    }

    pub fn encode(&self, plain: u32) -> u32 {
        ((u64::from(plain) << 32) % u64::from(self.field.modulus())) as u32
    }

    pub fn decode(&self, word: u32) -> u32 {
        let p = u64::from(self.field.modulus());
        (0..32).fold(u64::from(word), |x, _| (x + x % 2 * p) / 2) as u32
    }

    pub fn permute(&self, state: &[u32]) -> Vec<u32> {
        let p = u64::from(self.field.modulus());
        let s_box = |x: u64, constant: u32| {
            let x = (x + u64::from(constant)) % p;
            (0..self.degree).fold(1, |power, _| power * x % p)
        };
        let external = |x: Vec<u64>| -> Vec<u64> {
            let entry =
                |i: usize, j: usize| [2, 3, 1, 1][(j + 4 - i % 4) % 4] << u8::from(i / 4 == j / 4);
            let row = |i| x.iter().enumerate().map(|(j, x)| entry(i, j) * x).sum::<u64>() % p;
            (0..self.width).map(row).collect()
        };
        let full = |x: Vec<u64>, round: &[u32]| {
            external(x.into_iter().zip(round).map(|(x, &constant)| s_box(x, constant)).collect())
        };
        let partial = |mut x: Vec<u64>, &constant: &u32| {
            x[0] = s_box(x[0], constant);
            let sum: u64 = x.iter().sum();
            x.iter().zip(&self.diagonal).map(|(x, entry)| (x * entry + sum) % p).collect()
        };
        let x = external(state.iter().map(|&word| self.decode(word).into()).collect());
        let x = self.constants[0].chunks(self.width).fold(x, full);
        let x = self.constants[1].iter().fold(x, partial);
        let x = self.constants[2].chunks(self.width).fold(x, full);
        x.into_iter().map(|x| self.encode(x as u32)).collect()
    }

    pub fn hash(&self, row: &[u32]) -> Vec<u32> {
        let absorb =
            |state: Vec<u32>, part: &[u32]| self.permute(&[part, &state[part.len()..]].concat());
        row.chunks(self.width - 8).fold(vec![0; self.width], absorb)[..8].to_vec()
    }

    pub fn compress(&self, left: &[u32], right: &[u32]) -> Vec<u32> {
        self.permute(&[left, right, &[0; 8]].concat()[..self.width])[..8].to_vec()
    }
}

/// A quarter of these are at the ends of the range.
fn draw(rng: &mut Rng, p: u32, len: usize) -> Vec<u32> {
    let edges = [0, 1, p - 2, p - 1];
    (0..len).map(|_| edges.get(rng.usize(..16)).copied().unwrap_or_else(|| rng.u32(..p))).collect()
}

/// A matrix, row by row.
pub type Rows = Vec<Vec<u32>>;

/// Every layer's digests, from the leaves to the root, each with its padding.
pub fn layers(leaves: &Reference, compression: &Reference, matrices: &[Rows]) -> Vec<Rows> {
    let joined = |nodes: usize, i: usize| {
        let rows: Rows =
            matrices.iter().filter(|m| m.len() == nodes).map(|m| m[i].clone()).collect();
        (!rows.is_empty()).then(|| leaves.hash(&rows.concat()))
    };
    let height = matrices.iter().map(Vec::len).max().unwrap_or(0);
    let mut layer: Rows = (0..height).filter_map(|i| joined(height, i)).collect();
    let mut layers = Vec::new();
    while layer.len() > 1 {
        let nodes = layer.len().div_ceil(2);
        layer.resize(2 * nodes, vec![0; 8]);
        let parent = |i: usize| {
            let node = compression.compress(&layer[2 * i], &layer[2 * i + 1]);
            joined(nodes, i).map(|rows| compression.compress(&node, &rows)).unwrap_or(node)
        };
        let next = (0..nodes).map(parent).collect();
        layers.push(std::mem::replace(&mut layer, next));
    }
    layers.push(layer);
    layers
}
