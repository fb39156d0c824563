//! A model or a LoRA for llama.cpp.

use super::{Loader, Subject};
use crate::arch::llama_cpp::demands::{self, Demands};
use crate::arch::review::{Editable, Review, Topic};
use crate::arch::{llama_cpp, names};
use crate::error::{Error, Result};
use crate::layout::{self, Consumer, File, View};
use crate::model::Value;
use crate::wording::{Setting, text};

const LLAMA_CPP: &str = "llama.cpp";
const AS_LLAMA_CPP: &str =
    "`ckpt convert MODEL/ OUT.gguf --as llama.cpp` gives a model the names and keys that it needs";

pub fn review(subject: &Subject<'_>, file: &File, review: &mut Review) -> Result<Option<Loader>> {
    let checkpoint = subject.checkpoint;
    let path = file.location.to_string();
    if subject.given.is_some() {
        let error =
            Error::invalid("it has its settings in its own keys").in_file(&checkpoint.location);
        return Err(error.with_help(text!("leave out {}", Setting::Config)));
    }
    let demands = Demands::of(file.root(), Editable(&path));
    let architecture = Some(demands.architecture().to_owned()).filter(|name| !name.is_empty());
    let kind = llama_cpp::kind(file.root());
    if llama_cpp::is_an_adapter(file.root()) {
        review_adapter(subject, file, Editable(&path), review)?;
        return Ok(Some((LLAMA_CPP, architecture)));
    } else if subject.base.is_some() {
        subject.require_an_adapter()?;
    }
    let has_keys = file.bytes.is_some()
        && file.root().child("split.no").and_then(Value::as_u64).unwrap_or(0) == 0;
    if demands.is_a_projector() || kind.is_some_and(|kind| kind != "model") || !has_keys {
        return Ok(None);
    } else if !demands::are_of_a_model(subject.entries) {
        let names = subject.entries.iter().map(|entry| &*entry.name);
        let Some(embedding) =
            names::token_embedding(names).filter(|name| !name.starts_with("token_embd"))
        else {
            return Ok(None);
        };
        let error = Error::invalid(format!("llama.cpp does not know names such as {embedding}"));
        review.warning(Topic::Names, error.with_help(AS_LLAMA_CPP));
        return Ok(Some((LLAMA_CPP, None)));
    }
    if !checkpoint.problems().is_empty() {
        review.leave_open("the keys and tensors, since some cannot be read".to_owned());
    } else if !demands.has_sizes() {
        let error = Error::invalid("it has none of the sizes that llama.cpp needs among its keys");
        review.warning(Topic::Settings, error.with_help(AS_LLAMA_CPP));
    } else {
        file.review_for_llama_cpp(&demands, review)?;
        demands.review(subject.entries, review);
    }
    Ok(Some((LLAMA_CPP, architecture)))
}

fn review_adapter(
    subject: &Subject<'_>,
    file: &File,
    target: Editable<'_>,
    review: &mut Review,
) -> Result<()> {
    review.knows_shapes = true;
    let Some(base) = subject.base.map(layout::open).transpose()? else {
        review.unchecked.push(super::NO_BASE.to_owned());
        demands::review_adapter(file.root(), subject.entries, target, None, review);
        return Ok(());
    };
    let Some(Consumer::LlamaCpp(keys)) = base.consumer() else {
        let error = Error::invalid("llama.cpp loads this adapter only with a GGUF");
        return Err(error.in_file(&base.location));
    };
    let entries = base.tensors(View::Model)?.entries;
    demands::review_adapter(
        file.root(),
        subject.entries,
        target,
        Some((keys.root(), &entries)),
        review,
    );
    review.checked.push("the fit to the base model");
    Ok(())
}
