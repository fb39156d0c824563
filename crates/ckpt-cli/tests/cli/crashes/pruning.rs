//! A prune that is killed at each call that changes the disk.

use super::stopped;
use crate::support::{ckpt, contents, corpus, scratch_copy};

#[test]
fn each_save_is_whole_or_gone_and_the_next_prune_clears_up() {
    let prune = ["prune", "case", "--keep", "last:2", "--yes"];
    let saves = [2, 4, 6, 8].map(|step| format!("checkpoint-{step}"));
    let mut calls = 0;
    loop {
        let scratch = scratch_copy("runs/trainer");
        let run = scratch.path().join("case");
        if stopped(scratch.path(), &prune, "kill", calls + 1).is_none() {
            break;
        }
        calls += 1;
        for save in saves.iter().filter(|save| run.join(save).exists()) {
            assert!(contents(run.join(save)) == contents(corpus(&format!("runs/trainer/{save}"))));
        }
        ckpt(&scratch, &prune).ok();
        assert_eq!(std::fs::read_dir(&run).unwrap().count(), 2);
        assert!(saves[2..].iter().all(|save| run.join(save).exists()));
    }
    assert!(calls >= 2, "only {calls} calls were met");
}
