//! `convert --force` over a model in a bucket, which is looked at after each change.

use std::collections::BTreeMap;
use std::fs;
use std::sync::{Arc, Mutex};

use tempfile::TempDir;

use crate::User;
use crate::buckets::{answer, refusal};
use crate::server::{Request, Response, Server};
use crate::support::{Run, contents, write_floats};
use crate::uploads::accept;

type Objects = BTreeMap<String, Vec<u8>>;

const WHOLE: &str = "1MB";
const IN_TWO: &str = "800";
const IN_FOUR: &str = "400";

/// A bucket that keeps its objects in a folder. Every upload has one part.
struct Bucket {
    root: TempDir,
    parts: Objects,
    /// What `out/` held after each change.
    history: Vec<Objects>,
    /// How many more changes it makes before it refuses them.
    allowed: usize,
}

impl Bucket {
    fn objects(&self) -> Objects {
        contents(self.root.path().join("out"))
    }

    fn answer(&mut self, request: &Request) -> Response {
        let key = request.path.trim_start_matches("/b/");
        let has = |name| request.parameter(name).is_some();
        let response = match &*request.method {
            "GET" | "HEAD" => return answer(self.root.path(), request),
            "PUT" => {
                self.parts.insert(key.to_owned(), request.body.clone());
                return accept(request);
            }
            "POST" if has("uploads") => return accept(request),
            "POST" if self.allowed == 0 => return refusal(403, "AccessDenied", ""),
            "POST" if has("delete") => {
                let body = String::from_utf8_lossy(&request.body);
                let key = body.split_once("<Key>").unwrap().1.split_once("</Key>").unwrap().0;
                fs::remove_file(self.root.path().join(key)).unwrap();
                let deleted = format!("<Deleted><Key>{key}</Key></Deleted>");
                Response::new(200, format!("<DeleteResult>{deleted}</DeleteResult>"))
            }
            "POST" => {
                fs::write(self.root.path().join(key), &self.parts[key]).unwrap();
                accept(request)
            }
            _ => return accept(request),
        };
        self.allowed -= 1;
        self.history.push(self.objects());
        response
    }
}

struct Scene {
    bucket: Arc<Mutex<Bucket>>,
    user: User,
}

impl Scene {
    /// With the models `old` and `new` on the disk, which differ in every tensor and in the config.
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("out")).unwrap();
        let bucket = Bucket { root, parts: Objects::new(), history: Vec::new(), allowed: 0 };
        let bucket = Arc::new(Mutex::new(bucket));
        let shared = bucket.clone();
        let user = User::of(&Server::start(move |request| shared.lock().unwrap().answer(request)));
        for (name, value) in [("old", 1.0), ("new", 2.0)] {
            user.write(&format!("{name}/config.json"), format!(r#"{{"name": "{name}"}}"#));
            let values = [value; 100];
            let tensors = ["a", "b", "c", "d"].map(|name| (name, &values[..]));
            write_floats(user.home.path().join(name).join("model.safetensors"), &tensors);
        }
        Self { bucket, user }
    }

    /// The run, and what the bucket held before it and after each of its changes.
    fn convert(&self, args: &[&str], allowed: usize) -> (Run, Vec<Objects>) {
        {
            let mut bucket = self.bucket.lock().unwrap();
            bucket.history = vec![bucket.objects()];
            bucket.allowed = allowed;
        }
        let run = self.user.ckpt(&[&["convert", "--force"], args].concat());
        (run, std::mem::take(&mut self.bucket.lock().unwrap().history))
    }
}

/// Any weights are of one model and lie beside its config, and an index has all of its shards.
#[track_caller]
fn require_no_mix(found: &Objects, old: &Objects, new: &Objects) {
    let has_weights = found.keys().any(|name| name != "config.json");
    let has_index = found.keys().any(|name| name.ends_with(".index.json"));
    let is_of = |model: &Objects| match has_index {
        true => found == model,
        false => found.iter().all(|(name, bytes)| model.get(name) == Some(bytes)),
    };
    assert!(!has_weights || is_of(old) || is_of(new), "a mix: {:?}", found.keys());
}

#[test]
fn at_no_moment_does_a_folder_hold_parts_of_two_models() {
    for (format, before, after) in [
        ("safetensors", IN_TWO, IN_TWO),
        ("safetensors", IN_FOUR, IN_TWO),
        ("safetensors", IN_TWO, WHOLE),
        ("safetensors", WHOLE, IN_TWO),
        ("safetensors", WHOLE, WHOLE),
        ("gguf", "1000", "1000"),
    ] {
        let scene = Scene::new();
        let convert = |from, size| {
            let args = [from, "s3://b/out/", "--format", format, "--max-shard-size", size];
            let (run, history) = scene.convert(&args, usize::MAX);
            run.ok();
            history
        };
        convert("old", before);
        let history = convert("new", after);
        let (old, new) = (&history[0], history.last().unwrap());
        history.iter().for_each(|found| require_no_mix(found, old, new));

        scene
            .user
            .ckpt(&["convert", "new", "copy/", "--format", format, "--max-shard-size", after])
            .ok();
        assert_eq!(*new, contents(scene.user.home.path().join("copy")));
    }
}

#[test]
fn a_refusal_at_any_change_says_whether_the_old_model_is_gone_and_a_second_run_mends_it() {
    let scene = Scene::new();
    let args = |from| [from, "s3://b/out/", "--max-shard-size", IN_TWO];
    let (_, mut history) = scene.convert(&args("new"), usize::MAX);
    let new = history.pop().unwrap();
    for allowed in 0.. {
        scene.convert(&args("old"), usize::MAX).0.ok();
        let (run, history) = scene.convert(&args("new"), allowed);
        let (old, left) = (&history[0], history.last().unwrap());
        require_no_mix(left, old, &new);
        if run.code == 0 {
            assert_eq!(*left, new);
            return;
        }
        let run = run.fails(2, &["AccessDenied"]);
        assert_eq!(run.stderr.contains("no whole model"), left != old, "{}", run.stderr);
    }
}

#[test]
fn a_lone_file_is_replaced_in_one_step() {
    let scene = Scene::new();
    scene.convert(&["old", "s3://b/out/model.safetensors"], 1).0.ok();
    let (run, history) = scene.convert(&["new", "s3://b/out/model.safetensors"], 1);
    run.ok();
    assert!(history[0] != history[1] && history[0].keys().eq(history[1].keys()));
}
