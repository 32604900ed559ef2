//! A program's steps, as `constraints.cuh` decodes them.

use bytemuck::{Pod, Zeroable};

use crate::jit::{Twin, twin};
use crate::stark::program::{Operand, Step};
use crate::stark::{Operator, Selector, Table, Term};

/// Declares constants, and lists them so that the device's can be held to them.
macro_rules! constants {
    ($($name:ident = $value:expr),+ $(,)?) => {
        $(pub(super) const $name: u32 = $value;)+
        pub(super) const CONSTANTS: [(&str, u32); [$($name),+].len()] = [$((stringify!($name), $name)),+];
    };
}

constants! {
    ADD = 1,
    SUBTRACT = 2,
    MULTIPLY = 4,
    ASSERT = 8,

    CONSTANT = 1,
    SHARED = 2,
    TRACE_VECTOR = 4,
    SPILLED = 8,
    TRACE = 16,
    PREPROCESSED = 32,
    PERIODIC = 64,
    SELECTOR = 128,
    NEXT_ROW = 256,

    FIRST_ROW = Selector::FirstRow as u32,
    LAST_ROW = Selector::LastRow as u32,
    TRANSITION = Selector::Transition as u32,

    LEFT_SHIFT = 4,
    RIGHT_SHIFT = 16,
    SHARED_REGISTERS = 12,
    NO_REGISTER = u32::MAX,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Instruction {
    code: u32,
    left: u32,
    right: u32,
    target: u32,
}

impl Instruction {
    pub const TWIN: Twin = twin!(Instruction { code, left, right, target });
}

pub(super) struct Encoder<'a> {
    /// These become constants.
    pub public: &'a [u32],
    /// Whether a thread's rows of a column are one aligned vector, and a column is under 4 GiB.
    pub trace_is_vectors: bool,
}

impl Encoder<'_> {
    pub fn instruction(&self, step: Step<Operand>) -> Instruction {
        let (opcode, [left, right], target) = match step {
            Step::Assert(operand, index) => (ASSERT, [self.operand(operand), (0, index)], None),
            Step::Compute(operator, operands, target) => {
                let opcode = match operator {
                    Operator::Add => ADD,
                    Operator::Subtract => SUBTRACT,
                    Operator::Multiply => MULTIPLY,
                };
                (opcode, operands.map(|operand| self.operand(operand)), target)
            }
        };
        let code = opcode | left.0 << LEFT_SHIFT | right.0 << RIGHT_SHIFT;
        Instruction { code, left: left.1, right: right.1, target: target.unwrap_or(NO_REGISTER) }
    }

    /// Its source, and its index or its value.
    fn operand(&self, operand: Operand) -> (u32, u32) {
        match operand {
            Operand::Last => (0, 0),
            Operand::Register(index @ ..SHARED_REGISTERS) => (SHARED, index),
            Operand::Register(index) => (SPILLED, index),
            Operand::Input(Term::Constant(word)) => (CONSTANT, word),
            Operand::Input(Term::Public(index)) => (CONSTANT, self.public[index as usize]),
            Operand::Input(Term::Selector(selector)) => (SELECTOR, selector as u32),
            Operand::Input(Term::Column(table, index)) => (self.source(table), index),
            Operand::Input(Term::Gate(_)) => unreachable!("a gate is not an input"),
        }
    }

    fn source(&self, table: Table) -> u32 {
        match table {
            Table::Trace if self.trace_is_vectors => TRACE_VECTOR,
            Table::Trace => TRACE,
            Table::TraceNext => TRACE | NEXT_ROW,
            Table::Preprocessed => PREPROCESSED,
            Table::PreprocessedNext => PREPROCESSED | NEXT_ROW,
            Table::Periodic => PERIODIC,
        }
    }
}
