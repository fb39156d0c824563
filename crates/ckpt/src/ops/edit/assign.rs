//! From an assignment to the places that it sets: by a key, a slice, a glob or an operator.

use foldhash::HashSet;

use super::add;
use super::arithmetic::{self, Operator};
use super::assignment::{Arithmetic, Assignment, Type};
use super::find::{Finder, Referent};
use super::literal::Literal;
use super::plan::Plan;
use super::request::SetRequest;
use super::set::set;
use crate::error::{Error, Note, Result};
use crate::model::{Matching, Pattern, Slice, Value, key};
use crate::ops::get::is_glob;

/// What a key stands for.
struct Matches<'a> {
    targets: Vec<Referent>,
    slice: Option<(Slice, &'a str)>,
    notes: Vec<Note>,
}

impl<'a> Matches<'a> {
    fn of(finder: &Finder<'_>, text: &'a str) -> Result<Self> {
        // An exact name wins over the syntax of slices.
        if let Some((base, slice)) = key::split_slice(text)
            && finder.exactly(text).is_empty()
        {
            let mut found = Self::whole(finder, base)?;
            let is_a_tensor = |target: &Referent| target.value().as_tensor().is_some();
            if found.targets.iter().any(is_a_tensor) {
                found.targets.retain(is_a_tensor);
            }
            if !found.targets.is_empty() {
                return Ok(Self { slice: Some((slice.parse()?, slice)), ..found });
            }
        }
        Self::whole(finder, text)
    }

    fn whole(finder: &Finder<'_>, text: &str) -> Result<Self> {
        let mut targets = finder.exactly(text);
        let mut left = None;
        if targets.is_empty() && (is_glob(text) || text.contains('{')) {
            let glob = Pattern::new(text, Matching::Strict, false)?;
            (targets, left) = finder.matching(|name| glob.matches_whole(name));
        }
        Ok(Self { targets, slice: None, notes: Vec::from_iter(left) })
    }

    fn into_request(
        self,
        plan: &mut Plan<'_>,
        given: Literal,
        kind: Option<Type>,
    ) -> (Vec<Referent>, SetRequest<'a>) {
        plan.notes.extend(self.notes);
        let stored = |target: &Referent| match target {
            Referent::Stored(spot) => Some((spot.file, spot.path.clone())),
            Referent::Assembled(_) => None,
        };
        let spots = self.targets.iter().filter_map(stored).collect();
        (self.targets, SetRequest { given, kind, slice: self.slice, spots })
    }
}

pub fn assign(plan: &mut Plan<'_>, assignment: &Assignment, may_add: bool) -> Result<()> {
    let finder = plan.finder;
    let text = &*assignment.key;
    let given = Literal::read(&assignment.source)?;
    if let Some(arithmetic) = &assignment.arithmetic
        && finder.exactly(text).is_empty()
        && let Some(found) = operands(plan, text, arithmetic, &given)?
    {
        return compute(plan, found, arithmetic, given);
    }
    let (targets, request) = Matches::of(finder, text)?.into_request(plan, given, assignment.kind);
    if !targets.is_empty() {
        return targets.iter().try_for_each(|target| set(plan, target, &request));
    }
    match may_add && !is_glob(text) && key::split_slice(text).is_none() {
        true => add::add(plan, text, request).map_err(|error| error.at_key(text)),
        false => Err(unknown(finder, text)),
    }
}

fn unknown(finder: &Finder<'_>, text: &str) -> Error {
    finder.unknown(key::split_slice(text).map_or(text, |(base, _)| base), is_glob(text))
}

/// What the operator works on, or `None` if it is no operator, but the last star of `glob`.
fn operands<'a>(
    plan: &mut Plan<'_>,
    glob: &str,
    arithmetic: &'a Arithmetic,
    given: &Literal,
) -> Result<Option<Matches<'a>>> {
    let Arithmetic { key, operator, is_certain, kind } = arithmetic;
    let finder = plan.finder;
    let operand = given.literal().ok();
    let is_a_number = operand.as_ref().and_then(arithmetic::float).is_some();
    let may_be_a_glob = *operator == Operator::Multiply && !is_certain && kind.is_none();
    if !is_a_number {
        let error = Error::invalid(format!("{operator} must be followed by a number")).at_key(key);
        return if may_be_a_glob { Ok(None) } else { Err(error) };
    }
    let found = Matches::of(finder, key)?;
    if may_be_a_glob && found.slice.is_none() {
        let own: HashSet<&str> = found.targets.iter().map(Referent::key).collect();
        let matched = Matches::whole(finder, glob)?.targets;
        let other = matched.iter().map(Referent::key).find(|name| !own.contains(name));
        match (other, own.is_empty()) {
            (Some(_), true) => {
                plan.notes.push(Note::warning(format!(
                    "there is no {key} to multiply, so {glob} is taken as a glob, and what it matches is set"
                )));
                return Ok(None);
            }
            (Some(other), false) => {
                let message = format!("{glob}= could multiply {key}, or set it and {other}");
                let help =
                    format!("to multiply, write '{key} *= NUMBER'; to set, '{key}{{*}}=NUMBER'");
                return Err(Error::invalid(message).with_help(help));
            }
            (None, _) => {}
        }
    }
    if found.targets.is_empty() { Err(unknown(finder, key)) } else { Ok(Some(found)) }
}

fn compute(
    plan: &mut Plan<'_>,
    found: Matches<'_>,
    arithmetic: &Arithmetic,
    given: Literal,
) -> Result<()> {
    let operand = given.literal()?;
    let (targets, mut request) = found.into_request(plan, given, arithmetic.kind);
    for target in &targets {
        let old = match target.value() {
            Value::Tensor(tensor) => request.part_of(&tensor).map(Value::Tensor),
            plain => Ok(plain),
        };
        let new = old.and_then(|old| arithmetic.operator.apply(&old, &operand));
        request.given = Literal::Value(new.map_err(|error| error.at_key(target.key()))?);
        set(plan, target, &request)?;
    }
    Ok(())
}
