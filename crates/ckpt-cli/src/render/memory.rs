//! The memory that a model needs, in words.

use std::io::{self, Write};

use ckpt::{Fitting, Memory, Quantization};

use super::style;
use super::table::{self, Column};
use super::units::{grouped, listed, size};
use crate::console::Console;

pub fn print(console: &mut Console, memory: &Memory) -> io::Result<()> {
    let tokens = format!("{} tokens", grouped(memory.context));
    let parts = listed([
        Some(format!("{} of weights", size(memory.weights))),
        Some(format!("{} of {} KV cache", size(memory.kv_cache), memory.cache_dtype)),
        (memory.kv_padding > 0)
            .then(|| format!("{} that llama.cpp keeps spare", size(memory.kv_padding))),
    ]);
    let mut rows = vec![
        [
            "  memory".to_owned(),
            format!("{} for {tokens}, before the program's own buffers", size(memory.total)),
        ],
        [String::new(), parts],
    ];
    if let Some(fit) = &memory.fit {
        rows.push([format!("  in {}", size(fit.budget)), verdict(fit, &tokens)]);
    }
    writeln!(console.out())?;
    table::print(console, [Column::Left(style::FAINT), Column::Left(style::PLAIN)], &rows)?;
    match memory.fit.as_ref().filter(|fit| !fit.fits && !fit.quantizations.is_empty()) {
        Some(fit) => print_quantizations(console, fit),
        None => Ok(()),
    }
}

fn verdict(fit: &Fitting, tokens: &str) -> String {
    let as_it_is = match (fit.fits, fit.largest_context) {
        (true, most) => return format!("it fits, with up to {} tokens", grouped(most)),
        (false, 0) => "it does not fit".to_owned(),
        (false, most) => format!("it fits only with up to {} tokens", grouped(most)),
    };
    match fit.best_quantization {
        Some(best) => format!("{as_it_is}; {best} is the best that fits with {tokens}"),
        None if fit.quantizations.is_empty() => as_it_is,
        None => format!("{as_it_is}; no quantization fits with {tokens}"),
    }
}

fn print_quantizations(console: &mut Console, fit: &Fitting) -> io::Result<()> {
    let row = |it: &Quantization| {
        let most =
            if it.largest_context == 0 { "-".to_owned() } else { grouped(it.largest_context) };
        [format!("  {}", it.name), size(it.weights), size(it.total), most]
    };
    let head = ["  as", "weights", "with cache", "largest context"].map(str::to_owned);
    let rows: Vec<_> = [head].into_iter().chain(fit.quantizations.iter().map(row)).collect();
    let number = Column::Right(style::PLAIN);
    writeln!(console.out())?;
    table::print(console, [Column::Left(style::TENSOR), number, number, number], &rows)
}
