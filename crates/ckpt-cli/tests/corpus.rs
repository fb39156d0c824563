//! One test for each answer in each `expected.json` of `tests/corpus`. See the README there.

mod support;

use std::path::{Path, PathBuf};

use libtest_mimic::{Arguments, Trial};
use serde_json::Value;
use support::{Table, ckpt, corpus, files_in, read_json, read_safetensors, table};

#[derive(Clone)]
struct Case {
    folder: PathBuf,
    expected: Value,
}

type Aspect = (&'static str, fn(&Case));

fn main() {
    let mut trials = Vec::new();
    for name in files_in(corpus("")).iter().filter_map(|file| file.strip_suffix("/expected.json")) {
        let folder = PathBuf::from(corpus(name));
        let expected = read_json(folder.join("expected.json"));
        let case = Case { folder, expected };
        for (aspect, check) in case.aspects() {
            let case = case.clone();
            trials.push(Trial::test(format!("{name}::{aspect}"), move || {
                check(&case);
                Ok(())
            }));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

impl Case {
    fn has(&self, key: &str) -> bool {
        self.expected.get(key).is_some()
    }

    fn aspects(&self) -> Vec<Aspect> {
        let wanted = self.wanted(self.main_view());
        let fits = |tensor: &Value| {
            serde_json::from_value::<safetensors::Dtype>(tensor["dtype"].clone()).is_ok()
        };
        let is_convertible = !wanted.is_empty() && wanted.values().all(fits);
        let is_broken = self.expected["fault"]["kind"]
            .as_str()
            .is_some_and(|kind| !matches!(kind, "unsafe" | "non-finite"));
        let is_healthy = !self.has("fault") && !self.has("flagged");
        let all: [(bool, Aspect); 17] = [
            (
                self.has("stored"),
                ("stored", |case| case.require(&case.listing("stored"), "stored")),
            ),
            (self.has("stored_list"), ("colliding", Self::colliding)),
            (self.has("model"), ("model", |case| case.require(&case.listing("model"), "model"))),
            (self.has("optimizer"), ("optimizer", |case| case.includes("optimizer", "optimizer"))),
            (self.has("includes"), ("includes", |case| case.includes("stored", "includes"))),
            (self.has("values"), ("values", Self::values)),
            (is_convertible, ("converted", Self::converted)),
            (is_convertible && self.has("aliases"), ("dedup", Self::dedup)),
            (self.has("dequantized"), ("dequantized", Self::dequantized)),
            (self.has("merged"), ("merged", Self::merged)),
            (self.has("hf"), ("hf", Self::as_hugging_face)),
            (self.has("flagged"), ("flagged", Self::flagged)),
            (self.has("salvaged"), ("salvaged", Self::salvaged)),
            (is_healthy, ("healthy", Self::healthy)),
            (self.has("fault"), ("diagnosed", Self::diagnosed)),
            (is_broken, ("refused", Self::refused)),
            (is_healthy, ("shown", Self::shown)),
        ];
        all.into_iter().filter_map(|(applies, aspect)| applies.then_some(aspect)).collect()
    }

    fn path(&self) -> &str {
        self.expected["open"].as_str().unwrap()
    }

    fn main_view(&self) -> &'static str {
        if self.has("model") { "model" } else { "stored" }
    }

    fn wanted(&self, view: &str) -> Table {
        serde_json::from_value(self.expected[view].clone()).unwrap_or_default()
    }

    fn listing(&self, view: &str) -> Table {
        table(
            &ckpt(&self.folder, &["ls", self.path(), "--view", view, "--sha256", "--json"]).json(),
        )
    }

    /// `found` must be the view exactly, plus the names under `also`, which have no hash.
    fn require(&self, found: &Table, view: &str) {
        let mut found = found.clone();
        for name in self.expected["also"].as_array().into_iter().flatten() {
            assert!(found.remove(name.as_str().unwrap()).is_some(), "{name} is missing");
        }
        assert_eq!(found, self.wanted(view));
    }

    fn colliding(&self) {
        let (found, wanted) =
            (self.listing("stored"), self.expected["stored_list"].as_array().unwrap());
        assert_eq!(found.len(), wanted.len());
        assert!(wanted.iter().all(|pair| found.values().any(|tensor| *tensor == pair[1])));
    }

    fn includes(&self, view: &str, answer: &str) {
        let found = self.listing(view);
        for (name, tensor) in self.wanted(answer) {
            assert_eq!(found.get(&name), Some(&tensor), "{name}");
        }
    }

    fn values(&self) {
        for (file, values) in self.expected["values"].as_object().unwrap() {
            for (key, wanted) in values.as_object().unwrap() {
                let found = ckpt(&self.folder, &["get", file, key, "--json"]).json();
                assert!(same_value(&found, wanted), "{key} is {found}, not {wanted}");
            }
        }
    }

    fn convert(&self, out: &Path, flags: &[&str]) -> support::Run {
        ckpt(&self.folder, &[&["convert", self.path(), out.to_str().unwrap()], flags].concat())
    }

    fn converted(&self) {
        let scratch = tempfile::tempdir().unwrap();
        let out = scratch.path().join("out.safetensors");
        self.convert(&out, &["--view", self.main_view()]).ok();
        self.require(&read_safetensors(out), self.main_view());

        if !self
            .wanted(self.main_view())
            .values()
            .any(|tensor| tensor["dtype"].as_str().unwrap().starts_with("F6_"))
        {
            self.convert(&scratch.path().join("out.pt"), &["--view", self.main_view()]).ok();
            let read_back = ckpt(scratch.path(), &["ls", "out.pt", "--sha256", "--json"]).json();
            self.require(&table(&read_back), self.main_view());
        }
    }

    fn as_hugging_face(&self) {
        let (scratch, wanted) = (tempfile::tempdir().unwrap(), &self.expected["hf"]);
        let out = scratch.path().join("out");
        let flags = wanted["args"].as_array().unwrap().iter().map(|arg| arg.as_str().unwrap());
        self.convert(&out, &Vec::from_iter(["--as", "hf"].into_iter().chain(flags))).ok();
        let tensors: Table = serde_json::from_value(wanted["tensors"].clone()).unwrap();
        assert_eq!(read_safetensors(out.join("model.safetensors")), tensors);
        let config = read_json(out.join("config.json"));
        for (key, value) in wanted["config"].as_object().unwrap() {
            let is_same_number = value.is_number() && config[key].as_f64() == value.as_f64();
            assert!(is_same_number || config[key] == *value, "{key} is {}", config[key]);
        }
    }

    fn dedup(&self) {
        let scratch = tempfile::tempdir().unwrap();
        let out = scratch.path().join("out.safetensors");
        self.convert(&out, &["--dedup"]).ok().says(&["other loaders see one name"]);
        let stored = read_safetensors(&out);
        for pair in self.expected["aliases"].as_array().unwrap() {
            let kept = pair
                .as_array()
                .unwrap()
                .iter()
                .filter(|name| stored.contains_key(name.as_str().unwrap()));
            assert!(kept.count() <= 1, "{pair}");
        }
        let restored =
            ckpt(scratch.path(), &["ls", "out.safetensors", "--sha256", "--json"]).json();
        self.require(&table(&restored), self.main_view());
    }

    fn dequantized(&self) {
        let scratch = tempfile::tempdir().unwrap();
        let out = scratch.path().join("out.safetensors");
        self.convert(&out, &["--dequantize", "--dtype", "f32"]).ok();
        let tolerance = &self.expected["tolerance"];
        match tolerance["reference"].as_str() {
            None => {
                let found = read_safetensors(out);
                for (name, tensor) in self.wanted("dequantized") {
                    assert_eq!(found.get(&name), Some(&tensor), "{name}");
                }
            }
            Some(reference) => {
                let [rtol, atol] = ["rtol", "atol"].map(|key| tolerance[key].as_f64().unwrap());
                require_close(&out, &self.folder.join(reference), rtol, atol);
            }
        }
    }

    fn merged(&self) {
        let scratch = tempfile::tempdir().unwrap();
        let out = scratch.path().join("out.safetensors");
        let base = self.expected["base"].as_str().unwrap();
        ckpt(&self.folder, &["convert", base, out.to_str().unwrap(), "--merge-lora", self.path()])
            .ok();
        require_close(&out, &self.folder.join("merged-reference.safetensors"), 1e-5, 1e-6);
    }

    fn refused(&self) {
        let scratch = tempfile::tempdir().unwrap();
        let mentions = self.expected["fault"]["mentions"].as_array().unwrap();
        let words: Vec<&str> =
            mentions.iter().map(|word| word.as_str().unwrap()).chain(["help: "]).collect();
        self.convert(&scratch.path().join("out.safetensors"), &[]).fails(2, &words);
        assert_eq!(files_in(scratch.path()), [""; 0]);
    }

    /// The exit code of `check`, and its errors.
    fn errors(&self) -> (i32, Vec<Value>) {
        let run = ckpt(&self.folder, &["check", self.path(), "--json"]);
        let report: Value = serde_json::from_str(&run.stdout).unwrap();
        let findings = report["findings"].as_array().unwrap().iter();
        (run.code, findings.filter(|finding| finding["severity"] == "error").cloned().collect())
    }

    fn healthy(&self) {
        assert_eq!(self.errors(), (0, Vec::new()));
    }

    fn diagnosed(&self) {
        let (code, errors) = self.errors();
        let said = Value::from(errors).to_string();
        for word in self.expected["fault"]["mentions"].as_array().unwrap() {
            assert!(code == 1 && said.contains(word.as_str().unwrap()), "{word} is not in {said}");
        }
    }

    fn flagged(&self) {
        let run = ckpt(&self.folder, &["check", self.path(), "--strict", "--quiet"]);
        for word in self.expected["flagged"].as_array().unwrap() {
            assert!(run.code == 1 && run.stdout.contains(word.as_str().unwrap()), "{run:?}");
        }
    }

    fn salvaged(&self) {
        let listed = ckpt(&self.folder, &["ls", self.path(), "--sha256", "--json"]);
        self.require(&table(&serde_json::from_str(&listed.stdout).unwrap()), "salvaged");
        let scratch = tempfile::tempdir().unwrap();
        let out = scratch.path().join("out.safetensors");
        self.convert(&out, &[]).fails(2, &["--salvage"]);
        self.convert(&out, &["--salvage"]).ok().says(&["warning"]);
        self.require(&read_safetensors(out), "salvaged");
        ckpt(&scratch, &["check", "out.safetensors", "--strict"]).ok();
    }

    fn shown(&self) {
        let listed = ckpt(&self.folder, &["ls", self.path(), "--values", "3", "--json"]).json();
        let summary = ckpt(&self.folder, &["info", self.path(), "--json"]).json();
        assert_eq!(summary["tensor_count"], listed["tensors"].as_array().unwrap().len());
        let tree = ckpt(&self.folder, &["tree", self.path(), "--json"]).json();
        assert_eq!(tree["tensor_count"], summary["stored_tensor_count"]);
    }
}

fn require_close(found: &Path, wanted: &Path, rtol: f64, atol: f64) {
    let [found, wanted] = [found, wanted].map(support::read_floats);
    for (name, (shape, values)) in &wanted {
        let is_close =
            |(a, b): (&f32, &f32)| f64::from((a - b).abs()) <= atol + rtol * f64::from(b.abs());
        assert!(
            found[name].0 == *shape && found[name].1.iter().zip(values).all(is_close),
            "{name}"
        );
    }
}

/// A float that is stored in 32 bits prints with the digits of one.
fn same_value(found: &Value, wanted: &Value) -> bool {
    match (found, wanted) {
        (Value::Array(found), Value::Array(wanted)) => {
            found.len() == wanted.len() && found.iter().zip(wanted).all(|(a, b)| same_value(a, b))
        }
        _ if found.is_f64() && wanted.is_f64() => {
            found.as_f64().map(|a| a as f32) == wanted.as_f64().map(|b| b as f32)
        }
        _ => found == wanted,
    }
}
