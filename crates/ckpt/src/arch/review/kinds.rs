//! A setting that holds the wrong kind of JSON value, such as `"8"` for `8`.

use super::Editable;
use crate::error::Error;
use crate::model::Value;

/// The kinds of value that a program takes for a setting, with spaces between: `float integer`.
#[derive(Clone, Copy)]
pub struct Kinds<'a>(pub &'a str);

impl Kinds<'_> {
    pub fn include(self, kind: &str) -> bool {
        self.0.split(' ').any(|own| own == kind)
    }

    pub fn admit(self, value: &Value) -> bool {
        self.include(match value {
            Value::None => "null",
            Value::Bool(_) => "flag",
            Value::Int(_) | Value::BigInt(_) => "integer",
            Value::Float(_) => "float",
            Value::Str(_) => "text",
            Value::Map(_) => "map",
            _ => "list",
        })
    }

    /// That `program` refuses `value` at `path` in `file`, and the command that mends it.
    pub fn refusal(self, program: &str, file: Editable<'_>, path: &str, value: &Value) -> Error {
        let set = |kind: &str, new: String| file.set(&format!("{path}:{kind}"), new, false);
        let help = match meant_number(value) {
            Some(number) if self.include("integer") && number.fract() == 0.0 => {
                format!("{} mends it", set("int", number.to_string()))
            }
            Some(number) if self.include("float") => {
                format!("{} mends it", set("float", number.to_string()))
            }
            Some(number @ (0.0 | 1.0)) if self.include("flag") => {
                format!("{} mends it", set("json", (number == 1.0).to_string()))
            }
            _ if matches!(value, Value::None) => {
                format!("{} leaves it to the default", file.delete(path))
            }
            _ => format!("{} mends it", set("json", "VALUE".to_owned())),
        };
        let shown = if matches!(value, Value::None) { "null" } else { &value.to_string() };
        let message =
            format!("it is {shown}, and {program} takes only: {}", self.0.replace(' ', ", "));
        Error::invalid(message).in_file(file.0).at_key(path).with_help(help)
    }
}

/// The number that `value` is, or spells. A flag is 0 or 1.
pub fn meant_number(value: &Value) -> Option<f64> {
    let Some(text) = value.as_str() else { return value.number() };
    let text = text.trim().to_lowercase();
    text.parse().ok().or(text.parse::<bool>().ok().map(f64::from))
}
