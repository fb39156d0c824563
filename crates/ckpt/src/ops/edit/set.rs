//! Giving one stored value, or one tensor of a view, its new value.

use super::assignment::Type;
use super::find::{Finder, Referent, Spot};
use super::plan::Plan;
use super::request::SetRequest;
use super::{ChangeKind, sharing};
use crate::error::{Error, Note, Result};
use crate::layout::View;
use crate::model::edit::{Action, Typing};
use crate::model::{Entry, Tensor, Value, key};
use crate::ops::agree::agree;
use crate::source::Overlay;
use crate::text::some_of;
use crate::transform::fit;

pub fn set(plan: &mut Plan<'_>, target: &Referent, request: &SetRequest<'_>) -> Result<()> {
    let done = match target {
        Referent::Stored(spot) => set_stored(plan, spot, request),
        Referent::Assembled(entry) => set_assembled(plan, entry, request),
    };
    done.map_err(|error| error.at_key(target.key()))
}

pub fn set_stored(plan: &mut Plan<'_>, spot: &Spot, request: &SetRequest<'_>) -> Result<()> {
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
    request: &SetRequest<'_>,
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
    request: &SetRequest<'_>,
) -> Result<bool> {
    let finder = plan.finder;
    let file = plan.finder.files[spot.file];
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
    request: &SetRequest<'_>,
) -> Vec<&'a Spot> {
    let ties = finder.tensors_in(spot.file).get(&tensor.identity()).into_iter().flatten();
    ties.filter(|tie| !request.spots.contains(&(tie.file, tie.path.clone()))).collect()
}

/// Sets a tensor in all its pieces, and in every other copy that training keeps of it.
fn set_assembled(plan: &mut Plan<'_>, entry: &Entry, request: &SetRequest<'_>) -> Result<()> {
    if request.kind.is_some_and(|kind| kind != Type::Number(entry.tensor.dtype())) {
        return Err(Error::unsupported(format!(
            "it is put together from what is stored, so it must stay {}",
            entry.tensor
        )));
    }
    plan.admit(None, &entry.tensor)?;
    let if_resized = "its pieces lie among those of other tensors, so its shape cannot change";
    let (part, values) = request.values_for(&entry.tensor, if_resized)?;
    let finder = plan.finder;
    let root = plan.finder.scope.root.as_deref().unwrap_or("");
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
        if copy.shape() != entry.tensor.shape() {
            let message = format!("it is {}, but another copy of it is {copy}", entry.tensor);
            return Err(Error::damaged(message));
        }
        let rounded = fit::tensor(&exact, copy.dtype())?.bytes();
        // Read now, so that a value that does not fit is found before anything is written.
        if copy.dtype() != exact.dtype() {
            rounded.for_each_part(|_, _| Ok(()))?;
        }
        plan.writes.extend(request.part_of(copy)?.overwrite(0, &rounded)?);
    }
    let dtypes: indexmap::IndexSet<_> = copies.iter().map(Tensor::dtype).collect();
    if dtypes.len() > 1 {
        plan.notes.push(Note::new(format!(
            "the weights are kept as {}, and are set in each",
            some_of(dtypes, 3)
        )));
    }
    if names.len() > 1 {
        plan.notes.push(Note::new(format!(
            "{} is tied to {}, which changes with it",
            entry.name,
            some_of(&names[1..], 3)
        )));
    }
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
