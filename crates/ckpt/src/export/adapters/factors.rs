//! Adding the products of an adapter's factors to the weights that they belong to.

use ckpt_numeric::DType;

use super::peft::Merger;
use super::ties::Ties;
use super::weights::BaseTensor;
use crate::arch::peft::Factors;
use crate::arch::transformers::{stack, unstack};
use crate::error::{Error, Result};
use crate::model::{Tensor, key};
use crate::text::some_of;
use crate::transform::low_rank;
use crate::transform::magnitude::{self, Outputs};

/// What torch's own attention calls its fused queries, keys and values.
const FUSED_ATTENTION: &str = "in_proj_weight";

pub fn fold_all(
    merger: &mut Merger<'_>,
    all: &[Factors],
    strength: f64,
    ties: &mut Ties,
) -> Result<()> {
    let mut updates = Vec::new();
    for factors in all {
        updates
            .push(Update::place(merger, factors).map_err(|error| error.at_key(&factors.module))?);
    }
    // The experts' weights of one adapter all have their axes the same way round.
    let mut shown =
        updates.iter().filter(|update| update.experts > 1).filter_map(|update| update.outputs);
    let of_experts = shown.next();
    for update in updates {
        ties.touch(&update.site, merger)?;
        let module = &update.factors.module;
        update.fold(merger, strength, of_experts).map_err(|error| error.at_key(module))?;
    }
    Ok(())
}

/// The parameters of `module` that the config's `target_parameters` name.
pub fn targeted_parameters(merger: &Merger<'_>, module: &str) -> Vec<(String, BaseTensor)> {
    let names = merger.settings.parameter_names().into_iter().map(|leaf| key::join(module, &leaf));
    let targeted = names.filter(|name| merger.settings.targets_parameter(name));
    targeted.filter_map(|name| Some((name.clone(), merger.find(&name)?))).collect()
}

/// A weight that factors of `module` may belong to.
pub fn any_weight_of(merger: &Merger<'_>, module: &str) -> Option<BaseTensor> {
    let parameter = targeted_parameters(merger, module).pop().map(|(_, site)| site);
    parameter.or_else(|| {
        ["weight", FUSED_ATTENTION].iter().find_map(|leaf| merger.find(&key::join(module, leaf)))
    })
}

/// Factors, and the weight that they belong to.
struct Update<'a> {
    factors: &'a Factors,
    site: BaseTensor,
    /// The name that the config's patterns are matched against.
    target: String,
    /// How many matrices the weight has along its first axis, each with factors of its own.
    experts: u64,
    /// Where the weight has its outputs, if its shape tells.
    outputs: Option<Outputs>,
}

impl<'a> Update<'a> {
    fn place(merger: &Merger<'_>, factors: &'a Factors) -> Result<Self> {
        let module = &factors.module;
        let parameters = targeted_parameters(merger, module);
        if parameters.is_empty() {
            let site = any_weight_of(merger, module);
            let site =
                site.ok_or_else(|| merger.weights.lacks(module, &key::join(module, "weight")))?;
            let outputs = only(&orientations(merger.weights.get(&site)?.shape(), factors));
            return Ok(Self { factors, site, target: module.clone(), experts: 1, outputs });
        }
        // PEFT wraps a module once for each parameter, and only the shapes say which is for which.
        let mut fitting = Vec::new();
        for (target, site) in parameters {
            let weight = merger.weights.get(&site)?;
            let (experts, matrix) = match weight.shape() {
                [experts, matrix @ ..] if matrix.len() == 2 => (*experts, matrix),
                matrix => (1, matrix),
            };
            if let ways @ [_, ..] = &orientations(matrix, factors)[..] {
                let outputs = only(ways);
                fitting.push(Self { factors, site, target, experts, outputs });
            }
        }
        match fitting.len() {
            1 => Ok(fitting.swap_remove(0)),
            0 => Err(Error::invalid("its factors fit none of its target_parameters")
                .with_help("the adapter is for another model")),
            _ => Err(Error::unsupported(format!(
                "its factors could belong to any of {}",
                some_of(fitting.iter().map(|update| &update.target), 4)
            ))
            .with_help("merge it with PEFT's merge_and_unload")),
        }
    }

    fn fold(
        &self,
        merger: &mut Merger<'_>,
        strength: f64,
        of_experts: Option<Outputs>,
    ) -> Result<()> {
        let Factors { module, down, up, bias, magnitude, .. } = self.factors;
        let stated = merger.settings.rank(&self.target)?;
        let all_ranks = down.shape().first().copied().unwrap_or(0);
        if all_ranks == 0 || stated * self.experts as f64 != all_ranks as f64 {
            let error =
                Error::invalid(format!("the config gives it the rank {stated}, and it is {down}"));
            return Err(error.with_help("mend adapter_config.json"));
        }
        if magnitude.is_some() && merger.weights.before_earlier_adapters(&self.site).is_some() {
            let help = "if this adapter was trained on top of the earlier one, merge them with two commands";
            return Err(Error::invalid(
                "an earlier adapter has changed it, and a DoRA does not add to that",
            )
            .with_help(help));
        }
        let rank = all_ranks / self.experts;
        let scale = (merger.settings.scale(&self.target)? * strength) as f32;
        let weight = merger.weights.get(&self.site)?;
        let is_stacked = weight.shape().len() == 3 && self.target != *module;
        let outputs = match self.outputs {
            Some(outputs) => outputs,
            None if is_stacked => self.outputs_of_square_experts(merger, of_experts)?,
            // PEFT takes a targeted parameter as a linear layer's, whatever layer it is in.
            None if self.target != *module => Outputs::Rows,
            None => self.outputs_of_square(merger, &weight),
        };

        // A convolution's factors are matrices once their kernels are flattened.
        let downs =
            unstack(&down.cut(0, &[self.experts, rank, down.element_count() / all_ranks])?)?;
        let ups = up
            .cut(0, &[up.element_count() / all_ranks, rank, self.experts])?
            .permuted(&[2, 0, 1])?;
        let matrices = if is_stacked { unstack(&weight)? } else { vec![weight] };
        let sum = |((matrix, down), up): ((&Tensor, Tensor), Tensor)| match outputs {
            Outputs::Rows => low_rank::add(matrix, &up, &down, scale),
            Outputs::Columns => {
                low_rank::add(matrix, &down.permuted(&[1, 0])?, &up.permuted(&[1, 0])?, scale)
            }
        };
        let mut sums =
            matrices.iter().zip(downs).zip(unstack(&ups)?).map(sum).collect::<Result<Vec<_>>>()?;
        let mut merged = if is_stacked { stack(&sums)? } else { sums.swap_remove(0) };
        if let Some(magnitude) = magnitude {
            merged = magnitude::rescaled(&merged, magnitude, outputs)?;
        }
        merger.weights.put(&self.site, merged)?;

        let Some(bias) = bias else { return Ok(()) };
        let name = key::join(module, "bias");
        let site = merger.find(&name).ok_or_else(|| {
            Error::unsupported(
                "the adapter has a bias for it, and the base model's layer has none to add that to",
            )
        })?;
        let one = Tensor::from_bytes(DType::F32, &[1, 1], 1f32.to_le_bytes().to_vec())?;
        let column = bias.cut(0, &[bias.element_count(), 1])?;
        let sum = low_rank::add(&merger.weights.get(&site)?, &column, &one, scale)?;
        merger.weights.put(&site, sum)
    }

    /// The kind of layer decides, as it does in PEFT, whose `fan_in_fan_out` is the last resort.
    fn outputs_of_square(&self, merger: &Merger<'_>, weight: &Tensor) -> Outputs {
        let module = self.site.name().trim_end_matches(".weight");
        // Where the class is not known, the fused weight beside a `c_proj` shows what kind both are.
        let by_neighbour = || {
            let fused = merger.find(&format!("{}c_attn.weight", module.strip_suffix("c_proj")?))?;
            Some(merger.weights.get(&fused).ok()?.shape().is_sorted())
        };
        let is_conv1d = || {
            let known = merger.anatomy.is_conv1d(module).or_else(by_neighbour);
            weight.shape().len() == 2 && known.unwrap_or(merger.settings.fan_in_fan_out())
        };
        if self.factors.is_embedding || is_conv1d() { Outputs::Columns } else { Outputs::Rows }
    }

    fn outputs_of_square_experts(
        &self,
        merger: &Merger<'_>,
        of_others: Option<Outputs>,
    ) -> Result<Outputs> {
        let by_class = || match merger.settings.knows_experts_axes()? {
            true if !merger.anatomy.transposes_experts(&self.target)? => Some(Outputs::Rows),
            _ => Some(Outputs::Columns),
        };
        // A square weight that may be stored either way is loaded as it is, whatever the others are.
        let shown = if merger.weights.is_either_way(&self.site) { None } else { of_others };
        by_class().or(shown).ok_or_else(|| {
            Error::unsupported(
                "its experts are square, and nothing says which of their axes has the outputs",
            )
            .with_help("merge it with PEFT's merge_and_unload")
        })
    }
}

/// Where a matrix of `shape` can have its outputs, if it is to take `factors`: nowhere, or in one or both ways.
fn orientations(shape: &[u64], Factors { down, up, .. }: &Factors) -> Vec<Outputs> {
    let Some(&rank @ 1..) = down.shape().first() else { return Vec::new() };
    let [outputs, inputs] = [up, down].map(|factor| factor.element_count() / rank);
    let ways = [(Outputs::Rows, [outputs, inputs]), (Outputs::Columns, [inputs, outputs])];
    ways.into_iter().filter(|(_, sides)| shape == sides).map(|(way, _)| way).collect()
}

fn only(ways: &[Outputs]) -> Option<Outputs> {
    if let [way] = ways { Some(*way) } else { None }
}
