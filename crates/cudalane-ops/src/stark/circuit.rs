//! An AIR's constraints, as arithmetic in the base field.

/// A matrix that constraints read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Table {
    /// The trace, at the current row.
    Trace,
    /// The trace, at the next row.
    TraceNext,
    /// The preprocessed columns, at the current row.
    Preprocessed,
    /// The preprocessed columns, at the next row.
    PreprocessedNext,
    /// The periodic columns.
    Periodic,
}

/// A polynomial that turns a constraint off on some rows. Z is xⁿ − 1, and h generates the domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Selector {
    /// Z / (x − 1).
    FirstRow,
    /// Z / (x − 1/h).
    LastRow,
    /// x − 1/h.
    Transition,
}

/// A value at each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Term {
    /// The result of the gate at this index.
    Gate(u32),
    /// A word in Montgomery form.
    Constant(u32),
    /// The public value at this index.
    Public(u32),
    /// The column at this index.
    Column(Table, u32),
    /// A selector.
    Selector(Selector),
}

/// What a gate does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
}

/// An operator, and its left and right operands.
pub type Gate = (Operator, [Term; 2]);

/// Gates, each of which may use earlier ones, and the terms that have to vanish.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Circuit {
    pub gates: Vec<Gate>,
    pub constraints: Vec<Term>,
}

impl Term {
    pub(super) fn gate(self) -> Option<usize> {
        match self {
            Self::Gate(index) => Some(index as usize),
            _ => None,
        }
    }
}
