//! The formulas in the generated tables: arithmetic and comparisons over named numbers, in Jinja's syntax.

use minijinja::{Environment, Value as Term};

use crate::model::Value;

const KEYWORDS: [&str; 5] = ["and", "or", "not", "if", "else"];

/// One formula. What a table does not know is written `?`, which has no value.
#[derive(Clone, Copy)]
pub struct Formula<'a>(pub &'a str);

/// Gives the value of a name, if that is known.
pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<Value>;

impl<'a> Formula<'a> {
    pub fn names(self) -> impl Iterator<Item = &'a str> {
        self.0.split(is_a_break).filter(|word| is_a_name(word))
    }

    pub fn size(self, lookup: Lookup<'_>) -> Option<u64> {
        self.work_out(lookup)?.as_i64()?.try_into().ok()
    }

    pub fn holds(self, lookup: Lookup<'_>) -> Option<bool> {
        Some(self.work_out(lookup)?.is_true())
    }

    /// With each name replaced by what `word` gives for it.
    pub fn reworded(self, word: impl Fn(&str) -> Option<String>) -> Option<String> {
        let piece = |piece: &str| match piece.trim_end_matches(is_a_break) {
            name if is_a_name(name) => Some(word(name)? + &piece[name.len()..]),
            _ => Some(piece.to_owned()),
        };
        self.0.split_inclusive(is_a_break).map(piece).collect()
    }

    fn work_out(self, lookup: Lookup<'_>) -> Option<Term> {
        let numeric = self.reworded(|name| match lookup(name)? {
            Value::Int(number) if number >= 0 => Some(number.to_string()),
            Value::Int(number) => Some(format!("({number})")),
            Value::Float(number) if number.is_finite() => Some(format!("({number:?})")),
            Value::Bool(flag) => Some(flag.to_string()),
            _ => None,
        })?;
        if let Ok(number) = numeric.parse::<i64>() {
            return Some(number.into());
        }
        let formulas = Environment::empty();
        let expression = formulas.compile_expression(&numeric).ok()?;
        expression.eval(Term::default()).ok()
    }
}

fn is_a_break(letter: char) -> bool {
    !letter.is_ascii_alphanumeric() && !matches!(letter, '_' | '.')
}

fn is_a_name(word: &str) -> bool {
    word.starts_with(|first: char| first.is_ascii_alphabetic()) && !KEYWORDS.contains(&word)
}
