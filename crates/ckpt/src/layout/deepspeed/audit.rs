//! Ranks' files that are under one another's names.

use indexmap::IndexMap;

use super::names::is_deepspeed_rank;
use crate::error::Error;
use crate::format::Flaw;
use crate::layout::File;
use crate::source::zip;
use crate::text::skeleton;

/// Nothing in an optimizer file says whose part it is, but torch names the folder in a zip after
/// the file. Under stage 3 there is no other sign that ranks were swapped, or one copied over another.
pub fn renamed_ranks(files: &[File]) -> Vec<Flaw> {
    let mut by_model_part = IndexMap::<&str, Vec<(&File, String)>>::new();
    for file in files.iter().filter(|file| file.name().ends_with("optim_states.pt")) {
        if let Some(((_, part), saved_as)) = file.name().split_once("_mp_rank_").zip(saved_as(file))
        {
            by_model_part.entry(part).or_default().push((file, saved_as));
        }
    }
    // Resharding makes them all from one.
    by_model_part.retain(|_, ranks| ranks.iter().any(|(_, saved_as)| *saved_as != ranks[0].1));
    let mut flaws = Vec::new();
    for (file, saved_as) in by_model_part.into_values().flatten() {
        if skeleton(&saved_as).1 != skeleton(&file.location.name()).1 {
            let error =
                Error::invalid(format!("it is another rank's file, which was saved as {saved_as}"));
            let help =
                "its part of each weight would be in the wrong place; gather the files again";
            flaws.push(Flaw::Damage(error.in_file(&file.location).with_help(help)));
        }
    }
    flaws
}

/// The name that a rank's file was written under, if it shows.
fn saved_as(file: &File) -> Option<String> {
    let records = zip::records(file.bytes.as_ref()?).ok()?;
    let (folder, _) = records.first()?.0.split_once('/')?;
    Some(format!("{folder}.pt")).filter(|name| is_deepspeed_rank(name))
}
