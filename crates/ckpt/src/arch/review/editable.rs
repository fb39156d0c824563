//! The `ckpt set` commands that remedies give.

use std::fmt::Display;

use crate::arch::Config;

/// The path of a file or a folder, for the commands that mend it.
#[derive(Clone, Copy)]
pub struct Editable<'a>(pub &'a str);

impl Editable<'_> {
    /// The command that gives `key` a value. `is_new` says that the file does not have it yet.
    pub fn set(self, key: &str, value: impl Display, is_new: bool) -> String {
        let assignment = format!("{key}={value}");
        match is_new {
            true => format!("`ckpt set {self} --add {} --in-place`", Editable(&assignment)),
            false => format!("`ckpt set {self} {} --in-place`", Editable(&assignment)),
        }
    }

    /// As [`Self::set`], for the file of `config`.
    pub fn set_in(self, config: &Config, key: &str, value: impl Display) -> String {
        self.set(key, value, config.root().at(key).is_none())
    }

    /// What to do about a `name` that is not among those `known` for `key`. It may be a typing slip.
    pub fn replace_unknown(self, key: &str, name: &str, known: &[String]) -> String {
        let near = known.iter().map(String::as_str).find(|it| strsim::osa_distance(it, name) == 1);
        format!("a newer release may; if not, {}", self.set(key, near.unwrap_or("NAME"), false))
    }

    pub fn delete(self, pattern: &str) -> String {
        format!("`ckpt set {self} --delete {} --in-place`", Editable(pattern))
    }

    /// The command that puts `new` in place of `old` at the start of every name.
    pub fn rename_start(self, old: &str, new: &str) -> String {
        let rule = format!("^{}=>{new}", fancy_regex::escape(old));
        format!("`ckpt set {self} --rename {} --in-place`", Editable(&rule))
    }
}

/// As one word of a shell, since names come from the files.
impl Display for Editable<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let is_plain = |letter: char| letter.is_alphanumeric() || "_-./:=@+,".contains(letter);
        match self.0.chars().all(is_plain) {
            true => out.write_str(self.0),
            false => write!(out, "'{}'", self.0.replace('\'', r"'\''")),
        }
    }
}
