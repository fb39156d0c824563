//! `KEY=VALUE`, as the user writes it.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use ckpt_numeric::DType;

use super::arithmetic::Operator;
use crate::error::{Error, Result};
use crate::model::{Value, key};

/// A new value for a key, written `KEY=VALUE`, `KEY=@FILE` or `KEY:TYPE=VALUE`.
///
/// With no type, the value takes that of the value which it replaces. `@@` stands for one `@`.
/// `KEY*=NUMBER` multiplies the value that is there, and `KEY+=NUMBER` adds to it.
#[derive(Clone, Debug)]
pub struct Assignment {
    pub(super) key: String,
    pub(super) kind: Option<Type>,
    pub(super) source: Operand,
    /// The other way to read it, if `key` ends in what may be an operator.
    pub(super) arithmetic: Option<Arithmetic>,
}

#[derive(Clone, Debug)]
pub struct Arithmetic {
    /// Less the operator.
    pub key: String,
    pub kind: Option<Type>,
    pub operator: Operator,
    /// Whether a space sets the operator apart, so that it is no part of a glob.
    pub is_certain: bool,
}

#[derive(Clone, Debug)]
pub enum Operand {
    Text(String),
    File(PathBuf),
    Value(Value),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    Int,
    Float,
    Bool,
    Str,
    Bytes,
    Json,
    Number(DType),
}

impl Type {
    fn parse(name: &str) -> Option<Self> {
        Some(match &*name.to_lowercase() {
            "int" => Self::Int,
            "float" => Self::Float,
            "bool" => Self::Bool,
            "str" | "string" => Self::Str,
            "bytes" => Self::Bytes,
            "json" => Self::Json,
            other => Self::Number(DType::parse(other)?),
        })
    }
}

impl fmt::Display for Type {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self {
            Self::Int => "int",
            Self::Float => "float",
            Self::Bool => "bool",
            Self::Str => "str",
            Self::Bytes => "bytes",
            Self::Json => "json",
            Self::Number(dtype) => dtype.name(),
        };
        out.write_str(&name.to_lowercase())
    }
}

impl Assignment {
    /// Gives `key`, which may end in `:TYPE`, a value that needs no parsing.
    pub fn new(key: &str, value: Value) -> Self {
        Self::of(key, Operand::Value(value))
    }

    fn of(left: &str, source: Operand) -> Self {
        let (key, kind) = split_type(left);
        Self { key: key.to_owned(), kind, source, arithmetic: None }
    }
}

/// Other colons are a part of the key, as in TensorFlow's `kernel:0` or in a slice.
fn split_type(left: &str) -> (&str, Option<Type>) {
    let typed = left.rsplit_once(':').and_then(|(key, name)| Some((key, Some(Type::parse(name)?))));
    typed.unwrap_or((left, None))
}

impl FromStr for Assignment {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (left, value) = split(text).ok_or_else(|| {
            Error::invalid("a value is set with KEY=VALUE, with no spaces around the =")
        })?;
        let source = match value.strip_prefix('@') {
            Some(rest) if rest.starts_with('@') => Operand::Text(rest.to_owned()),
            Some(path) => Operand::File(path.into()),
            None => Operand::Text(value.to_owned()),
        };
        let arithmetic = Operator::split(left).map(|(before, operator)| {
            let (key, kind) = split_type(before.trim_end());
            Arithmetic { key: key.to_owned(), kind, operator, is_certain: before.ends_with(' ') }
        });
        Ok(Self { arithmetic, ..Self::of(left, source) })
    }
}

/// Splits at the first `=` that is not in a quoted part of the key.
fn split(text: &str) -> Option<(&str, &str)> {
    let mut rest = text;
    while !rest.starts_with('=') {
        rest = key::unquote(rest).map_or_else(
            || rest.get(rest.chars().next()?.len_utf8()..),
            |(_, after)| Some(after),
        )?;
    }
    Some((&text[..text.len() - rest.len()], &rest[1..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_known_type_is_taken_off_a_key() {
        let parts =
            |text: &str| text.parse::<Assignment>().map(|parsed| (parsed.key, parsed.kind)).ok();
        assert_eq!(parts("a.b:U32=x=y"), Some(("a.b".to_owned(), Some(Type::Number(DType::U32)))));
        assert_eq!(parts("kernel:0=1"), Some(("kernel:0".to_owned(), None)));
        assert_eq!(parts(r#"a["k=v"][0:2]=1"#), Some((r#"a["k=v"][0:2]"#.to_owned(), None)));
        assert_eq!(parts("step"), None);
    }
}
