//! A model's layers: which tensors they are, and what a config says of each.

mod defaults;
mod rearrange;
mod selection;
mod sheet;
mod stack;

pub use self::selection::select;
pub(super) use self::sheet::Sheet;
pub use self::stack::Stack;
use super::sizes::config_keys;
use super::{Config, Place};
use crate::error::{Error, Result};
use crate::model::{Value, key};

/// Makes `config` that of a model whose layer `i` is layer `picks[i].1` of the model with the
/// config `picks[i].0`. Fails if no config could say that.
pub fn follow(config: &mut Config, picks: &[(&Config, u64)]) -> Result<()> {
    let sheet_of = |config: &Config| {
        Sheet::of_config(config)?
            .ok_or_else(|| Error::invalid("the config does not state the number of layers"))
    };
    let own = sheet_of(config)?;
    let sheets = picks.iter().map(|(source, _)| sheet_of(source)).collect::<Result<Vec<_>>>()?;
    let layers = sheets.iter().zip(picks).map(|(sheet, (_, layer))| (sheet, *layer));
    for (name, value) in own.rearranged(&Vec::from_iter(layers))? {
        config.set_for_text(&name, value);
    }

    let stated = config_keys("layers");
    let stated = stated.iter().filter(|name| own.whole(name) == Some(own.count));
    let stated = Vec::from_iter(stated.copied());
    for name in if stated.is_empty() { &["num_hidden_layers"][..] } else { &stated } {
        config.set_for_text(name, Value::Int(picks.len() as i64));
    }
    renumber_quantized_modules(config, picks);
    Ok(())
}

/// Whether the config has a setting that makes some layers unlike others, which [`follow`] carries.
pub fn are_told_apart(config: &Config) -> bool {
    Sheet::of_config(config).ok().flatten().is_some_and(|sheet| sheet.tells_layers_apart())
}

/// A quantization's settings list modules by name, such as those that it leaves alone.
fn renumber_quantized_modules(config: &mut Config, picks: &[(&Config, u64)]) {
    fn layer_of(item: &Value) -> Option<(&str, u64, &str)> {
        Place::split(item.as_str()?).filter(|(stack, ..)| !stack::is_of_another_model(stack))
    }

    let sections = config.sections(|_| true);
    for section in sections.iter().filter(|path| path.contains("quantization_config")) {
        for (name, value) in config.get(section).map(Value::entries).unwrap_or_default().to_vec() {
            let items = value.as_list().unwrap_or_default();
            if items.iter().all(|item| layer_of(item).is_none()) {
                continue;
            }
            let path = key::join(section, &name.as_key());
            let mut new = Vec::from_iter(items.iter().filter(|it| layer_of(it).is_none()).cloned());
            for (at, (source, picked)) in picks.iter().enumerate() {
                let theirs = source.get(&path).and_then(Value::as_list).unwrap_or_default();
                let theirs = theirs.iter().filter_map(layer_of);
                for (stack, _, rest) in theirs.filter(|(_, layer, _)| layer == picked) {
                    new.push(Value::text(&key::join(&format!("{stack}.{at}"), rest)));
                }
            }
            config.set(&path, Value::List(new.into()));
        }
    }
}
