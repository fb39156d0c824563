//! The Hub's own words for why it refuses a request.

use serde_json::Value;

use crate::source::remote::client::Reply;

const MAX_CHARACTERS: usize = 500;

/// On one line and without `secret`, from the places that `_format` in huggingface_hub 2.8 reads.
pub fn of(reply: &Reply, secret: Option<&str>) -> Option<String> {
    let text = match reply.headers.get("x-error-message") {
        Some(header) => String::from_utf8_lossy(header.as_bytes()).into_owned(),
        None => in_body(reply)?,
    };
    let mut line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    if let Some(secret) = secret {
        line = line.replace(secret, "…");
    }
    (!line.is_empty()).then(|| line.chars().take(MAX_CHARACTERS).collect())
}

fn in_body(reply: &Reply) -> Option<String> {
    let body = reply.body.as_deref()?;
    if let Ok(json) = serde_json::from_slice::<Value>(body) {
        let fields = ["error", "error_description", "errors"].map(|name| &json[name]);
        return Some(fields.into_iter().flat_map(messages).collect::<Vec<_>>().join("; "));
    }
    let is_a_page = reply.header("content-type").is_some_and(|kind| kind.contains("html"));
    (!is_a_page).then(|| String::from_utf8_lossy(body).into_owned())
}

fn messages(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter().flat_map(messages).collect(),
        Value::Object(_) => messages(&value["message"]),
        _ => Vec::new(),
    }
}
