//! A tensor as nested JSON lists, in constant memory.

use std::io::Write;

use ckpt::{Scalar, Tensor, Value};

use crate::console::Console;

const BATCH: u64 = 1 << 16;

pub fn write(console: &mut Console, tensor: &Tensor) -> anyhow::Result<()> {
    let mut values = Values { tensor, batch: Vec::new().into_iter(), read: 0 };
    // An unreadable tensor should fail before a bracket is printed.
    values.refill()?;
    write_axes(console, tensor.shape(), &mut values)
}

fn write_axes(console: &mut Console, shape: &[u64], values: &mut Values<'_>) -> anyhow::Result<()> {
    let Some((&size, inner)) = shape.split_first() else {
        return Ok(console.write_json(&values.next()?.map(Value::from))?);
    };
    console.out().write_all(b"[")?;
    for at in 0..size {
        console.out().write_all(if at > 0 { b"," } else { b"" })?;
        write_axes(console, inner, values)?;
    }
    Ok(console.out().write_all(b"]")?)
}

struct Values<'a> {
    tensor: &'a Tensor,
    batch: std::vec::IntoIter<Scalar>,
    read: u64,
}

impl Values<'_> {
    fn refill(&mut self) -> ckpt::Result<()> {
        let end = (self.read + BATCH).min(self.tensor.element_count());
        self.batch = self.tensor.values(self.read..end)?.into_iter();
        self.read = end;
        Ok(())
    }

    fn next(&mut self) -> ckpt::Result<Option<Scalar>> {
        if self.batch.len() == 0 {
            self.refill()?;
        }
        Ok(self.batch.next())
    }
}
