//! The steps of a run, in the order that they were saved in.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::saves;
use crate::error::Result;
use crate::layout::{OpenOptions, ShardName, archive, step_number};
use crate::source::Location;
use crate::text::{series, skeleton};

/// One of the checkpoints of a run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// What to open.
    pub path: PathBuf,
    /// Its place in the run, if its name gives one.
    pub number: Option<u64>,
}

impl OpenOptions {
    /// The checkpoints at `paths`, the oldest first.
    ///
    /// One path gives what [`check`](crate::check) finds there: itself, or the steps in a folder. Of
    /// those, only one series of weights is numbered, so `optimizer_200.pt` and `best/` are not.
    /// Several paths are numbered and sorted if each name has a number of its own, and else stay
    /// as they are.
    #[doc(hidden)]
    pub fn steps(&self, paths: &[impl AsRef<Path>]) -> Result<Vec<Step>> {
        let paths: Vec<&Path> = paths.iter().map(AsRef::as_ref).collect();
        if let [path] = paths[..] {
            let mut steps = self.steps_in(path)?;
            // The numbered ones are in order already, which may be by their epochs.
            steps.sort_by_key(|step| step.number.is_some());
            return Ok(steps);
        }
        let numbers = numbers(&paths);
        let step = |(at, path): (usize, &&Path)| Step {
            path: path.to_path_buf(),
            number: numbers.as_ref().map(|numbers| numbers[at]),
        };
        let mut steps = Vec::from_iter(paths.iter().enumerate().map(step));
        steps.sort_by_key(|step| step.number);
        Ok(steps)
    }

    fn steps_in(&self, path: &Path) -> Result<Vec<Step>> {
        let given = Location::parse(path)?;
        let is_a_run = |inside: &Location| {
            inside.list().is_ok_and(|it| it.folders.iter().any(|name| step_number(name).is_some()))
        };
        // An archive that is damaged is found to be when it is opened.
        let location = archive::entered(given.clone()).ok().filter(is_a_run).unwrap_or(given);
        if location.is_file() {
            return Ok(vec![Step { path: path.to_owned(), number: None }]);
        }
        let saves = location.unless_cut_off(|| saves::at(&location, self))?;
        // Folders are one series whatever their names: a run may be resumed under another naming.
        let series_of = |save: &saves::ListedSave| {
            let name = save.location.name();
            if save.step.is_none() || ShardName::parse(&name).is_training_state() {
                return None;
            }
            Some(if save.location.is_folder() { String::new() } else { skeleton(&name).0 })
        };
        let series: Vec<Option<String>> = saves.iter().map(series_of).collect();
        let mut lengths = IndexMap::<&String, usize>::new();
        series.iter().flatten().for_each(|name| *lengths.entry(name).or_default() += 1);
        let main =
            lengths.iter().min_by_key(|(name, length)| Reverse((*length, name.contains("model"))));
        let main = main.map(|(name, _)| *name);
        let step = |(save, series): (&saves::ListedSave, &Option<String>)| Step {
            path: save.location.path().to_owned(),
            number: if series.is_some() && series.as_ref() == main { save.step } else { None },
        };
        Ok(saves.iter().zip(&series).map(step).collect())
    }
}

/// The number may be a folder's, as in `checkpoint-500/model.safetensors`.
fn numbers(paths: &[&Path]) -> Option<Vec<u64>> {
    let named = |path: &&Path| path.iter().rev().find_map(|part| step_number(part.to_str()?));
    let are_distinct =
        |numbers: &Vec<u64>| foldhash::HashSet::from_iter(numbers).len() == numbers.len();
    paths.iter().map(named).collect::<Option<_>>().filter(are_distinct).or_else(|| {
        let names: Vec<&str> = paths.iter().map(|path| path.to_str()).collect::<Option<_>>()?;
        let are_alike = names.windows(2).all(|pair| skeleton(pair[0]).0 == skeleton(pair[1]).0);
        are_alike.then(|| series(names))?.map(|(_, numbers)| numbers).filter(are_distinct)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(paths: &[&str]) -> Vec<(String, Option<u64>)> {
        let steps = OpenOptions::default().steps(paths).unwrap();
        steps.into_iter().map(|step| (step.path.display().to_string(), step.number)).collect()
    }

    #[test]
    fn paths_are_sorted_only_if_each_has_its_own_number() {
        let numbers =
            |paths| order(paths).into_iter().map(|step| step.1).collect::<Option<Vec<_>>>();
        assert_eq!(numbers(&["v2/step_100/m.pt", "v2/checkpoint-20/m.pt"]), Some(vec![20, 100]));
        assert_eq!(numbers(&["ckpt-3/7b_100.pt", "ckpt-3/7b_20.pt"]), Some(vec![20, 100]));
        for paths in [["b/step_5", "a/step_5"], ["last.pt", "epoch_1.pt"], ["b1_2", "a1"]] {
            assert_eq!(order(&paths), paths.map(|path| (path.to_owned(), None)));
        }
    }
}
