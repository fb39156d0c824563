//! From what the user typed, or the file that they named, to a value of the right type.

use ckpt_numeric::DType;

use super::assignment::{Operand, Type};
use crate::error::{Error, Note, Result};
use crate::format::{self, Signature, json};
use crate::model::edit::Typing;
use crate::model::{Bytes, Tensor, Value, row_major_strides};
use crate::source::{Location, Span};
use crate::transform::fit;

/// An array becomes a list only if it is no longer than the longest vocabulary.
const MAX_LIST_ITEMS: u64 = 1 << 22;

pub enum Literal {
    Text(Span),
    Array(Tensor),
    /// From a program, so its type is no guess.
    Value(Value),
}

impl Literal {
    pub fn read(source: &Operand) -> Result<Self> {
        let file = match source {
            Operand::Text(text) => return Ok(Self::Text(Span::new_bytes(text.as_bytes()))),
            Operand::Value(Value::Tensor(array)) => {
                return array.require_data().map(|()| Self::Array(array.clone()));
            }
            Operand::Value(value) => return Ok(Self::Value(value.clone())),
            Operand::File(path) => Location::local(path).open().map_err(|error| {
                error.with_help("@ names a file to read; for text that starts with @, write @@")
            })?,
        };
        match format::detect(&file) {
            Ok(Signature::Bare(format)) if format.row().is_one_array => {
                let root = format::read(&file)?.root;
                let array = root.as_tensor().ok_or_else(|| {
                    Error::invalid("it is not an array of numbers").in_file(file.file())
                })?;
                array.require_data().map(|()| Self::Array(array.clone()))
            }
            _ => Ok(Self::Text(file)),
        }
    }

    fn text(&self) -> Result<String> {
        match self {
            Self::Text(bytes) => json::text(bytes).map_err(|error| {
                error
                    .with_kind(crate::ErrorKind::InvalidRequest)
                    .with_help("give UTF-8 text or a .npy; `ckpt get -o` saves a tensor as one")
            }),
            Self::Array(array) => {
                Err(Error::invalid(format!("it takes text, and not the array {array}")))
            }
            Self::Value(Value::Str(text)) => Ok(text.to_string()),
            Self::Value(value) => {
                serde_json::to_string(value).map_err(|error| Error::invalid(error.to_string()))
            }
        }
    }

    /// Text is stored as it is, and a template with CRLF renders otherwise than it looks.
    pub fn line_ends_note(&self, value: &Value) -> Option<Note> {
        let Self::Text(file) = self else { return None };
        (!file.file().is_empty() && value.as_str()?.contains("\r\n")).then(|| {
            Note::warning(format!(
                "{} has Windows line ends (CRLF), which are stored as they are",
                file.file()
            ))
        })
    }

    /// A number, a truth value, `None` or a list, as Python or JSON writes it, and otherwise text.
    pub fn literal(&self) -> Result<Value> {
        match self {
            Self::Array(array) => return as_lists(array),
            Self::Value(value) => return Ok(value.clone()),
            Self::Text(_) => {}
        }
        let text = self.text()?;
        let trimmed = text.trim();
        let digits = trimmed.replace('_', "");
        Ok(match &*trimmed.to_lowercase() {
            "true" => Value::Bool(true),
            "false" => Value::Bool(false),
            "none" | "null" => Value::None,
            _ if let Ok(int) = digits.parse() => Value::integer(int),
            // A number too large for a float is not infinity.
            _ if let Some(float) = digits.parse().ok().filter(|float: &f64| {
                float.is_finite() || !digits.contains(|c: char| c.is_ascii_digit())
            }) =>
            {
                Value::Float(float)
            }
            _ if trimmed.starts_with(['[', '{', '(']) => {
                let inside = trimmed.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
                let as_json = inside.map_or(trimmed.to_owned(), |inside| format!("[{inside}]"));
                json::parse(&Span::new_bytes(as_json.into_bytes()))
                    .unwrap_or_else(|_| Value::text(&text))
            }
            _ => Value::text(&text),
        })
    }

    /// With no type to go by, `2024_01` and `007` are names, which a number would not keep.
    fn guess(&self) -> Result<Value> {
        let value = self.literal()?;
        let is_a_name = |text: &String| {
            text.contains('_') || matches!(text.as_bytes(), [b'0', b'0'..=b'9', ..])
        };
        let name = value.number().and(self.text().ok()).filter(is_a_name);
        Ok(name.map_or(value, |name| Value::text(&name)))
    }

    /// The value to put in the place of `old`, or under a new key.
    pub fn value(&self, old: Option<&Value>, kind: Option<Type>) -> Result<(Value, Typing)> {
        let model = match (kind, old) {
            (None, None | Some(Value::None)) => return Ok((self.guess()?, Typing::Usual)),
            (None, Some(old)) => old.clone(),
            (Some(Type::Json), _) if matches!(self.literal()?, Value::None) => {
                return Ok((Value::None, Typing::Usual));
            }
            (Some(Type::Json), _) => {
                return Ok((
                    json::parse(&Span::new_bytes(self.text()?.into_bytes()))
                        .map_err(|error| Error::invalid(error.to_string()))?,
                    Typing::Usual,
                ));
            }
            (Some(Type::Number(dtype)), _) => {
                return Ok((numbers(&self.literal()?, dtype)?, Typing::Number(dtype)));
            }
            (Some(Type::Int), _) => Value::Int(0),
            (Some(Type::Float), _) => Value::Float(0.0),
            (Some(Type::Bool), _) => Value::Bool(false),
            (Some(Type::Str), _) => Value::text(""),
            (Some(Type::Bytes), _) => Value::Bytes(Bytes(Span::zeros(0))),
        };
        let value = match (&model, self) {
            (Value::Bytes(_), Self::Value(bytes @ Value::Bytes(_))) => bytes.clone(),
            (_, Self::Value(value)) if kind.is_none() => conform(value.clone(), &model)?,
            (Value::Str(_), _) => Value::text(&self.text()?),
            (Value::Bytes(_), Self::Text(bytes)) => Value::Bytes(Bytes(bytes.clone())),
            _ => conform(self.literal()?, &model)?,
        };
        Ok((value, if kind.is_some() { Typing::Usual } else { Typing::Kept }))
    }

    pub fn tensor(&self, dtype: DType) -> Result<Tensor> {
        let tensor = match self {
            Self::Array(array) => fit::tensor(array, dtype)?,
            _ => from_lists(&self.literal()?, dtype)?,
        };
        // Now, so that a value that does not fit is found before anything is written.
        if matches!(self, Self::Array(array) if array.dtype() != dtype) {
            tensor.bytes().for_each_part(|_, _| Ok(()))?;
        }
        Ok(tensor)
    }

    pub fn is_a_list(&self) -> bool {
        self.literal().is_ok_and(|value| value.is_array())
    }

    pub fn is_one_number(&self) -> bool {
        match self {
            Self::Array(array) => array.element_count() == 1,
            _ => self
                .literal()
                .and_then(|value| from_lists(&value, DType::F64))
                .is_ok_and(|tensor| tensor.element_count() == 1),
        }
    }
}

/// `new` with the type of `old`.
fn conform(new: Value, old: &Value) -> Result<Value> {
    Ok(match (old, &new) {
        (Value::Int(_) | Value::BigInt(_), Value::Float(float))
            if float.fract() == 0.0 && float.abs() <= 2f64.powi(53) =>
        {
            Value::Int(*float as i64)
        }
        (Value::Float(_), Value::Int(_) | Value::Float(_)) => {
            Value::Float(new.number().unwrap_or_default())
        }
        (Value::Float32(_), Value::Int(_) | Value::Float(_)) => numbers(&new, DType::F32)?,
        (Value::Bool(_), Value::Int(flag @ (0 | 1))) => Value::Bool(*flag == 1),
        (Value::Symbol(name), Value::Str(text))
            if name.starts_with("torch.") && DType::parse(name).is_some() =>
        {
            let name = DType::parse(text).and_then(DType::torch_name);
            Value::Symbol(
                format!(
                    "torch.{}",
                    name.ok_or_else(|| Error::invalid(format!(
                        "{new} is not one of torch's dtypes"
                    )))?
                )
                .into(),
            )
        }
        (Value::List(models), Value::List(items)) if !old.holds_tensors() => {
            let item = |(at, item): (usize, &Value)| {
                models
                    .get(at)
                    .or(models.last())
                    .map_or(Ok(item.clone()), |model| conform(item.clone(), model))
            };
            Value::List(items.iter().enumerate().map(item).collect::<Result<_>>()?)
        }
        (Value::Int(_) | Value::BigInt(_), Value::Int(_) | Value::BigInt(_))
        | (Value::Bool(_), Value::Bool(_))
        | (Value::Str(_) | Value::Bytes(_), Value::Str(_))
        | (Value::None, _) => new,
        (Value::Map(_) | Value::List(_), _) if old.holds_tensors() || old.as_list().is_none() => {
            let inside =
                crate::text::some_of(old.children().map(|(name, _)| name.as_key().into_owned()), 5);
            return Err(Error::invalid("it holds other values")
                .with_help(format!("set one of those under it: {inside}")));
        }
        _ => {
            let error = Error::invalid(format!("it is {}, and {new} is not", type_name(old).1));
            return Err(error.with_help(format!(
                "to change its type, state the new one, as in KEY:{}=VALUE",
                type_name(&new).0
            )));
        }
    })
}

/// What states the type, and the type in words.
fn type_name(value: &Value) -> (&'static str, &'static str) {
    match value {
        Value::Bool(_) => ("bool", "a truth value"),
        Value::Int(_) | Value::BigInt(_) => ("int", "an integer"),
        Value::Float(_) | Value::Float32(_) => ("float", "a float"),
        Value::Str(_) | Value::Bytes(_) => ("str", "text"),
        Value::List(_) => ("json", "a list"),
        _ => ("json", "a class or a constant"),
    }
}

/// A number, or a list of them, as `dtype` holds it.
fn numbers(value: &Value, dtype: DType) -> Result<Value> {
    if let Some(items) = value.as_list() {
        return items
            .iter()
            .map(|item| numbers(item, dtype))
            .collect::<Result<_>>()
            .map(Value::List);
    }
    let stored = ckpt_numeric::decode(dtype, &fit::number(value, dtype)?).unwrap_or_default();
    Ok(match stored.first().map_or(Value::None, |&scalar| scalar.into()) {
        Value::Float(float) if dtype == DType::F32 => Value::Float32(float as f32),
        other => other,
    })
}

fn from_lists(value: &Value, dtype: DType) -> Result<Tensor> {
    fn fill(value: &Value, shape: &[u64], dtype: DType, bytes: &mut Vec<u8>) -> Result<()> {
        match (value.as_list(), shape) {
            (None, []) => fit::number(value, dtype).map(|element| bytes.extend(element)),
            (Some(items), [len, inner @ ..]) if items.len() as u64 == *len => {
                items.iter().try_for_each(|item| fill(item, inner, dtype, bytes))
            }
            _ => Err(Error::invalid("the lists are not all of one length")),
        }
    }
    let lists = std::iter::successors(value.as_list(), |items| items.first()?.as_list());
    let (shape, mut bytes): (Vec<u64>, _) =
        (lists.map(|items| items.len() as u64).collect(), Vec::new());
    fill(value, &shape, dtype, &mut bytes)?;
    Tensor::stored(dtype, &shape, &Span::new_bytes(bytes), 0)
}

fn as_lists(array: &Tensor) -> Result<Value> {
    fn nest(values: &[Value], shape: &[u64]) -> Value {
        let (Some(&len), Some(&step)) = (shape.first(), row_major_strides(shape).first()) else {
            return values[0].clone();
        };
        Value::List(
            (0..len as usize).map(|at| nest(&values[at * step as usize..], &shape[1..])).collect(),
        )
    }
    if array.shape().iter().map(|&size| size.max(1)).product::<u64>() > MAX_LIST_ITEMS {
        return Err(Error::invalid(format!(
            "it is not a tensor, and the array {array} is too large for a list"
        )));
    }
    let values: Vec<Value> =
        array.values(0..array.element_count())?.into_iter().map(Value::from).collect();
    Ok(nest(&values, array.shape()))
}
