//! What one assignment asks for, and the value that this comes to in each place.

use foldhash::HashSet;

use super::assignment::Type;
use super::find::Spot;
use super::literal::Literal;
use crate::error::{Error, Result};
use crate::format::{Format, PlainValues};
use crate::model::edit::Typing;
use crate::model::{Slice, Tensor, Value};

pub struct SetRequest<'a> {
    pub given: Literal,
    pub kind: Option<Type>,
    /// With its text.
    pub slice: Option<(Slice, &'a str)>,
    /// The stored values that it sets, by file and path.
    pub spots: HashSet<(usize, Vec<usize>)>,
}

impl SetRequest<'_> {
    /// Sets the one number at `spot`, which may be a tensor. An integer becomes a float.
    pub fn for_number(number: f64, spot: &Spot) -> Self {
        Self {
            given: Literal::Value(Value::Float(number)),
            kind: matches!(spot.value, Value::Int(_)).then_some(Type::Float),
            slice: None,
            spots: HashSet::default(),
        }
    }

    pub fn name(&self, key: &str) -> String {
        self.slice.as_ref().map_or_else(|| key.to_owned(), |(_, text)| format!("{key}[{text}]"))
    }

    pub fn part_of(&self, tensor: &Tensor) -> Result<Tensor> {
        self.slice.as_ref().map_or_else(|| Ok(tensor.clone()), |(slice, _)| tensor.select(slice))
    }

    /// The part of `tensor` that is set, and its new values. `if_resized` is advice.
    pub fn values_for(&self, tensor: &Tensor, if_resized: &str) -> Result<(Tensor, Tensor)> {
        if !tensor.has_shape() || tensor.dtype().block_elements() != 1 {
            tensor.require_data()?;
            return Err(Error::unsupported(format!(
                "values cannot be packed as {}",
                tensor.dtype()
            ))
            .with_help("state another dtype for the whole tensor, as in KEY:F16=@FILE"));
        }
        if self.slice.is_none() && tensor.element_count() != 1 && self.given.is_one_number() {
            return Err(Error::invalid(format!("it is {tensor}, and not one number"))
                .with_help("give a .npy with KEY=@FILE, or fill it with 'KEY[...]=NUMBER'"));
        }
        let part = self.part_of(tensor)?;
        let given = self.given.tensor(part.dtype())?;
        let shape = part.shape();
        let values = match given.shape() {
            own if own == shape => given,
            _ if given.element_count() == 1 => given.strided(shape, 0, &vec![0; shape.len()])?,
            own => {
                let message =
                    format!("it has the shape {shape:?}, and the new values have {own:?}");
                return Err(Error::invalid(message).with_help(if_resized));
            }
        };
        Ok((part, values))
    }

    /// The tensor that a new key gets, if it gets one.
    pub fn new_tensor(&self, format: Format) -> Result<Option<Tensor>> {
        let has_typed_lists = format.row().plain_values == PlainValues::Typed;
        let dtype = match (self.kind, &self.given) {
            (None, Literal::Array(array)) => array.dtype(),
            (Some(Type::Number(dtype)), Literal::Array(_)) => dtype,
            (Some(Type::Number(dtype)), given) if !has_typed_lists && given.is_a_list() => dtype,
            _ => return Ok(None),
        };
        self.given.tensor(dtype).map(Some)
    }

    /// A value for a file that may be able to hold only text.
    pub fn value(&self, format: Format, old: Option<&Value>) -> Result<(Value, Typing)> {
        if format.row().plain_values != PlainValues::OnlyText
            || matches!(self.given, Literal::Array(_))
        {
            return self.given.value(old, self.kind);
        }
        self.given.value(old, self.kind).and_then(|_| self.given.value(None, Some(Type::Str)))
    }
}
