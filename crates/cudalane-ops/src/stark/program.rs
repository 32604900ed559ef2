//! Compiles a circuit for the interpreter of `constraints.cuh`.
//!
//! 1. The constraints are dealt into segments, which run side by side when the rows alone are too
//!    few to fill a GPU. A gate that two segments need is in both.
//! 2. A segment's gates are ordered depth first, with the operand that needs more registers first
//!    (Sethi and Ullman). So most results are used by the very next gate, and need no register.
//! 3. Any other result takes a free register, until its last use (linear scan). Short-lived results
//!    get the lowest, which are the fastest.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use cudalane::Result;

use super::circuit::{Circuit, Operator, Term};
use super::invalid;

/// Rows times segments that keep a large GPU busy for several waves.
const ENOUGH_ROWS: usize = 1 << 21;
const MOST_SEGMENTS: usize = 16;
/// A shorter segment costs more in writing its share than it gains.
const SHORTEST_SEGMENT: usize = 256;
/// A result that is last used within so many steps is short-lived.
const SHORT_LIFE: usize = 16;
/// So that every index fits in 32 bits, whatever is repeated.
const MOST_STEPS: usize = 1 << 26;

/// Where an instruction finds an operand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Operand {
    /// The result of the latest `Compute`.
    Last,
    Register(u32),
    /// Any term but a gate.
    Input(Term),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step<T> {
    /// The result is also stored, if there is a register to hold it.
    Compute(Operator, [T; 2], Option<u32>),
    /// Adds the operand, times the weight of the constraint at this index, to the total.
    Assert(T, u32),
}

/// A circuit, ready to run. It reads no register before writing it.
#[derive(Clone, Debug)]
pub struct Program {
    pub(super) steps: Vec<Step<Operand>>,
    /// Where each segment starts, and then where the last one ends.
    pub(super) starts: Vec<u32>,
    pub(super) registers: usize,
    pub(super) constraints: usize,
}

impl Program {
    /// Compiles `circuit`, to be evaluated at so many `rows`.
    pub fn compile(circuit: &Circuit, rows: usize) -> Result<Self> {
        let size = circuit.gates.len() + circuit.constraints.len();
        if size > MOST_STEPS {
            let excess = format!("{size} operations, which is past the limit of {MOST_STEPS}");
            return Err(invalid(format!("the constraints have {excess}")));
        }
        let segments = (ENOUGH_ROWS / rows.max(1)).min(size / SHORTEST_SEGMENT);
        let share = size.div_ceil(segments.clamp(1, MOST_SEGMENTS));

        let mut order = Order::new(circuit)?;
        let mut starts = vec![0];
        for (index, &constraint) in circuit.constraints.iter().enumerate() {
            if order.distinct_gates + index >= share * starts.len() {
                starts.push(order.steps.len() as u32);
                order.segment_start = order.steps.len();
            }
            order.assert(constraint, index as u32);
        }
        starts.push(order.steps.len() as u32);
        let (steps, registers) = allocate(&order.steps);
        Ok(Self { steps, starts, registers, constraints: circuit.constraints.len() })
    }

    pub(super) fn segments(&self) -> usize {
        self.starts.len() - 1
    }

    /// Every term that is read from outside.
    pub(super) fn inputs(&self) -> impl Iterator<Item = Term> {
        self.steps.iter().flat_map(Step::operands).filter_map(|operand| match operand {
            Operand::Input(term) => Some(*term),
            _ => None,
        })
    }
}

impl<T> Step<T> {
    fn operands(&self) -> &[T] {
        match self {
            Self::Compute(_, operands, _) => operands,
            Self::Assert(operand, _) => std::slice::from_ref(operand),
        }
    }
}

/// Puts gates in the order in which they run. In its `steps`, a `Term::Gate` is a step's index.
struct Order<'a> {
    circuit: &'a Circuit,
    /// For each gate, the registers that it would need if it shared nothing. Inputs need none.
    needs: Vec<u32>,
    /// For each gate, the latest step that computes it.
    computed_by: Vec<Option<u32>>,
    steps: Vec<Step<Term>>,
    distinct_gates: usize,
    segment_start: usize,
    constraint_start: usize,
    pending: Vec<usize>,
}

impl<'a> Order<'a> {
    fn new(circuit: &'a Circuit) -> Result<Self> {
        let mut needs = Vec::with_capacity(circuit.gates.len());
        let need = |needs: &[u32], term: Term| match term.gate() {
            None => Ok(0),
            Some(gate) => needs.get(gate).copied().ok_or_else(|| {
                invalid(format!("gate {gate} is used before the circuit defines it"))
            }),
        };
        for &(_, [left, right]) in &circuit.gates {
            let (left, right) = (need(&needs, left)?, need(&needs, right)?);
            needs.push(if left == right { left + 1 } else { left.max(right) });
        }
        circuit.constraints.iter().try_for_each(|&term| need(&needs, term).map(drop))?;
        Ok(Self {
            circuit,
            computed_by: vec![None; needs.len()],
            needs,
            steps: Vec::new(),
            distinct_gates: 0,
            segment_start: 0,
            constraint_start: 0,
            pending: Vec::new(),
        })
    }

    /// The term as a step can use it now, or else the gate that has to be computed first.
    fn resolve(&self, term: Term) -> Result<Term, usize> {
        let Some(gate) = term.gate() else { return Ok(term) };
        // A gate of two inputs costs less to repeat than to keep for a later constraint.
        let is_cheap = self.circuit.gates[gate].1.iter().all(|operand| operand.gate().is_none());
        let oldest = if is_cheap { self.constraint_start } else { self.segment_start };
        self.computed_by[gate].filter(|&step| step as usize >= oldest).map(Term::Gate).ok_or(gate)
    }

    /// Adds the steps of one constraint. Sums can be too deep for recursion.
    fn assert(&mut self, constraint: Term, index: u32) {
        self.constraint_start = self.steps.len();
        loop {
            let Some(&gate) = self.pending.last() else {
                match self.resolve(constraint) {
                    Ok(term) => return self.steps.push(Step::Assert(term, index)),
                    Err(gate) => self.pending.push(gate),
                }
                continue;
            };
            let (operator, operands) = self.circuit.gates[gate];
            match operands.map(|operand| self.resolve(operand)) {
                [Ok(left), Ok(right)] => {
                    let earlier = self.computed_by[gate].replace(self.steps.len() as u32);
                    self.distinct_gates += usize::from(earlier.is_none());
                    self.steps.push(Step::Compute(operator, [left, right], None));
                    self.pending.pop();
                }
                [Err(left), Err(right)] if self.needs[right] > self.needs[left] => {
                    self.pending.push(right)
                }
                [Err(first), _] | [_, Err(first)] => self.pending.push(first),
            }
        }
    }
}

/// Gives each result that outlives the next gate a register. Also returns how many there are.
fn allocate(steps: &[Step<Term>]) -> (Vec<Step<Operand>>, usize) {
    let mut last_loads: Vec<Option<usize>> = vec![None; steps.len()];
    let mut latest = None;
    for (index, step) in steps.iter().enumerate() {
        for source in step.operands().iter().filter_map(|operand| operand.gate()) {
            if Some(source) != latest {
                last_loads[source] = Some(index);
            }
        }
        if let Step::Compute(..) = step {
            latest = Some(index);
        }
    }

    let (mut registers, mut count) = (vec![None; steps.len()], 0);
    for short_lived in [true, false] {
        let (mut free, mut live) = (BinaryHeap::new(), BinaryHeap::<Reverse<(usize, u32)>>::new());
        let lives = last_loads.iter().enumerate().filter_map(|(start, end)| Some((start, (*end)?)));
        for (start, end) in lives.filter(|(start, end)| (end - start <= SHORT_LIFE) == short_lived)
        {
            // A step loads before it stores, so its result can take an operand's register.
            while let Some(&Reverse((_, register))) = live.peek().filter(|first| first.0.0 <= start)
            {
                live.pop();
                free.push(Reverse(register));
            }
            let register = free.pop().map_or(count, |Reverse(lowest)| lowest);
            count = count.max(register + 1);
            live.push(Reverse((end, register)));
            registers[start] = Some(register);
        }
    }

    let mut latest = None;
    let allocated = steps.iter().enumerate().map(|(index, step)| {
        let place = |term: Term| match term.gate() {
            None => Operand::Input(term),
            Some(source) => (registers[source].filter(|_| Some(source) != latest))
                .map_or(Operand::Last, Operand::Register),
        };
        match *step {
            Step::Assert(term, constraint) => Step::Assert(place(term), constraint),
            Step::Compute(operator, operands, _) => {
                let operands = operands.map(place);
                latest = Some(index);
                Step::Compute(operator, operands, registers[index])
            }
        }
    });
    (allocated.collect(), count as usize)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stark::Table;

    fn column(index: u32) -> Term {
        Term::Column(Table::Trace, index)
    }

    /// The sum of `terms` squares, with the running sum on one `side` of each addition.
    fn sum_of_squares(terms: u32, side: usize) -> Circuit {
        let mut circuit = Circuit::default();
        let mut sum = Term::Constant(0);
        for index in 0..terms {
            circuit.gates.push((Operator::Multiply, [column(index); 2]));
            let mut operands = [Term::Gate(2 * index); 2];
            operands[side] = sum;
            circuit.gates.push((Operator::Add, operands));
            sum = Term::Gate(2 * index + 1);
        }
        circuit.constraints.push(sum);
        circuit
    }

    #[test]
    fn a_deep_sum_needs_few_registers_whichever_way_it_leans() {
        for side in 0..2 {
            let program = Program::compile(&sum_of_squares(100_000, side), 1).unwrap();
            assert_eq!((program.steps.len(), program.registers), (200_001, 1));
        }
    }

    #[test]
    fn only_few_rows_are_worth_segments() {
        let mut circuit = sum_of_squares(10_000, 0);
        circuit.constraints = (0..10_000).map(|index| Term::Gate(2 * index + 1)).collect();
        let segments = |rows| Program::compile(&circuit, rows).unwrap().segments();
        assert_eq!([1, 1 << 19, 1 << 21].map(segments), [16, 4, 1]);
    }

    #[test]
    fn long_lived_results_leave_the_lowest_register_free() {
        let mut circuit = sum_of_squares(100, 0);
        let sums = (1..100).map(|index| Term::Gate(2 * index + 1));
        circuit.constraints = sums.clone().chain(sums).collect();
        let product = (Operator::Multiply, [Term::Gate(200), Term::Gate(201)]);
        let factors = [Operator::Add, Operator::Subtract].map(|op| (op, [column(0), column(1)]));
        circuit.gates.extend(factors.into_iter().chain([product]));
        circuit.constraints.insert(99, Term::Gate(202));

        let program = Program::compile(&circuit, ENOUGH_ROWS).unwrap();
        let expected =
            Step::Compute(Operator::Multiply, [Operand::Register(0), Operand::Last], None);
        assert!(program.registers >= 99 && program.steps.contains(&expected));
    }

    #[test]
    fn a_cycle_is_refused() {
        let gates = vec![(Operator::Add, [column(0), Term::Gate(0)])];
        let error = Program::compile(&Circuit { gates, constraints: vec![] }, 1).unwrap_err();
        assert!(error.to_string().contains("gate 0 is used before"), "{error}");
    }
}
