//! The files that a command wrote, or would write.

use std::io;

use ckpt::{Conversion, Written};

use super::style;
use super::table::{self, Column};
use super::units::{counted, size};
use crate::console::Console;

/// How much is said of each file.
#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    Files,
    Tensors,
}

impl Detail {
    pub fn tensors_if(is_wanted: bool) -> Self {
        if is_wanted { Self::Tensors } else { Self::Files }
    }
}

pub fn print(
    console: &mut Console,
    conversion: &Conversion,
    verb: &str,
    detail: Detail,
) -> io::Result<()> {
    if console.json {
        console.print_json(conversion)?;
    } else {
        print_files(console, &conversion.files, verb, detail)?;
    }
    console.notes(&conversion.notes);
    Ok(())
}

fn print_files(
    console: &mut Console,
    files: &[Written],
    verb: &str,
    detail: Detail,
) -> io::Result<()> {
    let mut rows = Vec::new();
    for Written { path, bytes, tensors, .. } in files {
        let contents =
            if tensors.is_empty() { String::new() } else { counted(tensors.len(), "tensor") };
        rows.push([format!("{verb} {path}"), size(*bytes), contents]);
        if detail == Detail::Tensors {
            rows.extend(tensors.iter().map(|entry| {
                [
                    format!("  {}", entry.name),
                    size(entry.tensor.byte_len()),
                    entry.tensor.to_string(),
                ]
            }));
        }
    }
    let columns =
        [Column::Left(style::PLAIN), Column::Right(style::PLAIN), Column::Left(style::TENSOR)];
    table::print(console, columns, &rows)
}
