//! Which optimizer some state is of, by what `torch.optim` and its kin call their tensors.

use foldhash::HashSet;
use indexmap::IndexSet;
use serde::Serialize;

use crate::model::{Entry, Value, key};

/// What an optimizer keeps for each parameter. The first that is found names it.
const FIELDS: &[(&str, &str)] = &[
    ("max_exp_avg_sq", "Adam with AMSGrad"),
    ("exp_inf", "Adamax"),
    ("exp_avg_sq_row", "Adafactor"),
    ("exp_avg_sq_col", "Adafactor"),
    ("row_var", "Adafactor"),
    ("col_var", "Adafactor"),
    ("exp_avg_sq", "Adam"),
    ("exp_avg", "Lion"),
    ("acc_delta", "Adadelta"),
    ("square_avg", "RMSprop"),
    ("momentum_buffer", "SGD with momentum"),
    ("sum", "Adagrad"),
    ("state1", "bitsandbytes"),
    ("state2", "bitsandbytes"),
];

/// A file of an optimizer's state, with no model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Optimizer {
    /// Such as `AdamW`. Before torch 2.6, a file does not tell that from `Adam`.
    pub name: &'static str,
    /// What it keeps for a parameter, such as `exp_avg`.
    pub fields: Vec<String>,
    /// How many parameter tensors it has state for.
    pub tensor_count: usize,
}

impl Optimizer {
    /// `None` unless a good share of `entries`, which are in the file `root`, is such state.
    pub(crate) fn of(entries: &[Entry], root: &Value) -> Option<Self> {
        let states = entries.iter().filter(|entry| !entry.tensor.shape().is_empty());
        let states: Vec<(&str, &str)> = states.map(|it| key::split_leaf(&it.name)).collect();
        let is_known = |field: &str| FIELDS.iter().any(|row| row.0 == field);
        let owners = states.iter().filter(|(_, field)| is_known(field)).map(|(owner, _)| *owner);
        let owners: HashSet<&str> = owners.collect();
        let fields =
            Vec::from_iter(states.iter().filter(|it| owners.contains(it.0)).map(|it| it.1));
        if fields.len() * 2 < states.len() {
            return None;
        }
        let fields = IndexSet::<&str>::from_iter(fields);
        let setting = |name: &str| key::lookup(root, &format!("param_groups.0.{name}"));
        let name = match FIELDS.iter().find(|row| fields.contains(row.0))?.1 {
            "Adam" if matches!(setting("decoupled_weight_decay"), Some(Value::Bool(true))) => {
                "AdamW"
            }
            "SGD with momentum" if setting("ns_steps").is_some() => "Muon",
            name => name,
        };
        let fields = fields.into_iter().map(str::to_owned).collect();
        Some(Self { name, fields, tensor_count: owners.len() })
    }
}
