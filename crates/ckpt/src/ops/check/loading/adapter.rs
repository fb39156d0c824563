//! An adapter, by itself and against the model that it is for.

use std::path::Path;

use super::folder::ModelFolder;
use super::{Loader, Subject};
use crate::arch::review::adapter::{AdapterReview, Lora};
use crate::arch::review::{Editable, Review, Topic};
use crate::arch::{Config, peft};
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result, Severity};
use crate::export::{ExportSource, MergeAdapters, Pass};
use crate::layout::{self, Scope, View};
use crate::model::{Entry, Value};
use crate::ops::check::finding::{FindingKind, Findings};
use crate::transform::quantized::Detection;

const PEFT: &str = "PEFT";

/// One that PEFT has saved.
pub fn review(
    subject: &Subject<'_>,
    review: &mut Review,
    findings: &mut Findings,
    engine: &Engine,
) -> Result<Option<Loader>> {
    let checkpoint = subject.checkpoint;
    let Some(home) = ModelFolder::home_of(checkpoint)? else {
        return Ok(None);
    };
    // The config of a whole model that lies beside it says nothing of its shapes.
    review.knows_shapes = true;
    let own = match subject.given {
        Some(_) => None,
        None => home.json(peft::CONFIG, Severity::Error, Topic::Settings, review).map(Config::new),
    };
    let file =
        subject.given.map_or_else(|| home.location.join(peft::CONFIG), |given| given.file.clone());
    let Some(config) = subject.given.map(|given| &given.config).or(own.as_ref()) else {
        if !home.has(peft::CONFIG) {
            let error =
                Error::missing_file(format!("it has no {}, which PEFT needs", peft::CONFIG));
            let help = format!(
                "`ckpt convert {} OUT/ --as adapter --lora-scale X` writes one, where X is alpha over the rank",
                home.target()
            );
            // A lone file may have been fetched without it.
            let severity =
                if checkpoint.location.is_folder() { Severity::Error } else { Severity::Warning };
            review.add(severity, Topic::Settings, error.with_help(help));
        }
        return Ok(Some((PEFT, None)));
    };
    if !checkpoint.problems().is_empty() {
        review.leave_open("the tensors, since some cannot be read".to_owned());
        return Ok(Some((PEFT, None)));
    }
    let file = file.to_string();
    let path = checkpoint.location.to_string();
    let adapter = AdapterReview {
        config,
        config_file: Editable(&file),
        adapter: Editable(&path),
        entries: subject.entries,
    };
    let lora = adapter.review(review);
    if subject.with_tokenizer {
        home.review_tokenizer(None, &[], review);
    }
    let is_hollow = findings.all.iter().any(|finding| finding.kind == FindingKind::Placeholder);
    let lora = if is_hollow { None } else { lora };
    match (subject.base, lora) {
        (Some(_), Some(_)) if subject.given.is_some() => {
            review.leave_open(
                "the fit to the base model, which needs the adapter's own config".to_owned(),
            );
        }
        (Some(base), Some(lora)) => against_base(subject, base, Some(&lora), review, engine)?,
        (Some(base), None) => drop(layout::open(base)?),
        (None, Some(lora)) => {
            lora.review_against_class(review);
            review.unchecked.push(super::NO_BASE.to_owned());
        }
        (None, None) => {}
    }
    Ok(Some((PEFT, config.text("peft_type").map(str::to_owned))))
}

/// A LoRA in any other form, such as kohya's.
pub fn review_any(
    subject: &Subject<'_>,
    review: &mut Review,
    engine: &Engine,
) -> Result<Option<Loader>> {
    subject.require_an_adapter()?;
    if let Some(base) = subject.base {
        against_base(subject, base, None, review, engine)?;
    }
    Ok(Some(("diffusers", None)))
}

/// Plans a merge and writes nothing. That finds the weight of each factor, and compares their shapes.
fn against_base(
    subject: &Subject<'_>,
    base: &Path,
    lora: Option<&Lora>,
    review: &mut Review,
    engine: &Engine,
) -> Result<()> {
    let base = layout::open(base)?;
    base.require_no_problems()?;
    let stored = base.tensors(View::Model)?.entries;
    let is_a_block = |entry: &Entry| entry.tensor.dtype().block_elements() > 1;
    let dequantize = Detection::of(&stored).has_codes() || stored.iter().any(is_a_block);
    let source = ExportSource {
        checkpoint: &base,
        scope: &Scope { dequantize, ..Scope::default() },
        config: None,
        with_side_files: true,
        is_for_an_adapter: false,
        translates: true,
    };
    let mut export = source.read()?;
    let config = export.models[0].config.clone();
    let entries: Vec<Entry> = export.items.iter().map(|item| item.entry.clone()).collect();
    export.notes.clear();

    let paths = [subject.checkpoint.location.path().to_owned()];
    match (MergeAdapters { paths: &paths, scales: &[], is_cast_later: true })
        .apply(&mut export, engine)
    {
        Ok(()) => review.checked.push("the fit to the base model"),
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            review.leave_open(format!(
                "the fit to the base model, since {}",
                error.message().with_flags()
            ));
        }
        Err(error) => {
            review.error(Topic::Adapter, error.with_help("the adapter is for another model"));
            return Ok(());
        }
    }
    for note in export.notes.iter().filter(|note| note.severity > Severity::Note) {
        review.warning(
            Topic::Adapter,
            Error::invalid(note.text()).with_help("the adapter may be for another model"),
        );
    }
    let (Some(before), Some(after)) = (&config, &export.models[0].config) else { return Ok(()) };
    if let Some(lora) = lora {
        lora.review_names_against(before, &entries, review);
    }
    let [old, new] =
        [before, after].map(|config| config.get_for_text("vocab_size").and_then(Value::as_u64));
    if let Some((old, new)) = old.zip(new).filter(|(old, new)| old != new) {
        let error = Error::invalid(format!(
            "it has {new} tokens and the base model {old}, which PEFT refuses until the base is resized"
        ));
        let help = format!(
            "`ckpt convert {} OUT/ --vocab-size {new}` resizes it",
            Editable(&base.location.to_string())
        );
        review.warning(Topic::Adapter, error.with_help(help));
    }
    Ok(())
}
