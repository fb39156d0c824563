//! Running the real binary, and reading what it wrote with the reference library.

#![allow(dead_code, reason = "each test binary uses a part")]

mod sys;
mod watchdog;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().to_owned()
}

/// A path in `tests/corpus`.
pub fn corpus(path: &str) -> String {
    repository().join("tests/corpus").join(path).display().to_string()
}

#[derive(Debug)]
pub struct Run {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

pub fn command(folder: &Path, args: &[&str]) -> Command {
    watchdog::feed();
    let mut command = sys::binary();
    command.args(args).current_dir(folder).env_remove("CLICOLOR_FORCE");
    command
}

pub fn ckpt(folder: impl AsRef<Path>, args: &[&str]) -> Run {
    run(&mut command(folder.as_ref(), args))
}

pub fn run(command: &mut Command) -> Run {
    watchdog::feed();
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Run {
        code: output.status.code().expect("killed by a signal"),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

impl Run {
    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, 0, "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok().stdout).unwrap()
    }

    #[track_caller]
    pub fn says(self, words: &[&str]) -> Self {
        for word in words {
            assert!(self.stderr.contains(word), "{word:?} is not in: {}", self.stderr);
        }
        self
    }

    #[track_caller]
    pub fn fails(self, code: i32, words: &[&str]) -> Self {
        assert_eq!(self.code, code, "{}", self.stderr);
        self.says(words)
    }
}

/// Each tensor as `{dtype, shape, sha256}`, which is how the corpus describes them.
pub type Table = BTreeMap<String, Value>;

pub fn table(listing: &Value) -> Table {
    let row = |row: &Value| {
        let description =
            json!({"dtype": row["dtype"], "shape": row["shape"], "sha256": row["sha256"]});
        (row["name"].as_str().unwrap().to_owned(), description)
    };
    listing["tensors"].as_array().unwrap().iter().map(row).collect()
}

/// What `ls --sha256` gives for `path`.
#[track_caller]
pub fn hashes(folder: impl AsRef<Path>, path: &str, flags: &[&str]) -> Table {
    table(&ckpt(folder, &[&["ls", path, "--sha256", "--json"], flags].concat()).json())
}

pub fn read_safetensors(path: impl AsRef<Path>) -> Table {
    let bytes = fs::read(path).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
    let describe = |view: safetensors::tensor::TensorView<'_>| json!({"dtype": view.dtype(), "shape": view.shape(), "sha256": hex::encode(Sha256::digest(view.data()))});
    tensors.into_iter().map(|(name, view)| (name, describe(view))).collect()
}

/// The shapes and values of a file of `F32` tensors.
pub fn read_floats(path: impl AsRef<Path>) -> BTreeMap<String, (Vec<usize>, Vec<f32>)> {
    let bytes = std::fs::read(path).unwrap();
    let floats = |(name, tensor): (&str, safetensors::tensor::TensorView<'_>)| {
        assert_eq!(tensor.dtype(), safetensors::Dtype::F32, "{name}");
        let values = tensor.data().as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes));
        (name.to_owned(), (tensor.shape().to_vec(), values.collect()))
    };
    safetensors::SafeTensors::deserialize(&bytes).unwrap().iter().map(floats).collect()
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// The bytes that a safetensors file with this header starts with.
pub fn safetensors_header(header: &str) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()
}

/// Writes a safetensors file of F32 vectors.
pub fn write_floats(path: impl AsRef<Path>, tensors: &[(&str, &[f32])]) {
    let data: Vec<Vec<u8>> = tensors
        .iter()
        .map(|(_, values)| values.iter().flat_map(|value| value.to_le_bytes()).collect())
        .collect();
    let views = tensors.iter().zip(&data).map(|((name, values), bytes)| {
        (
            *name,
            safetensors::tensor::TensorView::new(
                safetensors::Dtype::F32,
                vec![values.len()],
                bytes,
            )
            .unwrap(),
        )
    });
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

/// The paths of all files under `folder`, from it, in order.
pub fn files_in(folder: impl AsRef<Path>) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        let inside = if entry.path().is_dir() { files_in(entry.path()) } else { Vec::new() };
        files.extend(inside.iter().map(|file| format!("{name}/{file}")));
        files.extend(inside.is_empty().then_some(name));
    }
    files.sort();
    files
}

/// The bytes of every file under `folder`.
pub fn contents(folder: impl AsRef<Path>) -> BTreeMap<String, Vec<u8>> {
    let read = |name: String| (name.clone(), fs::read(folder.as_ref().join(name)).unwrap());
    files_in(&folder).into_iter().map(read).collect()
}

/// A scratch folder with a copy of a corpus case in it, under `case`.
pub fn scratch_copy(case: &str) -> tempfile::TempDir {
    let scratch = tempfile::tempdir().unwrap();
    for file in files_in(corpus(case)) {
        let target = scratch.path().join("case").join(&file);
        fs::create_dir_all(target.parent().unwrap()).unwrap();
        fs::copy(Path::new(&corpus(case)).join(file), target).unwrap();
    }
    scratch
}

/// A scratch copy of a file of views, with a bit flipped in the last value of their storage.
pub fn corrupt_views() -> tempfile::TempDir {
    let scratch = scratch_copy("pytorch/views");
    let path = scratch.path().join("case/model.pt");
    let last = ckpt(&scratch, &["get", "case/model.pt", "base[-1, -1]", "--json"]).json();
    let last = (last.as_f64().unwrap() as f32).to_le_bytes();
    let mut bytes = fs::read(&path).unwrap();
    let at = bytes.windows(4).position(|window| window == last).unwrap();
    bytes[at] ^= 1;
    fs::write(path, bytes).unwrap();
    scratch
}
