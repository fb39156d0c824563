//! Giving keys new values.

use foldhash::HashSet;

use super::arithmetic::{self, Operator};
use super::assignment::{Arithmetic, Assignment, Type};
use super::find::{Finder, Spot, Target};
use super::literal::Given;
use super::plan::Plan;
use super::{ChangeKind, add, sharing};
use crate::error::{Error, Note, Result};
use crate::format::{Format, PlainValues};
use crate::layout::View;
use crate::model::edit::{Action, Typing};
use crate::model::{Entry, Matching, Pattern, Slice, Tensor, Value, key};
use crate::ops::get::{agree, is_glob};
use crate::source::{Overlay, Write};
use crate::text::some_of;
use crate::transform::fit;

pub struct Request<'a> {
    pub given: Given,
    pub kind: Option<Type>,
    /// With its text.
    slice: Option<(Slice, &'a str)>,
    /// The stored values that it sets, by file and path.
    spots: HashSet<(usize, Vec<usize>)>,
}

/// What a key stands for.
struct Found<'a> {
    targets: Vec<Target>,
    slice: Option<(Slice, &'a str)>,
    notes: Vec<Note>,
}

impl<'a> Found<'a> {
    fn of(finder: &Finder<'_>, text: &'a str) -> Result<Self> {
        // An exact name wins over the syntax of slices.
        if let Some((base, slice)) = key::split_slice(text)
            && finder.exactly(text).is_empty()
        {
            let mut found = Self::whole(finder, base)?;
            let is_a_tensor = |target: &Target| target.value().as_tensor().is_some();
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
        let (mut targets, mut left) = (finder.exactly(text), None);
        if targets.is_empty() && (is_glob(text) || text.contains('{')) {
            let glob = Pattern::new(text, Matching::Strict, false)?;
            (targets, left) = finder.matching(|name| glob.matches_whole(name));
        }
        Ok(Self { targets, slice: None, notes: Vec::from_iter(left) })
    }

    fn into_request(
        self,
        plan: &mut Plan<'_>,
        given: Given,
        kind: Option<Type>,
    ) -> (Vec<Target>, Request<'a>) {
        plan.notes.extend(self.notes);
        let stored = |target: &Target| match target {
            Target::Stored(spot) => Some((spot.file, spot.path.clone())),
            Target::Assembled(_) => None,
        };
        let spots = self.targets.iter().filter_map(stored).collect();
        (self.targets, Request { given, kind, slice: self.slice, spots })
    }
}

pub fn assign(plan: &mut Plan<'_>, assignment: &Assignment, may_add: bool) -> Result<()> {
    let (finder, text, given) = (plan.finder, &*assignment.key, Given::read(&assignment.source)?);
    if let Some(arithmetic) = &assignment.arithmetic
        && finder.exactly(text).is_empty()
        && let Some(found) = operands(plan, text, arithmetic, &given)?
    {
        return compute(plan, found, arithmetic, given);
    }
    let (targets, request) = Found::of(finder, text)?.into_request(plan, given, assignment.kind);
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

fn set(plan: &mut Plan<'_>, target: &Target, request: &Request<'_>) -> Result<()> {
    let done = match target {
        Target::Stored(spot) => set_stored(plan, spot, request),
        Target::Assembled(entry) => set_assembled(plan, entry, request),
    };
    done.map_err(|error| error.at_key(target.key()))
}

/// What the operator works on, or `None` if it is no operator, but the last star of `glob`.
fn operands<'a>(
    plan: &mut Plan<'_>,
    glob: &str,
    arithmetic: &'a Arithmetic,
    given: &Given,
) -> Result<Option<Found<'a>>> {
    let Arithmetic { key, operator, is_certain, kind } = arithmetic;
    let (finder, operand) = (plan.finder, given.literal().ok());
    let is_a_number = operand.as_ref().and_then(arithmetic::float).is_some();
    let may_be_a_glob = *operator == Operator::Multiply && !is_certain && kind.is_none();
    if !is_a_number {
        let error = Error::invalid(format!("{operator} must be followed by a number")).at_key(key);
        return if may_be_a_glob { Ok(None) } else { Err(error) };
    }
    let found = Found::of(finder, key)?;
    if may_be_a_glob && found.slice.is_none() {
        let own: HashSet<&str> = found.targets.iter().map(Target::key).collect();
        let matched = Found::whole(finder, glob)?.targets;
        let other = matched.iter().map(Target::key).find(|name| !own.contains(name));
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
    found: Found<'_>,
    arithmetic: &Arithmetic,
    given: Given,
) -> Result<()> {
    let operand = given.literal()?;
    let (targets, mut request) = found.into_request(plan, given, arithmetic.kind);
    for target in &targets {
        let old = match target.value() {
            Value::Tensor(tensor) => request.part_of(&tensor).map(Value::Tensor),
            plain => Ok(plain),
        };
        let new = old.and_then(|old| arithmetic.operator.apply(&old, &operand));
        request.given = Given::Value(new.map_err(|error| error.at_key(target.key()))?);
        set(plan, target, &request)?;
    }
    Ok(())
}

impl Request<'_> {
    /// Sets the one number at `spot`, which may be a tensor. An integer becomes a float.
    pub fn for_number(number: f64, spot: &Spot) -> Self {
        Self {
            given: Given::Value(Value::Float(number)),
            kind: matches!(spot.value, Value::Int(_)).then_some(Type::Float),
            slice: None,
            spots: HashSet::default(),
        }
    }

    fn name(&self, key: &str) -> String {
        self.slice.as_ref().map_or_else(|| key.to_owned(), |(_, text)| format!("{key}[{text}]"))
    }

    fn part_of(&self, tensor: &Tensor) -> Result<Tensor> {
        self.slice.as_ref().map_or_else(|| Ok(tensor.clone()), |(slice, _)| tensor.select(slice))
    }

    /// The part of `tensor` that is set, and its new values. `if_resized` is advice.
    fn values_for(&self, tensor: &Tensor, if_resized: &str) -> Result<(Tensor, Tensor)> {
        if !tensor.has_shape() || tensor.dtype().block_elements() != 1 {
            tensor.require_data()?;
            return Err(Error::unsupported(format!(
                "values cannot be packed as {}",
                tensor.dtype()
            ))
            .with_help("state another dtype for the whole tensor, as in KEY:F16=@FILE"));
        }
        if self.slice.is_none() && tensor.element_count() != 1 && self.given.is_one_number() {
            return Err(Error::invalid(format!("it is {tensor}, and not one number"))
                .with_help("give a .npy with KEY=@FILE, or fill it with 'KEY[...]=NUMBER'"));
        }
        let part = self.part_of(tensor)?;
        let (given, shape) = (self.given.tensor(part.dtype())?, part.shape());
        let values = match given.shape() {
            own if own == shape => given,
            _ if given.element_count() == 1 => given.strided(shape, 0, &vec![0; shape.len()])?,
            own => {
                let message =
                    format!("it has the shape {shape:?}, and the new values have {own:?}");
                return Err(Error::invalid(message).with_help(if_resized));
            }
        };
        Ok((part, values))
    }

    /// The tensor that a new key gets, if it gets one.
    pub fn new_tensor(&self, format: Format) -> Result<Option<Tensor>> {
        let has_typed_lists = format.row().plain_values == PlainValues::Typed;
        let dtype = match (self.kind, &self.given) {
            (None, Given::Array(array)) => array.dtype(),
            (Some(Type::Number(dtype)), Given::Array(_)) => dtype,
            (Some(Type::Number(dtype)), given) if !has_typed_lists && given.is_a_list() => dtype,
            _ => return Ok(None),
        };
        self.given.tensor(dtype).map(Some)
    }

    /// A value for a file that may be able to hold only text.
    pub fn value(&self, format: Format, old: Option<&Value>) -> Result<(Value, Typing)> {
        if format.row().plain_values != PlainValues::OnlyText
            || matches!(self.given, Given::Array(_))
        {
            return self.given.value(old, self.kind);
        }
        self.given.value(old, self.kind).and_then(|_| self.given.value(None, Some(Type::Str)))
    }
}

pub fn set_stored(plan: &mut Plan<'_>, spot: &Spot, request: &Request<'_>) -> Result<()> {
    let (new, typing) = match (spot.value.as_tensor(), request.kind, &request.slice) {
        (Some(tensor), None, _) => return set_stored_tensor(plan, spot, tensor, request),
        (_, _, Some(_)) => {
            return Err(Error::invalid("only a tensor is set by a slice, and in its own type")
                .with_help("an item of a list is set as KEY.0=VALUE"));
        }
        (Some(old), Some(Type::Number(dtype)), None) => {
            let new = request.given.tensor(dtype)?;
            if (new.dtype(), new.shape()) == (old.dtype(), old.shape()) {
                return set_stored_tensor(plan, spot, old, request);
            }
            plan.notes.extend(sharing::untied(spot, &other_ties(plan.finder, spot, old, request)));
            (Value::Tensor(new), Typing::Usual)
        }
        _ => request.value(plan.finder.files[spot.file].format(), Some(&spot.value))?,
    };
    plan.notes.extend(request.given.line_ends_note(&new));
    let is_as_it_was = typing == Typing::Kept || matches!(new, Value::Str(_));
    let is_unchanged = is_as_it_was && agree(&spot.value, &new) && !plan.is_assigned(spot);
    plan.report(
        if is_unchanged { ChangeKind::Unchanged } else { ChangeKind::Set },
        &spot.key,
        Some(spot.file),
        Some(&spot.value),
        Some(&new),
    );
    if !is_unchanged {
        plan.edit(spot, Action::Put(new.clone(), typing));
    }
    plan.assign(spot, new);
    Ok(())
}

fn set_stored_tensor(
    plan: &mut Plan<'_>,
    spot: &Spot,
    tensor: &Tensor,
    request: &Request<'_>,
) -> Result<()> {
    let dtype = tensor.dtype();
    plan.admit(Some(spot.file), tensor).map_err(|error| {
        error.with_help(format!("replace it with a smaller one, as in KEY:{dtype}=@FILE"))
    })?;
    let if_resized = format!("to change its shape, state its dtype, as in KEY:{dtype}=@FILE");
    let (part, values) = request.values_for(tensor, &if_resized)?;
    let (old, new) = (Value::Tensor(part.clone()), Value::Tensor(values.clone()));
    let is_unchanged = agree(&old, &new) && !plan.is_assigned(spot);
    plan.report(
        if is_unchanged { ChangeKind::Unchanged } else { ChangeKind::Set },
        &request.name(&spot.key),
        Some(spot.file),
        Some(&old),
        Some(&new),
    );
    if is_unchanged {
        plan.assign(spot, new);
        return Ok(());
    }
    if needs_own_storage(plan, spot, tensor, request)? {
        if request.slice.is_some() {
            // The values that stay get a new checksum, which must not vouch for damage.
            tensor.verify_storage()?;
        }
        let so_far =
            plan.edits[spot.file].iter().rev().filter(|edit| edit.path == spot.path).find_map(
                |edit| match &edit.action {
                    Action::Put(Value::Tensor(earlier), _) => Some(earlier),
                    _ => None,
                },
            );
        let bytes = so_far.unwrap_or(tensor).bytes();
        let as_tensor = |bytes| Tensor::stored(tensor.dtype(), tensor.shape(), bytes, 0);
        let changed = Overlay::after(
            &bytes,
            request.part_of(&as_tensor(&bytes)?)?.overwrite(0, &values.bytes())?,
        )?
        .span()?;
        plan.edit(spot, Action::Put(Value::Tensor(as_tensor(&changed)?), Typing::Kept));
    } else {
        plan.writes.extend(part.overwrite(0, &values.bytes())?);
        let stored_key = plan.finder.stored_key(spot);
        plan.overwritten.push((Entry::new(&spot.key, tensor.clone()), stored_key));
    }
    plan.assign(spot, new);
    Ok(())
}

fn needs_own_storage(
    plan: &mut Plan<'_>,
    spot: &Spot,
    tensor: &Tensor,
    request: &Request<'_>,
) -> Result<bool> {
    let (finder, file) = (plan.finder, plan.finder.files[spot.file]);
    if file.format().row().shared_objects.is_none() || file.describes_others {
        return Ok(false);
    }
    let ties = other_ties(finder, spot, tensor, request);
    let steps = key::along(file.root(), &spot.path);
    let is_in_a_module =
        steps.iter().any(|step| matches!(step.as_str(), Some("_parameters" | "_buffers")));
    let sharing = finder.sharing_in(spot.file)?;
    let (is_parted, note) = sharing.parts(spot, tensor, &ties, is_in_a_module)?;
    plan.notes.extend(note);
    Ok(is_parted)
}

/// The keys of the same values as `spot` that `request` does not set.
fn other_ties<'a>(
    finder: &'a Finder<'_>,
    spot: &Spot,
    tensor: &Tensor,
    request: &Request<'_>,
) -> Vec<&'a Spot> {
    let ties = finder.tensors_in(spot.file).get(&tensor.identity()).into_iter().flatten();
    ties.filter(|tie| !request.spots.contains(&(tie.file, tie.path.clone()))).collect()
}

/// Sets a tensor in all its pieces, and in every other copy that training keeps of it.
fn set_assembled(plan: &mut Plan<'_>, entry: &Entry, request: &Request<'_>) -> Result<()> {
    if request.kind.is_some_and(|kind| kind != Type::Number(entry.tensor.dtype())) {
        return Err(Error::unsupported(format!(
            "it is put together from what is stored, so it must stay {}",
            entry.tensor
        )));
    }
    plan.admit(None, &entry.tensor)?;
    let if_resized = "its pieces lie among those of other tensors, so its shape cannot change";
    let (part, values) = request.values_for(&entry.tensor, if_resized)?;
    let (finder, root) = (plan.finder, plan.finder.scope.root.as_deref().unwrap_or(""));
    let (names, copies) = match finder.scope.view {
        View::Model => finder.checkpoint.copies_of(&entry.renamed(key::join(root, &entry.name)))?,
        _ => (Vec::new(), vec![entry.tensor.clone()]),
    };
    // As in training, the other copies are rounded from the master.
    let master = copies.iter().filter(|copy| copy.shape() == entry.tensor.shape());
    let master = master.max_by_key(|copy| copy.byte_len()).unwrap_or(&entry.tensor);
    let exact = match master.dtype() == values.dtype() {
        true => values.clone(),
        false => request.values_for(master, if_resized)?.1,
    };
    for copy in &copies {
        let overwrite = |copy: &Tensor| -> Result<Vec<Write>> {
            let rounded = fit::tensor(&exact, copy.dtype())?.bytes();
            if copy.dtype() != exact.dtype() {
                rounded.for_each_part(|_, _| Ok(()))?;
            }
            request.part_of(copy)?.overwrite(0, &rounded)
        };
        match copy.shape() == entry.tensor.shape() {
            true => plan.writes.extend(overwrite(copy)?),
            false => {
                return Err(Error::damaged(format!(
                    "it is {}, but another copy of it is {copy}",
                    entry.tensor
                )));
            }
        }
    }
    let dtypes: indexmap::IndexSet<_> = copies.iter().map(Tensor::dtype).collect();
    plan.notes.extend((dtypes.len() > 1).then(|| {
        Note::new(format!("the weights are kept as {}, and are set in each", some_of(dtypes, 3)))
    }));
    plan.notes.extend((names.len() > 1).then(|| {
        Note::new(format!(
            "{} is tied to {}, which changes with it",
            entry.name,
            some_of(&names[1..], 3)
        ))
    }));
    plan.overwritten.push((entry.clone(), String::new()));
    plan.report(
        ChangeKind::Set,
        &request.name(&entry.name),
        None,
        Some(&Value::Tensor(part)),
        Some(&Value::Tensor(values)),
    );
    Ok(())
}
