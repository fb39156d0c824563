//! A recipe's `parameters`: numbers that may vary with a tensor's name and its depth.

use indexmap::IndexMap;

use super::fields::Fields;
use super::method::MergeMethod;
use crate::error::{Error, Result};
use crate::model::Value;

#[derive(Clone, Default)]
pub struct Parameters(IndexMap<String, Vec<FilteredValue>>);

#[derive(Clone)]
struct FilteredValue {
    /// A part of the names that it is for. With none, it is for all.
    filter: Option<String>,
    /// At even steps from the first layer to the last.
    stops: Vec<f64>,
    /// Whether the stops are truth values, between which there is nothing.
    is_stepped: bool,
}

impl Parameters {
    /// `place` says where in the recipe they are.
    pub fn parse(value: Option<&Value>, place: &str) -> Result<Self> {
        let mut all = IndexMap::new();
        let Some(value) = value else { return Ok(Self(all)) };
        for (name, value) in Fields::any(value, place)?.all() {
            let place = format!("{place}.{name}");
            if !MergeMethod::any_takes(&name) {
                return Err(Error::unsupported("ckpt knows no such parameter").at_key(&place));
            }
            let rules = match value {
                Value::List(items) if matches!(items.first(), Some(Value::Map(_))) => items,
                _ => std::slice::from_ref(value),
            };
            all.insert(
                name,
                rules.iter().map(|it| FilteredValue::parse(it, &place)).collect::<Result<_>>()?,
            );
        }
        Ok(Self(all))
    }

    /// Where a rule of `others` applies, it comes first.
    pub fn overrule_with(&mut self, others: Self) {
        for (name, mut rules) in others.0 {
            let own = self.0.entry(name).or_default();
            rules.append(own);
            *own = rules;
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn filters(&self) -> impl Iterator<Item = &str> {
        self.0.values().flatten().filter_map(|rule| rule.filter.as_deref())
    }

    pub fn vary_by_layer(&self) -> bool {
        self.0.values().flatten().any(|rule| rule.stops.len() > 1)
    }

    fn get(&self, name: &str, tensor: &str, depth: f64) -> Option<f64> {
        let applies =
            |rule: &&FilteredValue| rule.filter.as_ref().is_none_or(|part| tensor.contains(part));
        let FilteredValue { stops, is_stepped, .. } = self.0.get(name)?.iter().find(applies)?;
        let position = depth * (stops.len() - 1) as f64;
        let before = stops[position as usize];
        match stops.get(position as usize + 1) {
            Some(after) if !is_stepped => {
                Some((1.0 - position.fract()) * before + position.fract() * after)
            }
            _ => Some(before),
        }
    }
}

impl FilteredValue {
    fn parse(value: &Value, place: &str) -> Result<Self> {
        let (filter, value) = match value {
            Value::Map(_) => {
                let fields = Fields::of(value, place, &["filter", "value"])?;
                (fields.text("filter")?.filter(|filter| *filter != "*"), fields.required("value")?)
            }
            _ => (None, value),
        };
        let items = value.one_or_more();
        let stop = |item: &Value| match item {
            Value::Bool(flag) => Some(f64::from(*flag)),
            // To YAML 1.1, `1e-3` is text.
            Value::Str(text) => text.parse().ok(),
            _ => item.number(),
        };
        let stops: Option<Vec<f64>> = items.iter().map(stop).collect();
        let fits = |stop: &f64| (*stop as f32).is_finite();
        let stops = stops.filter(|it| !it.is_empty() && it.iter().all(fits));
        let wrong = || Error::invalid(format!("{value} is no F32 number or list of them"));
        Ok(Self {
            filter: filter.map(str::to_owned),
            stops: stops.ok_or_else(|| wrong().at_key(place))?,
            is_stepped: matches!(items[0], Value::Bool(_)),
        })
    }
}

/// The parameters of one tensor.
pub struct TensorParameters<'a> {
    pub tensor: &'a str,
    /// From 0 at the first layer of its slice to 1 at the last.
    pub depth: f64,
    /// The slice's, and then the recipe's.
    pub shared: [&'a Parameters; 2],
    /// Those of each model but the base.
    pub own: Vec<&'a Parameters>,
    pub has_base: bool,
}

impl TensorParameters<'_> {
    pub fn models(&self) -> usize {
        self.own.len()
    }

    pub fn number(&self, name: &str, model: Option<usize>) -> Option<f64> {
        let mut levels = model.map(|at| self.own[at]).into_iter().chain(self.shared);
        levels.find_map(|level| level.get(name, self.tensor, self.depth))
    }

    pub fn required(&self, name: &str, model: Option<usize>) -> Result<f64> {
        self.number(name, model).ok_or_else(|| {
            let whose = model.map(|at| format!(" for model {}", at + 1)).unwrap_or_default();
            Error::invalid(format!("the recipe gives no {name}{whose}"))
        })
    }

    pub fn flag(&self, name: &str, usual: bool) -> bool {
        self.number(name, None).map_or(usual, |number| number != 0.0)
    }
}
