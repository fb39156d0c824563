//! What one `torch.optim` state dict says of itself.

use foldhash::HashMap;

use crate::model::Value;

/// The fields that have their parameter's shape, in torch's optimizers and those of bitsandbytes.
const WHOLE_FIELDS: [&str; 6] =
    ["exp_avg_sq", "exp_avg", "momentum_buffer", "square_avg", "sum", "state1"];
/// Each counter is a read, and on a server a request.
const STEPS_SAMPLED: usize = 4;

#[derive(Clone, Copy)]
pub struct OptimizerState<'a>(&'a Value);

/// One parameter of a group.
pub struct Parameter {
    /// Its key in the state.
    pub number: String,
    /// Unless it has had no gradient, or the optimizer keeps nothing that shows it.
    pub shape: Option<Vec<u64>>,
}

impl<'a> OptimizerState<'a> {
    pub fn of(value: &'a Value) -> Option<Self> {
        super::is_one(value).then_some(Self(value))
    }

    fn groups(self) -> &'a [Value] {
        self.0.child("param_groups").and_then(Value::as_list).unwrap_or_default()
    }

    fn states(self) -> &'a [(Value, Value)] {
        self.0.child("state").map(Value::entries).unwrap_or_default()
    }

    /// Whether it keeps nothing for any parameter, as before its first step.
    pub fn is_blank(self) -> bool {
        self.states().is_empty()
    }

    /// Whether it has state from its first step on, as Adam and Adafactor have, and plain SGD has not.
    pub fn keeps_moments(self) -> bool {
        let keeps = |group: &Value| {
            ["betas", "decay_rate", "alpha"].iter().any(|key| group.child(key).is_some())
                || group.child("momentum").and_then(Value::number).is_some_and(|it| it > 0.0)
        };
        self.groups().iter().any(keeps)
    }

    /// The steps that it has taken. A parameter that is not always used has taken fewer.
    pub fn step(self) -> Option<u64> {
        let states = self.states();
        let sample = states.iter().step_by(states.len().div_ceil(STEPS_SAMPLED).max(1));
        let holders = sample.chain(states.last()).map(|(_, state)| state);
        // Fused optimizers count in the group.
        let step = |holder: &Value| holder.child("step")?.counter();
        holders.filter_map(step).max().or_else(|| self.groups().iter().filter_map(step).max())
    }

    /// Of the first group.
    pub fn learning_rate(self) -> Option<f64> {
        self.groups().first()?.child("lr")?.number()
    }

    /// The parameters of each group.
    pub fn members(self) -> Vec<Vec<Parameter>> {
        let states: HashMap<_, &Value> =
            self.states().iter().map(|(number, state)| (number.as_key(), state)).collect();
        let members = |group: &Value| {
            // GaLore and its kin keep moments of a lower rank.
            let is_projected = group.child("rank").is_some();
            let member = |number: &Value| {
                let state = if is_projected { None } else { states.get(&number.as_key()) };
                let shape = state.and_then(|state| shape_of(state));
                Parameter { number: number.as_key().into_owned(), shape }
            };
            let numbers = group.child("params").and_then(Value::as_list).unwrap_or_default();
            numbers.iter().map(member).collect()
        };
        self.groups().iter().map(members).collect()
    }

    /// For each number, the name that the groups give it.
    pub fn stated_names(self) -> Option<HashMap<String, String>> {
        let text = |value: &Value| value.as_key().into_owned();
        let mut names = HashMap::default();
        for group in self.groups() {
            let numbers = group.child("params")?.as_list()?.iter().map(text);
            names.extend(numbers.zip(group.child("param_names")?.as_list()?.iter().map(text)));
        }
        Some(names).filter(|names| !names.is_empty())
    }
}

fn shape_of(state: &Value) -> Option<Vec<u64>> {
    let shape = |field: &str| Some(state.child(field)?.as_tensor()?.shape());
    // Adafactor keeps the means of a matrix's rows and columns.
    if let (Some(rows), Some([.., columns])) = (shape("exp_avg_sq_row"), shape("exp_avg_sq_col")) {
        return Some([rows, &[*columns]].concat());
    }
    WHOLE_FIELDS.into_iter().find_map(shape).map(<[u64]>::to_vec)
}
