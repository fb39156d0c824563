//! The file in a run's folder that names the save to resume from.

use super::megatron;
use crate::error::Result;
use crate::source::Location;

/// The trackers that trainers go by. Where a folder has several, the earliest here counts.
const IN_FORCE: [&str; 3] = [megatron::NEWER_TRACKER, megatron::TRACKER, "latest"];

pub struct Tracker {
    pub name: String,
    /// The name, the path or the number of a save.
    says: String,
}

impl Tracker {
    /// The one that the trainer would go by, if `folder` has any.
    pub fn in_force(folder: &Location) -> Result<Option<Self>> {
        let name = IN_FORCE.into_iter().find(|name| folder.join(name).is_file());
        name.map(|name| Self::read(folder, name)).transpose()
    }

    /// Every file that may be one. Scripts keep their own, under names such as `latest.txt`.
    pub fn all_in(folder: &Location) -> Result<Vec<Self>> {
        let mut names = folder.list()?.files;
        names.retain(|name| name.starts_with("latest") && folder.join(name).is_file());
        names.iter().map(|name| Self::read(folder, name)).collect()
    }

    fn read(folder: &Location, name: &str) -> Result<Self> {
        let says = match name {
            megatron::NEWER_TRACKER => match megatron::named_by(folder, name) {
                // A damaged one names no save.
                Err(error) if !error.is_circumstantial() => String::new(),
                tag => tag?,
            },
            _ => folder.join(name).read_line()?,
        };
        Ok(Self { name: name.to_owned(), says })
    }

    /// Whether it names `save`, which may have `number` in its name.
    pub fn names(&self, save: &Location, number: Option<u64>) -> bool {
        self.says.trim_end_matches('/').rsplit('/').next() == Some(&save.name())
            || self.says.parse().is_ok_and(|said| number == Some(said))
    }
}
