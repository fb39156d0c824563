//! Meta's `consolidated.NN.pth`: the same names in each file, and a slice of each layer.

use indexmap::IndexMap;

use super::assembly::Assembly;
use super::merge::{self, Rules, Split};
use super::{File, Layout, OpenOptions, Tensors, shards};
use crate::arch::meta::{self, FIRST_QUERY as QUERY};
use crate::error::{Error, Note, Result};
use crate::model::{Entry, Tensor, Value};
use crate::source::{Listing, Location};
use crate::text::count;
use crate::transform::replicas;

fn file_name(rank: usize) -> String {
    format!("consolidated.{rank:02}.pth")
}

/// A warning for one rank's file that was opened by itself.
pub fn note_if_alone(file: &File) -> Option<Note> {
    let is_a_slice = file.name().starts_with("consolidated.")
        && file.location.parent().join(&file_name(1)).is_file();
    is_a_slice.then(|| {
        Note::warning(
            "this holds one rank's slice of each layer; open its folder for whole tensors",
        )
    })
}

pub fn open(
    folder: &Location,
    listing: &Listing,
    options: &OpenOptions,
) -> Result<Option<Assembly>> {
    let rank_of = |name: &String| {
        name.strip_prefix("consolidated.")?.strip_suffix(".pth")?.parse::<u16>().ok()
    };
    let Some(last) = listing.files.iter().filter_map(rank_of).max() else { return Ok(None) };
    let names: Vec<String> = (0..=last.into()).map(file_name).collect();
    if let Some(absent) = names.iter().find(|name| !listing.has_file(name)) {
        return Err(shards::missing(folder, absent, "this slice of the model"));
    }
    let files = shards::open_all(folder, &names, options)?;
    let description = format!("Meta's model-parallel files, {}", count(files.len(), "rank"));
    let assembly =
        Assembly::new(Layout::TensorParallel, description, files, Ok(Tensors::default()))
            .at_home(folder, "model");
    let sizes =
        AttentionSizes::of(assembly.components()[0].config()?.as_ref(), &assembly.files()[0]);
    let complete = sizes.require_all_ranks(assembly.files(), folder);
    // One file that is the whole model is an ordinary checkpoint.
    if assembly.files().len() == 1 && complete.is_ok() {
        return Ok(None);
    }
    let rules = options.rules()?;
    let model = complete.and_then(|()| merged(assembly.files(), &sizes, &rules)).map(Tensors::from);
    let ranks = assembly.files().len() as u64;
    Ok(Some(assembly.with_model(model).with_files_apart(None).over_ranks(Some(ranks))))
}

struct AttentionSizes {
    width: Option<u64>,
    query_rows: Option<u64>,
    key_rows: Option<u64>,
}

impl AttentionSizes {
    fn of(params: Option<&Value>, first: &File) -> Self {
        let param = |name| params?.child(name)?.as_u64();
        let width = param("dim")
            .or_else(|| first.root().child(QUERY)?.as_tensor()?.shape().get(1).copied());
        let head_size = param("head_dim").or_else(|| width?.checked_div(param("n_heads")?));
        let rows = |heads| head_size?.checked_mul(param(heads)?);
        Self { width, query_rows: rows("n_heads").or(width), key_rows: rows("n_kv_heads") }
    }

    /// Nothing states the number of ranks, but the queries must add up to all the heads.
    fn require_all_ranks(&self, files: &[File], folder: &Location) -> Result<()> {
        let rows = |file: &File| file.root().child(QUERY)?.as_tensor()?.shape().first().copied();
        match (
            files.iter().map(rows).try_fold(0u64, |sum, rows| sum.checked_add(rows?)),
            self.query_rows,
        ) {
            (Some(found), Some(all)) if found < all => Err(shards::missing(
                folder,
                &file_name(files.len()),
                &format!("{QUERY} has only {found} of its {all} rows, so this file"),
            )),
            (Some(found), Some(all)) if found > all => {
                Err(Error::damaged(format!("it has {found} rows, and should have {all}"))
                    .with_help("params.json, or one of the files, is of another model")
                    .at_key(QUERY))
            }
            _ => Ok(()),
        }
    }
}

fn merged(files: &[File], sizes: &AttentionSizes, rules: &Rules) -> Result<Vec<Entry>> {
    let mut by_name = IndexMap::<String, Vec<Tensor>>::new();
    for (rank, file) in files.iter().enumerate() {
        file.stored()
            .into_iter()
            .for_each(|entry| by_name.entry(entry.name).or_default().push(entry.tensor));
        if let Some((name, _)) = by_name.iter().find(|(_, pieces)| pieces.len() != rank + 1) {
            return Err(file.damaged("it is in some of the files and not in others").at_key(name));
        }
    }
    let split = |(name, mut pieces): (String, Vec<Tensor>)| {
        let usual = meta::rule(&name, pieces[0].shape(), sizes.width);
        // With more ranks than key and value heads, neighbouring ranks hold the same head.
        let rows = pieces
            .iter()
            .filter_map(|piece| piece.shape().first())
            .fold(0, |sum: u64, rows| sum.saturating_add(*rows));
        let copies = sizes.key_rows.and_then(|all| rows.checked_div(all));
        if let (true, Some(copies @ 2..)) = (meta::is_key_or_value(&name), copies) {
            pieces = pieces.chunks(copies as usize).map(replicas::agreed).collect::<Result<_>>()?;
        }
        Ok(Split {
            rule: rules.find(&name).or(usual),
            entry: Entry::new(name, pieces[0].clone()),
            pieces,
        })
    };
    merge::all(by_name.into_iter().map(split).collect::<Result<_>>()?)
}
