//! A folder for transformers' `from_pretrained`, or a pipeline of such.

use super::folder::ModelFolder;
use super::{Loader, Subject, weight_files};
use crate::arch::file_names::{CONFIG, GENERATION, STAGES};
use crate::arch::review::settings::ConfigReview;
use crate::arch::review::weights::WeightsReview;
use crate::arch::review::{Editable, Review, Topic};
use crate::arch::transformers::Class;
use crate::arch::{Config, names};
use crate::error::{Error, Result, Severity};
use crate::layout::{Component, Foreign};
use crate::model::{Entry, Value, key};
use crate::ops::check::finding::Findings;
use crate::transform::quantized::{self, Detection};

const TRANSFORMERS: &str = "transformers";
const QUANTIZATION: &str = "quantization_config";

/// One model, and where its parts are.
struct ModelReview<'a> {
    config: &'a Config,
    config_file: String,
    path: String,
    home: Option<&'a ModelFolder>,
    stored: &'a [Entry],
    plain: &'a [Entry],
}

pub fn review(
    subject: &Subject<'_>,
    review: &mut Review,
    findings: &mut Findings,
) -> Result<Option<Loader>> {
    let checkpoint = subject.checkpoint;
    if checkpoint.layout_row().has_several_models && subject.given.is_none() {
        for component in &checkpoint.components()[1..] {
            review_component(subject, component, review)?;
        }
        return Ok(Some(("diffusers", None)));
    }
    let home = ModelFolder::home_of(checkpoint)?;
    let own = match &home {
        Some(home) if subject.given.is_none() => own_config(home, review, findings),
        _ => None,
    };
    let Some(config) = subject.given.map(|given| &given.config).or(own.as_ref()) else {
        let is_at_fault = !review.objections.is_empty() || checkpoint.config().is_err();
        return Ok(is_at_fault.then_some((TRANSFORMERS, None)));
    };
    if config.model_type().is_none() {
        return without_model_type(subject, config, home.as_ref(), review);
    }
    if let Some(home) = &home
        && checkpoint.location.is_folder()
    {
        weight_files::review_names(checkpoint, config, home, review);
        weight_files::review_leftover_adapter(home, review);
    }
    weight_files::review_nesting(subject, review);
    review_with(subject, config, subject.plain, home.as_ref(), review)
}

/// A save in a trainer's layout, as `convert` would export it with the config that was given.
pub fn review_save(
    subject: &Subject<'_>,
    review: &mut Review,
    findings: &mut Findings,
) -> Result<Option<Loader>> {
    let Some(given) = subject.given else { return Ok(None) };
    if given.config.model_type().is_none() {
        return without_model_type(subject, &given.config, None, review);
    }
    let foreign = Foreign {
        checkpoint: subject.checkpoint,
        entries: subject.plain,
        config: Some(&given.config),
        only_tensors: true,
    };
    let translated = foreign.translate().unwrap_or_else(|error| {
        findings.add(Severity::Error, super::kind_of(Topic::Shape), error);
        None
    });
    review
        .unchecked
        .push("its files, which transformers reads only once they are exported".to_owned());
    let entries = translated.as_ref().map_or(subject.plain, |translated| &translated.entries);
    review_with(subject, &given.config, entries, None, review)
}

fn review_with(
    subject: &Subject<'_>,
    config: &Config,
    plain: &[Entry],
    home: Option<&ModelFolder>,
    review: &mut Review,
) -> Result<Option<Loader>> {
    let own_file = || Some(home?.location.join(CONFIG));
    let config_file = subject.given.map(|given| given.file.clone()).or_else(own_file);
    let config_file = config_file.map(|file| file.to_string()).unwrap_or_default();
    let path = subject.checkpoint.location.to_string();
    let model = ModelReview { config, config_file, path, home, stored: subject.entries, plain };
    let class = model.review(subject, review);
    let given =
        subject.given.and_then(|given| given.folder.as_ref()).map(ModelFolder::at).transpose()?;
    let folder = given.as_ref().filter(|folder| folder.has_vocabulary()).or(home);
    if subject.with_tokenizer
        && let Some(folder) = folder
    {
        folder.review_tokenizer(Some((config, Editable(&model.config_file))), plain, review);
    }
    Ok(Some((TRANSFORMERS, class)))
}

fn own_config(home: &ModelFolder, review: &mut Review, findings: &Findings) -> Option<Config> {
    if !home.has(CONFIG) && home.has(GENERATION) {
        let error = Error::missing_file(format!("it has no {CONFIG}")).in_file(&home.location);
        let help = format!(
            "`ckpt convert {} OUT/ --config BASE/` takes that of the model that it came from",
            home.target()
        );
        review.error(Topic::Settings, error.with_help(help));
    }
    let config = home.json(CONFIG, Severity::Error, Topic::Settings, review).map(Config::new);
    review.objections.retain(|(.., error)| !findings.knows(error));
    config
}

/// Other libraries keep a `config.json` too.
fn without_model_type(
    subject: &Subject<'_>,
    config: &Config,
    home: Option<&ModelFolder>,
    review: &mut Review,
) -> Result<Option<Loader>> {
    let class = config.class().and_then(Class::named);
    let file =
        subject.given.map(|given| given.file.clone()).or(home.map(|it| it.location.join(CONFIG)));
    let error = Error::invalid("it has no model_type, which transformers goes by");
    match (class, file) {
        (Some(class), Some(file)) => {
            let command =
                Editable(&file.to_string()).set_in(config, "model_type", &class.model_type);
            review.error(
                Topic::Settings,
                error.in_file(file).with_help(format!("{command} mends it")),
            );
            Ok(Some((TRANSFORMERS, Some(class.name))))
        }
        (None, Some(file)) if subject.given.is_some() => Err(error.in_file(file)),
        _ => Ok(None),
    }
}

fn review_component(
    subject: &Subject<'_>,
    component: &Component,
    review: &mut Review,
) -> Result<()> {
    let Some(home) = component.home.as_ref().map(ModelFolder::at).transpose()? else {
        return Ok(());
    };
    let inside = |entries: &[Entry]| {
        let own = |entry: &Entry| {
            key::under(&entry.name, &component.prefix).map(|name| entry.renamed(name))
        };
        Vec::from_iter(entries.iter().filter_map(own))
    };
    let stored = &inside(subject.entries);
    let plain = &inside(subject.plain);
    let config = home.json(CONFIG, Severity::Error, Topic::Settings, review).map(Config::new);
    match config.as_ref().filter(|config| config.model_type().is_some()) {
        _ if stored.is_empty() && !subject.with_tokenizer => {}
        _ if stored.is_empty() => home.review_tokenizer(None, &[], review),
        Some(config) => {
            let config_file = home.location.join(CONFIG).to_string();
            ModelReview {
                config,
                config_file,
                path: home.path.clone(),
                home: Some(&home),
                stored,
                plain,
            }
            .review(subject, review);
        }
        None => review.leave_open(format!(
            "the weights of {}, since ckpt does not know diffusers' classes",
            component.prefix
        )),
    }
    Ok(())
}

impl ModelReview<'_> {
    /// Returns the class that it was held against.
    fn review(&self, subject: &Subject<'_>, review: &mut Review) -> Option<String> {
        let config = self.config;
        let config_file = Editable(&self.config_file);
        let weights = WeightsReview {
            config,
            config_file,
            model: Editable(&self.path),
            entries: self.plain,
            is_quantized: self.review_quantization(review),
            is_for_embeddings: self.home.is_some_and(|home| home.has(STAGES)),
        };
        let code = config.get("auto_map").into_iter().flat_map(|map| map.entries());
        let has_own_code =
            code.into_iter().any(|(class, _)| class.as_key().starts_with("AutoModel"));
        if has_own_code {
            review.leave_open(
                "the weights and the config, since the model has code of its own".to_owned(),
            );
            weights.review_by_names(review);
        } else if !(ConfigReview { config, file: config_file, entries: self.plain }).review(review)
        {
            review.knows_shapes = true;
            review.leave_open("the weights, until the config is mended".to_owned());
        } else if !subject.checkpoint.problems().is_empty()
            || self.plain.is_empty() && !self.stored.is_empty()
        {
            review.leave_open("the weights, since some cannot be read".to_owned());
        } else if names::are_of_an_adapter(self.plain)
            && !self.plain.iter().any(|it| names::is_token_embedding(&it.name))
        {
            let help = format!(
                "`ckpt convert {} OUT/ --as adapter` writes it as PEFT loads it",
                weights.model
            );
            review.error(
                Topic::Names,
                Error::invalid("it has an adapter, and not the model of its config")
                    .with_help(help),
            );
        } else {
            return weights.review(review);
        }
        config.class().map(str::to_owned)
    }

    /// Returns whether the weights or the config say that it is quantized.
    fn review_quantization(&self, review: &mut Review) -> bool {
        let is_stated = |section: &String| {
            quantized::CONFIG_KEYS
                .iter()
                .any(|name| self.config.get(&key::join(section, name)).is_some())
        };
        let is_stated = self.config.sections(|_| true).iter().any(is_stated)
            || self
                .home
                .is_some_and(|home| quantized::CONFIG_FILES.iter().any(|name| home.has(name)));
        let has_codes = Detection::of(self.stored).has_codes();
        if has_codes && !is_stated {
            let error = Error::invalid(
                "it has no quantization_config, so transformers would not decode the quantized weights",
            );
            let help = format!(
                "`ckpt convert {} OUT/ --dequantize` writes plain ones",
                Editable(&self.path)
            );
            review.warning(Topic::Quantization, error.in_file(&self.config_file).with_help(help));
        }
        // bitsandbytes' older configs have only a flag.
        let names_a_method = |settings: &Value| {
            settings.child("quant_method").is_some()
                || ["load_in_4bit", "load_in_8bit"].iter().any(|it| settings.flag(it) == Some(true))
        };
        if self.config.get(QUANTIZATION).is_some_and(|settings| !names_a_method(settings)) {
            let error = Error::invalid("it has no quant_method, which transformers goes by");
            let file = Editable(&self.config_file);
            let help = format!("if the weights are plain, {} drops it", file.delete(QUANTIZATION));
            let error = error.in_file(&self.config_file).at_key(QUANTIZATION).with_help(help);
            review.warning(Topic::Quantization, error);
        }
        has_codes || is_stated
    }
}
