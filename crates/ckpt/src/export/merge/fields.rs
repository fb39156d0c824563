//! A mapping in a recipe, with its place there for the errors.

use crate::error::{Error, Result};
use crate::model::{Value, key};

pub struct Fields<'a> {
    value: &'a Value,
    place: String,
}

impl<'a> Fields<'a> {
    pub fn any(value: &'a Value, place: &str) -> Result<Self> {
        match value {
            Value::Map(_) => Ok(Self { value, place: place.to_owned() }),
            _ if place.is_empty() => Err(Error::invalid("a recipe is a mapping, and this is not")),
            _ => Err(Error::invalid("it must be a mapping").at_key(place)),
        }
    }

    /// Fails at a key that is not `known`.
    pub fn of(value: &'a Value, place: &str, known: &[&str]) -> Result<Self> {
        let fields = Self::any(value, place)?;
        match fields.all().find(|(name, _)| !known.contains(&&**name)) {
            Some((name, _)) => Err(Error::unsupported("ckpt knows no such key in a recipe")
                .at_key(&fields.place_of(&name))
                .with_help(format!("there it takes {}", known.join(", ")))),
            None => Ok(fields),
        }
    }

    /// Those that are not null.
    pub fn all(&self) -> impl Iterator<Item = (String, &'a Value)> + use<'a> {
        let stated = self.value.entries().iter().filter(|(_, value)| !matches!(value, Value::None));
        stated.map(|(name, value)| (name.as_key().into_owned(), value))
    }

    pub fn place_of(&self, name: &str) -> String {
        key::join(&self.place, name)
    }

    pub fn get(&self, name: &str) -> Option<&'a Value> {
        self.value.child(name).filter(|value| !matches!(value, Value::None))
    }

    pub fn required(&self, name: &str) -> Result<&'a Value> {
        self.get(name).ok_or_else(|| self.refuse(name, "it is missing"))
    }

    pub fn text(&self, name: &str) -> Result<Option<&'a str>> {
        self.typed(name, Value::as_str, "it must be text")
    }

    pub fn count(&self, name: &str) -> Result<Option<u64>> {
        self.typed(name, Value::as_u64, "it must be a whole number")
    }

    /// Each item with its place.
    pub fn list(&self, name: &str) -> Result<Vec<(&'a Value, String)>> {
        let items = self.typed(name, Value::as_list, "it must be a list")?.unwrap_or_default();
        Ok(items
            .iter()
            .zip(0..)
            .map(|(it, at)| (it, self.place_of(&format!("{name}.{at}"))))
            .collect())
    }

    fn typed<T>(
        &self,
        name: &str,
        read: fn(&'a Value) -> Option<T>,
        rule: &str,
    ) -> Result<Option<T>> {
        self.get(name).map(|value| read(value).ok_or_else(|| self.refuse(name, rule))).transpose()
    }

    pub fn refuse(&self, name: &str, message: &str) -> Error {
        Error::invalid(message).at_key(&self.place_of(name))
    }
}
