//! Keeping once what many files repeat.
//!
//! A thousand ranks' files can each list every parameter's name and shape. Held apart, that is
//! more memory than the whole conversion needs.

use std::sync::Arc;

use super::{Map, Value};

impl Value {
    /// Makes every part of this value that equals the same part of `model` be that part, and
    /// returns whether all of it does. Tensors count as equal only if they are empty.
    pub(crate) fn share_with(&mut self, model: &Value) -> bool {
        let is_equal = match (&mut *self, model) {
            (Self::None, Self::None) => true,
            (Self::Bool(own), Self::Bool(other)) => own == other,
            (Self::Int(own), Self::Int(other)) => own == other,
            (Self::Float(own), Self::Float(other)) => own.to_bits() == other.to_bits(),
            (Self::Str(own), Self::Str(other)) | (Self::Symbol(own), Self::Symbol(other)) => {
                own == other
            }
            (Self::Tensor(own), Self::Tensor(other)) => {
                own.shape().contains(&0)
                    && (own.dtype(), own.shape()) == (other.dtype(), other.shape())
            }
            (Self::List(own), Self::List(other)) => {
                let items = Arc::make_mut(own).iter_mut().zip(other.iter());
                items.map(|(own, other)| own.share_with(other)).filter(|&is_equal| is_equal).count()
                    == other.len()
                    && own.len() == other.len()
            }
            (Self::Map(own), Self::Map(other)) => {
                let Map { class, entries } = Arc::make_mut(own);
                let pairs = entries.iter_mut().zip(&other.entries);
                let equal = pairs
                    .map(|(own, other)| own.0.share_with(&other.0) & own.1.share_with(&other.1))
                    .filter(|&is_equal| is_equal);
                equal.count() == other.entries.len()
                    && entries.len() == other.entries.len()
                    && *class == other.class
            }
            _ => false,
        };
        if is_equal {
            self.clone_from(model);
        }
        is_equal
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{dict, sizes};

    #[test]
    fn equal_parts_are_shared_and_others_are_kept() {
        let state = |step| dict([("shape", sizes(&[2, 3])), ("step", Value::Int(step))]);
        let model = state(1);
        let mut other = state(2);
        assert!(!other.share_with(&model));
        assert_eq!(other.to_string(), state(2).to_string());
        let shape = |state: &Value| state.child("shape").unwrap().as_list().unwrap().as_ptr();
        assert_eq!(shape(&other), shape(&model));
    }
}
