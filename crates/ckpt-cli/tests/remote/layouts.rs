//! Every command gives from a web server what it gives from the disk.

use crate::User;
use crate::server::{Response, Server};
use crate::support::{contents, corpus, files_in, read_json};

const SHARDED: &str = "safetensors/transformers-sharded";
const ZERO: &str = "deepspeed/stage2-fp16-dp3-frozen-tied";

/// What a case says to open, from the top of the corpus.
pub fn opened(case: &str) -> String {
    let expected = read_json(corpus(&format!("{case}/expected.json")));
    format!("{case}/{}", expected["open"].as_str().unwrap()).trim_end_matches("/.").to_owned()
}

/// Runs `args` with `PATH` standing for the corpus, on the disk and on the server.
#[track_caller]
fn compare(user: &User, server: &Server, args: &[&str]) {
    let [local, remote] = [corpus(""), server.at("")].map(|root| {
        let args: Vec<String> = args.iter().map(|arg| arg.replace("PATH/", &root)).collect();
        let run = user.ckpt(&args.iter().map(String::as_str).collect::<Vec<_>>());
        (run.code, run.stdout.replace(&root, ""))
    });
    assert_eq!(local, remote, "{args:?}");
}

#[test]
fn every_case_has_the_same_hashes_and_the_same_damage() {
    let server = Server::site(corpus(""));
    let user = User::of(&server);
    for case in files_in(corpus("")).iter().filter_map(|file| file.strip_suffix("/expected.json")) {
        let path = format!("PATH/{}", opened(case));
        match case.starts_with("damaged") || case.starts_with("unsafe") {
            true => compare(&user, &server, &["check", &path, "--json"]),
            false => compare(&user, &server, &["ls", &path, "--sha256", "--json"]),
        }
    }
}

#[test]
fn every_reading_command_takes_a_url() {
    let server = Server::site(corpus(""));
    let user = User::of(&server);
    for case in [SHARDED, ZERO, "deepspeed/stage1-bf16-dp2-two-tags", "dcp/fsdp2-tp-2x2"] {
        let path = format!("PATH/{}", opened(case));
        for command in ["info", "tree", "stats", "check"] {
            compare(&user, &server, &[command, &path]);
        }
        user.ckpt(&["diff", &corpus(&opened(case)), &server.at(&opened(case))]).ok();
    }
    compare(
        &user,
        &server,
        &["get", &format!("PATH/{}", opened(SHARDED)), "lm_head.weight[1:3, -2:]"],
    );
}

#[test]
fn an_archive_is_read_in_place() {
    let server = Server::site(corpus(""));
    let (user, archive) = (User::of(&server), opened("trainers/nemo-llama-tp2"));
    compare(&user, &server, &["info", &format!("PATH/{archive}")]);
    compare(&user, &server, &["check", &format!("PATH/{archive}")]);
    user.ckpt(&["convert", &server.at(&archive), "hf/", "--as", "hf"]).ok();
    user.ckpt(&["diff", &corpus(&archive), "hf", "--no-metadata"]).ok();
}

#[test]
fn what_is_written_from_a_url_is_the_same() {
    let server = Server::site(corpus(""));
    let (user, lora) = (User::of(&server), "safetensors/peft-lora");
    let base =
        read_json(corpus(&format!("{lora}/expected.json")))["base"].as_str().unwrap().to_owned();
    let [local, remote] = [("a", corpus("")), ("b", server.at(""))].map(|(out, root)| {
        let [run, adapter] = [ZERO, lora].map(|case| format!("{root}{}", opened(case)));
        let to = |name: &str| format!("{out}/{name}/");
        user.ckpt(&["convert", &run, &to("converted")]).ok();
        user.ckpt(&["reshard", &run, &to("resharded"), "--world-size", "2"]).ok();
        user.ckpt(&["set", &run, "global_steps=9", "-o", &to("edited")]).ok();
        user.ckpt(&[
            "convert",
            &format!("{root}{lora}/{base}"),
            &to("merged"),
            "--merge-lora",
            &adapter,
        ])
        .ok();
        contents(user.home.path().join(out))
    });
    assert_eq!(local.keys().collect::<Vec<_>>(), remote.keys().collect::<Vec<_>>());
    assert!(local == remote);
}

#[test]
fn what_needs_a_disk_says_so() {
    let server = Server::site(corpus(""));
    let (user, url, local) = (User::of(&server), server.at(&opened(ZERO)), corpus(&opened(ZERO)));
    user.ckpt(&["set", &url, "global_steps=9", "--in-place"]).fails(2, &["in place", "URL", "-o"]);
    user.ckpt(&["set", &url, "--recover"]).fails(2, &["in place", "URL"]);
    user.ckpt(&["index", &url]).fails(2, &["local folder", "URL"]);
    user.ckpt(&["set", &local, "global_steps=9", "-o", "s3://b/out/"]).fails(2, &["needs a disk"]);
    user.ckpt(&["reshard", &local, "s3://b/out", "--world-size", "2"]).fails(2, &["needs a disk"]);
    user.ckpt(&["convert", &local, &server.at("out/")]).fails(2, &["URL"]);
    user.ckpt(&["ls", "ftp://127.0.0.1/model.pt"]).fails(2, &["cannot open ftp://", "hf://"]);
    assert_eq!(files_in(user.home.path()), [""; 0]);
}

#[test]
fn a_folder_with_no_index_page_is_tried_for_the_usual_names() {
    let server = Server::start(|request| {
        Response::file(corpus(&request.path[1..]).as_ref(), request.range())
    });
    let user = User::of(&server);
    for path in [SHARDED, "dcp/fsdp2-2-ranks"].map(opened) {
        assert_eq!(user.hashes(&server.at(&path)), user.hashes(&corpus(&path)));
    }
    let run = server.at(&format!("{}/", opened(ZERO)));
    user.ckpt(&["ls", &run]).fails(2, &["lists no folder", "name a file"]);
}
