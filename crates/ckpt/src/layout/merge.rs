//! Making one tensor of the pieces that model-parallel ranks hold, by a rule for each name.

use foldhash::HashMap;
use indexmap::IndexMap;

use crate::error::{Error, Result};
use crate::format::json;
use crate::model::{Entry, Matching, Pattern, Tensor, Value, key};
use crate::source::Location;
use crate::text::some_of;
use crate::transform::replicas;

/// How the pieces of a tensor make the whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Merge {
    /// Side by side along an axis.
    Axis(usize),
    /// Each piece is this many equal parts along the axis, such as its q, k and v. The whole is
    /// all first parts, then all second parts, and so on.
    Fused { axis: usize, parts: u64 },
    /// CodeGen's `qkv_proj`, whose heads have this many rows. Whole or in pieces, it is four
    /// groups of a q, a v and a k, but it was cut with each head's three side by side.
    CodeGen { head_size: u64 },
    /// Every piece is the whole, and they must agree.
    Replicated,
    /// The pieces add up to the whole.
    Summed,
    /// The first piece is taken for the whole, whatever the others are.
    First,
}

/// A tensor in pieces, with its rule if one is known.
pub struct Split {
    /// The name and the role.
    pub entry: Entry,
    pub pieces: Vec<Tensor>,
    pub rule: Option<Merge>,
}

/// Merges every split, or lists those that have no rule. Pieces that are tied give a tied whole.
pub fn all(splits: Vec<Split>) -> Result<Vec<Entry>> {
    require_rules(&splits)?;
    let mut by_pieces = HashMap::<_, Tensor>::default();
    let merged = |split: &Split| {
        let rule = split.rule.unwrap_or(Merge::Replicated);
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
    Err(Error::unsupported(format!("how these tensors were split is not known, and shapes cannot tell: {}", some_of(described, 100))).with_help(
        r#"say so with --merge-rules FILE, as in {"*.up.weight": 0, "*.down.weight": 1, "*.down.bias": "summed", "*.qkv.weight": {"axis": 0, "parts": 3}, "*norm*": "replicated"}"#,
    ))
}

impl Merge {
    /// The rule in the first row of `table` that has an end of `name`.
    pub fn listed(table: &[(Self, &[&str])], name: &str) -> Option<Self> {
        let row = table.iter().find(|(_, ends)| ends.iter().any(|end| key::ends_with(name, end)));
        row.map(|(rule, _)| *rule)
    }

    pub fn apply(self, pieces: &[Tensor]) -> Result<Tensor> {
        // An index alone gives only names.
        if let Some(undescribed) = pieces.iter().find(|piece| !piece.has_shape()) {
            return Ok(undescribed.clone());
        }
        match self {
            Self::Axis(axis) => Tensor::concat(pieces, axis),
            Self::Fused { axis, parts } => {
                let part = |number: u64, piece: &Tensor| match piece.shape().get(axis) {
                    Some(size) if size % parts == 0 => {
                        piece.narrow(axis, number * (size / parts), size / parts)
                    }
                    _ => Err(Error::unsupported(format!(
                        "{piece} is not {parts} equal parts along axis {axis}"
                    ))
                    .with_help("its merge rule does not fit; give another with --merge-rules")),
                };
                let in_order = (0..parts)
                    .flat_map(|number| pieces.iter().map(move |piece| part(number, piece)));
                Tensor::concat(&in_order.collect::<Result<Vec<_>>>()?, axis)
            }
            Self::CodeGen { head_size } => {
                let width = pieces[0].shape().last().copied().unwrap_or(0);
                let head = head_size.saturating_mul(width).max(1);
                let swap = |tensor: &Tensor, a: u64, b: u64| {
                    tensor.cut(0, &[4, a, b, head])?.permuted(&[0, 2, 1, 3])
                };
                let heads = |tensor: &Tensor| tensor.element_count() / head / 12;
                let by_head = Tensor::chain(
                    &pieces
                        .iter()
                        .map(|piece| swap(piece, 3, heads(piece)))
                        .collect::<Result<Vec<_>>>()?,
                )?;
                swap(&by_head, heads(&by_head), 3)?.cut(0, Tensor::concat(pieces, 0)?.shape())
            }
            Self::Replicated => replicas::agreed(pieces),
            Self::Summed => replicas::summed(pieces),
            Self::First => replicas::agreed(&pieces[..1]),
        }
    }

    fn parse(rule: &Value) -> Option<Self> {
        let small = |value: &Value| value.as_u64().filter(|&number| number <= u16::MAX.into());
        match (rule.as_str().map(str::to_lowercase).as_deref(), rule.entries().len()) {
            (Some("replicated"), _) => Some(Self::Replicated),
            (Some("summed"), _) => Some(Self::Summed),
            (Some("first"), _) => Some(Self::First),
            (_, 0) => Some(Self::Axis(small(rule)? as usize)),
            (_, 1) => Some(Self::Axis(small(rule.child("axis")?)? as usize)),
            (_, 2) => Some(Self::Fused {
                axis: small(rule.child("axis")?)? as usize,
                parts: small(rule.child("parts")?).filter(|&parts| parts > 0)?,
            }),
            _ => None,
        }
    }
}

/// A user's rules: a JSON object from patterns to rules, of which the first that matches counts.
#[derive(Default)]
pub struct Rules(Vec<(Pattern, Merge)>);

impl Rules {
    pub fn read(file: &Location) -> Result<Self> {
        let invalid = |message: String| {
            let help =
                r#"a rule is an axis, {"axis": A, "parts": N}, "replicated", "summed" or "first""#;
            Error::invalid(message).in_file(file).with_help(help)
        };
        let root = json::parse(&file.open()?)?;
        let rule = |(pattern, rule): &(Value, Value)| {
            let merge = Merge::parse(rule).ok_or_else(|| {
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

    pub fn find(&self, name: &str) -> Option<Merge> {
        self.0.iter().find(|(pattern, _)| pattern.matches(name)).map(|(_, rule)| *rule)
    }
}
