//! The tables that `scripts/tables` generates. Each line is `[key, value]`, and only the lines that
//! are asked for are parsed.

use serde::de::DeserializeOwned;

pub fn look_up<T: DeserializeOwned>(table: &str, key: &str) -> Option<T> {
    let start = format!("\n[{},", serde_json::Value::from(key));
    let at = memchr::memmem::find(table.as_bytes(), start.as_bytes())?;
    let line = table[at + 1..].lines().next()?;
    let (_, value): (String, T) = serde_json::from_str(line).expect("the tables are valid");
    Some(value)
}
