//! The ways to merge, and the formula that each makes of a tensor's parameters.

use std::str::FromStr;

use ckpt_numeric::combine::Dice;
use serde::{Serialize, Serializer};

use super::parameters::TensorParameters;
use crate::error::{Error, Result};
use crate::transform::combine::{Angular, Changes, Combination, Sparsifier, Term, VectorKind};

/// How the weights of several models become one's. A *change* is a model's difference from the base.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MergeMethod {
    /// The weighted mean.
    #[default]
    Linear,
    /// Along the arc from the base to one model.
    Slerp,
    /// Along the arc between two models, or with a base, between their changes.
    NuSlerp,
    /// The base plus the weighted changes.
    TaskArithmetic,
    /// The largest values of each change, of those the ones with the prevailing sign, and their mean.
    Ties,
    /// A random share of each change, scaled back up.
    DareLinear,
    /// As [`Self::DareLinear`], with only the prevailing sign.
    DareTies,
    /// As [`Self::DellaLinear`], with only the prevailing sign, and the mean.
    Della,
    /// As [`Self::DareLinear`], with a better chance for the larger values of a row.
    DellaLinear,
    /// Each change without its smallest and its very largest values.
    Breadcrumbs,
    /// As [`Self::Breadcrumbs`], with only the prevailing sign.
    BreadcrumbsTies,
    /// Between the base and the mean of the models, as far as their changes agree.
    ModelStock,
    /// One model as it is, for a recipe that stacks slices of layers.
    Passthrough,
}

use MergeMethod::*;

/// As mergekit spells them.
const NAMES: &[(MergeMethod, &str)] = &[
    (Linear, "linear"),
    (Slerp, "slerp"),
    (NuSlerp, "nuslerp"),
    (TaskArithmetic, "task_arithmetic"),
    (Ties, "ties"),
    (DareLinear, "dare_linear"),
    (DareTies, "dare_ties"),
    (Della, "della"),
    (DellaLinear, "della_linear"),
    (Breadcrumbs, "breadcrumbs"),
    (BreadcrumbsTies, "breadcrumbs_ties"),
    (ModelStock, "model_stock"),
    (Passthrough, "passthrough"),
];

/// What a method makes of a base model.
#[derive(Clone, Copy, PartialEq)]
pub enum BaseUse {
    /// It is one more model.
    None,
    Optional,
    Required,
}

impl FromStr for MergeMethod {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let spelled = name.to_lowercase().replace('-', "_");
        NAMES.iter().find(|row| row.1 == spelled).map(|row| row.0).ok_or_else(|| {
            let names = Vec::from_iter(NAMES.iter().map(|row| row.1)).join(", ");
            Error::unsupported(format!("ckpt has no merge method {name}; it has {names}"))
        })
    }
}

impl Serialize for MergeMethod {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl MergeMethod {
    pub(crate) fn name(self) -> &'static str {
        NAMES[self as usize].1
    }

    pub(crate) fn base_use(self) -> BaseUse {
        match self {
            Linear | Passthrough => BaseUse::None,
            NuSlerp => BaseUse::Optional,
            _ => BaseUse::Required,
        }
    }

    pub(crate) fn is_random(self) -> bool {
        matches!(self, DareLinear | DareTies | Della | DellaLinear)
    }

    /// Whether the method reads the parameter `name`.
    pub(crate) fn takes(self, name: &str) -> bool {
        let prunes = self.is_random() || matches!(self, Ties | Breadcrumbs | BreadcrumbsTies);
        let adds_changes = prunes || self == TaskArithmetic;
        match name {
            "weight" => adds_changes || matches!(self, Linear | NuSlerp),
            "normalize" => adds_changes || self == Linear,
            // `int8_mask` only spares mergekit memory.
            "lambda" | "int8_mask" => adds_changes,
            "density" | "rescale" => prunes,
            "epsilon" => matches!(self, Della | DellaLinear),
            "gamma" => matches!(self, Breadcrumbs | BreadcrumbsTies),
            "t" => self == Slerp,
            "nuslerp_flatten" | "nuslerp_row_wise" => self == NuSlerp,
            "filter_wise" => self == ModelStock,
            "scale" => self == Passthrough,
            _ => false,
        }
    }

    pub(super) fn any_takes(name: &str) -> bool {
        // Older releases of mergekit asked for `embed_slerp`, and now none reads it.
        name == "embed_slerp" || NAMES.iter().any(|row| row.0.takes(name))
    }

    /// Whether each model may have its own value of the parameter `name`.
    pub(super) fn is_for_each_model(name: &str) -> bool {
        matches!(name, "weight" | "density" | "epsilon" | "gamma" | "scale")
    }

    /// Fails unless the method can merge so many models, beside the base if there is one.
    pub(super) fn require_models(self, models: usize, has_base: bool) -> Result<()> {
        let (fits, wanted) = match self {
            Passthrough => (models == 1, "one model"),
            Slerp => (models == 1 && has_base, "a base and one other model"),
            NuSlerp => (models == 2, "two models, and perhaps a base"),
            ModelStock => (models >= 2 && has_base, "a base and at least two other models"),
            Linear => (models >= 1, "at least one model"),
            _ => (models >= 1 && has_base, "a base and at least one other model"),
        };
        let base = if has_base { "a base" } else { "no base" };
        match fits {
            true => Ok(()),
            false => Err(Error::invalid(format!(
                "{} takes {wanted}, and was given {base} and {}",
                self.name(),
                crate::text::count(models, "model")
            ))),
        }
    }

    /// `dice` gives those of each model.
    pub(super) fn formula(
        self,
        at: &TensorParameters<'_>,
        dice: &dyn Fn(usize) -> Dice,
    ) -> Result<Combination> {
        let weights = || (0..at.models()).map(|model| at.required("weight", Some(model)));
        let has_base = at.has_base;
        Ok(match self {
            Passthrough => {
                Combination::Sum(vec![at.number("scale", Some(0)).unwrap_or(1.0) as f32])
            }
            Linear => {
                let weights: Vec<f64> = weights().collect::<Result<_>>()?;
                let sum = if at.flag("normalize", true) { weights.iter().sum() } else { 1.0 };
                if sum == 0.0 {
                    return Err(Error::invalid("the weights add up to 0, so there is no mean"));
                }
                Combination::Sum(weights.iter().map(|weight| (weight / sum) as f32).collect())
            }
            Slerp => {
                let rule = Angular::Arc { t: at.required("t", None)?, straight: 0.9995 };
                Combination::Angular { rule, extent: VectorKind::Whole, has_base: false }
            }
            NuSlerp => {
                let weights: Vec<f64> = weights().collect::<Result<_>>()?;
                let sum = weights[0] + weights[1];
                let t = if sum.abs() < 1e-6 { 0.5 } else { weights[1] / sum };
                // This is what mergekit 0.1.5 does, though its guide has rows and columns swapped.
                let extent = match at.flag("nuslerp_row_wise", false) {
                    _ if at.flag("nuslerp_flatten", true) => VectorKind::Whole,
                    true => VectorKind::Columns,
                    false => VectorKind::Rows,
                };
                Combination::Angular {
                    rule: Angular::Arc { t, straight: 1.0 - 1e-7 },
                    extent,
                    has_base,
                }
            }
            ModelStock => {
                let extent = if at.flag("filter_wise", false) {
                    VectorKind::Rows
                } else {
                    VectorKind::Whole
                };
                Combination::Angular { rule: Angular::Stock, extent, has_base }
            }
            _ => {
                let term = |(model, weight): (usize, Result<f64>)| {
                    Ok(Term {
                        weight: weight? as f32,
                        pruning: self.pruning(at, model, dice(model))?,
                    })
                };
                Combination::Changes(Changes {
                    terms: weights().enumerate().map(term).collect::<Result<_>>()?,
                    elects_signs: matches!(self, Ties | DareTies | Della | BreadcrumbsTies),
                    normalizes: at.flag("normalize", matches!(self, Ties | Della)),
                    rescales: at.flag("rescale", self.is_random()),
                    lambda: at.number("lambda", None).unwrap_or(1.0) as f32,
                })
            }
        })
    }

    fn pruning(self, at: &TensorParameters<'_>, model: usize, dice: Dice) -> Result<Sparsifier> {
        let share = |name: &str, usual: f64| match at.number(name, Some(model)).unwrap_or(usual) {
            share @ 0.0..=1.0 => Ok(share),
            other => Err(Error::invalid(format!("{name} is from 0 to 1, and not {other}"))),
        };
        if !self.takes("density") {
            return Ok(Sparsifier::None);
        }
        let density = share("density", 1.0)?;
        Ok(match self {
            _ if density == 1.0 => Sparsifier::None,
            _ if density == 0.0 => Sparsifier::Random { density: 0.0, dice },
            DareLinear | DareTies => Sparsifier::Random { density: density as f32, dice },
            Della | DellaLinear => {
                let spread = share("epsilon", 0.15)?;
                if density - spread <= 0.0 || density + spread >= 1.0 {
                    return Err(Error::invalid(format!(
                        "a density of {density}, give or take the epsilon of {spread}, is not between 0 and 1"
                    ))
                    .with_help("a recipe can set another epsilon"));
                }
                Sparsifier::Ranked { density: density as f32, spread: spread as f32, dice }
            }
            Ties => Sparsifier::Magnitude { density, outliers: 0.0 },
            _ => Sparsifier::Magnitude { density, outliers: share("gamma", 0.01)? },
        })
    }
}
