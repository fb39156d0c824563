//! An outline as a tree of lines.

use std::io::{self, Write};

use anstyle::Style;
use ckpt::{Outline, Variant};

use super::escape::width;
use super::{style, units};
use crate::console::Console;

/// Longer names do not push their siblings' values out.
const MAX_ALIGNED_WIDTH: usize = 44;

pub fn print(console: &mut Console, title: &str, root: &Outline) -> io::Result<()> {
    line(console, "", "", title, root, 0)?;
    children(console, "", root)
}

fn children(console: &mut Console, indent: &str, parent: &Outline) -> io::Result<()> {
    let with_values = parent.children.iter().filter(|child| !child.values.is_empty());
    let column = with_values
        .map(|child| width(&child.name))
        .filter(|&width| width <= MAX_ALIGNED_WIDTH)
        .max()
        .unwrap_or(0);
    let has_more = parent.omitted > 0 && !parent.children.is_empty();
    for (at, child) in parent.children.iter().enumerate() {
        let is_last = at + 1 == parent.children.len() && !has_more;
        let (branch, trunk) = if is_last { ("└─ ", "   ") } else { ("├─ ", "│  ") };
        let inner = format!("{indent}{trunk}");
        line(console, &format!("{indent}{branch}"), &inner, &child.name, child, column)?;
        children(console, &inner, child)?;
    }
    if has_more {
        let more = format!(
            "{indent}└─ … {} more (--no-fold shows all)",
            units::grouped(parent.omitted as u64)
        );
        let more = console.paint(style::FAINT, &more);
        writeln!(console.out(), "{more}")?;
    }
    Ok(())
}

/// One node: on one line, or on one for each variant.
fn line(
    console: &mut Console,
    branch: &str,
    trunk: &str,
    name: &str,
    node: &Outline,
    column: usize,
) -> io::Result<()> {
    let is_leaf = node.children.is_empty() && node.omitted == 0;
    let (lead, label) = (
        console.paint(style::FAINT, branch),
        console.paint(if is_leaf { style::PLAIN } else { style::STRONG }, name),
    );
    write!(console.out(), "{lead}{label}")?;
    let column = column.max(width(name));
    for (at, Variant { text, is_tensor, only, .. }) in node.values.iter().enumerate() {
        if at == 0 {
            write!(console.out(), "{:1$}", "", (column - width(name)).min(MAX_ALIGNED_WIDTH))?;
        } else {
            let trunk = console.paint(style::FAINT, trunk);
            write!(console.out(), "\n{trunk}{:1$}", "", column.min(200))?;
        }
        field(console, if *is_tensor { style::TENSOR } else { style::VALUE }, Some(text.clone()))?;
        field(console, style::EXCEPTION, only.as_ref().map(|only| format!("in {only}")))?;
    }
    field(console, style::VALUE, node.class.clone())?;
    field(console, style::EXCEPTION, node.only.as_ref().map(|only| format!("only in {only}")))?;
    let hidden = (node.children.is_empty() && node.omitted > 0)
        .then(|| format!("… {} inside", units::grouped(node.omitted as u64)));
    let tensors = (!is_leaf && node.tensor_count > 0)
        .then(|| units::counted(node.tensor_count as usize, "tensor"));
    let size = (!is_leaf && node.bytes > 0).then(|| units::size(node.bytes));
    field(console, style::FAINT, Some(units::listed([hidden, tensors, size])))?;
    writeln!(console.out())
}

fn field(console: &mut Console, style: Style, text: Option<String>) -> io::Result<()> {
    let Some(text) = text.filter(|text| !text.is_empty()) else { return Ok(()) };
    let painted = console.paint(style, &text);
    write!(console.out(), "  {painted}")
}
