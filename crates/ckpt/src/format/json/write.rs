//! A new value, laid out as the file around it is.

use crate::arch::Config;
use crate::error::{Error, Result};
use crate::model::Value;

pub struct Style<'a> {
    /// What one level is indented by. With none, the value takes one line.
    pub indent: Option<&'a str>,
    /// What the line that the value starts in is indented by.
    pub margin: &'a str,
    pub line_end: &'a str,
}

pub fn write(value: &Value, style: &Style<'_>) -> Result<String> {
    require_plain(value)?;
    // As Python writes it, indented by two spaces. No string has a line end that is not escaped.
    let usual = Config::new(value.clone()).to_json();
    let mut text = String::new();
    for line in usual.lines() {
        let content = line.trim_start_matches(' ');
        let depth = (line.len() - content.len()) / 2;
        match style.indent {
            _ if text.is_empty() => {}
            Some(indent) => text.extend([style.line_end, style.margin, &indent.repeat(depth)]),
            None if text.ends_with(',') => text.push(' '),
            None => {}
        }
        text.push_str(content);
    }
    Ok(text)
}

fn require_plain(value: &Value) -> Result<()> {
    match value {
        Value::Bytes(_) | Value::Symbol(_) | Value::Tensor(_) | Value::Cycle => {
            Err(Error::invalid(format!("JSON cannot hold {value}")))
        }
        _ => value.children().try_for_each(|(_, child)| require_plain(child)),
    }
}
