//! Correcting the text of a `config.json`, so that all else in it stays as it was.

use crate::error::Result;
use crate::model::{Pattern, Value};

/// `text`, which parses to `config`, with `dtype` stated. With `throughout`, the sections of its
/// sub-models, such as `vision_config`, are corrected too. A quantization's never is.
pub fn with_dtype(text: &str, config: &Value, dtype: &str, throughout: bool) -> Result<String> {
    // A key with the start of its value, any other string, or a brace.
    let tokens = Pattern::regex(
        r#""((?:[^"\\]|\\.)*)"(?:\s*:\s*(\{|"(?:torch\.)?b?float(?:16|32|64)"))?|[{}]"#,
    )?;
    let mut sections: Vec<String> = Vec::new();
    let text = tokens.replace_all(text, |token: &regex::Captures<'_>| {
        let (whole, key) = (&token[0], token.get(1).map_or("", |key| key.as_str()));
        let is_a_model =
            |name: &String| throughout && name.ends_with("_config") && !name.contains("quant");
        match token.get(2).map_or(whole, |value| value.as_str()) {
            "{" => sections.push(key.to_owned()),
            "}" => drop(sections.pop()),
            old if old != whole
                && matches!(key, "dtype" | "torch_dtype")
                && sections.iter().skip(1).all(is_a_model) =>
            {
                return format!("{}\"{dtype}\"", &whole[..whole.len() - old.len()]);
            }
            _ => {}
        }
        whole.to_owned()
    });

    let is_stated = |key| config.child(key).is_some_and(|value| !matches!(value, Value::None));
    if dtype == "float32"
        || is_stated("dtype")
        || is_stated("torch_dtype")
        || !is_stated("model_type")
    {
        return Ok(text.into_owned());
    }
    // Every release of transformers reads this spelling.
    Ok(with(&text, "torch_dtype", &format!("\"{dtype}\"")))
}

/// `text` with a key at its end. Of a repeated key, the last counts.
pub fn with(text: &str, key: &str, json: &str) -> String {
    let body =
        text.rsplit_once('}').map_or(text, |(body, _)| body).trim_end().trim_end_matches(',');
    format!("{body}{}\n  \"{key}\": {json}\n}}\n", if body.ends_with('{') { "" } else { "," })
}

/// `text` less these keys and their values, at any depth.
pub fn without(text: &str, keys: &[&str]) -> Result<String> {
    let tokens = Pattern::regex(r#""((?:[^"\\]|\\.)*)"(\s*:)?|[{}\[\],]"#)?;
    // Inside a key that goes, how many brackets are open.
    let (mut kept, mut from, mut depth) = (String::new(), 0, None);
    for token in tokens.captures_iter(text) {
        let whole = token.get_match();
        match (depth, whole.as_str()) {
            (None, _) if token.get(2).is_some() && keys.contains(&&token[1]) => {
                kept.push_str(text[from..whole.start()].trim_end());
                depth = Some(0);
            }
            (Some(0), ",") => (from, depth) = (whole.end(), None),
            (Some(0), "}") => {
                kept.truncate(kept.trim_end_matches(',').len());
                (from, depth) = (text[..whole.start()].trim_end().len(), None);
            }
            (Some(open), "{" | "[") => depth = Some(open + 1),
            (Some(open @ 1..), "}" | "]") => depth = Some(open - 1),
            _ => {}
        }
    }
    Ok(kept + &text[from..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_goes_with_its_value_and_one_comma() {
        let less = |text| without(text, &["q"]).unwrap();
        assert_eq!(
            less(r#"{"q": {"a": [1, "}"]}, "b": "q", "c": {"q": 1}, "q": true }"#),
            r#"{ "b": "q", "c": {} }"#
        );
    }

    #[test]
    fn only_models_sections_are_corrected() {
        let text = |top: &str, vision: &str| {
            format!(
                r#"{{"a": "}}", "vision_config": {{"dtype": "{vision}"}}, "quantization_config": {{"dtype": "float16"}}, "dtype" : "{top}"}}"#
            )
        };
        let corrected = |throughout| {
            with_dtype(&text("float16", "float16"), &Value::None, "bfloat16", throughout).unwrap()
        };
        assert_eq!(corrected(true), text("bfloat16", "bfloat16"));
        assert_eq!(corrected(false), text("bfloat16", "float16"));
    }
}
