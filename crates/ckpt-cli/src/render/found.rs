//! What a key stands for, as text or as JSON.

use std::io::{IsTerminal, Write};

use ckpt::{Found, OutlineOptions, Value};

use super::escape::escaped_lines;
use super::{array, nested, outline, style};
use crate::console::Console;

/// Longer lists are cut short, as NumPy cuts arrays.
const MAX_LIST_ITEMS: usize = 1000;

/// What tells this result from the others, if there are others.
fn label(found: &Found) -> Option<String> {
    match (&found.file, &found.key) {
        (Some(file), Some(key)) => Some(format!("{file}: {key}")),
        (file, key) => file.as_deref().or(key.as_deref()).map(str::to_owned),
    }
}

pub fn print_json(console: &mut Console, found: &[Found]) -> anyhow::Result<()> {
    Found::require_printable(found)?;
    let write = |console: &mut Console, value: &Value| match value {
        Value::Tensor(tensor) => nested::write(console, tensor),
        _ => Ok(console.write_json(value)?),
    };
    for (at, one) in found.iter().enumerate() {
        if let Some(label) = label(one) {
            console.out().write_all(if at == 0 { b"{" } else { b"," })?;
            console.write_json(&label)?;
            console.out().write_all(b":")?;
        }
        write(console, &one.value)?;
    }
    let end = if found.first().and_then(label).is_some() { "}" } else { "" };
    Ok(writeln!(console.out(), "{end}")?)
}

pub fn print(console: &mut Console, key: &str, found: &Found) -> anyhow::Result<()> {
    let label = label(found);
    let is_flat = |items: &[Value]| {
        items.iter().all(|item| !item.is_container() && item.as_tensor().is_none())
    };
    let text = match &found.value {
        Value::Tensor(tensor) => array::format(tensor)?,
        // By itself, a string prints bare, so that it can be piped.
        Value::Str(text) if label.is_none() => text.to_string(),
        Value::List(items) if is_flat(items) && items.len() <= MAX_LIST_ITEMS => {
            format!("[{}]", items.iter().map(Value::to_string).collect::<Vec<_>>().join(", "))
        }
        value if value.is_container() && !value.as_list().is_some_and(is_flat) => {
            let tree = value.outline(&OutlineOptions::default());
            return Ok(outline::print(console, label.as_deref().unwrap_or(key), &tree, true)?);
        }
        value => value.to_string(),
    };
    if let Some(label) = &label {
        let label = console.paint(style::FAINT, label);
        write!(console.out(), "{label}:{}", if text.contains('\n') { "\n" } else { " " })?;
    }
    writeln!(console.out(), "{}", escaped_lines(&text))?;

    match &found.value {
        _ if label.is_some() => {}
        Value::Tensor(tensor) if array::is_abridged(tensor) => {
            console.note(&format!("{tensor} is cut short; a slice, --json or -o gives the rest"))
        }
        Value::Tensor(tensor) if !tensor.shape().is_empty() && std::io::stderr().is_terminal() => {
            console.aside(&tensor.to_string())
        }
        Value::List(items) if items.len() > MAX_LIST_ITEMS => {
            console.note("the list is cut short; a slice or --json gives the rest")
        }
        _ => {}
    }
    Ok(())
}
