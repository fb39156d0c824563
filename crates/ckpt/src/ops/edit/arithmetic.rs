//! `KEY*=NUMBER` and `KEY+=NUMBER`.

use std::fmt;

use crate::error::{Error, Result};
use crate::model::Value;

/// Up to here, a float holds every integer.
const MAX_EXACT_FLOAT: f64 = (1u64 << 53) as f64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operator {
    Multiply,
    Add,
}

impl Operator {
    /// Takes an operator off the end of what stands before the `=`.
    pub fn split(left: &str) -> Option<(&str, Self)> {
        let with = |operator: Self| Some((left.strip_suffix(operator.sign())?, operator));
        let (key, operator) = with(Self::Multiply).or_else(|| with(Self::Add))?;
        // In `betas.*=0.9`, what comes before the star is no key.
        (!key.is_empty() && !key.ends_with('.')).then_some((key, operator))
    }

    fn sign(self) -> char {
        match self {
            Self::Multiply => '*',
            Self::Add => '+',
        }
    }

    /// What `old` becomes: a number, a tensor of one, a number kept as text, or a list of numbers.
    pub fn apply(self, old: &Value, operand: &Value) -> Result<Value> {
        match old {
            Value::List(items) => {
                let results = items.iter().map(|item| self.apply(item, operand));
                results.collect::<Result<_>>().map(Value::List)
            }
            Value::Tensor(tensor) if tensor.element_count() == 1 => {
                let element = tensor.values(0..1)?.pop().map_or(Value::None, Value::from);
                self.apply(&element, operand)
            }
            Value::Str(text) => {
                let number = text.parse().map(Value::integer).or(text.parse().map(Value::Float));
                let result = self.apply(&number.map_err(|_| self.no_number(old))?, operand)?;
                Ok(Value::text(&result.to_string()))
            }
            _ => self.of_numbers(old, operand),
        }
    }

    fn of_numbers(self, old: &Value, operand: &Value) -> Result<Value> {
        let overflow = || Error::invalid(format!("{old} {} {operand} is too large", self.sign()));
        if let (Some(left), Some(right)) = (integer(old), integer(operand)) {
            let result = match self {
                Self::Multiply => left.checked_mul(right),
                Self::Add => left.checked_add(right),
            };
            return result.map(Value::integer).ok_or_else(overflow);
        }
        let (left, right) = float(old).zip(float(operand)).ok_or_else(|| self.no_number(old))?;
        let result = match self {
            Self::Multiply => left * right,
            Self::Add => left + right,
        };
        let is_a_count = integer(old).is_some();
        if !result.is_finite() && left.is_finite() || is_a_count && result.abs() > MAX_EXACT_FLOAT {
            return Err(overflow());
        }
        // A tenth of 30 is 3, though in floats it is a little more.
        let is_whole = (result - result.round()).abs() <= 2.0 * f64::EPSILON * result.abs();
        Ok(if is_a_count && is_whole {
            Value::Int(result.round() as i64)
        } else {
            Value::Float(result)
        })
    }

    fn no_number(self, old: &Value) -> Error {
        Error::invalid(format!("{self} works on numbers, and it is {old}"))
    }
}

impl fmt::Display for Operator {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}=", self.sign())
    }
}

fn integer(value: &Value) -> Option<i128> {
    match value {
        Value::Int(value) => Some((*value).into()),
        Value::BigInt(digits) => digits.parse().ok(),
        _ => None,
    }
}

pub fn float(value: &Value) -> Option<f64> {
    match value {
        Value::Float(value) => Some(*value),
        Value::Float32(value) => Some((*value).into()),
        _ => integer(value).map(|value| value as f64),
    }
}
