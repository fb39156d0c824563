//! Editing the text of a JSON file. What is not edited keeps its bytes, and what is new takes the
//! file's indentation and line ends.

use std::ops::Range;

use indexmap::IndexSet;

use super::write::{Style, write};
use crate::error::{Error, Result};
use crate::format::writer::Image;
use crate::format::{Body, Format, Revision};
use crate::model::Value;
use crate::model::edit::{Action, Edit};
use crate::source::Span;

/// An action, with the rest of the path to where it is to be done.
type PendingAction<'a> = (&'a [usize], &'a Action);

pub fn revise(file: &Span, _: &Value, edits: &[Edit], _: bool) -> Result<Revision> {
    let root = super::parse(file)?;
    if Format::all().any(|format| (format.row().read_json)(&root).is_some()) {
        return Err(Error::unsupported("it only lists another file").with_help("edit that file"));
    }
    let text = String::from_utf8_lossy(&file.to_vec()?).into_owned();
    let document = ValidText::new(&text);
    let whole = document.value_at(document.after_blanks(0));
    let edits = Vec::from_iter(edits.iter().map(|edit| (&edit.path[..], &edit.action)));
    let new = [&text[..whole.start], &document.edited(whole.clone(), &edits)?, &text[whole.end..]];
    let new = Span::new_bytes(new.concat().into_bytes());
    super::parse(&new).map_err(|_| Error::unsupported("this edit would leave no valid JSON"))?;
    Ok(Body::Rewritten(Image::joined([new])?, "it is text".to_owned()).into())
}

/// Text that has been parsed, so it is known to be valid.
struct ValidText<'a> {
    text: &'a str,
    line_end: &'static str,
    /// What one level is indented by, unless all is on one line.
    indent: Option<&'a str>,
}

/// An item of a list, or a field of an object.
struct JsonMember {
    /// Empty for an item.
    key: Range<usize>,
    value: Range<usize>,
    /// Its position in the value that was read, in which a repeated key is there once.
    position: usize,
}

impl<'a> ValidText<'a> {
    fn new(text: &'a str) -> Self {
        let indent = text.trim().lines().skip(1).map(indentation).find(|it| !it.is_empty());
        let line_end = if text.contains("\r\n") { "\r\n" } else { "\n" };
        Self { text, line_end, indent: indent.or(text.trim().contains('\n').then_some("")) }
    }

    /// Where the text goes on after any spaces and comments at `at`.
    fn after_blanks(&self, mut at: usize) -> usize {
        loop {
            let rest = self.text[at..].trim_start_matches(is_blank);
            at = self.text.len() - rest.len();
            at += match rest.get(..2) {
                Some("//") => rest.find(['\n', '\r', '\u{2028}', '\u{2029}']).unwrap_or(rest.len()),
                Some("/*") => rest[2..].find("*/").map_or(rest.len(), |end| end + 4),
                _ => return at,
            };
        }
    }

    /// The end of the string, word or punctuation mark at `at`.
    fn token_end(&self, at: usize) -> usize {
        let rest = &self.text[at..];
        let mut letters = rest.char_indices();
        let len = match letters.next() {
            Some((_, quote @ ('"' | '\''))) => loop {
                match letters.next() {
                    Some((_, '\\')) => drop(letters.next()),
                    Some((end, letter)) if letter == quote => break end + 1,
                    Some(_) => {}
                    None => break rest.len(),
                }
            },
            Some((_, '{' | '}' | '[' | ']' | ',' | ':')) => 1,
            _ => {
                let end =
                    letters.find(|(_, letter)| is_blank(*letter) || "{}[],:/".contains(*letter));
                end.map_or(rest.len(), |(end, _)| end)
            }
        };
        at + len
    }

    fn value_at(&self, start: usize) -> Range<usize> {
        let mut depth = 0usize;
        let mut at = start;
        loop {
            let end = self.token_end(at);
            match &self.text[at..end] {
                "{" | "[" => depth += 1,
                "}" | "]" => depth = depth.saturating_sub(1),
                _ => {}
            }
            if depth == 0 || end == self.text.len() {
                return start..end;
            }
            at = self.after_blanks(end);
        }
    }

    fn members(&self, container: &Range<usize>) -> Vec<JsonMember> {
        let is_an_object = self.text[container.start..].starts_with('{');
        let mut members = Vec::new();
        let mut names = IndexSet::new();
        let mut at = self.after_blanks(container.start + 1);
        while at + 1 < container.end {
            let mut member = JsonMember { key: at..at, value: at..at, position: members.len() };
            if is_an_object {
                member.key = at..self.token_end(at);
                let spelled = &self.text[member.key.clone()];
                let name = json5::from_str(spelled).unwrap_or_else(|_| spelled.to_owned());
                member.position = names.insert_full(name).0;
                at = self.after_blanks(self.token_end(self.after_blanks(member.key.end)));
            }
            member.value = self.value_at(at);
            at = self.after_blanks(member.value.end);
            if self.text[at..].starts_with(',') {
                at = self.after_blanks(at + 1);
            }
            members.push(member);
        }
        members
    }

    /// The indentation of the line that `at` is in.
    fn margin(&self, at: usize) -> &'a str {
        indentation(&self.text[self.text[..at].rfind('\n').map_or(0, |end| end + 1)..at])
    }

    fn written(&self, value: &Value, margin: &str, is_one_line: bool) -> Result<String> {
        let indent = if is_one_line { None } else { self.indent };
        write(value, &Style { indent, margin, line_end: self.line_end })
    }

    /// The text of the value at `range`, after `edits`.
    fn edited(&self, range: Range<usize>, edits: &[PendingAction<'_>]) -> Result<String> {
        let old = &self.text[range.clone()];
        let put = edits.iter().rev().find_map(|edit| match edit {
            ([], Action::Put(value, _)) => Some(value),
            _ => None,
        });
        let is_a_container = old.starts_with(['{', '[']);
        let reaches_inside =
            |edit: &PendingAction<'_>| !edit.0.is_empty() || matches!(edit.1, Action::Insert(..));
        match (put, edits.iter().any(reaches_inside)) {
            (Some(_), true) => Err(Error::invalid("a value is set, and also something inside it")),
            (Some(value), false) => {
                let is_one_line = is_a_container && old.len() > 2 && !old.contains('\n');
                self.written(value, self.margin(range.start), is_one_line)
            }
            (None, true) if is_a_container => self.container(range, edits),
            (None, true) => Err(Error::invalid("it is not in the file")),
            (None, false) => Ok(old.to_owned()),
        }
    }

    fn container(&self, range: Range<usize>, edits: &[PendingAction<'_>]) -> Result<String> {
        let text = self.text;
        let members = self.members(&range);
        let inside = range.start + 1..range.end - 1;
        let (lead, tail) = match (members.first().zip(members.last()), self.indent) {
            (Some((first, last)), _) => (
                text[inside.start..first.key.start].to_owned(),
                text[last.value.end..inside.end].to_owned(),
            ),
            (None, Some(indent)) => {
                let new_line = [self.line_end, self.margin(range.start)].concat();
                ([&new_line, indent].concat(), new_line)
            }
            (None, None) => Default::default(),
        };
        let margin = lead.rsplit_once('\n').map(|(_, line)| indentation(line));
        let comma = margin.map_or(", ".to_owned(), |margin| [",", self.line_end, margin].concat());

        let mut by_position = foldhash::HashMap::<usize, Vec<PendingAction<'_>>>::default();
        for (path, action) in edits {
            if let Some((position, rest)) = path.split_first() {
                by_position.entry(*position).or_default().push((rest, action));
            }
        }
        // Each member that stays, and what is between it and the next.
        let mut pieces = Vec::new();
        for (at, member) in members.iter().enumerate() {
            let own = by_position.get(&member.position).map_or(&[][..], Vec::as_slice);
            // Of a repeated key, the last counts.
            let counts =
                own.is_empty() || members[at + 1..].iter().all(|it| it.position != member.position);
            if let Some(new) = self.member(member, own, counts)? {
                let gap = members.get(at + 1).map(|next| &text[member.value.end..next.key.start]);
                pieces.extend([new, gap.unwrap_or(&comma).to_owned()]);
            }
        }
        for edit in edits {
            if let ([], Action::Insert(name, value, _)) = edit {
                let name = self.written(&Value::text(&name.as_key()), "", true)?;
                let value = self.written(value, margin.unwrap_or(""), margin.is_none())?;
                pieces.extend([format!("{name}: {value}"), comma.clone()]);
            }
        }
        let body = if pieces.pop().is_some() {
            [lead, pieces.concat(), tail].concat()
        } else {
            String::new()
        };
        Ok([&text[range.start..inside.start], &body, &text[inside.end..range.end]].concat())
    }

    /// The text of a member after `edits`, unless they remove it.
    fn member(
        &self,
        member: &JsonMember,
        edits: &[PendingAction<'_>],
        counts: bool,
    ) -> Result<Option<String>> {
        let mut key = self.text[member.key.clone()].to_owned();
        for edit in edits {
            match edit {
                ([], Action::Remove) => return Ok(None),
                ([], Action::Rename(name)) => {
                    key = self.written(&Value::text(&name.as_key()), "", true)?
                }
                _ => {}
            }
        }
        let value = self.edited(member.value.clone(), if counts { edits } else { &[] })?;
        Ok(Some([&key, &self.text[member.key.end..member.value.start], &value].concat()))
    }
}

fn is_blank(letter: char) -> bool {
    letter.is_whitespace() || letter == '\u{feff}'
}

fn indentation(line: &str) -> &str {
    &line[..line.len() - line.trim_start_matches([' ', '\t']).len()]
}
