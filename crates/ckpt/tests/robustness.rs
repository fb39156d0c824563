//! Results do not depend on how the work is cut up, and damage never causes a panic.

use std::fs;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use ckpt::{ConvertOptions, Engine, ErrorKind, OutlineOptions, View};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

fn corpus(path: &str) -> PathBuf {
    Path::new("../../tests/corpus").join(path)
}

fn engine(threads: usize, chunk_bytes: u32) -> Engine {
    Engine::default()
        .threads(NonZero::new(threads).unwrap())
        .chunk_bytes(NonZero::new(chunk_bytes).unwrap())
}

#[test]
fn the_same_bytes_come_out_at_any_chunk_size_and_thread_count() {
    for case in [
        "deepspeed/stage2-fp16-dp3-frozen-tied",
        "dcp/fsdp2-tp-2x2/step-3",
        "deepspeed/stage3-fp16-dp3-subgroups",
        "tensor-parallel/gpt2-2-shards",
        "numpy/npy-fortran",
        "numpy/npz-compressed",
        "pytorch/deflated",
        "pytorch/sparse",
        "pytorch/views",
        "safetensors/six-bit-floats",
        "tensor-parallel/llama-gqa-3-shards",
    ] {
        let convert = |engine: Engine| {
            let scratch = tempfile::tempdir().unwrap();
            // Only safetensors has six-bit floats, and only PyTorch files have checksums.
            let out = scratch.path().join(if case.starts_with("safetensors") {
                "out.safetensors"
            } else {
                "out.pt"
            });
            ckpt::open(corpus(case))
                .unwrap()
                .convert(&out, &ConvertOptions::default(), &engine)
                .unwrap();
            fs::read(out).unwrap()
        };
        let expected = convert(Engine::default());
        for (threads, chunk_bytes) in [(1, 1), (4, 7), (3, 100)] {
            assert!(
                convert(engine(threads, chunk_bytes)) == expected,
                "{case}, {threads}, {chunk_bytes}"
            );
        }
    }
}

#[test]
fn a_wrong_crc_is_found_however_the_record_is_read() {
    for (threads, chunk_bytes) in [(1, 1 << 20), (4, 3)] {
        let scratch = tempfile::tempdir().unwrap();
        let damaged = ckpt::open(corpus("damaged/flipped-storage-byte/model.pt")).unwrap();
        let result = damaged.convert(
            scratch.path().join("out"),
            &ConvertOptions::default(),
            &engine(threads, chunk_bytes),
        );
        assert_eq!(result.unwrap_err().key(), Some("encoder.weight"));
        assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
    }
}

#[test]
fn a_file_that_shrinks_after_it_was_opened_gives_an_error() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, fs::read(corpus("safetensors/metadata/model.safetensors")).unwrap()).unwrap();
    let entries = ckpt::open(&file).unwrap().tensors(View::Model).unwrap().entries;
    file.as_file().set_len(16).unwrap();
    assert_eq!(entries[0].values(0..1).unwrap_err().kind(), ErrorKind::Io);
}

#[test]
fn a_file_that_vanishes_after_it_was_opened_gives_its_values_or_an_error() {
    // More shards than are kept open, so that some must be opened again.
    let scratch = tempfile::tempdir().unwrap();
    for shard in 1..=100 {
        let header = format!(r#"{{"w{shard}":{{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}}}"#);
        let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[7]].concat();
        fs::write(scratch.path().join(format!("model-{shard:05}-of-00100.safetensors")), bytes)
            .unwrap();
    }
    let entries = ckpt::open(&scratch).unwrap().tensors(View::Model).unwrap().entries;
    scratch.close().unwrap();
    let errors: Vec<_> = entries.iter().filter_map(|entry| entry.values(0..1).err()).collect();
    assert!(!errors.is_empty());
    assert!(errors.iter().all(|error| error.file().is_some()), "{errors:?}");
}

const SEEDS: &[&str] = &[
    "gguf/big-endian/model.gguf",
    "gguf/metadata-nested-arrays/model.gguf",
    "gguf/version-1/model.gguf",
    "numpy/npy-fortran/array.npy",
    "numpy/npz-compressed/params.npz",
    "pytorch/legacy-dtypes/model.pth",
    // With no CRC, damage reaches the code behind the zip reader.
    "pytorch/no-crc/model.pt",
    "pytorch/plain-pickle/model.pkl",
    "pytorch/sparse/model.pt",
    "pytorch/torch-1-1-checkpoint/model_best.pth.tar",
    "safetensors/dtypes/model.safetensors",
];

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damage_gives_a_result_or_an_error_that_names_the_file(
        seed in prop::sample::select(SEEDS),
        changes in prop::collection::vec(any::<(Index, u8)>(), 1..4),
        cut in prop::option::weighted(0.1, any::<Index>()),
    ) {
        let mut bytes = fs::read(corpus(seed)).unwrap();
        let header = bytes.len().min(1500);
        changes.into_iter().for_each(|(at, byte)| bytes[at.index(header)] = byte);
        bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();

        match ckpt::open(&file) {
            Err(error) => prop_assert_eq!(error.file(), file.path().to_str()),
            Ok(checkpoint) => {
                let entries = checkpoint.tensors(View::Stored).unwrap().entries;
                let (outline, _) = checkpoint.outline("", View::Stored, &OutlineOptions::default()).unwrap();
                prop_assert_eq!(outline.tensor_count as usize, entries.len());
                prop_assert_eq!(checkpoint.summary(View::Stored).unwrap().tensor_count, entries.len());
                for entry in entries {
                    let count = entry.tensor.element_count().min(1000);
                    prop_assert!(entry.values(0..count).map_or(true, |values| values.len() as u64 == count));
                }
            }
        }
    }
}
