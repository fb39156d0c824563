//! Lists the files in `src/arch/families`, so that a family is added with one file and no other edit.

use std::path::Path;
use std::{env, fs, io};

const FAMILIES: &str = "src/arch/families";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={FAMILIES}");
    let mut rows = Vec::new();
    for entry in fs::read_dir(FAMILIES)? {
        let file = entry?.file_name().to_string_lossy().into_owned();
        if let Some(model_type) = file.strip_suffix(".json5") {
            let path = format!(r#"concat!(env!("CARGO_MANIFEST_DIR"), "/{FAMILIES}/{file}")"#);
            rows.push(format!("({model_type:?}, include_str!({path}))"));
        }
    }
    rows.sort();
    let folder = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    fs::write(Path::new(&folder).join("families.rs"), format!("[{}]", rows.join(",\n")))
}
