//! What `report` puts on its page. `tests/interop/test_report.py` looks at that in a browser.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::tempdir;

use crate::support::{
    ckpt, contents, corpus, files_in, safetensors_header, scratch_copy, write_floats,
};

struct Page {
    html: String,
    json: Value,
}

#[track_caller]
fn report(folder: impl AsRef<Path>, args: &[&str]) -> Page {
    let out = tempdir().unwrap();
    let path = out.path().join("page.html");
    let json = ckpt(folder, &[&["report", "--json", "-o", path.to_str().unwrap()], args].concat());
    let (json, html) = (json.json(), fs::read_to_string(path).unwrap());
    assert_eq!(json["bytes"], html.len());
    Page { html: html.replace("<wbr>", ""), json }
}

impl Page {
    fn sections(&self) -> Vec<&str> {
        let starts = self.html.split("<section id=\"").skip(1);
        starts.map(|rest| rest.split_once('"').unwrap().0).collect()
    }

    #[track_caller]
    fn section(&self, id: &str) -> &str {
        let (_, rest) = self.html.split_once(&format!("<section id=\"{id}\">")).expect(id);
        rest.split_once("</section>").unwrap().0
    }

    /// What each cell says in a row of a section's map.
    #[track_caller]
    fn cells(&self, id: &str, row: &str) -> Vec<&str> {
        let start = format!(">{row}</th>");
        let (_, rest) = self.section(id).split_once(&start).expect(row);
        let cells = rest.split_once("</tr>").unwrap().0.split("<td").skip(1);
        let tips = cells.map(|cell| cell.split_once("data-tip=\"")?.1.split('"').next());
        tips.map(Option::unwrap_or_default).collect()
    }

    #[track_caller]
    fn has(&self, id: &str, words: &[&str]) -> &Self {
        let section = self.section(id);
        words.iter().for_each(|word| assert!(section.contains(word), "{word:?}: {section}"));
        self
    }

    /// What a reader sees before the first section.
    fn top(&self) -> &str {
        self.html.split_once("<header>").unwrap().1.split_once("</header>").unwrap().0
    }

    #[track_caller]
    fn top_has(&self, words: &[&str]) -> &Self {
        words
            .iter()
            .for_each(|word| assert!(self.top().contains(word), "{word:?}: {}", self.top()));
        self
    }

    #[track_caller]
    fn top_lacks(&self, words: &str) -> &Self {
        assert!(!self.top().contains(words), "{words:?}: {}", self.top());
        self
    }

    fn alarm(&self) -> Option<&str> {
        self.html.split_once("<p class=\"alarm\">")?.1.split('<').next()
    }
}

/// A model of one weight in each layer, whose norm is five times its scale.
fn write_layers(path: impl AsRef<Path>, scales: &[f32]) {
    let layer = |(at, scale): (usize, &f32)| (format!("h.{at}.w"), [3.0 * scale, 4.0 * scale]);
    let layers: Vec<_> = scales.iter().enumerate().map(layer).collect();
    write_floats(path, &Vec::from_iter(layers.iter().map(|(name, values)| (&**name, &values[..]))));
}

#[test]
fn one_checkpoint_has_every_section() {
    let page = report(".", &["../../examples/tiny-llama-zero2"]);
    let all = ["summary", "findings", "bytes", "dtypes", "norms", "tensors", "metadata"];
    assert_eq!((page.sections(), &page.json["kind"]), (all.to_vec(), &json!("checkpoint")));
    page.has("summary", &["DeepSpeed ZeRO stage 2, 2 ranks", "12,944 in 39 tensors"])
        .has("bytes", &["model.layers.*.mlp.up_proj.weight\n10.2 kB · 19.8% · 4 tensors"])
        .has("metadata", &["<dt>hidden_size</dt><dd>16<", "<dt>global_steps</dt><dd>20<"]);
    assert_eq!(page.section("tensors").matches("<svg").count(), 39);
    assert_eq!(page.cells("dtypes", "mlp.up_proj.weight"), ["F32 [40, 16], 2.6 kB"; 4]);
    assert_eq!(page.html, report(".", &["../../examples/tiny-llama-zero2", "--threads", "1"]).html);
}

#[test]
fn norms_are_drawn_by_depth_or_else_listed() {
    let scratch = tempdir().unwrap();
    write_layers(scratch.path().join("deep"), &[1.0, 1.0, 100.0, 1.0]);
    report(&scratch, &["deep"]).has(
        "norms",
        &["\"layer 1: 3.536\"", "class=\"ring\" data-tip=\"layer 2: 353.6, 100× larger"],
    );
    write_floats(
        scratch.path().join("flat"),
        &[("fc1.weight", &[2.0, -2.0]), ("fc1.bias", &[0.0])],
    );
    report(&scratch, &["flat"]).has("norms", &["fc1.weight</code> <span>2<", "all zero"]);
}

#[test]
fn experts_share_a_cell_and_quantization_types_show() {
    let page = report(".", &[&corpus("hf-and-gguf/mixtral/hf")]);
    let experts = page.cells("dtypes", "block_sparse_moe.experts.*.w1.weight");
    assert!(experts.iter().all(|cell| cell.contains(" tensors of ")), "{experts:?}");
    let page = report(".", &[&corpus("gguf/mixtral-q3-k-l")]);
    assert!(page.cells("dtypes", "ffn_down_exps.weight")[0].starts_with("Q5_K"));
}

#[test]
fn quick_reads_no_values() {
    let path = corpus("damaged/nan-and-inf");
    let (quick, full) = (report(".", &[&path, "--quick"]), report(".", &[&path]));
    assert!(!quick.sections().contains(&"norms") && !quick.section("tensors").contains("<svg"));
    assert_eq!(quick.json["checkpoints"], json!([{"path": path, "sound": true}]));
    assert_eq!(full.json["checkpoints"], json!([{"path": path, "sound": false}]));
    full.has("findings", &["<dt class=\"error\">", "NaN"]).has("tensors", &["NaN"]);
}

#[test]
fn a_damaged_checkpoint_gets_a_page_with_its_findings() {
    for group in ["damaged", "damaged-gguf", "damaged-sharded"] {
        for case in fs::read_dir(corpus(group)).unwrap() {
            let path = case.unwrap().path().display().to_string();
            report(".", &[&path]).has("findings", &["<dt class=\"error\">"]);
        }
    }
    let pair = [corpus("damaged/lfs-pointer"), corpus("damaged/nan-and-inf")];
    report(".", &[&pair[0], &pair[1]])
        .has("findings", &["Git LFS pointer", "NaN"])
        .has("summary", &["Left out: the tensors of A, which cannot be read ("]);
}

#[test]
fn a_file_that_is_no_checkpoint_gets_no_page() {
    let scratch = tempdir().unwrap();
    fs::write(scratch.path().join("notes.txt"), "some notes").unwrap();
    ckpt(&scratch, &["report", "notes.txt", "-o", "page.html"]).fails(2, &["not a checkpoint"]);
    assert_eq!(files_in(&scratch), ["notes.txt"]);
}

#[test]
fn zeros_are_marked_only_among_layers_that_have_values() {
    let scratch = tempdir().unwrap();
    write_layers(scratch.path().join("one"), &[1.0, 0.0, 1.0]);
    write_layers(scratch.path().join("all"), &[0.0; 3]);
    report(&scratch, &["one"]).has("norms", &["class=\"ring\" data-tip=\"layer 1: 0, all zero"]);
    assert!(!report(&scratch, &["all"]).section("norms").contains("class=\"ring\""));
}

#[test]
fn two_checkpoints_differ_layer_by_kind() {
    let scratch = tempdir().unwrap();
    write_layers(scratch.path().join("a"), &[1.0, 1.0, 1.0, 0.0, 1.0]);
    write_layers(scratch.path().join("b"), &[1.0, 1.5, f32::NAN, 1.0]);
    let page = report(&scratch, &["a", "b"]);
    let cells = ["the same", "0.5000", "NaN or Inf", "all zero in A", "only in A"];
    assert_eq!(page.cells("differences", "w"), cells);
    assert!(!page.section("tensors").contains("h.0.w"));
    let page = report(&scratch, &["b", "a", "--quick"]);
    assert_eq!(page.cells("differences", "w")[3..], ["same shape and dtype", "only in B"]);

    write_floats(scratch.path().join("c"), &[("module.h.0.w", &[6.0, 8.0])]);
    let page = report(&scratch, &["a", "c", "--rename", "^module\\.=>"]);
    assert_eq!(page.cells("differences", "w")[..2], ["1", "only in A"]);
    let args = ["report", "a", "c", "--rename", "absent=>", "-o", "other.html"];
    ckpt(&scratch, &args).ok().says(&["warning", "absent"]);
}

#[test]
fn a_gguf_is_mapped_under_its_sources_names() {
    let [gguf, source] =
        ["f16.gguf", "hf"].map(|name| corpus(&format!("hf-and-gguf/llama/{name}")));
    for paths in [[&*gguf, &*source], [&*source, &*gguf]] {
        let page = report(".", &paths);
        assert!(!page.cells("differences", "self_attn.q_proj.weight").is_empty());
        assert!(!page.section("differences").contains("attn_q"));
        page.has("layers", &["data-tip=\"layer 0: "]);
    }
}

/// Writes `model_N.safetensors` for each step, with `scale` of the step and the layer.
fn write_run(folder: &Path, steps: &[u32], scale: impl Fn(u32, usize) -> f32) {
    for &step in steps {
        let scales = Vec::from_iter((0..4).map(|layer| scale(step, layer)));
        write_layers(folder.join(format!("model_{step}.safetensors")), &scales);
    }
}

fn steady(step: u32) -> f32 {
    1.0 + step as f32 / 1000.0
}

#[test]
fn the_step_where_a_layer_blows_up_stands_out() {
    let run = tempdir().unwrap();
    write_run(run.path(), &[0, 50, 100, 150, 200], |step, layer| match (step, layer) {
        (200, _) => f32::NAN,
        (150, 2) => 11.0,
        _ => steady(step),
    });
    write_floats(run.path().join("optimizer_50.safetensors"), &[("m", &[1.0])]);
    let page = report(&run, &["."]);
    let alarm =
        "Look at step 150: h.2 moved 184× as far as it used to between saves, most of all in w.";
    let both = format!("{alarm} At step 200, h.0.w has NaN or Inf, and 3 more layers stand out.");
    assert_eq!((page.alarm(), &page.json["kind"]), (Some(&*both), &json!("run")));
    let cells = page.cells("updates", "h.2");
    assert_eq!(cells[..2], ["norm 5", "update 0.05000, norm 5.250"]);
    assert_eq!(cells[3..], ["update 9.000, norm 55", "NaN or Inf"]);
    page.has("differences", &["From step 100 (A) to step 150 (B)"])
        .has("findings", &["model_200.safetensors: not sound"])
        .has("steps", &["optimizer_50.safetensors is not one of the numbered steps"]);

    // In the order that a shell gives them.
    let paths = [0, 100, 150, 50].map(|step| format!("model_{step}.safetensors"));
    assert_eq!(report(&run, &paths.each_ref().map(String::as_str)).alarm(), Some(alarm));
    assert_eq!(report(&run, &[".", "--quick"]).alarm(), None);
}

/// Eight saves of four layers. Each has a large weight that drifts, and a tensor `x` of `len`
/// values, whose size `x` gives for the step and the layer.
fn run_with(len: usize, x: impl Fn(u32, usize) -> f32) -> Page {
    let run = tempdir().unwrap();
    for step in 0..8 {
        let layer = |at: usize| {
            let weight = vec![steady(step * 20); 4096];
            [(format!("h.{at}.w"), weight), (format!("h.{at}.x"), vec![x(step, at); len])]
        };
        let tensors = Vec::from_iter((0..4).flat_map(layer));
        let tensors = Vec::from_iter(tensors.iter().map(|(name, values)| (&**name, &values[..])));
        write_floats(run.path().join(format!("model_{step}.safetensors")), &tensors);
    }
    report(&run, &["."])
}

#[test]
fn a_large_constant_hides_no_blow_up() {
    let run = tempdir().unwrap();
    for step in 0..5 {
        let weight = steady(step * 20) * if step == 4 { 50.0 } else { 1.0 };
        let path = run.path().join(format!("model_{step}.safetensors"));
        write_floats(path, &[("h.0.masked_bias", &[-1e4]), ("h.0.w", &[weight])]);
    }
    let page = report(&run, &["."]);
    let alarm = &page.json["alarm"];
    assert_eq!([&alarm["step"], &alarm["kind"]], [&json!(4), &json!("layer-jump")]);
    assert_eq!([&alarm["layer"], &alarm["tensor"]], ["h.0", "h.0.w"]);
    assert!(alarm["factor"].as_f64() > Some(2000.0), "{alarm}");
    // The weight's norm against its first.
    page.has("norms", &["step 4: 54.00"]);
}

#[test]
fn one_small_tensor_that_doubles_is_named() {
    let page = run_with(16, |step, layer| {
        steady(step * 20) * if step >= 5 && layer == 2 { 2.0 } else { 1.0 }
    });
    let alarm = "Look at step 5: h.2.x moved 53× as far as it used to between saves.";
    assert_eq!((page.alarm(), &page.json["alarm"]["kind"]), (Some(alarm), &json!("tensor-jump")));
}

#[test]
fn tensors_that_start_at_zero_raise_no_alarm() {
    let healthy = [
        ("a bias", 16, [0.0, 0.02, 0.04, 0.06, 0.08, 0.1, 0.12, 0.14]),
        ("a warm-up", 16, [0.0, 0.001, 0.01, 0.05, 0.15, 0.3, 0.5, 0.7]),
        ("unfrozen late", 16, [0.0, 0.0, 0.0, 0.0, 0.1, 0.2, 0.3, 0.4]),
        ("an expert that was idle", 16, [0.0, 0.01, 0.0101, 0.0102, 0.0103, 0.03, 0.05, 0.07]),
        ("a scalar that passes zero", 1, [0.3, 0.29, 0.28, 0.1, 0.001, -0.1, -0.2, -0.3]),
    ];
    for (what, len, sizes) in healthy {
        let page = run_with(len, |step, _| sizes[step as usize]);
        assert_eq!((page.alarm(), &page.json["alarm"]), (None, &Value::Null), "{what}");
    }
}

#[test]
fn an_early_blip_hides_neither_a_later_nan_nor_the_newest_sound_step() {
    let page = run_with(16, |step, layer| match (step, layer) {
        (2.., 1) => 50.0,
        (6.., 3) => f32::NAN,
        _ => steady(step * 20),
    });
    let banner = page.alarm().unwrap();
    assert!(banner.starts_with("Look at step 2: h.1 moved"), "{banner}");
    assert!(banner.ends_with("most of all in x. At step 6, h.3.x has NaN or Inf."), "{banner}");
    assert!(page.html.contains("<b>5</b> newest sound"));
    let diverged =
        json!({"step": 6, "layer": "h.3", "tensor": "h.3.x", "kind": "non-finite", "factor": null});
    assert_eq!((&page.json["alarm"]["step"], &page.json["diverged"]), (&json!(2), &diverged));
}

#[test]
fn a_healthy_run_keeps_to_the_calm_end_of_the_scale() {
    let page = run_with(1, |_, _| 1.0);
    let levels = page.section("updates").split("\"--t:").skip(1);
    let levels = levels.map(|rest| rest.split_once('"').unwrap().0.parse::<u8>().unwrap());
    assert!(levels.max().unwrap() < 15);
}

#[test]
fn a_long_gap_or_a_lost_step_is_no_jump() {
    let run = tempdir().unwrap();
    write_run(run.path(), &[0, 20, 40, 60, 900], |step, _| steady(step));
    fs::write(run.path().join("model_40.safetensors"), "").unwrap();
    let page = report(&run, &["."]);
    assert_eq!(page.alarm(), None);
    assert_eq!(
        page.cells("updates", "h.0")[2..4],
        ["cannot be read", "update 0.03922, norm 5.300"]
    );
}

fn cut_short(path: impl AsRef<Path>, bytes: u64) {
    let file = fs::File::options().write(true).open(path).unwrap();
    file.set_len(file.metadata().unwrap().len() - bytes).unwrap();
}

const STEPS: [u32; 6] = [0, 50, 100, 150, 200, 250];

#[test]
fn a_truncated_save_hides_no_blow_up_and_is_never_offered() {
    // Layer 3 blows up at step 150, and is the last in each file.
    let cases =
        [(&[100][..], 150, 50), (&[150], 200, 100), (&[100, 150, 200], 250, 50), (&[0], 150, 100)];
    for (truncated, alarm, last_sound) in cases {
        let run = tempdir().unwrap();
        write_run(run.path(), &STEPS, |step, layer| {
            steady(step) * if layer == 3 && step >= 150 { 10.0 } else { 1.0 }
        });
        for step in truncated {
            cut_short(run.path().join(format!("model_{step}.safetensors")), 12);
        }
        let page = report(&run, &["."]);
        let found = [&page.json["alarm"]["step"], &page.json["alarm"]["layer"]];
        assert_eq!(found, [&json!(alarm), &json!("h.3")], "{truncated:?}");
        page.top_has(&[&format!("<b>{last_sound}</b> last sound before it")])
            .top_has(&[&format!("Go back to step {last_sound}, "), "the file is truncated"])
            .has("differences", &[&format!("From step {last_sound} (A) to step {alarm} (B)")])
            .has("steps", &["only partly readable"]);
        assert_eq!(page.cells("updates", "h.3")[truncated[0] / 50], "cannot be read");
    }
}

#[test]
fn a_lost_shard_hides_no_blow_up() {
    let run = tempdir().unwrap();
    let shard = |number: usize| format!("model-0000{number}-of-00002.safetensors");
    for step in STEPS {
        let folder = run.path().join(format!("step_{step}"));
        fs::create_dir(&folder).unwrap();
        let blown = steady(step) * if step >= 150 { 10.0 } else { 1.0 };
        write_floats(folder.join(shard(1)), &[("h.0.a", &[steady(step)])]);
        if step != 150 {
            write_floats(folder.join(shard(2)), &[("h.0.b", &[blown])]);
        }
        let index = json!({"weight_map": {"h.0.a": shard(1), "h.0.b": shard(2)}});
        fs::write(folder.join("model.safetensors.index.json"), index.to_string()).unwrap();
    }
    report(&run, &["."]).top_has(&["Look at step 200: h.0 moved", "Go back to step 100, "]);
}

/// Writes F32 matrices of 2 x 2, each full of one value.
fn write_matrices(path: impl AsRef<Path>, tensors: &[(String, f32)]) {
    let describe = |(at, (name, _)): (usize, &(String, f32))| {
        let offsets = [16 * at, 16 * at + 16];
        (name.clone(), json!({"dtype": "F32", "shape": [2, 2], "data_offsets": offsets}))
    };
    let header = Value::Object(tensors.iter().enumerate().map(describe).collect());
    let mut bytes = safetensors_header(&header.to_string());
    bytes.extend(tensors.iter().flat_map(|(_, value)| value.to_le_bytes().repeat(4)));
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_save_that_ends_in_zeros_hides_no_blow_up_and_is_never_offered() {
    let run = tempdir().unwrap();
    for step in STEPS {
        let last = match step {
            ..100 => steady(step),
            100 => 0.0,
            _ => 10.0 * steady(step),
        };
        let tensors = [("h.0.weight".to_owned(), steady(step)), ("h.1.weight".to_owned(), last)];
        write_matrices(run.path().join(format!("model_{step}.safetensors")), &tensors);
    }
    let words = ["Look at step 150: h.1 moved", "Go back to step 50, ", "nothing but zeros"];
    report(&run, &["."]).top_has(&words);
}

#[test]
fn a_truncated_save_raises_no_alarm_in_a_healthy_run() {
    // The part of the layer that survives moves at another pace than the whole.
    for truncated in [0, 100, 250] {
        let run = tempdir().unwrap();
        for step in STEPS {
            let path = run.path().join(format!("model_{step}.safetensors"));
            write_floats(
                &path,
                &[
                    ("h.0.a_mask", &[f32::NEG_INFINITY]),
                    ("h.0.norm", &[steady(step / 50)]),
                    ("h.0.w", &[steady(step); 64]),
                ],
            );
            cut_short(path, if step == truncated { 4 } else { 0 });
        }
        let page = report(&run, &["."]);
        assert_eq!(page.alarm(), None, "{truncated}");
        page.top_has(&[&format!("step {truncated}: the file is truncated")]);
        assert_eq!(page.top().contains("Go back to step 200, "), truncated == 250);
    }
}

#[test]
fn quick_offers_no_save_as_sound() {
    let run = tempdir().unwrap();
    write_run(run.path(), &STEPS, |step, _| if step == 250 { f32::NAN } else { steady(step) });
    let limit = ["With --quick no values were read", "leave out --quick"];
    report(&run, &[".", "--quick"]).top_has(&limit).top_lacks("sound<").top_lacks("Go back");
    report(&run, &["model_250.safetensors", "--quick"]).top_has(&limit);
    report(&run, &["model_0.safetensors", "model_250.safetensors", "--quick"]).top_has(&limit);
}

#[test]
fn a_ruined_weight_is_named_at_the_top_of_every_kind_of_page() {
    let scratch = tempdir().unwrap();
    let write = |file: &str, changed: &str, value: f32| {
        let names = ["head.weight", "h.0.weight", "h.1.weight", "h.2.weight", "h.3.weight"];
        let tensors =
            names.map(|name| (name.to_owned(), if name == changed { value } else { 0.02 }));
        write_matrices(scratch.path().join(file), &tensors);
    };
    write("good", "h.0.weight", 0.002);
    report(&scratch, &["good"]).top_has(&["class=\"verdict\"", "h.0.weight (10× smaller"]);

    for (name, value, words) in [
        ("h.1.weight", 0.0, "h.1.weight (all zero)"),
        ("head.weight", 0.0, "head.weight (all zero)"),
        ("h.2.weight", 4e4, "h.2.weight (2e6× larger than in other layers)"),
        ("head.weight", 4e4, "head.weight (2e6× larger than the median weight)"),
    ] {
        let steps = ["step_1", "step_2", "step_3"];
        steps.iter().for_each(|file| write(file, name, value));
        let verdict = "undamaged, but 1 tensor flagged";
        report(&scratch, &["step_1"])
            .top_has(&["verdict doubtful", verdict, words, "ckpt diff"])
            .has("tensors", &[&words[name.len() + 2..words.len() - 1]]);
        report(&scratch, &["good", "step_1"]).top_has(&[&format!("B: {verdict}"), words]);
        report(&scratch, &steps).top_has(&["step 3: 1 tensor", words]);
    }
}

#[test]
fn damage_and_its_remedy_are_at_the_top() {
    report(".", &[&corpus("damaged/nan-and-inf")]).top_has(&[" NaN", "use an earlier save"]);
}

#[test]
fn a_pair_has_no_distance_over_values_that_could_not_be_compared() {
    let scratch = tempdir().unwrap();
    write_layers(scratch.path().join("a"), &[1.0, 1.0]);
    write_layers(scratch.path().join("nan"), &[1.0, f32::NAN]);
    write_layers(scratch.path().join("cut"), &[1.0, 1.0]);
    cut_short(scratch.path().join("cut"), 4);
    for (b, why) in [("nan", "NaN or Inf"), ("cut", "cannot be read")] {
        let page = report(&scratch, &["a", b]);
        page.top_lacks("relative L2").top_has(&["There is no distance over all", why]);
        page.has("layers", &["h.1<td>-<", why]);
        assert!(!page.section("tensors").contains("<td>0<"));
    }
    write_layers(scratch.path().join("fewer"), &[1.0]);
    report(&scratch, &["a", "fewer"]).top_has(&["<b>0</b> relative L2 of those that pair up"]);
}

#[test]
fn a_pair_points_to_the_layer_that_changed_most_and_not_to_a_small_tensor() {
    let scratch = tempdir().unwrap();
    let write = |file: &str, [norm_0, w_1, norm_2]: [f32; 3]| {
        write_floats(
            scratch.path().join(file),
            &[
                ("h.0.norm", &[norm_0]),
                ("h.0.w", &[24.0]),
                ("h.1.norm", &[3.0]),
                ("h.1.w", &[w_1]),
                ("h.2.norm", &[norm_2]),
                ("h.2.w", &[10.0]),
            ],
        );
    };
    write("a", [7.0, 4.0, 0.0]);
    write("b", [10.5, 5.0, 1.0]);
    let page = report(&scratch, &["a", "b"]);
    assert_eq!(page.cells("differences", "norm")[0], "0.5000");
    page.top_has(&["<b>h.1</b> the layer that changed most, by 0.2000"]).has(
        "layers",
        &[
            "\"layer 0: 0.1400\"",
            "class=\"ring\" data-tip=\"layer 1: 0.2000\"",
            "\"layer 2: 0.1000\"",
        ],
    );
}

#[test]
fn an_unfinished_step_is_among_a_runs_findings() {
    let run = tempdir().unwrap();
    for file in
        ["step_1/model.safetensors", "step_1/optimizer.safetensors", "step_2/model.safetensors"]
    {
        let path = run.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        write_layers(path, &[1.0]);
    }
    let page = report(&run, &["."]);
    let lack = ["it lacks optimizer.safetensors, which step_1 has"];
    page.has("findings", &lack).top_has(&lack);
    assert_eq!(page.cells("updates", "h.0"), ["norm 5", "unchanged, norm 5"]);
    assert_eq!(page.json["checkpoints"].as_array().unwrap().len(), 2);
}

#[test]
fn a_steady_rise_stands_out_and_a_warm_up_does_not() {
    let alarm = |scale: fn(f32) -> f32| {
        let run = tempdir().unwrap();
        write_run(run.path(), &Vec::from_iter(0..30), |step, _| scale(step as f32));
        report(&run, &["."]).alarm().map(str::to_owned)
    };
    let rising = alarm(|step| (step / 100.0 + 1.3f32.powf(step - 15.0).max(1.0) / 30.0).exp());
    assert!(
        rising.as_ref().is_some_and(|alarm| alarm.starts_with("Look at step 22:")),
        "{rising:?}"
    );
    assert_eq!(alarm(|step| 1.0 + step * step / 100.0), None);
}

#[test]
fn with_no_past_a_layer_is_held_against_the_others() {
    let run = tempdir().unwrap();
    write_run(run.path(), &[0, 100], |step, layer| steady(step * if layer == 1 { 20 } else { 1 }));
    let alarm = "Look at step 100: h.1 moved 20× as far as the other layers, most of all in w.";
    assert_eq!(report(&run, &["."]).alarm(), Some(alarm));
}

#[test]
fn a_deepspeed_run_is_a_run_unless_a_tag_is_named() {
    let run = corpus("deepspeed/stage1-bf16-dp2-two-tags");
    let page = report(".", &[&run, "--view", "optimizer"]);
    assert_eq!(page.json["kind"], "run");
    page.has("tensors", &["exp_avg_sq"]);
    let first = page.json["checkpoints"][0]["path"].as_str().unwrap();
    let tag = first.rsplit('/').next().unwrap();
    assert_eq!(report(".", &[&run, "--tag", tag]).json["kind"], "checkpoint");
    report(".", &[first, &run]).has("tensors", &["rel L2"]);
}

#[test]
fn text_from_a_file_stays_text() {
    let scratch = tempdir().unwrap();
    let names =
        ["</script><img src=x>", "\"><img>.0.'><img>\u{202e}", "\"><img>.1.'><img>\u{202e}"];
    for (file, value) in [("step_1<img>", 1.0), ("step_2<img>", 2.0), ("step_3<img>", 900.0)] {
        let values = [value];
        write_floats(scratch.path().join(file), &names.map(|name| (name, &values[..])));
    }
    let files = files_in(&scratch);
    for count in 1..=3 {
        let page = report(&scratch, &Vec::from_iter(files[..count].iter().map(String::as_str)));
        page.has("tensors", &["&lt;&#x2f;script&gt;&lt;img src=x&gt;", "\\u{202e}"]);
        assert!(!page.html.contains("<img") && !page.html.contains('\u{202e}'));
        assert_eq!(page.html.matches("</script>").count(), 1);
    }
}

#[test]
fn two_thousand_tensors_fit_in_two_megabytes_and_more_are_cut_down() {
    let scratch = tempdir().unwrap();
    let write = |layers: usize| {
        let tensor = |at: usize| {
            let name = format!(
                "model.language_model.layers.{}.self_attn.proj_{}.weight",
                at / 20,
                at % 20
            );
            let mut values = Vec::from_iter((0..64).map(|n| ((at * 64 + n) as f32).sin().powi(3)));
            values[0] = if at + 1 == layers * 20 { f32::NAN } else { values[0] };
            (name, values)
        };
        let tensors = Vec::from_iter((0..layers * 20).map(tensor));
        let tensors = Vec::from_iter(tensors.iter().map(|(name, values)| (&**name, &values[..])));
        write_floats(scratch.path().join("model"), &tensors);
        report(&scratch, &["model"])
    };
    let page = write(100);
    assert!(page.json["bytes"].as_u64() < Some(2_000_000), "{}", page.json);
    assert_eq!(page.json["omitted"], json!([]));

    let page = write(260);
    page.has("tensors", &["Left out: 200 tensors", "layers.259.self_attn.proj_19.weight"])
        .has("dtypes", &["<span>0–2</span>"])
        .top_has(&["Left out of “Tensors”: 200 tensors"]);
    assert_eq!(page.section("tensors").matches("<svg").count(), 5000);
    assert_eq!(page.json["omitted"].as_array().unwrap().len(), 1);
}

#[test]
fn the_page_replaces_only_with_force_and_never_an_input() {
    let scratch = scratch_copy("damaged/missing-safetensors-shard");
    write_layers(scratch.path().join("weights"), &[1.0]);
    let before = contents(&scratch);
    for name in before.keys() {
        let input = name.split('/').next().unwrap();
        ckpt(&scratch, &["report", input, "-o", name, "--force"]).fails(2, &["part of the input"]);
    }
    ckpt(&scratch, &["report", "absent", "-o", "page.html"]).fails(2, &["no such file"]);
    ckpt(&scratch, &["report", "weights", "-o", "s3://bucket/page.html"]).fails(2, &["is a URL"]);
    ckpt(&scratch, &["report", "weights", "--root", "ema", "-o", "page.html"]).fails(2, &["ema"]);
    assert_eq!(contents(&scratch), before);

    let args = ["report", "case", "-o", "case/page.html"];
    ckpt(&scratch, &args).ok().says(&["not sound"]);
    ckpt(&scratch, &args).fails(2, &["--force"]);
    ckpt(&scratch, &[&args[..], &["--force"]].concat()).ok();
    assert_eq!(files_in(&scratch).len(), before.len() + 1);
}
