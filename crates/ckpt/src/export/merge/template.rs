//! A recipe's `chat_template`.

use indexmap::IndexMap;

use crate::arch::{chat_template, tokenizer};
use crate::error::{Error, Result};
use crate::export::Export;
use crate::export::side_files::SideFiles;

/// `choice` is a template, or `auto` for the one that most of the models have.
pub fn set(choice: &str, exports: &[Export], files: &mut SideFiles) -> Result<()> {
    let template = match choice {
        "auto" => most_common(exports)?,
        text if text.contains('{') => {
            if let Some(fault) = chat_template::fault(text).filter(|fault| fault.is_certain) {
                let error = Error::invalid(format!("it does not parse: {}", fault.reason));
                return Err(error.at_key("chat_template"));
            }
            Some(text.to_owned())
        }
        name => {
            let error = Error::unsupported(format!("ckpt has no template named {name}"));
            return Err(error
                .at_key("chat_template")
                .with_help("give auto, or the template's text"));
        }
    };
    if let Some(template) = template {
        files.remove_where(tokenizer::is_template);
        files.set_text(tokenizer::TEMPLATE, template);
    }
    Ok(())
}

fn most_common(exports: &[Export]) -> Result<Option<String>> {
    let mut counts = IndexMap::<String, usize>::new();
    for export in exports {
        if let Some(template) = export.models[0].side_files.template()? {
            *counts.entry(template).or_default() += 1;
        }
    }
    Ok(counts.into_iter().rev().max_by_key(|(_, count)| *count).map(|(template, _)| template))
}
