//! Finding the pickles in a file of any name, as `pickle.load`, `torch.load` and `joblib.load` would.

use std::io::Read;

use ckpt_pickle::Node;
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};

use super::{Scan, danger};
use crate::error::{Error, Result};
use crate::format::pytorch::survey;
use crate::format::{Format, Signature, detect};
use crate::source::{Reader, Span, zip};

/// A file with one of these among its extensions is meant for an unpickler.
const EXTENSIONS: &[&str] = &["pkl", "pickle", "joblib", "dill", "pt", "pth", "ckpt", "bin"];
/// Enough of a compressed stream to see that it is no pickle.
const SAMPLE_BYTES: u64 = 64 << 10;
const MAX_INFLATED_BYTES: u64 = 16 << 20;

/// What is not looked into: where the magic is, the magic, and what the file is. The compressors
/// are those of `joblib/compressor.py`, and zstd.
const SEALS: &[(usize, &[u8], &str)] = &[
    (0, b"BZh", "compressed with bzip2"),
    (0, b"\xfd7zXZ", "compressed with xz"),
    (0, b"\x5d\0\0", "compressed with LZMA"),
    (0, b"\x04\x22\x4d\x18", "compressed with LZ4"),
    (0, b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (0, b"ZF0x", "compressed by an early joblib"),
    (0, b"7z\xbc\xaf", "a 7z archive"),
    (0, b"Rar!\x1a", "a RAR archive"),
    (257, b"ustar", "a tar archive"),
];

/// What a file is to Python's unpicklers.
pub enum Vetted {
    NoPickle,
    /// An archive or a compressed file that was not looked into, such as `a tar archive`.
    Sealed(&'static str),
    Pickles(Scan),
}

/// Goes by content. The name only makes a doubt of a file that is sealed, or is of two formats at
/// once. This fails only for trouble that says nothing of the file.
pub fn vet(file: &Span) -> Result<Vetted> {
    let name = file.file().rsplit('/').next().unwrap_or_default().to_lowercase();
    let is_named_as_pickle = name.split('.').skip(1).any(|part| EXTENSIONS.contains(&part));
    let vetted = match vet_plain(file, is_named_as_pickle)? {
        Vetted::NoPickle => vet_compressed(file)?,
        vetted => vetted,
    };
    Ok(match vetted {
        Vetted::Sealed(what) if is_named_as_pickle => {
            let doubt = Some(format!("it is {what}, and what is inside is not examined"));
            Vetted::Pickles(Scan { has_pickles: true, doubt, ..Scan::default() })
        }
        vetted => vetted,
    })
}

fn vet_plain(file: &Span, is_named_as_pickle: bool) -> Result<Vetted> {
    let head = file.head(512)?;
    let is_a_zip = head.starts_with(b"PK\x03\x04");
    let has_magic = is_a_zip || matches!(head[..], [0x80, 2..=5, ..] | [0x93, b'N', b'U', ..]);
    if has_magic || is_named_as_pickle || runs_as_a_pickle(file)? {
        let scan = Scan::of(file, is_named_as_pickle || !has_magic)?;
        if scan.has_pickles {
            return Ok(Vetted::Pickles(scan));
        }
    }
    if is_a_zip && zip::records(file)?.keys().any(|name| !name.ends_with(".npy")) {
        return Ok(Vetted::Sealed("a zip archive"));
    }
    let seal = SEALS
        .iter()
        .find(|(at, magic, _)| head.get(*at..).is_some_and(|rest| rest.starts_with(magic)));
    Ok(match seal {
        Some((_, _, what)) if detect(file) != Ok(Signature::Bare(Format::Safetensors)) => {
            Vetted::Sealed(what)
        }
        _ => Vetted::NoPickle,
    })
}

/// A pickle needs no magic, and any text that starts with `c` reads as an import. So it must come to
/// its end, make a call, or import something dangerous.
fn runs_as_a_pickle(file: &Span) -> Result<bool> {
    let survey = survey(file);
    let makes_a_call = survey.graph.nodes().iter().any(|node| matches!(node, Node::Object(_)));
    match survey.outcome {
        Ok(_) => Ok(true),
        Err(ckpt_pickle::Error::Io(error)) => Err(Error::io(error).in_file(file.file())),
        Err(_) => Ok(makes_a_call || !danger::names(&survey.graph).is_empty()),
    }
}

/// Looks into gzip and zlib, which is what joblib compresses with by default.
fn vet_compressed(file: &Span) -> Result<Vetted> {
    let Some(sample) = inflate(file, SAMPLE_BYTES)? else { return Ok(Vetted::NoPickle) };
    let may_go_on = sample.len() == SAMPLE_BYTES
        && matches!(survey(&sample).outcome, Err(ckpt_pickle::Error::Truncated { .. }));
    match vet_plain(&sample, false)? {
        Vetted::Pickles(_) => {}
        Vetted::NoPickle if may_go_on => {}
        vetted => return Ok(vetted),
    }
    // Parsed, each byte can take dozens in memory.
    let limit = MAX_INFLATED_BYTES.min((2 << 20) + file.len().saturating_mul(8));
    let inflated = inflate(file, limit)?.unwrap_or(sample);
    let is_cut_off = inflated.len() == limit;
    Ok(match vet_plain(&inflated, false)? {
        Vetted::Pickles(mut scan) => {
            if is_cut_off {
                scan.doubt =
                    Some(format!("only its first {limit} bytes are inflated and examined"));
            }
            Vetted::Pickles(Scan { weights_only: None, ..scan })
        }
        Vetted::NoPickle if is_cut_off => Vetted::Sealed("compressed, and too large to inflate"),
        vetted => vetted,
    })
}

/// Up to `limit` bytes of what `file` inflates to, if it starts as gzip or zlib does.
fn inflate(file: &Span, limit: u64) -> Result<Option<Span>> {
    let input = Reader::buffered(file.clone());
    let decoder: Box<dyn Read> = match file.head(2)?[..] {
        [0x1f, 0x8b] => Box::new(MultiGzDecoder::new(input)),
        [0x78, _] => Box::new(ZlibDecoder::new(input)),
        _ => return Ok(None),
    };
    let mut bytes = Vec::new();
    // A stream that breaks is loaded as far as it goes, so only a failure to read it counts.
    if let Err(error) = decoder.take(limit).read_to_end(&mut bytes)
        && let Ok(ours) = error.downcast::<Error>()
    {
        return Err(ours);
    }
    Ok(Some(Span::memory(&file.file().into(), bytes)))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::Compression;
    use flate2::write::{GzEncoder, ZlibEncoder};

    use super::*;
    use crate::format::pytorch::Safety;

    const CALL: &[u8] = b"cos\nsystem\n(S'true'\ntR.";

    fn safety(name: &str, bytes: &[u8]) -> Option<Safety> {
        match vet(&Span::memory(&name.into(), bytes)).unwrap() {
            Vetted::Pickles(scan) => Some(scan.safety()),
            _ => None,
        }
    }

    fn compressed(bytes: &[u8]) -> [Vec<u8>; 2] {
        let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
        let mut zlib = ZlibEncoder::new(Vec::new(), Compression::fast());
        gzip.write_all(bytes).and_then(|()| zlib.write_all(bytes)).unwrap();
        [gzip.finish().unwrap(), zlib.finish().unwrap()]
    }

    #[test]
    fn a_call_is_found_however_the_pickle_starts_and_is_compressed() {
        let long_text = [&b"V"[..], &[b'a'; 100_000], b"\n0"].concat();
        for start in [&b""[..], b"\x80\x04", b"\x80\x01", b"N0", b"S'a'\n0", &long_text] {
            let pickle = [start, CALL].concat();
            for bytes in compressed(&pickle).iter().chain([&pickle]) {
                assert_eq!(safety("notes.txt", bytes), Some(Safety::Unsafe));
            }
        }
    }

    #[test]
    fn text_is_no_pickle_and_plain_data_is_inert() {
        for text in ["", "cat\ndog\nfish\n", "(c) 2020", "N. Smith", "x = 1", "{}", "import os\n"] {
            assert_eq!(safety("vocab.txt", text.as_bytes()), None, "{text}");
            assert_eq!(safety("vocab.gz", &compressed(text.as_bytes())[0]), None, "{text}");
        }
        assert_eq!(safety("a", b"\x80\x04]."), Some(Safety::Inert));
        assert_eq!(safety("a", &compressed(b"\x80\x04].")[1]), Some(Safety::Inert));
    }

    #[test]
    fn what_cannot_be_looked_into_is_never_inert() {
        let xz = b"\xfd7zXZ\0\0\x04";
        assert_eq!(safety("model.joblib.xz", xz), Some(Safety::Unknown));
        assert!(matches!(vet(&Span::new_bytes(*xz)), Ok(Vetted::Sealed("compressed with xz"))));
        let array = b"\x80\x04cjoblib.numpy_pickle\nNumpyArrayWrapper\n)\x81}b\x01\xff";
        assert_eq!(safety("a", &[array, CALL].concat()), Some(Safety::Unknown));
    }
}
