//! Removing the saves of a run that are no longer wanted.
//!
//! A plan comes first, and changes nothing. It hangs on the *anchor*: the newest save that resumes,
//! of which every byte has been read. The anchor and all that is newer stay. Applying the plan looks
//! again before each removal, and stops if the anchor or that save has changed.

use std::num::NonZero;
use std::path::Path;

use serde::Serialize;

use super::guards::{self, Guards};
use super::strip::{self, Stripping};
use super::{Keep, SaveRow};
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::OpenOptions;
use crate::source::removal::{Remover, Tally, Tree, Writers};
use crate::source::{Location, url};
use crate::text::count;
use crate::wording::{Setting, text};

/// What to keep of a run.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct PruneOptions {
    /// A save stays as it is if one of these keeps it. With `strip_optimizer`, the default is the last.
    pub keep: Vec<Keep>,
    /// Leave the weights of the other saves, and remove only their training state.
    pub strip_optimizer: bool,
}

/// What pruning would do, or has done.
#[derive(Serialize)]
#[non_exhaustive]
pub struct Pruning {
    /// The run's folder.
    pub path: String,
    /// Each save, the oldest first.
    pub saves: Vec<Pruned>,
    /// The bytes that come free in all.
    pub bytes_freed: u64,
    /// Whether the plan has been carried out.
    pub applied: bool,
    #[serde(skip)]
    folder: Location,
    #[serde(skip)]
    anchor: Vec<Tree>,
    #[serde(skip)]
    jobs: Vec<Removal>,
}

/// One save of a [`Pruning`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Pruned {
    /// Where it is.
    pub path: String,
    /// Its step.
    pub step: Option<u64>,
    /// Its size before.
    pub bytes: u64,
    /// What becomes of it.
    pub fate: Fate,
    /// Why it is kept.
    pub reason: Option<String>,
    /// What that frees. A file that has a hard link elsewhere frees nothing.
    pub bytes_freed: u64,
}

/// What becomes of a save.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Fate {
    /// It stays as it is.
    Keep,
    /// It loses its training state, and keeps its weights.
    Strip,
    /// It goes.
    Remove,
}

/// What is done to one save.
struct Removal {
    row: usize,
    save: Location,
    /// All of the save, as the plan saw it.
    seen: Vec<Tree>,
    /// The files and folders that go.
    going: Vec<Tree>,
    /// The keys that go from its one file, and the bytes that that frees.
    keys: Option<(Vec<String>, u64)>,
}

/// Plans the pruning of a run, and changes nothing until [`Pruning::apply`] is called.
///
/// Whatever the rules say, these stay: the newest save that resumes, and every later one; one that
/// is being written; one that is a link, or that a link or a file such as `latest` leads to; and
/// whatever is not named as the run's saves are. The newest that resumes and the best are read in
/// full, and if one is damaged, the next takes its place.
pub fn prune(path: impl AsRef<Path>, options: &PruneOptions, engine: &Engine) -> Result<Pruning> {
    let help = "only a run on a disk is pruned";
    url::require_local(path.as_ref(), "saves at a URL are never removed", help)?;
    let folder = Location::local(path.as_ref());
    plan(&folder, options, engine).map_err(|error| error.in_file(&folder))
}

fn plan(folder: &Location, options: &PruneOptions, engine: &Engine) -> Result<Pruning> {
    let rules = match (&options.keep[..], options.strip_optimizer) {
        ([], true) => &[Keep::Last(NonZero::<usize>::MIN)][..],
        ([], false) => {
            let example = Setting::Keep.to("best,last");
            return Err(Error::invalid(text!("say what to keep, as in {}", example)));
        }
        (rules, _) => rules,
    };
    let opening = OpenOptions { engine: engine.clone(), ..OpenOptions::default() };
    let mut rows = SaveRow::all(folder, &opening, engine)?;
    let series = guards::series(&rows)?;
    // These are seen before the long read, so that a change during it shows.
    let seen =
        |row: &SaveRow| row.places().map(|place| Tree::at(place.path())).collect::<Result<_>>();
    let trees: Vec<Vec<Tree>> = rows.iter().map(|row| seen(row).unwrap_or_default()).collect();
    let anchor = find_anchor(&mut rows, &series, &trees, rules, &opening, engine)?;

    let guards = Guards::new(folder, &trees[anchor])?;
    let mut reasons = reasons_to_keep(&rows, &series, anchor, rules)?;
    if let Some(at) = guards.written_since(&rows, &trees, anchor) {
        reasons[at]
            .get_or_insert_with(|| "it was written last, so a job may go on from it".to_owned());
    }
    if let Some((at, reason)) = guards::reserve(&rows, &series, anchor) {
        reasons[at].get_or_insert(reason);
    }
    let mut jobs = Vec::new();
    for (at, row) in rows.iter().enumerate() {
        reasons[at] = reasons[at].take().or_else(|| guards.objection(row, &trees[at]));
        if reasons[at].is_some() {
            continue;
        }
        let (going, keys) = match options
            .strip_optimizer
            .then(|| strip::plan(row, &opening, engine))
            .transpose()?
        {
            None => (trees[at].clone(), None),
            Some(Stripping::Files(files)) => (files, None),
            Some(Stripping::Keys { keys, freed }) => (Vec::new(), Some((keys, freed))),
            Some(Stripping::Not(reason)) => {
                reasons[at] = Some(reason.to_owned());
                continue;
            }
        };
        jobs.push(Removal {
            row: at,
            save: row.location.clone(),
            seen: trees[at].clone(),
            going,
            keys,
        });
    }
    spare_linked(
        &mut jobs,
        &mut reasons,
        &trees,
        &guards.surroundings(&rows)?,
        options.strip_optimizer,
    );

    let kept = |(row, reason): (&SaveRow, Option<String>)| Pruned {
        path: row.save.path.clone(),
        step: row.save.step,
        bytes: row.save.bytes,
        fate: Fate::Keep,
        reason,
        bytes_freed: 0,
    };
    let mut saves: Vec<Pruned> = rows.iter().zip(reasons).map(kept).collect();
    let mut tally = Tally::default();
    for job in &jobs {
        let of_files: u64 = job.going.iter().map(|tree| tally.add(tree)).sum();
        saves[job.row].bytes_freed = of_files + job.keys.as_ref().map_or(0, |(_, freed)| *freed);
        saves[job.row].fate = if options.strip_optimizer { Fate::Strip } else { Fate::Remove };
    }
    Ok(Pruning {
        path: folder.to_string(),
        bytes_freed: saves.iter().map(|save| save.bytes_freed).sum(),
        saves,
        applied: false,
        folder: folder.clone(),
        anchor: trees[anchor].clone(),
        jobs,
    })
}

/// Reads the anchor in full, and the best if a rule keeps it. If one is damaged, the next takes its
/// place. Where no save resumes, the anchor is the newest that is sound, or else that loads. It is
/// never a link.
fn find_anchor(
    rows: &mut [SaveRow],
    series: &[usize],
    trees: &[Vec<Tree>],
    rules: &[Keep],
    opening: &OpenOptions,
    engine: &Engine,
) -> Result<usize> {
    let is_solid = |at: &usize| !trees[*at].is_empty() && !trees[*at].iter().any(Tree::is_a_link);
    let mut is_read = vec![false; rows.len()];
    loop {
        let newest = || series.iter().copied().rev().filter(is_solid);
        let anchor = newest().find(|&at| rows[at].save.resumes);
        let anchor = anchor.or_else(|| newest().find(|&at| rows[at].is_sound));
        let anchor =
            anchor.or_else(|| newest().find(|&at| rows[at].save.loads)).ok_or_else(|| {
                Error::invalid("no save in it has whole weights, so nothing is pruned")
                    .with_help("`ckpt check` says what is wrong with each")
            })?;
        let best = if rules.contains(&Keep::Best) { super::best(rows) } else { None };
        let Some(at) = [anchor].into_iter().chain(best).find(|&at| !is_read[at]) else {
            return Ok(anchor);
        };
        rows[at].read(false, opening, engine)?;
        is_read[at] = true;
    }
}

/// For each row, why the rules and its place in the run keep it, if they do.
fn reasons_to_keep(
    rows: &[SaveRow],
    series: &[usize],
    anchor: usize,
    rules: &[Keep],
) -> Result<Vec<Option<String>>> {
    let mut reasons = vec![Vec::new(); rows.len()];
    for rule in rules {
        rule.picks(rows, series)?.into_iter().for_each(|at| reasons[at].push(rule.to_string()));
    }
    let resumes = rows[anchor].save.resumes;
    let role = if resumes { "the newest that resumes" } else { "the newest that loads" };
    reasons[anchor].push(role.to_owned());
    // If none resumes, its owner may still mend one.
    if !resumes && let Some(&at) = series.iter().rfind(|&&at| rows[at].has_state) {
        reasons[at].push("the newest with training state".to_owned());
    }
    let reason = |(at, own): (usize, Vec<String>)| match (own.is_empty(), &rows[at].save.reason) {
        (false, _) => Some(own.join(", ")),
        _ if !series.contains(&at) => Some("it is not one of the run's numbered saves".to_owned()),
        (_, Some(fault)) if at > anchor => Some(format!("it may be being written: {fault}")),
        _ => (at > anchor).then(|| format!("it is later than {role}")),
    };
    Ok(reasons.into_iter().enumerate().map(reason).collect())
}

/// Drops each job that would break a link which stays. The links in its save then stay too.
fn spare_linked(
    jobs: &mut Vec<Removal>,
    reasons: &mut [Option<String>],
    trees: &[Vec<Tree>],
    loose: &[Tree],
    is_stripping: bool,
) {
    loop {
        let stays = |at: &usize| is_stripping || reasons[*at].is_some();
        let staying = || (0..trees.len()).filter(stays).flat_map(|at| &trees[at]).chain(loose);
        let linked = jobs.iter().enumerate().find_map(|(at, job)| {
            let changed = if job.keys.is_some() { &job.seen } else { &job.going };
            Some((at, guards::link_into(changed, staying())?))
        });
        let Some((at, reason)) = linked else { return };
        reasons[jobs.remove(at).row] = Some(reason);
    }
}

impl Pruning {
    /// Carries the plan out, from the oldest save on. It stops at a save that has changed since the
    /// plan was made, and as soon as the newest that resumes has.
    pub fn apply(&mut self, engine: &Engine) -> Result<()> {
        if self.applied {
            return Ok(());
        }
        let remover = Remover::new(self.folder.path())?;
        // If much has changed while someone read the plan, none of it is done.
        let untouched = |error: Error| error.with_help("nothing was changed; plan again");
        self.require_as_planned(&self.jobs).map_err(untouched)?;
        let opening = OpenOptions { engine: engine.clone(), ..OpenOptions::default() };
        for (done, job) in self.jobs.iter().enumerate() {
            let carry_out = || {
                engine.require_running()?;
                self.require_as_planned(std::slice::from_ref(job))?;
                match &job.keys {
                    Some((keys, _)) => strip::delete_keys(&job.save, keys, &opening, engine),
                    None => remover.remove(&job.going),
                }
            };
            carry_out().map_err(|error| {
                let done = count(done, "save");
                let all = self.jobs.len();
                error.with_help(format!("{done} of {all} had been pruned; plan again for the rest"))
            })?;
        }
        self.applied = true;
        Ok(())
    }

    fn require_as_planned(&self, jobs: &[Removal]) -> Result<()> {
        let changed =
            |what: &str| Error::new(ErrorKind::Io, format!("{what} since the plan was made"));
        if !self.anchor.iter().all(Tree::is_current) {
            return Err(changed("the save that the run hangs on has changed").in_file(&self.folder));
        }
        let writers = Writers::under(self.folder.path());
        let is_as_seen = |tree: &Tree| tree.is_current() && !writers.are_in(tree);
        match jobs.iter().find(|job| !job.seen.iter().all(is_as_seen)) {
            Some(job) => Err(changed("it has been written to").in_file(&job.save)),
            None => Ok(()),
        }
    }
}
