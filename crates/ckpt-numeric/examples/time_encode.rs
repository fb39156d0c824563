//! Runs and times one encoder, for `scripts/bench` and the tests against ggml:
//! `time_encode DTYPE WEIGHTS SAMPLES < floats > blocks`.
//!
//! The first `WEIGHTS` floats are the importance of each column; 0 means that there is none. The
//! median seconds of `SAMPLES` calls go to standard error.

use std::error::Error;
use std::hint::black_box;
use std::io::{self, Read, Write};
use std::time::Instant;

use ckpt_numeric::{DType, encode};

const USAGE: &str = "usage: time_encode DTYPE WEIGHTS SAMPLES < floats > blocks";

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [dtype, weights, samples] = arguments.as_slice() else { return Err(USAGE.into()) };
    let dtype = DType::parse(dtype).ok_or(USAGE)?;
    let mut input = Vec::new();
    io::stdin().read_to_end(&mut input)?;

    let floats: Vec<f32> = input.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect();
    let (weights, floats) = floats.split_at_checked(weights.parse()?).ok_or(USAGE)?;
    let importance = if weights.is_empty() { None } else { Some(weights) };
    let byte_len = dtype.byte_len(floats.len() as u64).ok_or("the floats must fill blocks")?;
    let mut blocks = vec![0; byte_len as usize];

    let mut times = Vec::new();
    for _ in 0..samples.parse::<usize>()? {
        let started = Instant::now();
        black_box(encode(dtype, black_box(floats), importance, black_box(&mut blocks)));
        times.push(started.elapsed());
    }
    times.sort();
    eprintln!("{}", times.get(times.len() / 2).ok_or(USAGE)?.as_secs_f64());
    Ok(io::stdout().write_all(&blocks)?)
}
