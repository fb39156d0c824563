//! Plain values, as the JSON files of a model have them.

use crate::model::Value;

pub fn object<'a>(fields: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    Value::map(fields.into_iter().map(|(name, value)| (Value::text(name), value)))
}

/// The one or more values of a setting, if all are whole numbers.
pub fn one_or_more_counts(setting: &Value) -> Option<Vec<u64>> {
    setting.one_or_more().iter().map(Value::as_u64).collect()
}

/// As Python writes it, with `NaN` and `Infinity` bare.
pub fn to_json(value: &Value) -> String {
    let block = |open: char, items: Vec<String>, close: char| match items.is_empty() {
        true => format!("{open}{close}"),
        false => format!("{open}\n  {}\n{close}", items.join(",\n").replace('\n', "\n  ")),
    };
    match value {
        Value::List(items) => block('[', items.iter().map(to_json).collect(), ']'),
        Value::Map(map) => {
            let field =
                |(key, value): &(Value, Value)| format!("{}: {}", to_json(key), to_json(value));
            block('{', map.entries().iter().map(field).collect(), '}')
        }
        Value::Float(number) if number.is_nan() => "NaN".to_owned(),
        Value::Float(f64::INFINITY) => "Infinity".to_owned(),
        Value::Float(f64::NEG_INFINITY) => "-Infinity".to_owned(),
        Value::Float(number) => as_python_spells(*number),
        plain => serde_json::to_string(plain).unwrap_or_default(),
    }
}

/// Python gives an exponent a sign and two digits, so a number that was not edited stays as it was.
fn as_python_spells(number: f64) -> String {
    let spelled = format!("{number:?}");
    let parts = spelled
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)));
    parts.map_or_else(|| spelled.clone(), |(digits, power)| format!("{digits}e{power:+03}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_float_is_spelled_as_in_python() {
        let spelled = [1e-5, 1e-4, -2.5e-12, 1e6, 1e16].map(as_python_spells);
        assert_eq!(spelled, ["1e-05", "0.0001", "-2.5e-12", "1000000.0", "1e+16"]);
    }
}
