//! Results as text.

pub mod array;
pub mod check;
pub mod csv;
pub mod diff;
pub mod edit;
pub mod escape;
pub mod findings;
#[cfg(any(feature = "browse", not(feature = "no-report")))]
pub mod flags;
pub mod found;
mod graph;
pub mod identity;
pub mod listing;
pub mod memory;
mod nested;
pub mod outline;
pub mod pause;
pub mod run;
pub mod scan;
pub mod stats;
pub mod summary;
pub mod table;
pub mod units;
pub mod written;

/// The few styles that output uses. They hold on light and dark backgrounds alike.
pub mod style {
    use anstyle::{AnsiColor, Style};

    pub const PLAIN: Style = Style::new();
    pub const STRONG: Style = Style::new().bold();
    pub const FAINT: Style = Style::new().dimmed();
    pub const TENSOR: Style = AnsiColor::Cyan.on_default();
    pub const VALUE: Style = AnsiColor::Green.on_default();
    pub const EXCEPTION: Style = AnsiColor::Yellow.on_default();
    pub const NOTE: Style = AnsiColor::Cyan.on_default().bold();
    pub const WARNING: Style = AnsiColor::Yellow.on_default().bold();
    pub const ERROR: Style = AnsiColor::Red.on_default().bold();
}
