//! An outline as a tree of lines.

use std::io::{self, Write};

use anstyle::Style;
use ckpt::{Outline, OutlineValue};

use super::escape::width;
use super::{style, units};
use crate::console::Console;

/// Longer names do not push their siblings' values out.
const MAX_ALIGNED_WIDTH: usize = 44;
/// A layer's few tensors share its line if they take no more than this.
const MAX_INLINE_WIDTH: usize = 84;

/// With `compact`, a layer such as a `Linear` takes one line.
pub fn print(console: &mut Console, title: &str, root: &Outline, compact: bool) -> io::Result<()> {
    let mut printer = Printer { console, compact };
    printer.line("", "", title, root, 0)?;
    printer.children("", root)
}

struct Printer<'a> {
    console: &'a mut Console,
    compact: bool,
}

impl Printer<'_> {
    fn children(&mut self, indent: &str, parent: &Outline) -> io::Result<()> {
        let aligned = parent
            .children
            .iter()
            .filter(|child| !child.values.is_empty() || self.is_inline(child));
        let widths = aligned.map(|child| width(&child.name));
        let column = widths.filter(|&width| width <= MAX_ALIGNED_WIDTH).max().unwrap_or(0);
        let has_more = parent.omitted > 0 && !parent.children.is_empty();
        for (at, child) in parent.children.iter().enumerate() {
            let is_last = at + 1 == parent.children.len() && !has_more;
            let (branch, trunk) = if is_last { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            let branch = format!("{indent}{branch}");
            let trunk = format!("{indent}{trunk}");
            if self.is_inline(child) {
                self.inline(&branch, child, column)?;
            } else {
                self.line(&branch, &trunk, &child.name, child, column)?;
                self.children(&trunk, child)?;
            }
        }
        if has_more {
            let more = units::grouped(parent.omitted as u64);
            self.write(style::FAINT, &format!("{indent}└─ … {more} more (--no-fold shows all)"))?;
            writeln!(self.console.out())?;
        }
        Ok(())
    }

    fn is_inline(&self, node: &Outline) -> bool {
        let width_of = |child: &Outline| match (&child.values[..], &child.children[..], &child.only)
        {
            ([OutlineValue { is_tensor: true, only: None, text, .. }], [], None)
                if child.omitted == 0 =>
            {
                Some(width(&child.name) + width(text) + 3)
            }
            _ => None,
        };
        let is_bare = node.values.is_empty() && node.class.is_none() && node.only.is_none();
        let total: Option<usize> = node.children.iter().map(width_of).sum();
        self.compact
            && is_bare
            && total.is_some_and(|total| (1..=MAX_INLINE_WIDTH).contains(&total))
    }

    fn inline(&mut self, branch: &str, node: &Outline, column: usize) -> io::Result<()> {
        self.write(style::FAINT, branch)?;
        self.write(style::PLAIN, &node.name)?;
        self.pad(column.saturating_sub(width(&node.name)))?;
        for (at, child) in node.children.iter().enumerate() {
            self.write(
                style::PLAIN,
                &format!("{} {} ", if at == 0 { " " } else { "," }, child.name),
            )?;
            self.write(style::TENSOR, &child.values[0].text)?;
        }
        writeln!(self.console.out())
    }

    /// One node: on one line, or on one for each variant.
    fn line(
        &mut self,
        branch: &str,
        trunk: &str,
        name: &str,
        node: &Outline,
        column: usize,
    ) -> io::Result<()> {
        let is_leaf = node.children.is_empty() && node.omitted == 0;
        self.write(style::FAINT, branch)?;
        self.write(if is_leaf { style::PLAIN } else { style::STRONG }, name)?;
        for (at, OutlineValue { text, is_tensor, only, .. }) in node.values.iter().enumerate() {
            if at == 0 {
                self.pad(column.saturating_sub(width(name)))?;
            } else {
                writeln!(self.console.out())?;
                self.write(style::FAINT, trunk)?;
                self.pad(column.max(width(name)))?;
            }
            self.field(if *is_tensor { style::TENSOR } else { style::VALUE }, Some(text.clone()))?;
            self.field(style::EXCEPTION, only.as_ref().map(|only| format!("in {only}")))?;
        }
        self.field(style::VALUE, node.class.clone())?;
        self.field(style::EXCEPTION, node.only.as_ref().map(|only| format!("only in {only}")))?;
        if !is_leaf {
            let hidden = node
                .children
                .is_empty()
                .then(|| format!("… {} inside", units::grouped(node.omitted as u64)));
            let tensors = (node.tensor_count > 0)
                .then(|| units::counted(node.tensor_count as usize, "tensor"));
            let size = (node.bytes > 0).then(|| units::size(node.bytes));
            self.field(style::FAINT, Some(units::listed([hidden, tensors, size])))?;
        }
        writeln!(self.console.out())
    }

    fn field(&mut self, style: Style, text: Option<String>) -> io::Result<()> {
        match text.filter(|text| !text.is_empty()) {
            Some(text) => self.pad(2).and_then(|()| self.write(style, &text)),
            None => Ok(()),
        }
    }

    fn write(&mut self, style: Style, text: &str) -> io::Result<()> {
        let painted = self.console.paint(style, text);
        write!(self.console.out(), "{painted}")
    }

    fn pad(&mut self, columns: usize) -> io::Result<()> {
        self.console.out().write_all(" ".repeat(columns).as_bytes())
    }
}
