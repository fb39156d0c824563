//! The library refers to an option by its `Setting`, so that Python can word it as a keyword.

use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

/// Where the flags are spelled.
const TABLE: &str = "src/wording/setting.rs";
/// What the library itself passes to other programs.
const ARGUMENTS: [&str; 2] = ["--profile", "-c"];

fn sources(path: &Path) -> Vec<PathBuf> {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().flat_map(|it| sources(&it.unwrap().path())).collect();
    }
    let is_code = path.extension().is_some_and(|it| it == "rs") && !path.ends_with("tests.rs");
    Vec::from_iter(is_code.then(|| path.to_owned()))
}

/// Finds the flags in a file's strings. A whole command in backticks reads the same everywhere.
fn flag_finder() -> impl Fn(&str) -> Vec<String> {
    // Comments and characters are matched too, since a quote in them starts no string.
    let token = Regex::new(
        r##"(?s)//[^\n]*|'(?:\\.|[^\\'])'|\br#"(.*?)"#|\br"([^"]*)"|"((?:\\.|[^"\\])*)""##,
    )
    .unwrap();
    let flag = Regex::new(r"`[^`]*`|(?:^|[\s(])(--[a-z][a-z0-9-]*|-[a-z]\b)").unwrap();
    move |source| {
        let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let strings = token.captures_iter(code).filter_map(|it| it.iter().skip(1).flatten().next());
        let flags = strings.flat_map(|string| flag.captures_iter(string.as_str()));
        flags.filter_map(|it| Some(it.get(1)?.as_str().to_owned())).collect()
    }
}

#[test]
fn no_string_has_a_bare_flag() {
    let flags_in = flag_finder();
    for path in sources(Path::new("src")).iter().filter(|path| *path != Path::new(TABLE)) {
        let mut flags = flags_in(&fs::read_to_string(path).unwrap());
        flags.retain(|flag| !ARGUMENTS.contains(&flag.as_str()));
        assert!(flags.is_empty(), "{} has {flags:?}; use `text!` and a `Setting`", path.display());
    }
}

#[test]
fn flags_are_found_in_strings_and_nowhere_else() {
    let source = r##"
        // "--comment"
        f('"', "use --force, or \"this\" \
            (--view stored) with -o", r#"a "b" --raw"#, "`ckpt ls --json`, a--b", x --y);
    "##;
    assert_eq!(flag_finder()(source), ["--force", "--view", "-o", "--raw"]);
}
