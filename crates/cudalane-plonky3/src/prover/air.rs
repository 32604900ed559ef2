//! All that the prover takes from an AIR.

use cudalane::{Error, ErrorKind, Result};
use p3_air::Air;
use p3_air::symbolic::{
    AirLayout, ConstraintLayout, SymLeaf, SymbolicAirBuilder, SymbolicExpr, SymbolicExpression,
    SymbolicExpressionExt, constraint_degree_from_poly_degree,
};
use p3_commit::PeriodicColumns;
use p3_matrix::dense::RowMajorMatrix;

use super::{Challenge, check_matrix, invalid};
use crate::field::Field;

/// The builder that records an AIR's constraints. An AIR that is generic over its builder, as
/// nearly all are, works with it.
pub type Builder<F> = SymbolicAirBuilder<F, Challenge<F>>;

/// An AIR, at one height, with none of its types but the field.
pub(crate) struct Description<F: Field> {
    pub height: usize,
    pub layout: AirLayout,
    pub preprocessed: Option<RowMajorMatrix<F>>,
    pub periodic: Vec<Vec<F>>,
    pub opens_next_row: bool,
    pub opens_next_preprocessed_row: bool,
    pub base: Vec<SymbolicExpression<F>>,
    pub extension: Vec<SymbolicExpressionExt<F, Challenge<F>>>,
    /// Where the two kinds of constraint come among all.
    pub order: ConstraintLayout,
    declared_degree: usize,
}

impl<F: Field> Description<F> {
    pub fn of(air: &impl Air<Builder<F>>, height: usize) -> Result<Self> {
        if !air.public_boundary_io().is_empty() {
            let message =
                "p3-uni-stark cannot verify `public_boundary_io`; use constraints instead";
            return Err(Error::new(ErrorKind::Unsupported, "prove", message));
        }
        check_shape(height, air.width())?;
        let preprocessed = air.preprocessed_trace().filter(|matrix| matrix.width > 0);
        let periodic = air.periodic_columns().into_owned();
        let mut layout = AirLayout::from_air(air);
        check_fixed_columns(height, layout, preprocessed.as_ref(), &periodic)?;
        layout.preprocessed_width = preprocessed.as_ref().map_or(0, |matrix| matrix.width);

        let mut builder = Builder::new(layout);
        air.eval(&mut builder);
        Ok(Self {
            height,
            layout,
            preprocessed,
            periodic,
            opens_next_row: !air.main_next_row_columns().is_empty(),
            opens_next_preprocessed_row: !air.preprocessed_next_row_columns().is_empty(),
            base: builder.base_constraints(),
            extension: builder.extension_constraints(),
            order: builder.constraint_layout(),
            declared_degree: air.max_constraint_degree().unwrap_or(0),
        })
    }

    /// The base-2 logarithm of the number of chunks that Plonky3's verifier expects of the quotient.
    pub fn log_chunks(&self) -> usize {
        let degree = self.degree(&self.base).max(self.degree(&self.extension));
        let chunks = degree.max(self.declared_degree).max(2) - 1;
        chunks.checked_next_power_of_two().map_or(usize::BITS, usize::ilog2) as usize
    }

    fn degree<Leaf: SymLeaf>(&self, constraints: &[SymbolicExpr<Leaf>]) -> usize {
        // A periodic column's degree is less than a whole trace's.
        let periods: Vec<_> = self.periodic.iter().map(Vec::len).collect();
        let degree = |constraint: &SymbolicExpr<Leaf>| match periods[..] {
            [] => constraint.degree_multiple(),
            _ => {
                let degree = constraint.poly_degree(self.height, &periods);
                constraint_degree_from_poly_degree(degree, self.height)
            }
        };
        constraints.iter().map(degree).max().unwrap_or(0)
    }
}

fn check_shape(height: usize, width: usize) -> Result<()> {
    if !height.is_power_of_two() {
        return Err(invalid(format!("the trace's height, {height}, is not a power of two")));
    }
    if !(1..1 << 31).contains(&width) {
        return Err(invalid(format!("the AIR has {width} columns")));
    }
    Ok(())
}

fn check_fixed_columns<F: Field>(
    height: usize,
    layout: AirLayout,
    preprocessed: Option<&RowMajorMatrix<F>>,
    periodic: &[Vec<F>],
) -> Result<()> {
    let undelivered = |kind, declared, given| {
        Err(invalid(format!("the AIR declares {declared} {kind} columns, but gives {given}")))
    };
    match preprocessed {
        Some(matrix) => check_matrix("preprocessed trace", matrix, height, matrix.width)?,
        None if layout.preprocessed_width > 0 => {
            return undelivered("preprocessed", layout.preprocessed_width, 0);
        }
        None => {}
    }
    if periodic.len() != layout.num_periodic_columns {
        return undelivered("periodic", layout.num_periodic_columns, periodic.len());
    }
    PeriodicColumns::new(periodic, height).map(drop).map_err(|error| invalid(error.to_string()))
}
