//! Keys: the paths through a tree of values, joined by dots.
//!
//! A dict key may itself hold dots, and is typed as it prints. Where two paths would print alike,
//! a string key that could be taken for something else is quoted: `["a.b"].c`, `["0"]`.

use std::borrow::Cow;
use std::hash::BuildHasher;

use foldhash::{HashSet, HashSetExt};

use super::{Entry, Key, Map, Value};
use crate::error::{Error, ErrorKind};

/// What follows `prefix` and a dot in `name`.
pub fn under<'a>(name: &'a str, prefix: &str) -> Option<&'a str> {
    name.strip_prefix(prefix)?.strip_prefix('.')
}

/// All but the last part of `name`, which may be nothing, and that last part.
pub fn split_leaf(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}

/// Whether the last parts of `name` are `end`.
pub fn ends_with(name: &str, end: &str) -> bool {
    name.strip_suffix(end).is_some_and(|before| before.is_empty() || before.ends_with('.'))
}

pub fn is_number(part: &str) -> bool {
    part.parse::<u64>().is_ok()
}

/// `name` with a `*` for each part that is a number, which makes it the same in every layer.
pub fn kind(name: &str) -> String {
    name.split('.')
        .map(|part| if is_number(part) { "*" } else { part })
        .collect::<Vec<_>>()
        .join(".")
}

pub fn join(prefix: &str, name: &str) -> String {
    if prefix.is_empty() || name.is_empty() {
        [prefix, name].concat()
    } else {
        [prefix, ".", name].concat()
    }
}

/// Calls `visit` with the key of every value under `root`, and goes inside it if told to.
pub fn walk<'a>(root: &'a Value, visit: &mut dyn FnMut(&str, &'a Value) -> bool) {
    walk_from(root, &mut String::new(), 0, false, visit);
}

fn walk_from<'a>(
    value: &'a Value,
    path: &mut String,
    depth: usize,
    quoting: bool,
    visit: &mut dyn FnMut(&str, &'a Value) -> bool,
) {
    if !visit(path, value) {
        return;
    }
    let len = path.len();
    for (key, child) in value.children() {
        match key.as_str().filter(|text| quoting && is_ambiguous(text)) {
            Some(text) => path.push_str(&quote(text)),
            None => path.extend([if depth > 0 { "." } else { "" }, &key.as_key()]),
        }
        walk_from(child, path, depth + 1, quoting, visit);
        path.truncate(len);
    }
}

/// As [`walk`], for the values under `root`, with the positions that lead to each.
pub fn walk_paths<'a>(root: &'a Value, visit: &mut dyn FnMut(&str, &[usize], &'a Value) -> bool) {
    fn inside<'a>(
        value: &'a Value,
        key: &mut String,
        path: &mut Vec<usize>,
        visit: &mut dyn FnMut(&str, &[usize], &'a Value) -> bool,
    ) {
        let len = key.len();
        for (at, (name, child)) in value.children().enumerate() {
            key.extend([if path.is_empty() { "" } else { "." }, &name.as_key()]);
            path.push(at);
            if visit(key, path, child) {
                inside(child, key, path, visit);
            }
            path.pop();
            key.truncate(len);
        }
    }
    inside(root, &mut String::new(), &mut Vec::new(), visit);
}

/// Splits `w[0:4]` into `w` and `0:4`.
pub fn split_slice(key: &str) -> Option<(&str, &str)> {
    key.strip_suffix(']')?.rsplit_once('[').filter(|(_, slice)| !slice.contains('"'))
}

/// Whether a string key could be taken for a path, or for a key of another type.
fn is_ambiguous(text: &str) -> bool {
    let is_word =
        text.starts_with(char::is_alphabetic) && !matches!(text, "None" | "True" | "False");
    !is_word || text.contains('.')
}

pub fn quote(text: &str) -> String {
    format!("[{}]", serde_json::Value::from(text))
}

/// The keys of `map` as text, with a string quoted where another key prints like it.
pub fn distinct_segments(map: &Map) -> Vec<Cow<'_, str>> {
    let keys = || map.entries.iter().map(|(key, _)| key);
    let others: HashSet<_> = keys().filter(|key| key.as_str().is_none()).map(Key::as_key).collect();
    let clashes = |text: &&str| others.contains(*text);
    keys()
        .map(|key| key.as_str().filter(clashes).map_or(key.as_key(), |t| quote(t).into()))
        .collect()
}

/// Every tensor under `root`, in stored order, each under a name of its own.
pub fn tensors(root: &Value) -> Vec<Entry> {
    let named = |quoting| {
        // A flat state dict then needs no second allocation.
        let at_the_top = root.entries().iter().filter(|(_, value)| value.as_tensor().is_some());
        let mut entries = Vec::with_capacity(at_the_top.count());
        walk_from(root, &mut String::new(), 0, quoting, &mut |key, value| {
            entries.extend(value.as_tensor().map(|tensor| Entry::new(key, tensor.clone())));
            value.holds_tensors()
        });
        entries
    };
    let mut entries = named(false);
    if may_repeat(entries.iter().map(|entry| &*entry.name)) {
        let mut names = HashSet::with_capacity(entries.len());
        let repeated: HashSet<&String> =
            entries.iter().map(|entry| &entry.name).filter(|name| !names.insert(*name)).collect();
        let collides: Vec<bool> =
            entries.iter().map(|entry| repeated.contains(&entry.name)).collect();
        for ((entry, quoted), collides) in entries.iter_mut().zip(named(true)).zip(collides) {
            if collides {
                entry.plain_name = Some(std::mem::replace(&mut entry.name, quoted.name));
            }
        }
    }
    entries
}

/// The value at `key`. Keys that merely start with it, as `general.name` does with `general`,
/// are gathered into a map.
pub fn lookup(root: &Value, key: &str) -> Option<Value> {
    if key.is_empty() {
        return Some(root.clone());
    }
    let mut steps = first_steps(root, key).into_iter();
    steps.find_map(|(_, child, rest)| lookup(child, rest)).or_else(|| {
        let inside = |(name, value): &(Key, Value)| {
            Some((Value::text(under(name.as_str()?, key)?), value.clone()))
        };
        let entries: Vec<_> = root.entries().iter().filter_map(inside).collect();
        (!entries.is_empty()).then(|| Value::map(entries))
    })
}

/// The positions, among each value's children in turn, that lead to the value at `key`.
pub fn locate(root: &Value, key: &str) -> Option<Vec<usize>> {
    if key.is_empty() {
        return Some(Vec::new());
    }
    let mut steps = first_steps(root, key).into_iter();
    steps.find_map(|(at, child, rest)| Some([vec![at], locate(child, rest)?].concat()))
}

/// The key of the value that `path` leads to.
pub fn at(root: &Value, path: &[usize]) -> String {
    along(root, path).iter().map(Key::as_key).collect::<Vec<_>>().join(".")
}

/// The key of each step of `path`.
pub fn along(root: &Value, path: &[usize]) -> Vec<Key> {
    let step = |value: &mut &Value, &position: &usize| {
        let key = value
            .entries()
            .get(position)
            .map_or(Value::Int(position as i64), |(key, _)| key.clone());
        *value = value.nth_child(position)?;
        Some(key)
    };
    path.iter().scan(root, step).collect()
}

/// The children that `key` may lead into, likeliest first: the position, the child, and the rest.
fn first_steps<'a, 'k>(root: &'a Value, key: &'k str) -> Vec<(usize, &'a Value, &'k str)> {
    let step = |at: usize, rest: &'k str| {
        let rest = match rest.strip_prefix('.') {
            Some(rest) => Some(rest).filter(|rest| !rest.is_empty()),
            None => Some(rest).filter(|rest| rest.is_empty() || rest.starts_with("[\"")),
        };
        Some((at, root.nth_child(at)?, rest?))
    };
    if root.as_list().is_some() {
        let (position, rest) = key.split_at(key.find(['.', '[']).unwrap_or(key.len()));
        return Vec::from_iter(position.parse().ok().and_then(|at| step(at, rest)));
    }
    let names = || root.entries().iter().map(|(name, _)| name);
    let quoted = unquote(key).and_then(|(wanted, rest)| {
        step(names().position(|name| name.as_str() == Some(&wanted))?, rest)
    });
    let mut matches: Vec<_> = names()
        .enumerate()
        .filter_map(|(at, name)| {
            Some((key.strip_prefix(&*name.as_key())?, name.as_str().is_some(), at))
        })
        .collect();
    // Unquoted, a key means the path that needs no quotes: short steps and numbers first.
    matches.sort_by_key(|&(rest, is_string, _)| (std::cmp::Reverse(rest.len()), is_string));
    quoted
        .into_iter()
        .chain(matches.into_iter().filter_map(|(rest, _, at)| step(at, rest)))
        .collect()
}

/// Splits `["a.b"].c` into `a.b` and `.c`.
pub fn unquote(key: &str) -> Option<(String, &str)> {
    let inner = key.strip_prefix('[')?;
    let mut strings = serde_json::Deserializer::from_str(inner).into_iter::<String>();
    let name = strings.next()?.ok()?;
    Some((name, inner[strings.byte_offset()..].strip_prefix(']')?))
}

/// An error for a key that is not there, which offers the nearest of `known`.
pub fn unknown<S: AsRef<str>>(
    message: String,
    key: &str,
    known: impl IntoIterator<Item = S>,
) -> Error {
    let help = nearest(key, known)
        .unwrap_or_else(|| "`ckpt tree` and `ckpt ls` show what there is".to_owned());
    Error::new(ErrorKind::UnknownKey, message).with_help(help)
}

/// False if no two of `names` are alike. Among very many, sorting their hashes is several times as
/// quick as filling a table that is too large for the cache.
fn may_repeat<'a>(names: impl Iterator<Item = &'a str>) -> bool {
    let hasher = foldhash::fast::RandomState::default();
    let mut hashes = Vec::from_iter(names.map(|name| hasher.hash_one(name)));
    hashes.sort_unstable();
    !hashes.is_sorted_by(|a, b| a < b)
}

/// Asks whether the user meant one of `known`, if any is near `key`.
pub fn nearest<S: AsRef<str>>(key: &str, known: impl IntoIterator<Item = S>) -> Option<String> {
    let wanted = key.to_lowercase();
    let score = |name: &str| {
        let name = name.to_lowercase();
        // The end of a long path is what people remember of it.
        let dots = wanted.matches('.').count();
        let end = name.rmatch_indices('.').nth(dots).map_or(&*name, |(at, _)| &name[at + 1..]);
        let near = |text: &str| {
            let comparable = text.len() <= 2 * wanted.len() && wanted.len() <= 2 * text.len();
            if comparable {
                1.0 - strsim::osa_distance(&wanted, text) as f64
                    / wanted.len().max(text.len()) as f64
            } else {
                0.0
            }
        };
        near(&name).max(near(end) * 0.99)
    };
    let mut scored: Vec<(f64, S)> = known
        .into_iter()
        .map(|name| (score(name.as_ref()), name))
        .filter(|near| near.0 >= 0.6)
        .collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    let best = scored.first().map_or(0.0, |near| near.0);
    let mut seen = HashSet::default();
    let close = scored.iter().take_while(|near| near.0 > best - 0.1).map(|near| near.1.as_ref());
    let nearest: Vec<&str> = close.filter(|name| seen.insert(*name)).take(3).collect();
    (!nearest.is_empty()).then(|| format!("did you mean {}?", nearest.join(" or ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tensor(len: u8) -> Value {
        Value::Tensor(crate::testing::tensor(&[len.into()], &vec![0; len.into()]))
    }

    #[test]
    fn every_printed_name_finds_its_own_tensor() {
        let root = Value::map([
            (Value::text("a.b"), tensor(1)),
            (Value::text("a"), Value::map([(Value::text("b"), tensor(2))])),
            (Value::text("0"), tensor(3)),
            (Value::Int(0), tensor(4)),
            (Value::text("x.y"), Value::List([tensor(5)].into())),
        ]);
        let entries = tensors(&root);
        let names: Vec<_> = entries.iter().map(|entry| &*entry.name).collect();
        assert_eq!(names, [r#"["a.b"]"#, "a.b", r#"["0"]"#, "0", "x.y.0"]);
        for entry in entries {
            let found = lookup(&root, &entry.name).unwrap();
            assert_eq!(found.as_tensor().unwrap().shape(), entry.tensor.shape());
        }
    }

    #[test]
    fn a_prefix_must_end_at_a_dot() {
        let root = Value::map([(Value::text("layers.10.w"), Value::Int(1))]);
        assert_eq!(lookup(&root, "layers.10").unwrap().to_string(), r#"{"w": 1}"#);
        assert!(lookup(&root, "layers.1").is_none());
    }

    #[test]
    fn the_end_of_a_path_is_enough_for_a_suggestion() {
        let error = unknown(String::new(), "stpe", ["optimizer.state.0.step", "epoch"]);
        assert_eq!(error.help(), Some("did you mean optimizer.state.0.step?"));
    }
}
