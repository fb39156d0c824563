//! What `adapter_config.json` says.

use fancy_regex::Regex;
use indexmap::IndexSet;

use crate::arch::transformers::Class;
use crate::arch::{Config, Place};
use crate::error::{Error, Result};
use crate::model::{Value, key};

pub const CONFIG: &str = "adapter_config.json";

/// The settings that are followed here, or that have no bearing on the merged weights.
#[rustfmt::skip]
const KNOWN: &[&str] = &[
    "peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "fan_in_fan_out",
    "modules_to_save", "bias", "lora_bias", "init_lora_weights", "ensure_weight_tying", "trainable_token_indices",
    "target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout",
    "auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode", "peft_version",
    "megatron_core", "qalora_group_size", "eva_config", "runtime_config", "merge_weights",
];
/// The other initialisations change the base weights too, which the adapter then presumes.
const PLAIN_STARTS: &[&str] = &["gaussian", "eva", "orthogonal"];
/// PEFT's tasks. It trains the head of the first three whole.
pub const TASKS: [&str; 6] = [
    "SEQ_CLS",
    "TOKEN_CLS",
    "QUESTION_ANS",
    Class::CAUSAL,
    Class::SEQUENCE_TO_SEQUENCE,
    Class::BARE,
];
const EVERY_LINEAR_LAYER: &str = "all-linear";

pub struct PeftSettings {
    config: Config,
    targets: Option<Selector>,
    excluded: Option<Selector>,
    /// Each finds a layer's number in a name.
    layer_patterns: Vec<Regex>,
    copied: Vec<String>,
    parameters: Vec<String>,
    ranks: Vec<(Selector, Value)>,
    alphas: Vec<(Selector, Value)>,
}

/// Picks modules by their names.
enum Selector {
    Ends(Vec<String>),
    /// A regular expression for an end, whose only special character is the dot.
    DottedEnd(String),
    Whole(Regex),
}

impl PeftSettings {
    /// Fails for anything but a LoRA whose every setting is understood.
    pub fn of(root: Value) -> Result<Self> {
        let config = Config::new(root);
        require_known(&config)?;
        let selector = |name| match config.get(name) {
            Some(Value::Str(text)) if text.eq_ignore_ascii_case(EVERY_LINEAR_LAYER) => Ok(None),
            Some(Value::Str(pattern)) => Selector::whole(pattern).map(Some),
            listed => Ok(listed.map(|list| Selector::Ends(strings(list)))),
        };
        let patterns = |name| {
            let entries = config.get(name).map(Value::entries).unwrap_or_default().iter();
            entries
                .map(|(end, value)| Ok((Selector::end(&end.as_key())?, value.clone())))
                .collect::<Result<_>>()
        };
        let listed = |name| config.get(name).map(strings).unwrap_or_default();
        let number_after =
            |stack: &String| compiled(&format!(r"^(?:.*?\.)?{stack}\.(?P<layer>\d+)\."));
        Ok(Self {
            layer_patterns: listed("layers_pattern")
                .iter()
                .map(number_after)
                .collect::<Result<_>>()?,
            copied: listed("modules_to_save"),
            parameters: listed("target_parameters"),
            targets: selector("target_modules")?,
            excluded: selector("exclude_modules")?,
            ranks: patterns("rank_pattern")?,
            alphas: patterns("alpha_pattern")?,
            config,
        })
    }

    fn is_on(&self, name: &str) -> bool {
        self.config.flag(name).or_else(|| Some(self.config.get(name)?.number()? != 0.0))
            == Some(true)
    }

    pub fn uses_dora(&self) -> bool {
        self.is_on("use_dora")
    }

    pub fn keeps_ties(&self) -> bool {
        self.is_on("ensure_weight_tying")
    }

    /// PEFT sets this anew for each layer that it wraps, so it is true only of the last.
    pub fn fan_in_fan_out(&self) -> bool {
        self.is_on("fan_in_fan_out")
    }

    pub fn task(&self) -> Option<&str> {
        self.config.text("task_type")
    }

    pub fn classifies(&self) -> bool {
        self.task().is_some_and(|task| TASKS[..3].contains(&task))
    }

    /// The class that was adapted. PEFT records it only where there is no task.
    pub fn class(&self) -> Option<&str> {
        self.config.text("auto_mapping.base_model_class")
    }

    /// The class that was adapted, or else the one that PEFT's task makes of the `base` model.
    pub fn adapted_class(&self, base: &Config) -> Option<Class> {
        match self.class() {
            Some(name) => Class::named(name),
            None => Class::named(&Class::for_task(base.model_type()?, self.task()?)?),
        }
    }

    /// Which biases were trained: `none`, `all` or `lora_only`.
    pub fn bias(&self) -> &str {
        self.config.text("bias").unwrap_or("none")
    }

    /// Whether the PEFT that wrote it takes fused experts as [expert, outputs, inputs], if its version
    /// is stated. Before 0.19 it took them the other way round.
    pub fn knows_experts_axes(&self) -> Option<bool> {
        let mut numbers = self.config.text("peft_version")?.split('.').map(str::parse::<u64>);
        Some((numbers.next()?.ok()?, numbers.next()?.ok()?) >= (0, 19))
    }

    pub fn rank(&self, module: &str) -> Result<f64> {
        self.number(&self.ranks, "r", module)
    }

    /// The `lora_alpha` of the modules that have none of their own.
    pub fn alpha(&self) -> Result<f64> {
        self.number(&[], "lora_alpha", "")
    }

    /// What the product of the factors of `module` is multiplied by.
    pub fn scale(&self, module: &str) -> Result<f64> {
        let rank = self.rank(module)?;
        let divisor = if self.is_on("use_rslora") { rank.sqrt() } else { rank };
        Ok(self.number(&self.alphas, "lora_alpha", module)? / divisor)
    }

    fn number(&self, patterns: &[(Selector, Value)], default: &str, module: &str) -> Result<f64> {
        let own =
            patterns.iter().find(|(selector, _)| selector.picks(module)).map(|(_, value)| value);
        own.or_else(|| self.config.get(default))
            .and_then(Value::number)
            .filter(|it| (*it as f32).is_finite())
            .ok_or_else(|| {
                Error::invalid(format!("the config has no number for {default}"))
                    .with_help("mend adapter_config.json")
            })
    }

    /// Whether PEFT gives `module` factors, as its `check_target_module_exists` decides, or `None`
    /// if the config does not name the targets.
    pub fn targets(&self, module: &str) -> Option<bool> {
        if self.excluded.as_ref().is_some_and(|excluded| excluded.picks(module)) {
            return Some(false);
        }
        Some(match self.targets.as_ref()? {
            Selector::Ends(ends) if ends.iter().any(|end| end == module) => true,
            ends @ Selector::Ends(_) => ends.picks(module) && self.is_in_a_chosen_layer(module),
            pattern => pattern.picks(module),
        })
    }

    /// Attention that torch implements is wrapped as a whole, with its output layer `module`.
    pub fn wraps_around(&self, module: &str) -> bool {
        module.strip_suffix(".out_proj").is_some_and(|around| self.targets(around) == Some(true))
    }

    fn is_in_a_chosen_layer(&self, module: &str) -> bool {
        let chosen = match self.config.get("layers_to_transform") {
            Some(Value::Int(only)) => vec![*only as u64],
            listed => listed.and_then(Value::as_sizes).unwrap_or_default(),
        };
        let number =
            |pattern: &Regex| pattern.captures(module).ok()??.name("layer")?.as_str().parse().ok();
        let layer = match self.layer_patterns.is_empty() {
            true => Place::split(module).map(|(_, layer, _)| layer),
            false => self.layer_patterns.iter().find_map(number),
        };
        chosen.is_empty() || layer.is_some_and(|layer| chosen.contains(&layer))
    }

    pub fn has_target_parameters(&self) -> bool {
        !self.parameters.is_empty()
    }

    /// What the targeted parameters are called within their modules.
    pub fn parameter_names(&self) -> IndexSet<String> {
        self.parameters.iter().filter_map(|end| end.rsplit('.').next()).map(str::to_owned).collect()
    }

    pub fn targets_parameter(&self, name: &str) -> bool {
        self.parameters.iter().any(|end| key::ends_with(name, end))
    }

    /// Whether the tensor `name` is in a module of which PEFT trained a whole copy.
    pub fn copies(&self, name: &str) -> bool {
        self.copied_around(name).next().is_some()
    }

    /// Those of `modules_to_save` that the tensor `name` is in.
    pub fn copied_around(&self, name: &str) -> impl Iterator<Item = &String> {
        self.copied.iter().filter(move |end| {
            name.match_indices('.').any(|(at, _)| name[..at].ends_with(end.as_str()))
        })
    }

    pub fn trains_rows(&self) -> bool {
        self.config.get("trainable_token_indices").is_some_and(|it| it.children().next().is_some())
    }

    /// The rows of the embedding `module` that were trained.
    pub fn trained_rows(&self, module: &str) -> Option<Vec<u64>> {
        let indices = self.config.get("trainable_token_indices")?;
        let own = indices.entries().iter().find(|(end, _)| module.ends_with(&*end.as_key()));
        own.map_or(indices, |(_, own)| own).as_sizes()
    }
}

impl Selector {
    fn whole(pattern: &str) -> Result<Self> {
        compiled(&format!("^(?:{pattern})$")).map(Self::Whole)
    }

    fn end(pattern: &str) -> Result<Self> {
        // Most are plain names, and there can be one for every module.
        match pattern.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '.')) {
            true => Ok(Self::DottedEnd(pattern.to_owned())),
            false => Self::whole(&format!(r"(.*\.)?({pattern})")),
        }
    }

    fn picks(&self, module: &str) -> bool {
        match self {
            Self::Ends(ends) => ends.iter().any(|end| key::ends_with(module, end)),
            Self::DottedEnd(end) => module.len().checked_sub(end.len()).is_some_and(|start| {
                let (before, own) = module.as_bytes().split_at(start);
                own.iter().zip(end.as_bytes()).all(|(own, wanted)| own == wanted || *wanted == b'.')
                    && before.last().is_none_or(|last| *last == b'.')
            }),
            Self::Whole(pattern) => pattern.is_match(module).unwrap_or(false),
        }
    }
}

fn compiled(pattern: &str) -> Result<Regex> {
    Regex::new(pattern).map_err(|error| {
        Error::unsupported(format!("the config's pattern {pattern:?} cannot be read: {error}"))
    })
}

/// A list of strings, or one by itself.
fn strings(value: &Value) -> Vec<String> {
    value.one_or_more().iter().filter_map(Value::as_str).map(str::to_owned).collect()
}

fn require_known(config: &Config) -> Result<()> {
    let refuse = |kind: String| {
        Err(Error::unsupported(format!("an adapter with {kind} cannot be merged"))
            .with_help("merge it with PEFT's merge_and_unload"))
    };
    if let Some(kind) = config.text("peft_type").filter(|kind| !kind.eq_ignore_ascii_case("lora")) {
        return refuse(format!("the peft_type {kind}"));
    }
    let start = config.text("init_lora_weights");
    if let Some(start) = start.filter(|start| !PLAIN_STARTS.contains(&&*start.to_lowercase())) {
        return refuse(format!("the init_lora_weights {start}, which changes the base weights,"));
    }
    let is_set = |value: &Value| {
        !matches!(value, Value::None | Value::Bool(false))
            && (!value.is_container() || value.children().next().is_some())
    };
    let mut stated = config.root().entries().iter().filter(|(_, value)| is_set(value));
    match stated.find(|(key, _)| !KNOWN.contains(&&*key.as_key())) {
        Some((key, _)) => refuse(key.as_key().into_owned()),
        None => Ok(()),
    }
}
