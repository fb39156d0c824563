//! Writing to a bucket that fails. One that works is in `tests/interop/test_s3.py`.

use std::process::{Command, Stdio};
use std::sync::{Mutex, mpsc};

use crate::buckets::{answer, refusal};
use crate::server::{Request, Response, Server};
use crate::support::files_in;
use crate::{User, big_model, path_in};

const TO: [&str; 3] = ["s3://b/out/", "--max-shard-size", "1MB"];

/// Takes any upload, and keeps nothing.
pub fn accept(request: &Request) -> Response {
    match (&*request.method, request.parameter("uploadId")) {
        ("POST", None) => Response::new(
            200,
            "<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>",
        ),
        ("POST", _) => Response::new(
            200,
            "<CompleteMultipartUploadResult><ETag>1</ETag></CompleteMultipartUploadResult>",
        ),
        ("PUT" | "DELETE", _) => Response::new(200, "").with("etag", "1"),
        _ => answer("/nonexistent", request),
    }
}

/// The files that were started, completed and aborted.
fn outcome(server: &Server) -> [Vec<String>; 3] {
    let requests = server.take_log().requests;
    [("POST", "uploads"), ("POST", "uploadId"), ("DELETE", "uploadId")].map(
        |(method, parameter)| {
            let picked = requests
                .iter()
                .filter(|it| it.method == method && it.parameter(parameter).is_some());
            picked.map(|request| request.path.clone()).collect()
        },
    )
}

#[track_caller]
fn require_all_aborted(server: &Server) {
    let [mut started, completed, mut aborted] = outcome(server);
    started.sort();
    aborted.sort();
    assert!(!started.is_empty() && completed.is_empty());
    assert_eq!(started, aborted);
}

#[test]
fn nothing_is_completed_until_every_part_is_there() {
    let (folder, has_failed) = (big_model(3, 200_000), Mutex::new(false));
    let server = Server::start(move |request| {
        let fails =
            request.method == "PUT" && !std::mem::replace(&mut *has_failed.lock().unwrap(), true);
        if fails { accept(request).cut_at(0.0) } else { accept(request) }
    });
    let (user, from) = (User::of(&server), path_in(&folder, "big.safetensors"));
    user.ckpt(&[&["convert", &from, "-v"], &TO[..]].concat()).ok().says(&["1 retried", "MB sent"]);
    let mut requests = server.take_log().requests;
    let completions = requests.split_off(requests.len() - 4);
    assert!(completions.iter().all(|it| it.method == "POST" && it.parameter("uploadId").is_some()));
    assert!(completions[3].path.ends_with(".index.json"));
    assert_eq!(files_in(user.home.path()), [""; 0]);

    user.ckpt(&[&["convert", &from, "--dry-run"], &TO[..]].concat()).ok();
    user.ckpt(&[&["convert", &from, "--resume"], &TO[..]].concat()).fails(2, &["on a disk", "URL"]);
    assert!(server.take_log().requests.iter().all(|request| request.method == "GET"));
}

#[test]
fn a_part_that_fails_aborts_every_upload() {
    let folder = big_model(3, 200_000);
    for (status, code, said) in [(403, "AccessDenied", "AccessDenied"), (503, "SlowDown", "503")] {
        let server = Server::start(move |request| {
            match request.method == "PUT" && request.path.contains("00002-of") {
                true => refusal(status, code, "").with("retry-after", 0),
                false => accept(request),
            }
        });
        let run = User::of(&server)
            .ckpt(&[&["convert", &path_in(&folder, "big.safetensors")], &TO[..]].concat());
        run.fails(2, &["cannot write", said]);
        require_all_aborted(&server);
    }
}

#[test]
fn ctrl_c_aborts_even_while_a_server_is_silent() {
    let (folder, (arrived, arrivals)) = (big_model(3, 200_000), mpsc::channel());
    let server = Server::start(move |request| {
        if request.method == "PUT" {
            let _ = arrived.send(());
            loop {
                std::thread::park();
            }
        }
        accept(request)
    });
    let user = User::of(&server);
    let mut command =
        user.command(&[&["convert", &path_in(&folder, "big.safetensors")], &TO[..]].concat());
    let mut child = command.stderr(Stdio::null()).spawn().unwrap();
    arrivals.recv_timeout(std::time::Duration::from_secs(60)).unwrap();
    Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(130));
    require_all_aborted(&server);
}

#[test]
fn a_source_that_is_replaced_meanwhile_is_noticed_before_anything_is_completed() {
    let folder = big_model(1, 1000);
    let from = path_in(&folder, "big.safetensors");
    let (source, newer) = (from.clone(), big_model(2, 1000));
    let server = Server::start(move |request| {
        if request.method == "PUT" {
            std::fs::rename(path_in(&newer, "big.safetensors"), &source).unwrap();
        }
        accept(request)
    });
    User::of(&server).ckpt(&["convert", &from, "s3://b/out.pt"]).fails(2, &["big.safetensors"]);
    require_all_aborted(&server);
}
