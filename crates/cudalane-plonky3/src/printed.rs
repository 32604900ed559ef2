//! Reads numbers out of Plonky3's configurations.
//!
//! Plonky3 keeps the FRI parameters, the cap's height and Poseidon2's round constants in private
//! fields with no accessors. Their derived `Debug` is the one safe way to them, and the way that
//! spares a user from stating them twice. Types settle what a configuration is made of, so only
//! numbers are read here, by the names of their fields. A name that is missing is an error.

use std::fmt::{self, Debug, Write};
use std::str::FromStr;

use cudalane::{Error, ErrorKind, Result};

/// The `Debug` text of a value.
#[derive(Clone, Copy, Debug)]
pub struct Printed<'a>(pub &'a str);

/// The round constants of a Poseidon2 permutation, as plain integers, round after round.
pub(crate) struct RoundConstants {
    pub initial: Vec<u32>,
    pub internal: Vec<u32>,
    pub terminal: Vec<u32>,
}

impl Printed<'_> {
    /// The value of the first field called `name`, at any depth.
    pub fn field(self, name: &str) -> Result<Self> {
        let (_, rest) = self.0.split_once(&format!(" {name}: ")).ok_or_else(|| unreadable(name))?;
        let mut depth = 0;
        let end = rest.bytes().position(|byte| {
            match byte {
                b'[' | b'{' | b'(' => depth += 1,
                b']' | b'}' | b')' => depth -= 1,
                _ => {}
            }
            depth < 0 || depth == 0 && byte == b','
        });
        Ok(Self(rest[..end.unwrap_or(rest.len())].trim_end()))
    }

    /// The number in the first field called `name`.
    pub fn number<T: FromStr>(self, name: &str) -> Result<T> {
        self.field(name)?.0.parse().map_err(|_| unreadable(name))
    }

    /// The constants of the first Poseidon2 permutation.
    pub(crate) fn round_constants(self) -> Result<RoundConstants> {
        Ok(RoundConstants {
            initial: self.numbers("initial")?,
            internal: self.numbers("internal_constants")?,
            terminal: self.numbers("terminal")?,
        })
    }

    /// The numbers in the nested lists of the first field called `name`.
    fn numbers(self, name: &str) -> Result<Vec<u32>> {
        let items = self.field(name)?.0.split(['[', ']', ',', ' ']).filter(|item| !item.is_empty());
        items.map(|item| item.parse().map_err(|_| unreadable(name))).collect()
    }
}

/// The `Debug` text of `value`, of which all before the field called `name` may be left out. A `Dft`
/// that has been used prints megabytes of twiddles.
pub(crate) fn print_from(name: &str, value: &dyn Debug) -> String {
    struct Tail<'a>(&'a str, Option<String>);

    impl Write for Tail<'_> {
        fn write_str(&mut self, piece: &str) -> fmt::Result {
            match &mut self.1 {
                Some(text) => text.push_str(piece),
                None if piece == self.0 => self.1 = Some(format!(" {piece}")),
                None => {}
            }
            Ok(())
        }
    }
    let mut tail = Tail(name, None);
    write!(tail, "{value:?}").ok().and(tail.1).unwrap_or_else(|| format!("{value:?}"))
}

fn unreadable(name: &str) -> Error {
    let message = format!("this version of Plonky3 does not show its configuration's `{name}`");
    Error::new(ErrorKind::Unsupported, "plonky3", message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_end_where_their_brackets_do() {
        let text = Printed("A { b: B { xs: [[1, 2], [3]], cap: 4 }, old_cap: 5, c: C { cap: 6 } }");
        assert_eq!(text.field("b").unwrap().0, "B { xs: [[1, 2], [3]], cap: 4 }");
        assert_eq!(text.numbers("xs").unwrap(), [1, 2, 3]);
        assert_eq!(text.number::<u32>("cap").unwrap(), 4);
        assert_eq!(text.field("c").unwrap().number::<u32>("cap").unwrap(), 6);
        for name in ["b", "absent"] {
            let error = text.number::<u32>(name).unwrap_err();
            assert!(error.to_string().contains(&format!("`{name}`")), "{error}");
        }
    }
}
