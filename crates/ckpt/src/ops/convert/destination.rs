//! Where the output goes, and whether it may.

use std::path::{Path, PathBuf};

use foldhash::HashSet;

use super::ConvertOptions;
use super::plan::Output;
use crate::error::{Error, Result};
use crate::format::Format;
use crate::layout::{Checkpoint, ShardName};
use crate::source::Location;
use crate::source::output::{self, WritePolicy};

pub struct Destination {
    pub folder: PathBuf,
    /// The one file to write, or `None` for a whole folder.
    pub file: Option<String>,
}

impl Destination {
    pub fn parse(path: &Path, options: &ConvertOptions) -> Result<Self> {
        let location = Location::local(path);
        let is_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/") || location.is_folder();
        // What follows the dot in `llama-3.1` or `v2.0-chat` is no extension.
        let extension = path
            .extension()
            .and_then(|text| text.to_str())
            .filter(|text| text.chars().all(|c| c.is_ascii_alphabetic()));
        let fail = |error: Error, help: &str| Err(error.in_file(path.display()).with_help(help));
        match extension.filter(|_| !is_folder) {
            None if location.is_file() => fail(
                Error::invalid("it is a file, and not named .safetensors"),
                "name a .safetensors file, or a folder",
            ),
            None => Ok(Self { folder: path.to_owned(), file: None }),
            Some(extension) if !extension.eq_ignore_ascii_case("safetensors") => fail(
                Error::unsupported(format!("this version cannot write .{extension} files")),
                "name a .safetensors file, or end the name with / for a folder",
            ),
            Some(_) if options.max_shard_size.is_some() => fail(
                Error::invalid("one file cannot hold shards"),
                "name a folder, or leave out --max-shard-size",
            ),
            Some(_) => output::split(path).map(|(folder, name)| Self {
                folder: folder.to_owned(),
                file: Some(name.to_owned()),
            }),
        }
    }

    pub fn path_of(&self, name: &str) -> PathBuf {
        if self.folder == Path::new(".") { name.into() } else { self.folder.join(name) }
    }

    /// Fails if the outputs may not be written, and otherwise names the files that they supersede.
    pub fn check(
        &self,
        checkpoint: &Checkpoint,
        outputs: &[Output],
        policy: WritePolicy,
    ) -> Result<Vec<String>> {
        let obsolete =
            if self.file.is_some() { Vec::new() } else { self.earlier_weights(outputs)? };
        for path in outputs
            .iter()
            .map(|output| &output.name)
            .chain(&obsolete)
            .map(|name| self.path_of(name))
        {
            checkpoint.require_not_input(&path)?;
            output::require_vacant(&path, policy)?;
        }
        Ok(obsolete)
    }

    /// Files of an earlier export that these would not overwrite. Left there, an old
    /// `model.safetensors` would be loaded in place of new shards.
    fn earlier_weights(&self, outputs: &[Output]) -> Result<Vec<String>> {
        let set_of = |path: &str| {
            let (subfolder, name) = path.rsplit_once('/').unwrap_or(("", path));
            let name = ShardName::parse(name);
            (name.format == Some(Format::Safetensors) && name.variant.is_none())
                .then(|| (subfolder.to_owned(), name.stem))
        };
        let sets: HashSet<(String, String)> =
            outputs.iter().filter_map(|output| set_of(&output.name)).collect();
        let mut obsolete = Vec::new();
        for subfolder in sets.iter().map(|(subfolder, _)| subfolder).collect::<HashSet<_>>() {
            let folder = Location::local(&self.folder.join(subfolder));
            let names = if folder.is_folder() { folder.list()?.files } else { Vec::new() };
            let paths =
                names.iter().map(|name| Path::new(subfolder).join(name).display().to_string());
            obsolete
                .extend(paths.filter(|path| set_of(path).is_some_and(|set| sets.contains(&set))));
        }
        obsolete.retain(|path| outputs.iter().all(|output| output.name != *path));
        Ok(obsolete)
    }
}
