//! The saves that pruning leaves alone, whatever the rules say.

use std::time::{Duration, SystemTime};

use foldhash::HashSet;
use indexmap::IndexMap;

use super::SaveRow;
use crate::error::{Error, Result};
use crate::layout::{ShardName, Tracker, is_data_file, step_number, step_word_at};
use crate::source::removal::{Tree, Writers};
use crate::source::{Location, journal};
use crate::text::{skeleton, some_of};

/// A job on another machine shows only in the times of its files. One part of a large save can
/// take this long to follow another.
const STILL_WARM: Duration = Duration::from_secs(15 * 60);
/// Copying a run can give its saves their times in any order, but not this far apart.
const CLEARLY_LATER: Duration = Duration::from_secs(60);
/// The number after one of these tells apart saves that were made side by side.
const SIDE_BY_SIDE: [&str; 6] = ["rank", "fold", "seed", "shard", "trial", "stage"];

/// The rows that are the run's numbered saves, and so may be pruned: the most that are named alike.
///
/// `checkpoint-500-merged` and `eval_step_500` have a step in their names too.
pub fn series(rows: &[SaveRow]) -> Result<Vec<usize>> {
    let mut by_naming = IndexMap::<String, Vec<usize>>::new();
    for (at, row) in rows.iter().enumerate().filter(|(_, row)| row.number.is_some()) {
        by_naming.entry(naming(&row.location.name())).or_default().push(at);
    }
    let with_state = |members: &[usize]| members.iter().any(|&at| rows[at].has_state);
    let that_load = |members: &[usize]| members.iter().filter(|&&at| rows[at].save.loads).count();
    let mut all: Vec<Vec<usize>> = by_naming.into_values().collect();
    all.retain(|members| with_state(members) || that_load(members) > 0);
    if all.iter().any(|members| with_state(members)) {
        all.retain(|members| with_state(members));
    }
    all.sort_by_key(Vec::len);
    let names = |members: &[usize]| some_of(members.iter().map(|&at| rows[at].location.name()), 4);
    let mixed = |members: &[usize]| {
        let error = Error::invalid(format!("it may hold several runs: {}", names(members)));
        error.with_help("nothing was changed; move each run to a folder of its own")
    };
    let main = all.pop().ok_or_else(|| Error::invalid("it has no numbered save that loads"))?;
    if let Some(rival) = all.last().filter(|rival| rival.len() > 1 || main.len() == 1) {
        return Err(mixed(&[rival[0], main[0]]));
    }
    // Which is the newest must be beyond doubt, by the names and by what the saves record.
    let records_its_step = |row: &SaveRow| {
        row.save.resumes || !row.has_state && row.trainer.is_some() && row.save.step.is_some()
    };
    let whole: Vec<usize> =
        main.iter().copied().filter(|&at| records_its_step(&rows[at])).collect();
    let twins = main.windows(2).find(|pair| rows[pair[0]].number == rows[pair[1]].number);
    let is_out_of_order = |pair: &&[usize]| {
        let [earlier, later] = [&rows[pair[0]], &rows[pair[1]]];
        // In a name such as `model_1.pt`, the number may be a rank's or a seed's.
        let is_named_by_step = step_number(&later.location.name()).is_some();
        earlier.save.step > later.save.step
            || earlier.save.step == later.save.step && !is_named_by_step
    };
    let reversed = whole.windows(2).find(is_out_of_order);
    match twins.or(reversed).or_else(|| taking_turns(rows, &main)) {
        Some(pair) => Err(mixed(pair)),
        None => Ok(main),
    }
}

/// Two saves of runs that differ in a setting, as `step150_bs64` and `step200_bs32` after
/// `step100_bs32`. A score may come back too, but seldom does each of its values.
fn taking_turns<'a>(rows: &[SaveRow], series: &'a [usize]) -> Option<&'a [usize]> {
    let settings = |&at: &usize| {
        let name = rows[at].location.name();
        numbers_after(&name, |word| step_word_at(word).is_none())
    };
    let settings: Vec<Vec<String>> = series.iter().map(settings).collect();
    let recurs = |own: &Vec<String>| settings.iter().filter(|other| *other == own).count() > 1;
    if !settings.iter().all(recurs) {
        return None;
    }
    let comes_back =
        |&at: &usize| settings[at] != settings[at - 1] && settings[..at].contains(&settings[at]);
    (1..series.len()).find(comes_back).map(|at| &series[at - 1..=at])
}

/// A number before the word for a step, as in `seed2_step500`, tells runs apart. One after it may
/// be a score, of either sign, unless it is a rank's or the like.
fn naming(name: &str) -> String {
    let (before, rest) = name.split_at(step_word_at(name).unwrap_or(0));
    let sides = numbers_after(name, |word| SIDE_BY_SIDE.contains(&word));
    format!("{before}{}{sides:?}", skeleton(rest).0.replace("=-#", "=#"))
}

/// The whole numbers in `name` that follow a word which `is_wanted`, in lower case.
fn numbers_after(name: &str, is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
    let (words, numbers) = skeleton(name);
    let texts = Vec::from_iter(words.split('#'));
    let is_one = |around: &[&str]| {
        let word = around[0].rsplit(|c: char| !c.is_alphabetic()).find(|word| !word.is_empty());
        let is_a_fraction = around[1] == ".";
        !is_a_fraction && word.is_some_and(|word| is_wanted(&word.to_lowercase()))
    };
    let found = texts.windows(2).zip(numbers).filter(|(around, _)| is_one(around));
    found.map(|(_, number)| number.to_owned()).collect()
}

/// The save before `anchor` that resumes or loads as well as it does, and why that must stay too,
/// if `anchor` may be unfinished for all that it passes.
pub fn reserve(rows: &[SaveRow], series: &[usize], anchor: usize) -> Option<(usize, String)> {
    let own = &rows[anchor];
    let &before = series.iter().rfind(|&&at| at < anchor && rows[at].is_as_good_as(own))?;
    let doubt = own.doubt.clone().or_else(|| {
        let has = state_files(&own.location);
        let mut lacking = state_files(&rows[before].location);
        lacking.retain(|kind, _| !has.contains_key(kind));
        (!lacking.is_empty()).then(|| format!("it lacks {}", some_of(lacking.values(), 2)))
    })?;
    Some((before, format!("{} may be unfinished: {doubt}", own.location.name())))
}

/// One file of training state of each naming in a save and its subfolders, by that naming.
fn state_files(save: &Location) -> IndexMap<String, String> {
    let top = save.list().unwrap_or_default();
    let home = save.canonical();
    let is_no_link =
        |name: &&String| save.join(name).canonical() == home.as_ref().map(|it| it.join(name));
    let below = top.folders.iter().filter(is_no_link).flat_map(|folder| {
        let names = save.join(folder).list().unwrap_or_default().files;
        names.into_iter().map(move |name| (format!("{folder}/{name}"), name))
    });
    let is_state = |name: &str| {
        is_data_file(name) && (name.contains("optim") || ShardName::parse(name).is_training_state())
    };
    let files = top.files.iter().map(|name| (name.clone(), name.clone())).chain(below);
    files.filter(|(_, name)| is_state(name)).map(|(path, _)| (skeleton(&path).0, path)).collect()
}

/// What a run's folder shows of its saves being in use.
pub struct Guards<'a> {
    folder: &'a Location,
    writers: Writers,
    trackers: Vec<Tracker>,
    /// When the save that is sure to be kept was made.
    anchored: Option<SystemTime>,
}

impl<'a> Guards<'a> {
    pub fn new(folder: &'a Location, anchor: &[Tree]) -> Result<Self> {
        let trackers = Tracker::all_in(folder)?;
        let anchored = saved_at(anchor);
        Ok(Self { folder, writers: Writers::under(folder.path()), trackers, anchored })
    }

    /// Why a save of the series, which is `trees` on the disk, must be left as it is.
    pub fn objection(&self, row: &SaveRow, trees: &[Tree]) -> Option<String> {
        if let Some(tracker) = self.trackers.iter().find(|it| it.names(&row.location, row.number)) {
            return Some(format!("{} names it", tracker.name));
        }
        let is_edited = || !journal::pending(&row.location, row.places()).is_empty();
        let why = if trees.iter().any(Tree::is_a_link) {
            "it is a link, and links are not followed"
        } else if row.is_unread || trees.is_empty() {
            "it could not be read"
        } else if trees.iter().any(Tree::has_a_mount) {
            "another file system is mounted in it"
        } else if holds_saves(row, trees) {
            "it has other saves in it"
        } else if trees.iter().any(|tree| self.writers.are_in(tree)) {
            "it is being written"
        } else if trees.iter().any(Tree::has_unfinished_work) || is_edited() {
            "an edit or a conversion in it has not finished"
        } else if self.may_be_written(row, trees) {
            "it is incomplete and fresh, so it may be being written"
        } else {
            return None;
        };
        Some(why.to_owned())
    }

    /// A job that was resumed from an earlier step writes its saves before the newest one.
    fn may_be_written(&self, row: &SaveRow, trees: &[Tree]) -> bool {
        let is_finished =
            row.save.resumes || row.save.loads && !row.has_state && row.trainer.is_some();
        let is_fresh = |written: SystemTime| {
            Some(written) > self.anchored && !written.elapsed().is_ok_and(|age| age > STILL_WARM)
        };
        !is_finished && trees.iter().filter_map(Tree::last_written).max().is_none_or(is_fresh)
    }

    /// Of the saves that are as good as the `anchor`, the one that was written last, if that was
    /// after it. A job that was started again goes on from it, and the higher steps are left from before.
    pub fn written_since(
        &self,
        rows: &[SaveRow],
        trees: &[Vec<Tree>],
        anchor: usize,
    ) -> Option<usize> {
        let written = |at: usize| Some((saved_at(&trees[at])?, at));
        let is_a_rival =
            |&at: &usize| rows[at].number.is_some() && rows[at].is_as_good_as(&rows[anchor]);
        let (time, at) = (0..rows.len()).filter(is_a_rival).filter_map(written).max()?;
        time.duration_since(self.anchored?).is_ok_and(|gap| gap > CLEARLY_LATER).then_some(at)
    }

    /// All else that the folder holds, which may have links to the saves, such as `best`.
    pub fn surroundings(&self, rows: &[SaveRow]) -> Result<Vec<Tree>> {
        let listing = self.folder.list()?;
        let saves: HashSet<String> =
            rows.iter().flat_map(SaveRow::places).map(Location::name).collect();
        let others =
            listing.files.iter().chain(&listing.folders).filter(|name| !saves.contains(*name));
        // A log that comes or goes as it is looked at must not stop the plan.
        Ok(others.filter_map(|name| Tree::at(self.folder.join(name).path()).ok()).collect())
    }
}

/// When a save was made. Small files, such as the results of an evaluation, are often added later.
fn saved_at(save: &[Tree]) -> Option<SystemTime> {
    save.iter().filter_map(Tree::largest_written).max()
}

/// Whether a run was started in the folder of a save, so that the save holds saves of its own.
fn holds_saves(row: &SaveRow, trees: &[Tree]) -> bool {
    let name = row.location.name();
    let own = skeleton(&name).0;
    let mut inside = trees.iter().flat_map(Tree::names_inside);
    step_word_at(&name).is_some() && inside.any(|other| other != name && skeleton(other).0 == own)
}

/// Names a link among `staying` that leads into one of `going`.
pub fn link_into<'a>(going: &[Tree], staying: impl Iterator<Item = &'a Tree>) -> Option<String> {
    let mut links = staying.flat_map(Tree::links);
    let leads_in = |place: &std::path::PathBuf| going.iter().any(|tree| tree.holds(place));
    let (link, _) = links.find(|(_, places)| places.iter().any(leads_in))?;
    Some(format!("{} links to it", link.display()))
}
