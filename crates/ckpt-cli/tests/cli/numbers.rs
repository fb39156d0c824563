//! `stats`, `diff` and `--dequantize`. The interop tests hold their figures against NumPy.

use serde_json::{Value, json};

use crate::support::{ckpt, corpus, scratch_copy, write_floats};

fn column<'a>(rows: &'a Value, field: &str) -> Vec<&'a Value> {
    rows.as_array().unwrap().iter().map(|row| &row[field]).collect()
}

#[test]
fn what_stands_out_is_flagged() {
    let scratch = tempfile::tempdir().unwrap();
    let names: Vec<String> = (0..12).map(|at| format!("layers.{at}.w")).collect();
    let values: Vec<[f32; 4]> = (0..12)
        .map(|at| [1.0, -1.0, 0.5, -0.5].map(|value| value * if at == 7 { 300.0 } else { 1.0 }))
        .collect();
    let mut tensors: Vec<(&str, &[f32])> =
        names.iter().zip(&values).map(|(name, values)| (&**name, &values[..])).collect();
    tensors.extend([("big", &[7e4, 1.0][..]), ("dead", &[0.0, 0.0]), ("nan", &[f32::NAN, 1.0])]);
    write_floats(scratch.path().join("m.safetensors"), &tensors);

    let flagged = ckpt(&scratch, &["stats", "m.safetensors", "--flagged", "--json"]).json();
    assert_eq!(column(&flagged["tensors"], "name"), ["big", "dead", "layers.7.w", "nan"]);
    insta::assert_snapshot!(ckpt(&scratch, &["stats", "m.safetensors", "--flagged"]).ok().stdout);
}

#[test]
fn figures_do_not_depend_on_the_threads() {
    let scratch = tempfile::tempdir().unwrap();
    for (file, phase) in [("a.safetensors", 0.0), ("b.safetensors", 0.01)] {
        let values: Vec<f32> = (0..3_000_000).map(|at| (at as f32 + phase).sin()).collect();
        write_floats(scratch.path().join(file), &[("w", &values)]);
    }
    for command in [&["stats", "a.safetensors"][..], &["diff", "a.safetensors", "b.safetensors"]] {
        let [one, three] = ["1", "3"]
            .map(|threads| ckpt(&scratch, &[command, &["--json", "--threads", threads]].concat()));
        assert!(one.stdout.contains(r#""name":"w""#));
        assert_eq!(one.stdout, three.stdout);
    }
}

#[test]
fn a_name_in_a_csv_is_no_formula() {
    let scratch = tempfile::tempdir().unwrap();
    write_floats(scratch.path().join("m.safetensors"), &[("=1+1,x", &[-1.0])]);
    let csv = ckpt(&scratch, &["stats", "m.safetensors", "--csv"]).ok().stdout;
    assert!(csv.lines().nth(1).unwrap().starts_with("\"'=1+1,x\","), "{csv}");

    write_floats(scratch.path().join("m.safetensors"), &[("a\"b\n", &[1.0, 3.0])]);
    let csv = ckpt(&scratch, &["stats", "m.safetensors", "--csv", "--bins", "2"]).ok().stdout;
    let row = csv.lines().nth(1).unwrap();
    assert!(row.starts_with(r#""a""b\n",F32,[2],2,1.0,3.0,2.0,"#), "{csv}");
    assert!(row.ends_with(r#",0,0,0,,"[1, 1]""#), "{csv}");
}

#[test]
fn a_distributed_save_is_the_same_as_its_export() {
    for case in ["deepspeed/stage3-bf16-dp2", "deepspeed/stage2-fp16-dp3-frozen-tied"] {
        let scratch = tempfile::tempdir().unwrap();
        ckpt(&scratch, &["convert", &corpus(case), "out.safetensors"]).ok();
        let diff = ckpt(&scratch, &["diff", &corpus(case), "out.safetensors", "--json"]).json();
        assert!(diff["equal"] == true && diff["same"].as_u64() > Some(3), "{diff}");
    }
}

#[test]
fn differences_are_listed_worst_first() {
    let scratch = tempfile::tempdir().unwrap();
    let write =
        |file: &str, tensors: &[(&str, &[f32])]| write_floats(scratch.path().join(file), tensors);
    write("a", &[("far", &[3.0, 4.0]), ("gone", &[1.0]), ("near", &[1.0, 2.0]), ("same", &[1.0])]);
    write("b", &[("far", &[3.0, 9.0]), ("near", &[1.0, 2.001]), ("new", &[1.0]), ("same", &[1.0])]);
    let diff = |flags: &[&str], code| {
        let run = ckpt(&scratch, &[&["diff", "a", "b", "--json"], flags].concat());
        assert_eq!(run.code, code, "{flags:?}");
        serde_json::from_str::<Value>(&run.stdout).unwrap()
    };
    let all = diff(&[], 1);
    assert_eq!(column(&all["changed"], "name"), ["far", "near"]);
    assert_eq!([&all["changed"][0]["max_abs"], &all["changed"][0]["rel_l2"]], [5.0, 1.0]);
    assert_eq!(all["same"], 1);
    assert_eq!(column(&diff(&["--atol", "0.01"], 1)["changed"], "name"), ["far"]);
    assert_eq!(diff(&["--structure", "--rename", "gone=>new"], 0)["changed"], json!([]));
    insta::assert_snapshot!(ckpt(&scratch, &["diff", "a", "b"]).stdout);
}

#[test]
fn differences_are_summed_by_layer_and_what_was_frozen_is_listed() {
    let scratch = tempfile::tempdir().unwrap();
    for (file, last) in [("a", 0.0), ("b", 5.0)] {
        let tensors: [(&str, &[f32]); 4] =
            [("h.10.v", &[3.0]), ("h.10.w", &[4.0, last]), ("h.2.v", &[1.0]), ("h.2.w", &[2.0])];
        write_floats(scratch.path().join(file), &tensors);
    }
    let printed = |flags: &[&str]| ckpt(&scratch, &[&["diff", "a"], flags].concat()).stdout;
    let found: Value = serde_json::from_str(&printed(&["b", "--by", "layer", "--json"])).unwrap();
    assert_eq!(column(&found["groups"], "name"), ["h.2", "h.10"]);
    assert_eq!(column(&found["groups"], "rel_l2"), [0.0, 1.0]);
    assert_eq!(column(&found["groups"], "changed"), [0, 1]);
    assert!(printed(&["b", "--same"]).starts_with("h.2.v\nh.2.w\nh.10.v\n3 tensors the same"));
    assert!(printed(&["b", "--same", "--by", "layer"]).starts_with("h.2  2 tensors\n3 tensors"));

    ckpt(&scratch, &["convert", "b", "half.safetensors", "--dtype", "bf16"]).ok();
    assert!(printed(&["half.safetensors", "--same"]).starts_with("h.2.v   F32 → BF16\n"));
}

#[test]
fn several_quantizations_get_a_row_each() {
    let scratch = scratch_copy("hf-and-gguf/llama");
    for mix in ["Q4_0", "Q8_0"] {
        ckpt(&scratch, &["convert", "case/f16.gguf", &format!("{mix}.gguf"), "--quantize", mix])
            .ok();
    }
    let all = ["diff", "case/hf", "Q4_0.gguf", "case/f16.gguf", "Q8_0.gguf"];
    let run = ckpt(&scratch, &[&all[..], &["--json"]].concat());
    let rows = &serde_json::from_str::<Value>(&run.stdout).unwrap()["candidates"];
    assert_eq!(column(rows, "path"), ["case/f16.gguf", "Q8_0.gguf", "Q4_0.gguf"]);
    let errors = Vec::from_iter(column(rows, "rel_l2").into_iter().filter_map(Value::as_f64));
    assert!(errors[0] == 0.0 && errors[1] > 0.0 && errors[2] > 5.0 * errors[1], "{errors:?}");
    assert_eq!(rows[1]["bytes"], scratch.path().join("Q8_0.gguf").metadata().unwrap().len());
    assert_eq!(ckpt(&scratch, &all).stdout.lines().count(), 4);

    // A folder that is named as the tensors start is a pattern.
    std::fs::create_dir(scratch.path().join("model")).unwrap();
    ckpt(&scratch, &["diff", "case/hf", "case/f16.gguf", "model", "--atol", "1e-9"]).ok();
}

#[test]
fn a_mere_prefix_is_noticed() {
    let scratch = tempfile::tempdir().unwrap();
    write_floats(scratch.path().join("a"), &[("module.v", &[1.0]), ("module.w", &[2.0])]);
    write_floats(scratch.path().join("b"), &[("v", &[1.0]), ("w", &[2.0])]);
    let run = ckpt(&scratch, &["diff", "a", "b"]).says(&[r"--rename '^module\.=>'"]);
    assert_eq!(run.code, 1);
    ckpt(&scratch, &["diff", "a", "b", "--rename", r"^module\.=>"]).ok();
}

#[test]
fn the_reading_of_int8_is_stated_and_can_be_chosen() {
    let read = |case: &str, flags: &[&str]| {
        let model = corpus(&format!("quantized/{case}/transformer"));
        ckpt(".", &[&["stats", &model, "*to_q.weight", "--json"], flags].concat()).ok()
    };
    let as_fp8 = read("flux-fp8-bits-in-int8", &["--dequantize"]).says(&["FP8"]).stdout;
    assert_eq!(read("flux-fp8-bits-in-int8", &["--int8-as", "fp8"]).stdout, as_fp8);
    assert_ne!(read("flux-fp8-bits-in-int8", &["--int8-as", "int8"]).stdout, as_fp8);
    let as_int8 = read("flux-true-int8", &["--dequantize"]).says(&["integers"]).stdout;
    assert_eq!(read("flux-true-int8", &["--int8-as", "int8"]).stdout, as_int8);
}

#[test]
fn a_weight_that_lacks_what_its_config_promises_is_refused() {
    for (case, part) in [
        ("gptq-int4-act-order", "g_idx"),
        ("ct-int4-asymmetric", "weight_zero_point"),
        ("fp8-block-128", "weight_scale_inv"),
    ] {
        let scratch = scratch_copy(&format!("quantized/{case}"));
        ckpt(
            &scratch,
            &["set", "case/model", "--delete", &format!("*up_proj.{part}"), "--in-place"],
        )
        .ok();
        let convert = ["convert", "case/model", "out.safetensors", "--dequantize"];
        ckpt(&scratch, &convert).fails(2, &["up_proj.weight", "is not here"]);
    }
}

#[test]
fn a_renamed_tensor_goes_before_one_that_had_its_name() {
    let scratch = tempfile::tempdir().unwrap();
    write_floats(scratch.path().join("a"), &[("l.0", &[1.0]), ("l.1", &[2.0])]);
    write_floats(scratch.path().join("b"), &[("l.0", &[2.0])]);
    let run = ckpt(&scratch, &["diff", "a", "b", "--rename", "l.1=>l.0", "--json"]);
    let diff: Value = serde_json::from_str(&run.stdout).unwrap();
    assert_eq!([&diff["same"], &diff["only_a"]], [&json!(1), &json!(["l.0"])]);
}

#[test]
fn a_slice_of_a_quantized_weight_is_that_part_of_the_whole() {
    const WEIGHT: &str = "model.layers.0.mlp.down_proj.weight";
    for case in ["gptq-int3", "gptq-int4-act-order", "awq-gemm", "bnb-nf4-double-quant", "ct-nvfp4"]
    {
        let model = corpus(&format!("quantized/{case}/model"));
        let scratch = tempfile::tempdir().unwrap();
        ckpt(&scratch, &["convert", &model, "out.safetensors", "--dequantize"]).ok();
        let slice = format!("{WEIGHT}[3:9:2, 29:37]");
        assert_eq!(
            ckpt(&scratch, &["get", &model, &slice, "--dequantize", "--json"]).json(),
            ckpt(&scratch, &["get", "out.safetensors", &slice, "--json"]).json(),
        );
    }
}
