//! Whether transformers finds a folder's weights, and can open them. It goes by names alone.
//!
//! This follows `_get_resolved_checkpoint_files` in `modeling_utils.py` of transformers 5.27.

use super::Subject;
use super::folder::ModelFolder;
use crate::arch::review::{Editable, Review, Topic};
use crate::arch::{Config, peft};
use crate::error::{Error, Severity};
use crate::layout::{Checkpoint, ShardName, is_looked_for};

pub fn review_names(
    checkpoint: &Checkpoint,
    config: &Config,
    home: &ModelFolder,
    review: &mut Review,
) {
    if config.get("transformers_weights").is_some() {
        return;
    }
    let convert =
        format!("`ckpt convert {} OUT/ --as hf` writes it under the usual name", home.target());
    let first = &checkpoint.files()[0];
    let parsed = ShardName::parse(first.name());
    let found = Vec::from_iter(home.listing.files.iter().filter(|name| is_looked_for(name)));
    if found.is_empty() {
        return review_unfound(first.name(), convert, home, review);
    }
    if parsed.is_conventional() && parsed.format.is_some_and(|named| named != first.format()) {
        let error = Error::invalid("transformers would read it as the format that its name says");
        review.error(Topic::Names, error.in_file(&first.location).with_help(convert));
    }
    if let [index] = found[..]
        && parsed.position.is_some()
        && index.ends_with(".json")
        && let Some(root) = home.json(index, Severity::Error, Topic::Names, review)
        && root.child("metadata").is_none()
    {
        let error = Error::invalid("it has no metadata, without which transformers fails");
        let help = format!("`ckpt index {} --force` writes it anew", home.target());
        review.error(Topic::Names, error.in_file(home.location.join(index)).with_help(help));
    }
}

fn review_unfound(first: &str, convert: String, home: &ModelFolder, review: &mut Review) {
    let parsed = ShardName::parse(first);
    let variant = parsed.variant.as_ref().filter(|variant| {
        let as_usual = |name: &String| name.replacen(&format!(".{variant}"), "", 1);
        home.listing.files.iter().any(|name| is_looked_for(&as_usual(name)))
    });
    if let Some(variant) = variant {
        let error = Error::invalid(format!("transformers finds it only with variant={variant:?}"));
        review.note(Topic::Names, error);
    } else if parsed.is_conventional() && parsed.position.is_some() {
        let error = Error::missing_file(
            "its shards have no index, without which transformers does not find them",
        );
        let help = format!("`ckpt index {}` writes it", home.target());
        review.error(Topic::Names, error.with_help(help));
    } else {
        let error = Error::invalid(format!(
            "transformers does not look for weights in a file named {first}"
        ));
        review.warning(Topic::Names, error.with_help(convert));
    }
}

/// Merging an adapter into its own folder can leave its config behind.
pub fn review_leftover_adapter(home: &ModelFolder, review: &mut Review) {
    let is_its_weights = |name: &String| ShardName::parse(name).stem == peft::STEM;
    if home.has(peft::CONFIG) && !home.listing.files.iter().any(is_its_weights) {
        let error = Error::missing_file(
            "there is no adapter beside it, and transformers loads one if PEFT is installed",
        );
        let error = error.in_file(home.location.join(peft::CONFIG));
        review.error(Topic::Adapter, error.with_help("if the adapter is merged, remove this file"));
    }
}

/// ckpt finds a state dict under a key such as `model`, and transformers does not.
pub fn review_nesting(subject: &Subject<'_>, review: &mut Review) {
    let (checkpoint, [file]) = (subject.checkpoint, subject.checkpoint.files()) else { return };
    let is_conventional = ShardName::parse(file.name()).is_conventional();
    if is_conventional
        && let Some(first) = subject.entries.first()
        && !file.root().entries().iter().any(|(_, value)| value.as_tensor().is_some())
    {
        let error = Error::invalid(format!(
            "transformers does not find {} and the others, which are under a key",
            first.name
        ));
        let help = format!(
            "`ckpt convert {} OUT/ --as hf` writes the weights alone",
            Editable(&checkpoint.location.to_string())
        );
        review.error(Topic::Names, error.in_file(&file.location).with_help(help));
    }
}
