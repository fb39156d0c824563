//! Whether the tensors are the model that the config describes.

use crate::arch::file_names::CONFIG;
use crate::arch::names::{PEFT_WRAPPER, Wrappers};
use crate::arch::{Anatomy, Architecture, Config, Fit, loose, names, sizes};
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::export::{Export, Item, Pass};
use crate::model::Entry;
use crate::text::some_of;
use crate::wording::{Setting, Text, text};

fn other_config() -> Text {
    text!("give the config that fits with {}", Setting::Config)
}

fn remedy(contradiction: &Error) -> Text {
    contradiction.help_text().cloned().unwrap_or_else(other_config)
}

pub struct Agree {
    /// Whether a contradiction is refused. Otherwise it gets a warning.
    pub is_strict: bool,
    /// Whether the user has left tensors out.
    pub is_filtered: bool,
}

impl Pass for Agree {
    fn apply(&self, export: &mut Export, _: &Engine) -> Result<()> {
        for at in 0..export.models.len() {
            let model = &export.models[at];
            let Some(config) = model.config.as_ref().filter(|config| config.model_type().is_some())
            else {
                continue;
            };
            let items = export.items_of(at);
            if items.is_empty() || model.is_an_adapter() {
                continue;
            }
            let Verdict { contradictions, doubts } = self.examine(config, &items);
            // Code of the model's own may make another model of the same settings.
            let is_binding = self.is_strict && config.get("auto_map").is_none();
            if is_binding && let Some(first) = contradictions.first() {
                let all = Vec::from_iter(contradictions.iter().map(Error::to_string)).join("; ");
                let error = Error::invalid(format!("the tensors contradict the config: {all}"));
                return Err(error.with_help(remedy(first)));
            }
            let name = model.subfolder() + CONFIG;
            let warning = |error: Error| {
                Note::warning(text!("the tensors contradict {name}: {error}; {}", remedy(&error)))
            };
            let warnings: Vec<Note> = contradictions.into_iter().map(warning).collect();
            export.notes.extend(warnings.into_iter().chain(doubts));
        }
        Ok(())
    }
}

#[derive(Default)]
struct Verdict {
    /// Each with the remedy.
    contradictions: Vec<Error>,
    doubts: Vec<Note>,
}

impl Agree {
    fn examine(&self, config: &Config, items: &[Item]) -> Verdict {
        let mut verdict = Verdict::default();
        let entries = Item::entries(items);
        let wrappers = Wrappers::of(entries.iter().map(|entry| &*entry.name));
        if let Some(error) = wrappers.refusal() {
            verdict.contradictions.push(
                match wrappers.list()[0].ends_with(PEFT_WRAPPER)
                    && names::are_of_an_adapter(&entries)
                {
                    true => error.with_help(text!(
                        "{} takes the adapter out, and {} then folds it into its base",
                        Setting::As.to("adapter"),
                        Setting::MergeLora
                    )),
                    false => error.with_help(text!("{} takes it off", Setting::As.to("hf"))),
                },
            );
            return verdict;
        }
        if let quoted @ [_, ..] = &sizes::quoted(config.root())[..] {
            let error = Error::invalid(format!(
                "it has a string where a number must be, in {}",
                some_of(quoted, 3)
            ));
            verdict.contradictions.push(error);
        }
        let anatomy = Anatomy::for_entries(config, &entries);
        match Fit::of(&anatomy, &entries) {
            Ok(fit) => self.judge(&fit, &anatomy, &entries, &mut verdict),
            Err(error) => verdict
                .doubts
                .push(Note::new(format!("the tensors were not held against the config: {error}"))),
        }
        verdict
    }

    fn judge(&self, fit: &Fit, anatomy: &Anatomy, entries: &[Entry], verdict: &mut Verdict) {
        let class = anatomy.class_name().unwrap_or("the model");
        let name = |at: &usize| &entries[*at].name;
        if let Some(error) = fit.no_place(anatomy, entries) {
            verdict.contradictions.push(error.with_help(
                match fit.extra.len() * 2 > entries.len() {
                    true => {
                        text!(
                            "mend the names with {} or {}, or {}",
                            Setting::StripPrefix,
                            Setting::Rename,
                            other_config()
                        )
                    }
                    false => {
                        text!("leave them out with {}, or {}", Setting::Exclude, other_config())
                    }
                },
            ));
        }
        if let Some(error) = fit.random_values(anatomy) {
            verdict.contradictions.push(match self.is_filtered {
                true => error.with_help(text!(
                    "keep them with {} and {}, or {}",
                    Setting::Include,
                    Setting::Exclude,
                    other_config()
                )),
                false => error,
            });
        }
        if let Some(first) = fit.misshapen.first() {
            let others = match fit.misshapen.len() - 1 {
                0 => String::new(),
                more => format!(" (and {more} more are misshapen)"),
            };
            verdict
                .contradictions
                .push(Error::invalid(format!("{}{others}", first.reason)).at_key(name(&first.at)));
        }
        if fit.is_thorough {
            return;
        }
        let sizes = Architecture::of(None, Some(anatomy.config.root()), entries);
        if let (Some(first), []) =
            (loose::misfits(entries, &sizes, None).first(), &fit.misshapen[..])
        {
            let message = text!(
                "{}: {}; unless that is by design, {}",
                name(&first.at),
                &first.reason,
                other_config()
            );
            verdict.doubts.push(Note::warning(message));
        } else if self.is_strict {
            verdict.doubts.push(Note::new(format!(
                "ckpt does not know every tensor of {class}, so only the main ones were held against the config"
            )));
        }
    }
}
