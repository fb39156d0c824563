//! TensorFlow's folders: a SavedModel, or the saves of a run, of which `checkpoint` names the latest.

use super::assembly::Assembly;
use super::newest::{no_such_save, passed_over};
use super::{Distribution, Layout, LayoutRow, OpenOptions, ShardName};
use crate::error::{Error, ErrorKind, Note, Result};
use crate::format::tensorflow::INDEX_SUFFIX;
use crate::format::{self, Format, Signature};
use crate::source::{Listing, Location};
use crate::text::{series, skeleton, some_of};
use crate::wording::{Setting, text};

const POINTER: &str = "checkpoint";
const GRAPHS: [&str; 2] = ["saved_model.pb", "saved_model.pbtxt"];
const VARIABLES: &str = "variables/variables.index";

pub static ROW: LayoutRow =
    LayoutRow { open_folder, require_openable, has_tags: true, ..LayoutRow::ordinary(46) };

fn require_openable(name: &str) -> Result<()> {
    let not_alone = |what: &str, help: String| {
        Err(Error::new(ErrorKind::NotACheckpoint, format!("this is {what}")).with_help(help))
    };
    match prefix_of_data_file(name) {
        Some(prefix) => not_alone(
            "a data file of TensorFlow's, which only its index can place",
            format!("open {prefix}{INDEX_SUFFIX}"),
        ),
        _ if GRAPHS.contains(&name) => {
            not_alone("the graph of a SavedModel", "open its folder for the variables".to_owned())
        }
        _ => Ok(()),
    }
}

/// The `ckpt-9` of `ckpt-9.data-00000-of-00001`.
fn prefix_of_data_file(name: &str) -> Option<&str> {
    let (prefix, numbers) = name.rsplit_once(".data-")?;
    (skeleton(numbers).0 == "#-of-#").then_some(prefix)
}

fn open_folder(
    folder: &Location,
    listing: &Listing,
    options: &OpenOptions,
) -> Result<Option<Assembly>> {
    let is_weights = |name: &String| ShardName::parse(name).format.is_some();
    if options.variant.is_some() || listing.files.iter().any(is_weights) {
        return Ok(None);
    }
    if GRAPHS.iter().any(|name| listing.has_file(name)) {
        return saved_model(folder, options).map(Some);
    }
    let is_index = |prefix: &String| {
        let signature =
            folder.join(&index_of(prefix)).open().and_then(|file| format::detect(&file));
        matches!(signature, Ok(Signature::Bare(Format::TensorFlow)))
    };
    let prefixes = listing.files.iter().filter_map(|name| name.strip_suffix(INDEX_SUFFIX));
    let tags = Vec::from_iter(prefixes.map(str::to_owned));
    let has_data = |name: &String| prefix_of_data_file(name).is_some();
    if !listing.files.iter().any(has_data) && !tags.iter().any(is_index) {
        return Ok(None);
    }
    let tag = choose(folder, listing, &tags, options)?;
    let notes = if options.tag.is_none() { passed_over(&tag, &tags) } else { Vec::new() };
    let assembly = open_save(folder, &index_of(&tag), "a checkpoint by its prefix", options)?;
    let distribution = Distribution { tag: Some(tag), tags, ..Distribution::default() };
    Ok(Some(assembly.with_distribution(distribution).with_notes(notes)))
}

fn index_of(prefix: &str) -> String {
    format!("{prefix}{INDEX_SUFFIX}")
}

fn open_save(
    folder: &Location,
    index: &str,
    what: &str,
    options: &OpenOptions,
) -> Result<Assembly> {
    let assembly = Assembly::single(options.open_in(folder, index)?);
    Ok(assembly.in_layout(Layout::TensorFlow).described_as(what.to_owned()))
}

fn saved_model(folder: &Location, options: &OpenOptions) -> Result<Assembly> {
    if options.tag.is_some() {
        return Err(Error::invalid(text!(
            "{} is for a run's folder, and this is not one",
            Setting::Tag
        )));
    }
    if folder.join(VARIABLES).kind()?.is_none() {
        let error = Error::missing_file("the index of the SavedModel's variables is missing");
        let help = "copy it into the folder; a graph that was frozen has no variables to read";
        return Err(error.in_file(folder.join(VARIABLES)).with_help(help));
    }
    let note = Note::new("only the variables of a SavedModel are read, and not its graph");
    Ok(open_save(folder, VARIABLES, "a SavedModel", options)?.with_notes([note]))
}

/// The prefix that was asked for, or else the one that training resumes from.
fn choose(
    folder: &Location,
    listing: &Listing,
    saves: &[String],
    options: &OpenOptions,
) -> Result<String> {
    let choices =
        || text!("choose a save with {}: {}", Setting::Tag, some_of(saves.iter().rev(), 10));
    if let Some(tag) = &options.tag {
        return match saves.contains(tag) {
            true => Ok(tag.clone()),
            false => Err(no_such_save(tag, saves, None)),
        };
    }
    let pointer = folder.join(POINTER);
    let named = if listing.has_file(POINTER) { latest(&pointer.read_line()?) } else { None };
    let is_a_series = saves.windows(2).all(|pair| skeleton(&pair[0]).0 == skeleton(&pair[1]).0)
        && (saves.len() == 1 || series(saves.iter().map(String::as_str)).is_some());
    match (named, saves.last()) {
        (Some(named), _) if saves.contains(&named) => Ok(named),
        (_, None) => {
            Err(Error::missing_file("it has TensorFlow's data files, and no .index for them"))
        }
        // Published checkpoints were often renamed after the pointer was written.
        (Some(named), Some(last)) if skeleton(&named).0 == skeleton(last).0 => {
            let error = Error::missing_file(format!(
                "it names {named}, but {} is missing",
                index_of(&named)
            ));
            Err(error.in_file(pointer).with_help(choices()))
        }
        (_, Some(last)) if is_a_series => Ok(last.clone()),
        _ => Err(Error::invalid("the folder holds several checkpoints").with_help(choices())),
    }
}

/// The last part of the pointer's `model_checkpoint_path`, which is often a path on another machine.
fn latest(pointer: &str) -> Option<String> {
    let line = pointer.lines().find_map(|line| line.strip_prefix("model_checkpoint_path:"))?;
    let path = unescaped(line.trim().strip_prefix('"')?.strip_suffix('"')?);
    path.rsplit(['/', '\\']).next().map(str::to_owned)
}

/// A string of protobuf's text format. Older versions spell each byte outside ASCII in octal.
fn unescaped(text: &str) -> String {
    let mut bytes = Vec::new();
    let mut rest = text.as_bytes();
    loop {
        let (byte, after) = match rest {
            [] => return String::from_utf8_lossy(&bytes).into_owned(),
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', after @ ..] => {
                ((high & 7) << 6 | (middle & 7) << 3 | low & 7, after)
            }
            [b'\\', byte, after @ ..] | [byte, after @ ..] => (*byte, after),
        };
        bytes.push(byte);
        rest = after;
    }
}
