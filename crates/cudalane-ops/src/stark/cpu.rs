//! The steps on the CPU.

use std::array::from_fn;

use rayon::prelude::*;

use super::kernels::{Claim, Domain, Sizes};
use super::program::{Operand, Program, Step};
use super::{Extension, Operator, Table, Term};
use crate::field::finite::Algebra;
use crate::field::{Modulus, Quartic, Residue};

/// The rows that the interpreter takes at a time.
const LANES: usize = 32;
/// The least number of rows that a thread takes.
const GRAIN: usize = 256;

fn reverse_bits(index: usize, bits: u32) -> usize {
    index.reverse_bits().unbounded_shr(usize::BITS - bits)
}

pub(super) fn transpose(rows: &[u32], columns: &mut [u32], log_height: u32) {
    let width = rows.len() >> log_height;
    columns.par_chunks_mut(1 << log_height).enumerate().for_each(|(column, values)| {
        for (row, value) in values.iter_mut().enumerate() {
            *value = rows[reverse_bits(row, log_height) * width + column];
        }
    });
}

/// The steps, in one field's extension.
#[derive(Clone, Copy, Debug)]
pub(super) struct Host {
    field: Quartic,
    modulus: Modulus<u32>,
}

impl Host {
    pub fn new(field: Quartic) -> Self {
        Self { field, modulus: field.base().modulus }
    }

    fn scale(&self, a: Extension, b: u32) -> Extension {
        a.map(|a| self.modulus.product(a, b))
    }

    fn point(&self, domain: Domain, row: usize) -> u32 {
        let power = self.modulus.power(domain.root, reverse_bits(row, domain.log_size) as u32);
        self.modulus.product(domain.shift, power)
    }

    /// 1/(`point` − `x`).
    fn inverse_distance(&self, point: Extension, x: u32) -> Extension {
        self.field.reciprocal(self.field.difference(point, [x, 0, 0, 0]))
    }

    fn dot(&self, weights: &[Extension], values: impl Iterator<Item = u32>) -> Extension {
        let terms = weights.iter().zip(values).map(|(&weight, value)| self.scale(weight, value));
        terms.fold([0; 4], |sum, term| self.field.sum(sum, term))
    }

    pub fn weights(
        &self,
        out: &mut [Extension],
        domain: Domain,
        point: Extension,
        scale: Extension,
    ) {
        self.for_points(out, domain, |_, x, weight| {
            *weight = self.scale(self.field.product(self.inverse_distance(point, x), scale), x);
        });
    }

    pub fn interpolate(&self, columns: &[u32], weights: &[Extension], sums: &mut [Extension]) {
        let columns = columns.par_chunks(columns.len() / sums.len());
        columns
            .zip(sums)
            .for_each(|(column, sum)| *sum = self.dot(weights, column.iter().copied()));
    }

    pub fn reduce(
        &self,
        columns: &[u32],
        powers: &[Extension],
        domain: Domain,
        claims: &[Claim],
        codeword: &mut [Extension],
    ) {
        let stride = columns.len() / powers.len();
        self.for_points(codeword, domain, |row, x, total| {
            let mixed = self.dot(powers, columns[row..].iter().step_by(stride).copied());
            for claim in claims {
                let difference =
                    self.field.product(self.field.difference(claim.value, mixed), claim.weight);
                let quotient =
                    self.field.product(difference, self.inverse_distance(claim.point, x));
                *total = self.field.sum(*total, quotient);
            }
        });
    }

    pub fn fold(
        &self,
        values: &[Extension],
        out: &mut [Extension],
        domain: Domain,
        beta: Extension,
    ) {
        self.for_points(out, domain, |row, halved_inverse, folded| {
            let (plus, minus) = (values[2 * row], values[2 * row + 1]);
            let even = self.scale(self.field.sum(plus, minus), domain.shift);
            let odd = self.scale(self.field.difference(plus, minus), halved_inverse);
            *folded = self.field.sum(even, self.field.product(odd, beta));
        });
    }

    /// Visits each of `values` with its row and its point.
    fn for_points(
        &self,
        values: &mut [Extension],
        domain: Domain,
        visit: impl Fn(usize, u32, &mut Extension) + Sync,
    ) {
        let visit: &(dyn Fn(usize, u32, &mut Extension) + Sync) = &visit;
        values.par_chunks_mut(GRAIN).enumerate().for_each(|(index, values)| {
            for (row, value) in (index * GRAIN..).zip(values) {
                visit(row, self.point(domain, row), value);
            }
        });
    }
}

/// Runs a program as `constraints.cuh` does.
pub(super) struct Interpreter<'a> {
    pub host: Host,
    pub program: &'a Program,
    pub trace: &'a [u32],
    pub preprocessed: &'a [u32],
    pub periodic: &'a [u32],
    pub public: &'a [u32],
    pub weights: &'a [Extension],
    pub log: Sizes,
    pub domain: Domain,
    pub last_point: u32,
}

type Lanes = [u32; LANES];

/// The rows that are interpreted together. If the domain has fewer, they repeat.
struct Tile {
    rows: [usize; LANES],
    next_rows: [usize; LANES],
    /// In the order of `Selector`.
    selectors: [Lanes; 3],
    inverse_vanishing: Lanes,
}

impl Interpreter<'_> {
    pub fn quotient(&self, out: &mut [u32]) {
        let (log, rows) = (self.log, 1usize << self.log.rows);
        let tiles = (0..rows.div_ceil(LANES)).into_par_iter();
        let tiles: Vec<_> = tiles.map(|index| self.run(&self.tile(index * LANES))).collect();
        for (index, column) in out.chunks_mut(1 << log.height).enumerate() {
            let top = reverse_bits(index / 4, log.rows - log.height) << log.height;
            for (word, value) in column.iter_mut().zip(&tiles.as_flattened()[top..]) {
                *word = value[index % 4];
            }
        }
    }

    fn tile(&self, top: usize) -> Tile {
        let (modulus, log_height) = (&self.host.modulus, self.log.height);
        let rows = from_fn(|lane| (top + lane) % (1 << self.log.rows));
        let next = |row: usize| reverse_bits(reverse_bits(row, log_height) + 1, log_height);
        let points = rows.map(|row| self.host.point(self.domain, row));
        let vanishing =
            points.map(|x| modulus.power(x, 1u32 << log_height).sub(modulus.one(), modulus));
        let only_at = |point| {
            from_fn(|i| {
                modulus.product(vanishing[i], modulus.inverse(points[i].sub(point, modulus)))
            })
        };
        let transition = points.map(|x| x.sub(self.last_point, modulus));
        Tile {
            rows,
            next_rows: rows.map(|row| row >> log_height << log_height | next(row)),
            selectors: [only_at(modulus.one()), only_at(self.last_point), transition],
            inverse_vanishing: vanishing.map(|x| modulus.inverse(x)),
        }
    }

    fn run(&self, tile: &Tile) -> [Extension; LANES] {
        let (host, modulus) = (&self.host, &self.host.modulus);
        let mut totals = [[0; 4]; LANES];
        for segment in self.program.starts.windows(2) {
            let (mut last, mut registers) = ([0; LANES], vec![[0; LANES]; self.program.registers]);
            for &step in &self.program.steps[segment[0] as usize..segment[1] as usize] {
                let fetch = |operand| match operand {
                    Operand::Last => last,
                    Operand::Register(index) => registers[index as usize],
                    Operand::Input(term) => self.input(tile, term),
                };
                match step {
                    Step::Assert(operand, index) => {
                        for (total, value) in totals.iter_mut().zip(fetch(operand)) {
                            *total = host
                                .field
                                .sum(*total, host.scale(self.weights[index as usize], value));
                        }
                    }
                    Step::Compute(operator, operands, target) => {
                        let [a, b] = operands.map(fetch);
                        last = match operator {
                            Operator::Add => from_fn(|i| a[i].add(b[i], modulus)),
                            Operator::Subtract => from_fn(|i| a[i].sub(b[i], modulus)),
                            Operator::Multiply => from_fn(|i| modulus.product(a[i], b[i])),
                        };
                        if let Some(target) = target {
                            registers[target as usize] = last;
                        }
                    }
                }
            }
        }
        from_fn(|lane| host.scale(totals[lane], tile.inverse_vanishing[lane]))
    }

    fn input(&self, tile: &Tile, term: Term) -> Lanes {
        let (table, column) = match term {
            Term::Column(table, column) => (table, column as usize),
            Term::Constant(word) => return [word; LANES],
            Term::Public(index) => return [self.public[index as usize]; LANES],
            Term::Selector(selector) => return tile.selectors[selector as usize],
            Term::Gate(_) => unreachable!("a gate is not an input"),
        };
        let (log, repeats) = (self.log, self.log.height - self.log.period);
        let (words, log_stride, rows, shift) = match table {
            Table::Trace => (self.trace, log.trace, &tile.rows, 0),
            Table::TraceNext => (self.trace, log.trace, &tile.next_rows, 0),
            Table::Preprocessed => (self.preprocessed, log.preprocessed, &tile.rows, 0),
            Table::PreprocessedNext => (self.preprocessed, log.preprocessed, &tile.next_rows, 0),
            Table::Periodic => (self.periodic, log.rows - repeats, &tile.rows, repeats),
        };
        from_fn(|lane| words[(column << log_stride) + (rows[lane] >> shift)])
    }
}
