//! `reshard`, as ckpt itself reads the result. The interop tests have DeepSpeed resume from it.

use std::fs;

use crate::support::{ckpt, corpus, files_in, hashes};

#[test]
fn every_zero_save_keeps_its_weights_and_moments() {
    let cases = fs::read_dir(corpus("deepspeed"))
        .unwrap()
        .map(|case| case.unwrap().file_name().into_string().unwrap());
    for case in cases {
        let (scratch, source) =
            (tempfile::tempdir().unwrap(), corpus(&format!("deepspeed/{case}")));
        if ["moe", "stage0", "universal"].iter().any(|kind| case.contains(kind)) {
            ckpt(&scratch, &["reshard", &source, "out", "--world-size", "3"])
                .fails(2, &[if case.contains("moe") { "expert" } else { "as it is" }]);
            continue;
        }
        let source =
            if case.starts_with("trainer") { format!("{source}/checkpoint-3") } else { source };
        let mut from = source.clone();
        for ranks in ["1", "7", "40"] {
            ckpt(&scratch, &["reshard", &from, ranks, "--world-size", ranks]).ok();
            assert_eq!(
                ckpt(&scratch, &["info", ranks, "--json"]).json()["distribution"]["world_size"]
                    .to_string(),
                ranks
            );
            for view in ["model", "optimizer"] {
                assert_eq!(
                    hashes(&scratch, ranks, &["--view", view]),
                    hashes(&scratch, &source, &["--view", view]),
                    "{case}"
                );
            }
            from = ranks.to_owned();
        }
    }
}

#[test]
fn replacing_a_save_removes_the_ranks_that_are_no_more() {
    let (scratch, source) =
        (tempfile::tempdir().unwrap(), corpus("deepspeed/stage3-bf16-dp2/global_step3"));
    ckpt(&scratch, &["reshard", &source, "out", "--world-size", "3", "--dry-run"]).ok();
    assert!(files_in(&scratch).is_empty());
    ckpt(&scratch, &["reshard", &source, "out", "--world-size", "3"]).ok();
    ckpt(&scratch, &["reshard", &source, "out", "--world-size", "1"]).fails(2, &["--force"]);
    ckpt(&scratch, &["reshard", &source, "out", "--world-size", "1", "--force"]).ok();
    let files = [
        "global_step3/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt",
        "global_step3/zero_pp_rank_0_mp_rank_00_model_states.pt",
        "latest",
    ];
    assert_eq!(files_in(scratch.path().join("out")), files);
    ckpt(&scratch, &["reshard", "out", "out", "--world-size", "2", "--force"])
        .fails(2, &["never replaced"]);
}
