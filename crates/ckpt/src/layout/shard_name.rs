//! What the name of a weight file says: `model.fp16-00002-of-00003.safetensors`.
//!
//! Names only group files and choose among them. What a file is, its content decides.

use super::step_name::without_step;
use crate::format::Format;

/// The names that Hugging Face's libraries load, each with the one that its safetensors get.
const STEMS: &[(&str, &str)] = &[
    ("model", "model"),
    ("pytorch_model", "model"),
    ("diffusion_pytorch_model", "diffusion_pytorch_model"),
    ("adapter_model", "adapter_model"),
];

/// The files that they open, unless they are told of a variant. Each may be an index instead.
const LOOKED_FOR: &[&str] = &[
    "model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
];

/// What training loops save beside the weights.
const NOT_WEIGHTS: &[&str] =
    &["training_args", "optimizer", "scheduler", "rng_state", "random_states", "scaler"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShardName {
    pub stem: String,
    pub variant: Option<String>,
    /// The shard's number, from 1, and how many there are.
    pub position: Option<(u64, u64)>,
    /// The format that the extension suggests.
    pub format: Option<Format>,
    /// The text before and after the shard's number, and its width.
    template: (String, String, usize),
}

impl ShardName {
    pub fn parse(name: &str) -> Self {
        let (position, template, unnumbered) = match split_position(name) {
            Some((before, number, total, after)) => (
                number.parse().ok().zip(total.parse().ok()),
                (format!("{before}-"), format!("-of-{total}{after}"), number.len()),
                format!("{before}{after}"),
            ),
            None => (None, Default::default(), name.to_owned()),
        };
        let format_of = |part: &str| {
            Format::all().find(|format| {
                format.row().extensions.iter().any(|known| known.eq_ignore_ascii_case(part))
            })
        };
        let mut parts: Vec<&str> = unnumbered.split('.').collect();
        let extensions = parts.split_off(1);
        let format =
            extensions.iter().rev().find(|part| !matches!(**part, "json" | "tar")).and_then(
                |last| {
                    format_of(last).or_else(|| {
                        (extensions.contains(&"index") && extensions.contains(&"json"))
                            .then(|| extensions.iter().find_map(|part| format_of(part)))?
                    })
                },
            );
        parts.extend(extensions.into_iter().filter(|part| {
            format_of(part).is_none() && !matches!(*part, "index" | "json" | "tar")
        }));
        let has_variant = parts.len() > 1;
        let variant = parts
            .pop_if(|last| has_variant && last.starts_with(char::is_alphabetic))
            .map(str::to_owned);
        Self { stem: parts.join("."), variant, position, format, template }
    }

    /// Whether a library would find this file by its name, and so the config beside it too.
    pub fn is_conventional(&self) -> bool {
        STEMS.iter().any(|row| row.0 == self.stem)
    }

    /// Whether a loader would unpickle a file of this name.
    pub fn is_unpickled(&self) -> bool {
        self.format.is_some_and(|format| format.row().is_unpickled)
    }

    pub fn is_training_state(&self) -> bool {
        NOT_WEIGHTS.contains(&without_step(&self.stem))
    }

    /// Whether it is of a format that training saves, and not one that is only exported to.
    pub fn is_in_a_training_format(&self) -> bool {
        self.format.is_some_and(|format| !matches!(format, Format::Gguf | Format::Onnx))
    }

    pub fn export_stem(&self) -> &'static str {
        STEMS.iter().find(|row| row.0 == self.stem).map_or("model", |row| row.1)
    }

    /// The name of another shard of the same set.
    pub fn sibling(&self, number: u64) -> String {
        let (before, after, width) = &self.template;
        format!("{before}{number:0width$}{after}")
    }
}

/// Whether `name` is that of a file with weights or training state, and not of an index or a config.
pub fn is_data_file(name: &str) -> bool {
    ShardName::parse(name).format.is_some() && !name.ends_with(".json")
}

/// Whether Hugging Face's libraries look for weights, or for their index, under exactly this name.
pub fn is_looked_for(name: &str) -> bool {
    LOOKED_FOR.contains(&name.strip_suffix(".index.json").unwrap_or(name))
}

/// Cuts `model-00001-of-00003.bin` into `model`, `00001`, `00003` and `.bin`.
fn split_position(name: &str) -> Option<(&str, &str, &str, &str)> {
    let (left, right) = name.rsplit_once("-of-")?;
    let (before, number) = left.rsplit_once('-')?;
    let (total, after) = right.split_at(right.bytes().take_while(u8::is_ascii_digit).count());
    (number.parse::<u32>().is_ok() && total.parse::<u32>().is_ok())
        .then_some((before, number, total, after))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variant_is_found_wherever_libraries_put_it() {
        for name in [
            "model.fp16.safetensors",
            "model.fp16-00001-of-00002.safetensors",
            "model-00001-of-00002.fp16.safetensors",
            "model.safetensors.index.fp16.json",
            "model.safetensors.fp16.index.json",
        ] {
            let parsed = ShardName::parse(name);
            assert_eq!(
                (&*parsed.stem, parsed.variant.as_deref()),
                ("model", Some("fp16")),
                "{name}"
            );
            assert_eq!(parsed.format, Some(Format::Safetensors), "{name}");
        }
    }

    #[test]
    fn a_version_number_is_no_variant() {
        let parsed = ShardName::parse("llama-3.1-8b-00002-of-00030.gguf");
        assert_eq!(
            (&*parsed.stem, &parsed.variant, parsed.position),
            ("llama-3.1-8b", &None, Some((2, 30)))
        );
        assert_eq!(parsed.sibling(11), "llama-3.1-8b-00011-of-00030.gguf");
    }

    #[test]
    fn an_unfinished_download_is_no_weight_file() {
        assert_eq!(ShardName::parse("model.safetensors.part").format, None);
    }
}
