//! Recognising a file by its first bytes, and saying what it is when it is not a checkpoint.

use super::{Format, Likeness};
use crate::error::{Error, ErrorKind, Result};
use crate::source::Span;

/// What a file starts like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signature {
    /// A zip archive, whose format only its records show.
    Zip,
    /// A file of this format that is no zip archive.
    Bare(Format),
}

/// Files that people take for checkpoints: where the magic is, the magic, what it is, what to do.
const OTHER_FILES: &[(usize, &[u8], &str, &str)] = &[
    (0, b"\x1f\x8b", "compressed with gzip", "unpack it, or give it a name that ends in .gz"),
    (
        0,
        b"\x28\xb5\x2f\xfd",
        "compressed with zstd",
        "unpack it, or give it a name that ends in .zst",
    ),
    (0, b"\xfd7zXZ", "compressed with xz", UNPACK),
    (0, b"BZh", "compressed with bzip2", UNPACK),
    (
        257,
        b"ustar",
        "a tar archive",
        "unpack it first; if torch 0.1 wrote it, save it again with torch",
    ),
    (0, b"lmgg", "a GGML file from before GGUF", CONVERT_GGML),
    (0, b"fmgg", "a GGML file from before GGUF", CONVERT_GGML),
    (0, b"tjgg", "a GGML file from before GGUF", CONVERT_GGML),
    (0, b"\xff\xfe", "UTF-16 text", "save it as UTF-8"),
    (0, b"\xfe\xff", "UTF-16 text", "save it as UTF-8"),
    (
        0,
        &[0; 64],
        "blank where a header should be",
        "its download or save never finished; fetch it again",
    ),
];
const UNPACK: &str = "unpack it first";
const CONVERT_GGML: &str = "convert it with llama.cpp, or download a GGUF";

pub fn detect(file: &Span) -> Result<Signature> {
    let head = file.head(512)?;
    let mut best: Option<(Likeness, Format)> = None;
    for format in Format::all() {
        match (format.row().sniff)(file, &head) {
            Some(Likeness::Certain) => return Ok(Signature::Bare(format)),
            Some(likeness) if best.is_none_or(|(other, _)| likeness > other) => {
                best = Some((likeness, format));
            }
            _ => {}
        }
    }
    match (&head[..], best) {
        ([b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..], _) => Ok(Signature::Zip),
        (_, Some((_, format))) => Ok(Signature::Bare(format)),
        (_, None) => Err(explain(&head, file.len()).in_file(file.file())),
    }
}

/// The first bytes as text would have them: with no byte-order mark, and no space before it.
pub(super) fn text_start(head: &[u8]) -> &[u8] {
    head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head).trim_ascii_start()
}

fn readable_formats() -> String {
    let mut names: Vec<&str> = Format::all().filter_map(|format| format.row().listed_as).collect();
    let last = names.pop().unwrap_or_default();
    format!("ckpt reads {} and {last}", names.join(", "))
}

fn explain(head: &[u8], len: u64) -> Error {
    let not_one = |message: String, help: &str| {
        Error::new(ErrorKind::NotACheckpoint, message).with_help(help)
    };
    let text = String::from_utf8_lossy(text_start(head));
    if len == 0 {
        let help =
            "the disk filled up or a download failed; fetch it again, or use an earlier save";
        return not_one("the file is empty (0 bytes)".to_owned(), help);
    }
    if text.starts_with("version https://git-lfs") {
        let size = text.lines().find_map(|line| line.strip_prefix("size ")).unwrap_or("?").trim();
        let message = format!("this is a Git LFS pointer, not the {size} bytes that it stands for");
        return not_one(message, "run `git lfs install && git lfs pull` in the repository");
    }
    if text.starts_with("<?xml") && !text.contains("<html") {
        let help = "a server's error reply was saved under this name; read it, and download again";
        return not_one("this is an XML document, not a checkpoint".to_owned(), help);
    }
    if text.starts_with('<') && text.contains('>') {
        let help = "download it again from the direct link (on the Hub, /resolve/ and not /blob/), logged in if it is gated";
        return not_one("this is an HTML page, not a checkpoint".to_owned(), help);
    }
    let found = |(at, magic, ..): &&(usize, &[u8], _, _)| {
        head.get(*at..).is_some_and(|head| head.starts_with(magic))
    };
    if let Some((_, _, what, help)) = OTHER_FILES.iter().find(found) {
        return not_one(format!("the file is {what}"), help);
    }
    let is_a_line_of_text = head.ends_with(b"\n") && !text.trim_end().contains(char::is_control);
    if len <= 8 && !is_a_line_of_text {
        return Error::truncated(format!("it has only {len} bytes, \"{}\"", head.escape_ascii()));
    }
    let start = head[..head.len().min(32)].escape_ascii();
    not_one(
        format!("this is not a checkpoint in a known format: it starts with \"{start}\""),
        &readable_formats(),
    )
}
