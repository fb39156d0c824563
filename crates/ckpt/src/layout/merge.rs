//! Merging the tensors that model-parallel ranks hold pieces of, by a rule for each name.

use foldhash::HashMap;
use indexmap::IndexMap;

use crate::error::{Error, Result};
use crate::format::json;
use crate::model::{Entry, Matching, Pattern, Tensor, Value, key};
use crate::source::Location;
use crate::text::some_of;
use crate::transform::merge::MergeRule;
use crate::wording::{Setting, text};

const EXAMPLE: &str = r#"{"*.up.weight": 0, "*.down.weight": 1, "*.down.bias": "summed", "*.qkv.weight": {"axis": 0, "parts": 3}, "*norm*": "replicated"}"#;

/// A tensor in pieces, with its rule if one is known.
pub struct Split {
    /// The name and the role.
    pub entry: Entry,
    pub pieces: Vec<Tensor>,
    pub rule: Option<MergeRule>,
}

/// Merges every split, or lists those that have no rule. Pieces that are tied give a tied whole.
pub fn all(splits: Vec<Split>) -> Result<Vec<Entry>> {
    require_rules(&splits)?;
    let mut by_pieces = HashMap::<_, Tensor>::default();
    let merged = |split: &Split| {
        let rule = split.rule.unwrap_or(MergeRule::Replicated);
        let tensor = rule.apply(&split.pieces).map_err(|error| error.at_key(&split.entry.name))?;
        let identities: Vec<usize> = split.pieces.iter().map(Tensor::identity).collect();
        let tensor = by_pieces.entry((rule, identities)).or_insert(tensor).clone();
        Ok(Entry { role: split.entry.role, ..Entry::new(&split.entry.name, tensor) })
    };
    splits.iter().map(merged).collect()
}

fn require_rules(splits: &[Split]) -> Result<()> {
    let mut undecided = IndexMap::<String, &Split>::new();
    for split in splits.iter().filter(|split| split.rule.is_none()) {
        // One line of a rules file covers every layer.
        undecided.entry(key::kind(&split.entry.name)).or_insert(split);
    }
    if undecided.is_empty() {
        return Ok(());
    }
    let described = undecided.iter().map(|(pattern, split)| {
        format!("{pattern} ({} × {:?})", split.pieces.len(), split.pieces[0].shape())
    });
    let message = format!(
        "how these tensors were split is not known, and shapes cannot tell: {}",
        some_of(described, 100)
    );
    let help = text!("say so with {}, as in {}", Setting::MergeRules.to("FILE"), EXAMPLE);
    Err(Error::unsupported(message).with_help(help))
}

fn parse_rule(rule: &Value) -> Option<MergeRule> {
    let small = |value: &Value| value.as_u64().filter(|&number| number <= u16::MAX.into());
    match (rule.as_str().map(str::to_lowercase).as_deref(), rule.entries().len()) {
        (Some("replicated"), _) => Some(MergeRule::Replicated),
        (Some("summed"), _) => Some(MergeRule::Summed),
        (Some("first"), _) => Some(MergeRule::First),
        (_, 0) => Some(MergeRule::Axis(small(rule)? as usize)),
        (_, 1) => Some(MergeRule::Axis(small(rule.child("axis")?)? as usize)),
        (_, 2) => Some(MergeRule::Fused {
            axis: small(rule.child("axis")?)? as usize,
            parts: small(rule.child("parts")?).filter(|&parts| parts > 0)?,
        }),
        _ => None,
    }
}

/// A user's rules: a JSON object from patterns to rules, of which the first that matches counts.
#[derive(Default)]
pub struct Rules(Vec<(Pattern, MergeRule)>);

impl Rules {
    pub fn read(file: &Location) -> Result<Self> {
        let invalid = |message: String| {
            let help =
                r#"a rule is an axis, {"axis": A, "parts": N}, "replicated", "summed" or "first""#;
            Error::invalid(message).in_file(file).with_help(help)
        };
        let root = json::parse(&file.open()?)?;
        let rule = |(pattern, rule): &(Value, Value)| {
            let merge = parse_rule(rule).ok_or_else(|| {
                invalid(format!("{rule} is not a rule")).at_key(&pattern.as_key())
            })?;
            Ok((
                Pattern::new(&pattern.as_key(), Matching::Strict, false)
                    .map_err(|error| error.in_file(file))?,
                merge,
            ))
        };
        match root {
            Value::Map(_) => root.entries().iter().map(rule).collect::<Result<_>>().map(Self),
            _ => Err(invalid("it should be an object from patterns to rules".to_owned())),
        }
    }

    pub fn find(&self, name: &str) -> Option<MergeRule> {
        self.0.iter().find(|(pattern, _)| pattern.matches(name)).map(|(_, rule)| *rule)
    }
}
