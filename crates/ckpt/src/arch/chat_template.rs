//! Whether a chat template parses. It is never rendered.

use std::sync::LazyLock;

use fancy_regex::Regex;
use minijinja::{Environment, ErrorKind};

/// Why a template does not parse.
pub struct Fault {
    pub reason: String,
    /// Whether every Jinja refuses it. Otherwise Python's may know more than the parser here.
    pub is_certain: bool,
}

/// The tags that transformers adds to Jinja, each with a plain one that nests alike.
static EXTENSIONS: LazyLock<[(Regex, &str); 3]> = LazyLock::new(|| {
    let tag = |name| Regex::new(&format!(r"(\{{%[-+]?\s*)(?:{name})(?=\s*[-+]?%\}})"));
    [
        ("generation", "${1}if true"),
        ("endgeneration", "${1}endif"),
        ("break|continue", "${1}set _ = 0"),
    ]
    .map(|(name, plain)| (tag(name).expect("the pattern is valid"), plain))
});

/// How the parser starts to say that a tag, a block or a string is left open, or closed twice.
const UNBALANCED: [&str; 4] =
    ["unexpected end of", "unknown statement end", "unknown statement el", "unexpected `}`"];

pub fn fault(template: &str) -> Option<Fault> {
    let mut plain = template.to_owned();
    for (tag, replacement) in EXTENSIONS.iter() {
        plain = tag.try_replacen(&plain, 0, *replacement).ok()?.into_owned();
    }
    let error = Environment::empty().template_from_str(&plain).map(drop).err()?;
    // Python keeps an escape that it does not know.
    if error.kind() != ErrorKind::SyntaxError {
        return None;
    }
    let detail = error.detail().unwrap_or("a syntax error");
    Some(Fault {
        reason: format!("{detail}, in line {}", error.line().unwrap_or(1)),
        is_certain: UNBALANCED.iter().any(|start| detail.starts_with(start)),
    })
}
