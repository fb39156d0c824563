//! Parses the pickle on stdin and emits it again on stdout.

use std::io::{self, Read, Write};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut pickle = Vec::new();
    io::stdin().read_to_end(&mut pickle)?;
    let graph = ckpt_pickle::parse_slice(&pickle)?;
    Ok(io::stdout().write_all(&ckpt_pickle::emit(&graph)?)?)
}
