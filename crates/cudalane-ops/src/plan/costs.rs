//! The fitted constants of the estimates.
//!
//! A file in `costs/` has a line for each unit: its id, then its constants. `cargo xtask fit`
//! rewrites them from checked-in timings. Only the estimates' order matters, so a GPU with no file of
//! its own takes the first for the element type. The tensor cores run f16 and bf16 at one rate, so
//! bf16's files serve both.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::Target;
use crate::float::ElementType;
use crate::jit::Unit;

/// A unit's constants, in the order that its estimate names them, and then zeros.
pub(crate) type Costs = [f64; 16];

const F32_SM90: &[&str] = &[
    include_str!("costs/gemm-f32-sm90.txt"),
    include_str!("costs/attention-f32-sm90.txt"),
    include_str!("costs/conv-f32-sm90.txt"),
];
const BF16_SM90: &[&str] = &[
    include_str!("costs/gemm-bf16-sm90.txt"),
    include_str!("costs/attention-bf16-sm90.txt"),
    include_str!("costs/conv-bf16-sm90.txt"),
];
const FILES: &[((u32, u32), ElementType, &[&str])] = &[
    ((9, 0), ElementType::F32, F32_SM90),
    ((9, 0), ElementType::Bf16, BF16_SM90),
    ((9, 0), ElementType::F16, BF16_SM90),
];

#[derive(Default)]
pub(super) struct Fitted {
    pub costs: Costs,
    pub count: usize,
}

type Table = BTreeMap<String, Fitted>;

fn parse(line: &str, element: ElementType) -> Option<(String, Fitted)> {
    let (mut words, mut fitted) = (line.split_whitespace(), Fitted::default());
    let id = words.next()?.replace("bf16", element.name());
    for word in words {
        *fitted.costs.get_mut(fitted.count)? = word.parse().ok()?;
        fitted.count += 1;
    }
    Some((id, fitted))
}

/// Finds units' costs on one target. Candidates come in runs of one unit, so it keeps the last.
pub(super) struct Lookup {
    table: Option<&'static Table>,
    last: Option<(&'static Unit, &'static Fitted)>,
}

impl Lookup {
    pub fn new(target: &Target) -> Self {
        static TABLES: LazyLock<Vec<Table>> = LazyLock::new(|| {
            let lines = |files: &'static [&str]| files.iter().flat_map(|file| file.lines());
            let table = |&(_, element, files): &(_, _, _)| {
                lines(files).filter_map(|line| parse(line, element)).collect()
            };
            FILES.iter().map(table).collect()
        });
        let tables = FILES.iter().zip(&*TABLES).filter(|(file, _)| file.1 == target.element);
        let nearest = tables.min_by_key(|(file, _)| file.0 != target.capability);
        Self { table: nearest.map(|(_, table)| table), last: None }
    }

    pub fn costs(&mut self, unit: &'static Unit) -> Option<&'static Fitted> {
        if self.last.is_none_or(|(last, _)| !std::ptr::eq(last, unit)) {
            let fitted = self.table?.get(&*unit.id);
            debug_assert!(fitted.is_some(), "{} has no line in plan/costs", unit.id);
            self.last = Some((unit, fitted?));
        }
        self.last.map(|(_, fitted)| fitted)
    }
}
