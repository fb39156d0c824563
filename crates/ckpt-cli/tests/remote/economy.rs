//! How few requests and bytes things take.

use std::thread::sleep;
use std::time::Duration;

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::server::{Log, Response, Server};
use crate::{User, big_model, path_in};

fn slow_site(folder: &tempfile::TempDir) -> Server {
    let root = folder.path().to_owned();
    Server::start(move |request| {
        sleep(Duration::from_millis(200));
        Response::site(&root, request)
    })
}

fn requests_for(log: &Log, name: &str) -> usize {
    log.requests.iter().filter(|request| request.path.ends_with(name)).count()
}

#[test]
fn a_long_header_takes_few_requests() {
    let folder = big_model(4000, 256);
    let server = Server::site(folder.path());
    let user = User::of(&server);
    for (name, most) in [("big.safetensors", 2), ("big.pt", 4), ("big.gguf", 8)] {
        if !name.ends_with("safetensors") {
            user.ckpt(&["convert", &path_in(&folder, "big.safetensors"), &path_in(&folder, name)])
                .ok();
        }
        let run = user.ckpt(&["ls", &server.at(name), "-v"]).ok();
        let log = server.take_log();
        assert!(requests_for(&log, name) <= most && log.bytes < 1 << 20, "{:?}", log.requests);
        run.says(&[&format!("network: {} requests", log.requests.len())]);
    }
}

#[test]
fn headers_are_fetched_side_by_side() {
    let folder = big_model(24, 64 << 10);
    let server = slow_site(&folder);
    let user = User::of(&server);
    let [from, to] = ["big.safetensors", "shards/"].map(|name| path_in(&folder, name));
    user.ckpt(&["convert", &from, &to, "--format", "pytorch", "--max-shard-size", "300KB"]).ok();
    user.ckpt(&["ls", &server.at("shards/"), "--threads", "1"]).ok();
    let log = server.take_log();
    assert_eq!(requests_for(&log, ".bin"), 2 * 24);
    assert!(log.most_at_once >= 4, "{}", log.most_at_once);
}

#[test]
fn a_slice_fetches_little_and_a_bulk_read_fetches_ahead() {
    let folder = big_model(1, 8 << 20);
    let server = slow_site(&folder);
    let (user, url) = (User::of(&server), server.at("big.safetensors"));
    let slice = user.ckpt(&["get", &url, "w0[5000000:5000002]", "--json"]).json();
    assert_eq!(slice, serde_json::json!([5000000.0, 5000001.0]));
    assert!(server.take_log().bytes < 100_000);

    assert_eq!(user.hashes(&url), user.hashes(&path_in(&folder, "big.safetensors")));
    let log = server.take_log();
    assert!(log.bytes < 33 << 20 && log.requests.len() < 24, "{:?}", log.requests);
    assert!(log.most_at_once > 1);
}

#[test]
fn small_tensors_share_requests() {
    let folder = big_model(2000, 512);
    let server = Server::site(folder.path());
    User::of(&server).hashes(&server.at("big.safetensors"));
    assert!(server.take_log().requests.len() < 100);
}

#[test]
fn samples_of_int8_weights_are_fetched_side_by_side_or_not_guessed_at() {
    let (folder, bytes) = (tempfile::tempdir().unwrap(), vec![1; 1 << 20]);
    let view = |dtype, shape, len| TensorView::new(dtype, shape, &bytes[..len]).unwrap();
    let layer = |at: usize| {
        let weight = (format!("{at}.weight"), view(Dtype::I8, vec![1024, 1024], 1 << 20));
        [weight, (format!("{at}.weight_scale"), view(Dtype::F32, vec![1], 4))]
    };
    let file = safetensors::serialize((0..4).flat_map(layer), None).unwrap();
    std::fs::write(folder.path().join("q.safetensors"), file).unwrap();
    let server = slow_site(&folder);
    User::of(&server).ckpt(&["info", &server.at("q.safetensors")]).ok();
    assert!(server.take_log().most_at_once >= 4);

    let server = Server::start(move |request| match request.number {
        0 => Response::site(folder.path(), request),
        _ => Response::new(429, "").with("retry-after", 0),
    });
    User::of(&server).ckpt(&["info", &server.at("q.safetensors")]).fails(2, &["429"]);
}
