//! ONNX models, beside the file of external data that the seeds name.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if bytes.starts_with(&[0x08]) {
        ckpt_fuzz::exercise_with_data("model.onnx", bytes, "model.onnx.data");
    }
});
