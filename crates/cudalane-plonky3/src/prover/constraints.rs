//! Turns an AIR's symbolic constraints into a circuit, in which no gate is repeated.

use std::array::from_fn;
use std::marker::PhantomData;
use std::ops::{Add, Mul, Sub};
use std::sync::Arc;

use cudalane::{Error, ErrorKind, Result};
use cudalane_ops::stark::{Circuit, Gate, Operator, Selector, Table, Term};
use p3_air::symbolic::{BaseEntry, BaseLeaf, ExtLeaf, SymbolicExpr};
use p3_field::PrimeCharacteristicRing;
use rustc_hash::FxHashMap;

use super::air::Description;
use super::{Challenge, basis, to_words};
use crate::field::{Field, from_word, words};

const ZERO: Term = Term::Constant(0);

/// A constraint in the extension field is up to four in the circuit, one for each coefficient.
pub(super) struct Constraints {
    pub circuit: Circuit,
    /// For each of the circuit's constraints, how many of the AIR's follow it, and its coefficient.
    origins: Vec<(usize, usize)>,
    count: usize,
}

impl Constraints {
    pub fn of<F: Field>(air: &Description<F>) -> Result<Self> {
        let mut lowering = Lowering::<F>::default();
        let (count, mut origins) = (air.order.total_constraints(), Vec::new());
        let mut push = |lowering: &mut Lowering<F>, index: usize, coefficient, term| {
            if term != ZERO {
                lowering.circuit.constraints.push(term);
                origins.push((count - 1 - index, coefficient));
            }
        };
        for (expression, &index) in air.base.iter().zip(&air.order.base_indices) {
            let term = lowering.lower(expression)?;
            push(&mut lowering, index, 0, term);
        }
        for (expression, &index) in air.extension.iter().zip(&air.order.ext_indices) {
            for (coefficient, term) in lowering.lower(expression)?.into_iter().enumerate() {
                push(&mut lowering, index, coefficient, term);
            }
        }
        Ok(Self { circuit: lowering.circuit, origins, count })
    }

    /// What each of the circuit's constraints is multiplied by in their sum.
    pub fn weights<F: Field>(&self, alpha: Challenge<F>) -> Vec<Challenge<F>> {
        let powers: Vec<_> = alpha.powers().take(self.count).collect();
        let weight =
            |&(power, coefficient): &(usize, usize)| powers[power] * basis::<F>(coefficient);
        self.origins.iter().map(weight).collect()
    }

    /// The constraints' weighted sum at one point, where `input` gives every term but a gate.
    pub fn evaluate<F: Field>(
        &self,
        weights: &[Challenge<F>],
        input: impl Fn(Term) -> Challenge<F>,
    ) -> Challenge<F> {
        let value = |results: &[Challenge<F>], term| match term {
            Term::Gate(index) => results[index as usize],
            _ => input(term),
        };
        let mut results = Vec::with_capacity(self.circuit.gates.len());
        for &(operator, [left, right]) in &self.circuit.gates {
            results.push(apply(operator, value(&results, left), value(&results, right)));
        }
        let constraints = self.circuit.constraints.iter().map(|&term| value(&results, term));
        constraints.zip(weights).map(|(value, &weight)| value * weight).sum()
    }
}

fn apply<T: Add<Output = T> + Sub<Output = T> + Mul<Output = T>>(
    operator: Operator,
    a: T,
    b: T,
) -> T {
    match operator {
        Operator::Add => a + b,
        Operator::Subtract => a - b,
        Operator::Multiply => a * b,
    }
}

fn constant<F: Field>(value: F) -> Term {
    Term::Constant(words(&[value])[0])
}

/// The results of the expressions that several others share, by address.
type Shared<Value> = FxHashMap<*const (), Value>;

#[derive(Default)]
struct Lowering<F> {
    circuit: Circuit,
    gates: FxHashMap<Gate, u32>,
    base: Shared<Term>,
    extension: Shared<[Term; 4]>,
    field: PhantomData<F>,
}

/// What differs between expressions in the base field and in the extension.
trait Leaf<F>: Sized {
    type Value: Copy;
    const ZERO: Self::Value;

    fn shared(lowering: &mut Lowering<F>) -> &mut Shared<Self::Value>;
    fn lower(&self, lowering: &mut Lowering<F>) -> Result<Self::Value>;
    fn combine(lowering: &mut Lowering<F>, op: Operator, operands: [Self::Value; 2])
    -> Self::Value;
}

/// An operator whose operands are still being lowered.
struct Pending<'a, L, Value> {
    operator: Operator,
    left: Option<Value>,
    right: &'a Arc<SymbolicExpr<L>>,
    /// The expression's address, if it is shared.
    address: Option<*const ()>,
}

impl<F: Field> Lowering<F> {
    /// Sums can be too deep for recursion, so this keeps a stack of its own.
    fn lower<'a, L: Leaf<F>>(&mut self, root: &'a SymbolicExpr<L>) -> Result<L::Value> {
        let enter = |node: &'a Arc<SymbolicExpr<L>>| {
            (&**node, (Arc::strong_count(node) > 1).then_some(Arc::as_ptr(node).cast()))
        };
        let mut stack: Vec<Pending<L, L::Value>> = Vec::new();
        let (mut node, mut address) = (root, None);
        loop {
            // Go down the left operands, to a value that is known.
            let mut value = loop {
                if let Some(&value) = address.and_then(|key| L::shared(self).get(&key)) {
                    break value;
                }
                let (operator, first, left, right) = match node {
                    SymbolicExpr::Leaf(leaf) => break leaf.lower(self)?,
                    SymbolicExpr::Add { x, y, .. } => (Operator::Add, x, None, y),
                    SymbolicExpr::Sub { x, y, .. } => (Operator::Subtract, x, None, y),
                    SymbolicExpr::Mul { x, y, .. } => (Operator::Multiply, x, None, y),
                    SymbolicExpr::Neg { x, .. } => (Operator::Subtract, x, Some(L::ZERO), x),
                };
                stack.push(Pending { operator, left, right, address });
                (node, address) = enter(first);
            };
            // Go up, until an operator still lacks its right operand.
            loop {
                let Some(pending) = stack.pop() else { return Ok(value) };
                let Some(left) = pending.left else {
                    (node, address) = enter(pending.right);
                    break stack.push(Pending { left: Some(value), ..pending });
                };
                value = L::combine(self, pending.operator, [left, value]);
                L::shared(self).extend(pending.address.map(|address| (address, value)));
            }
        }
    }

    fn gate(&mut self, operator: Operator, operands: [Term; 2]) -> Term {
        match (operator, operands) {
            (_, [Term::Constant(a), Term::Constant(b)]) => {
                constant(apply(operator, from_word::<F>(a), from_word(b)))
            }
            (Operator::Add, [ZERO, term]) | (Operator::Add | Operator::Subtract, [term, ZERO]) => {
                term
            }
            (Operator::Multiply, [ZERO, _] | [_, ZERO]) => ZERO,
            _ => Term::Gate(*self.gates.entry((operator, operands)).or_insert_with(|| {
                self.circuit.gates.push((operator, operands));
                self.circuit.gates.len() as u32 - 1
            })),
        }
    }
}

impl<F: Field> Leaf<F> for BaseLeaf<F> {
    type Value = Term;
    const ZERO: Term = ZERO;

    fn shared(lowering: &mut Lowering<F>) -> &mut Shared<Term> {
        &mut lowering.base
    }

    fn lower(&self, _: &mut Lowering<F>) -> Result<Term> {
        let variable = match self {
            Self::Variable(variable) => variable,
            Self::Constant(value) => return Ok(constant(*value)),
            Self::IsFirstRow => return Ok(Term::Selector(Selector::FirstRow)),
            Self::IsLastRow => return Ok(Term::Selector(Selector::LastRow)),
            Self::IsTransition => return Ok(Term::Selector(Selector::Transition)),
        };
        let index = variable.index.try_into().unwrap_or(u32::MAX);
        let table = match variable.entry {
            BaseEntry::Public => return Ok(Term::Public(index)),
            BaseEntry::Periodic => Table::Periodic,
            BaseEntry::Main { offset: 0 } => Table::Trace,
            BaseEntry::Main { offset: 1 } => Table::TraceNext,
            BaseEntry::Preprocessed { offset: 0 } => Table::Preprocessed,
            BaseEntry::Preprocessed { offset: 1 } => Table::PreprocessedNext,
            _ => return Err(unsupported("a row beyond the next")),
        };
        Ok(Term::Column(table, index))
    }

    fn combine(lowering: &mut Lowering<F>, operator: Operator, operands: [Term; 2]) -> Term {
        lowering.gate(operator, operands)
    }
}

impl<F: Field> Leaf<F> for ExtLeaf<F, Challenge<F>> {
    type Value = [Term; 4];
    const ZERO: [Term; 4] = [ZERO; 4];

    fn shared(lowering: &mut Lowering<F>) -> &mut Shared<[Term; 4]> {
        &mut lowering.extension
    }

    fn lower(&self, lowering: &mut Lowering<F>) -> Result<[Term; 4]> {
        match self {
            Self::Base(expression) => Ok([lowering.lower(expression)?, ZERO, ZERO, ZERO]),
            Self::ExtConstant(value) => Ok(to_words(*value).map(Term::Constant)),
            Self::ExtVariable(_) => Err(unsupported("a permutation argument")),
        }
    }

    fn combine(
        lowering: &mut Lowering<F>,
        operator: Operator,
        [a, b]: [[Term; 4]; 2],
    ) -> [Term; 4] {
        if operator != Operator::Multiply {
            return from_fn(|i| lowering.gate(operator, [a[i], b[i]]));
        }
        // Horner's rule in X, whose fourth power is in the base field.
        let wrapped = Term::Constant(to_words(basis::<F>(1) * basis::<F>(3))[0]);
        b.into_iter().rev().fold([ZERO; 4], |[s0, s1, s2, s3], factor| {
            let shifted = [lowering.gate(Operator::Multiply, [s3, wrapped]), s0, s1, s2];
            from_fn(|i| {
                let product = lowering.gate(Operator::Multiply, [a[i], factor]);
                lowering.gate(Operator::Add, [shifted[i], product])
            })
        })
    }
}

fn unsupported(what: &str) -> Error {
    let message = format!("a constraint reads {what}, which p3-uni-stark does not have");
    Error::new(ErrorKind::Unsupported, "prove", message)
}
