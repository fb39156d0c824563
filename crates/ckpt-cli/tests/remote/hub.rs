//! A stand-in for the Hub, which answers as `huggingface_hub` expects it to.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::time::Duration;

use serde_json::json;

use crate::layouts::opened;
use crate::server::{Request, Response, Server, entries};
use crate::support::{contents, corpus};
use crate::{User, big_model, path_in};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const TOKEN: &str = "hf_dummytoken";
const PAGE: usize = 3;

fn refusal(status: u16, code: &str) -> Response {
    Response::new(status, "{}").with("x-error-code", code)
}

/// `root` as the repositories `org/open`, `org/private` and `org/gated`. Files are at `storage`.
fn answer(root: &Path, storage: Option<&str>, request: &Request) -> Response {
    let token = request.header("authorization").strip_prefix("Bearer ");
    if token.is_some_and(|token| token != TOKEN) {
        return Response::new(401, "")
            .with("x-error-message", "Invalid credentials in Authorization header");
    }
    let path =
        request.path["/hub".len()..].trim_start_matches("/api/models").replace("refs/pr/1", "v1");
    let parts: Vec<&str> = path[1..].splitn(5, '/').collect();
    let key = parts.get(4).copied().unwrap_or("");
    match (parts[1], parts[2], parts[3], token) {
        ("gated", "resolve", _, None) => refusal(401, "GatedRepo"),
        ("private", _, _, None) => {
            Response::new(401, "").with("x-error-message", "Invalid username or password.")
        }
        (name, ..) if !["open", "private", "gated"].contains(&name) => refusal(404, "RepoNotFound"),
        (_, "revision", "main" | "v1" | COMMIT, _) => {
            Response::new(200, json!({"sha": COMMIT}).to_string())
        }
        (_, "tree" | "resolve", COMMIT, _) if !root.join(key).exists() => {
            refusal(404, "EntryNotFound")
        }
        (_, "tree", COMMIT, _) => {
            let (all, from) = (
                entries(&root.join(key)),
                request.parameter("cursor").map_or(0, |at| at.parse().unwrap()),
            );
            let page = all.iter().skip(from).take(PAGE).map(|(name, size)| {
                let kind = if size.is_some() { "file" } else { "directory" };
                json!({"type": kind, "size": size.unwrap_or(0), "path": Path::new(key).join(name)})
            });
            let response = Response::new(200, json!(page.collect::<Vec<_>>()).to_string());
            let next = format!(
                "<http://{}{}?cursor={}>; rel=\"next\"",
                request.header("host"),
                request.path,
                from + PAGE
            );
            if from + PAGE < all.len() { response.with("link", next) } else { response }
        }
        (_, "resolve", COMMIT, _) => match storage {
            Some(storage) => {
                let signature =
                    format!("signed={}&for={}", request.number, request.header("range"));
                Response::new(302, "").with("location", format!("{storage}/{key}?{signature}"))
            }
            None => Response::file(&root.join(key), request.range()),
        },
        _ => refusal(404, "RevisionNotFound"),
    }
}

fn hub(root: impl Into<PathBuf>, storage: Option<&Server>) -> Server {
    let (root, storage) = (root.into(), storage.map(|storage| storage.url.clone()));
    Server::start(move |request| answer(&root, storage.as_deref(), request))
}

/// Serves a link that was signed for one range only to requests for that range.
fn strict_storage(root: &Path) -> Server {
    let root = root.to_owned();
    Server::start(move |request| match &*request.parameter("for").unwrap() {
        range if range.is_empty() || range == request.header("range") => {
            Response::site(&root, request)
        }
        _ => Response::new(403, "invalid range"),
    })
}

fn resolves(server: &Server) -> Vec<Request> {
    let mut requests = server.take_log().requests;
    requests.retain(|request| request.path.contains("/resolve/"));
    requests
}

fn sharded() -> String {
    corpus(&opened("safetensors/transformers-sharded"))
}

#[test]
fn a_repository_opens_by_any_spelling_at_one_commit() {
    let (server, index) = (hub(sharded(), None), "model.safetensors.index.json");
    let user = User::of(&server);
    let wanted = user.hashes(&sharded());
    for url in [
        "hf://org/open".to_owned(),
        format!("hf://org/open@refs/pr/1/{index}"),
        format!("hf://org/open@{COMMIT}/"),
        server.at("hub/org/open/tree/v1"),
        server.at(&format!("hub/org/open/blob/main/{index}")),
        server.at(&format!("hub/org/open/resolve/main/{index}?download=true")),
    ] {
        assert_eq!(user.hashes(&url), wanted);
        let requests = server.take_log().requests;
        assert!(requests[1..].iter().all(|request| request.path.contains(COMMIT)));
        assert!(requests.iter().any(|request| request.query.contains("cursor")));
    }
}

#[test]
fn a_run_in_a_subfolder_opens() {
    let (server, path) = (hub(corpus("deepspeed"), None), opened("deepspeed/trainer-stage3-dp2"));
    let (user, url) = (User::of(&server), path.replacen("deepspeed", "hf://org/open", 1));
    assert_eq!(user.hashes(&url), user.hashes(&corpus(&path)));
}

#[test]
fn the_token_stays_with_the_hub_and_an_expired_link_is_renewed() {
    let folder = big_model(4, 256 << 10);
    let (root, uses) = (folder.path().to_owned(), AtomicUsize::new(0));
    let storage = Server::start(move |request| match uses.fetch_add(1, Ordering::Relaxed) {
        2 => Response::new(403, "expired"),
        _ => Response::site(&root, request),
    });
    let server = hub(folder.path(), Some(&storage));
    let user = User::of(&server).with("HF_TOKEN", TOKEN);
    assert_eq!(user.hashes("hf://org/private"), user.hashes(&path_in(&folder, "big.safetensors")));
    let [asked, stored] = [&server, &storage].map(|server| server.take_log().requests);
    assert!(asked.iter().all(|request| request.header("authorization").ends_with(TOKEN)));
    assert!(stored.len() > 4 && !format!("{stored:?}").contains(TOKEN));
    assert_eq!(asked.iter().filter(|request| request.path.contains("resolve")).count(), 2);

    user.ckpt(&["ls", &storage.at("big.safetensors")]).ok();
    assert!(!format!("{:?}", storage.take_log().requests).contains(TOKEN));
}

#[test]
fn each_refusal_has_its_own_message() {
    let server = hub(sharded(), None);
    let user = User::of(&server);
    for command in ["info", "check"] {
        let fails = |url: &str, words: &[&str]| {
            assert_eq!(user.ckpt(&[command, url]).fails(2, words).stdout, "")
        };
        fails("hf://org/gated", &["hf://org/gated: the repository is gated", "HF_TOKEN"]);
        fails("hf://org/private", &["no such repository, or it is private", "HF_TOKEN"]);
        fails("hf://org/absent/model.pt", &["no such repository"]);
        fails("hf://org/open@v9", &["no revision v9"]);
        fails("hf://org/open/confog.json", &["no such file", "config.json"]);
    }
    user.write(".cache/huggingface/token", format!("{TOKEN}\n"));
    user.ckpt(&["ls", "hf://org/gated"]).ok();
    let run = user.with("HF_TOKEN", "hf_revoked").ckpt(&["ls", "hf://org/open", "-v"]);
    assert!(!run.fails(2, &["rejects the token in HF_TOKEN"]).stderr.contains("hf_revoked"));
}

#[test]
fn several_quantizations_are_all_listed() {
    let server = Server::site(corpus(""));
    let user = User::of(&server);
    let gguf = std::fs::read(corpus(&opened("gguf/types-plain"))).unwrap();
    let names = [
        "Q2_K", "Q3_K_S", "Q3_K_M", "Q4_0", "Q4_1", "Q4_K_M", "Q5_0", "Q5_K_M", "Q6_K", "Q8_0",
        "IQ4_XS",
    ]
    .map(|kind| format!("Llama-{kind}.gguf"));
    names.iter().for_each(|name| user.write(name, &gguf));
    user.write("BF16/Llama.gguf", &gguf);
    let asker = User::of(&hub(user.home.path(), None));
    let run = asker.ckpt(&["hf://org/open"]).fails(2, &names.each_ref().map(String::as_str));
    run.says(&["BF16/", "as in hf://org/open/Llama-"]);
    asker.ckpt(&["hf://org/open/Llama-Q8_0.gguf"]).ok();
}

#[test]
fn the_cache_spares_downloads_and_serves_offline() {
    let server = hub(sharded(), None);
    let (user, cache) = (User::of(&server), ".cache/huggingface/hub/models--org--open");
    let (wanted, files) = (user.hashes(&sharded()), contents(sharded()));
    let save =
        |name: &str, bytes: &[u8]| user.write(&format!("{cache}/snapshots/{COMMIT}/{name}"), bytes);
    files.iter().for_each(|(name, bytes)| save(name, bytes));
    user.write(&format!("{cache}/refs/main"), COMMIT);

    // One is cut short, and so is fetched after all.
    let shard = files.keys().find(|name| name.ends_with(".safetensors")).unwrap();
    save(shard, &files[shard][..100]);
    assert_eq!(user.hashes("hf://org/open"), wanted);
    let mut fetched = server.take_log().requests;
    fetched.retain(|request| request.path.contains("resolve"));
    assert!(!fetched.is_empty() && fetched.iter().all(|request| request.path.ends_with(shard)));
    save(shard, &files[shard]);

    let down = Server::start(|_| Response::new(503, "").with("retry-after", 0));
    let user = user.with("HF_ENDPOINT", &down.url);
    user.ckpt(&["hf://org/open"]).fails(2, &["503", "HF_HUB_OFFLINE=1"]);
    down.take_log();
    let user = user.with("HF_HUB_OFFLINE", "1");
    assert_eq!(user.hashes("hf://org/open"), wanted);
    user.ckpt(&["hf://org/open@v1"]).fails(2, &["not in the Hub cache"]);
    std::fs::remove_file(user.home.path().join(format!("{cache}/snapshots/{COMMIT}/{shard}")))
        .unwrap();
    user.ckpt(&["check", "hf://org/open"]).fails(2, &[shard, "not in the Hub cache"]);
    assert!(down.take_log().requests.is_empty());
}

#[test]
fn losing_access_midway_is_not_taken_for_damage() {
    for (status, words) in [(401, "no longer gives access"), (404, "changed on the server")] {
        let server = Server::start(move |request| match request.path.contains("model-00002") {
            true => Response::new(status, ""),
            false => answer(sharded().as_ref(), None, request),
        });
        let user = User::of(&server);
        user.ckpt(&["check", "hf://org/open"]).fails(2, &[words]);
        user.ckpt(&["convert", "hf://org/open", "out/", "--salvage"]).fails(2, &[words]);
    }
}

#[test]
fn a_projector_does_not_pass_for_the_model_and_the_commit_is_shown() {
    let owner = User::of(&Server::site(corpus("")));
    let gguf = std::fs::read(corpus(&opened("gguf/types-plain"))).unwrap();
    owner.write("mmproj-F16.gguf", &gguf);
    owner.write("Q8_0/model.gguf", &gguf);
    let run = User::of(&hub(owner.home.path(), None)).ckpt(&["info", "hf://org/open", "--json"]);
    assert_eq!(
        run.says(&["opened mmproj-F16.gguf", "Q8_0/"]).json()["pinned_url"],
        format!("hf://org/open@{COMMIT}")
    );
}

#[test]
fn a_file_is_resolved_once_and_for_no_range() {
    let folder = big_model(4, 256 << 10);
    let storage = strict_storage(folder.path());
    let server = hub(folder.path(), Some(&storage));
    let user = User::of(&server);
    assert_eq!(user.hashes("hf://org/open"), user.hashes(&path_in(&folder, "big.safetensors")));
    let resolves = resolves(&server);
    assert_eq!(resolves.len(), 1, "{resolves:?}");
    assert_eq!(resolves[0].header("range"), "");
    assert!(storage.take_log().requests.len() > 2);
}

#[test]
fn a_small_file_costs_one_resolve_and_a_renamed_repository_no_range() {
    let server = hub(sharded(), None);
    User::of(&server).ckpt(&["info", "hf://org/open"]).ok();
    let configs = resolves(&server).into_iter().filter(|it| it.path.ends_with("/config.json"));
    assert_eq!(configs.count(), 1);

    let folder = big_model(4, 256 << 10);
    let storage = strict_storage(folder.path());
    let server = Server::start(move |request| match request.path.contains("/former/") {
        true => Response::new(307, "").with("location", request.path.replace("former", "open")),
        false => answer(folder.path(), Some(&storage.url), request),
    });
    User::of(&server).hashes("hf://org/former");
    let ranges: Vec<_> = resolves(&server).iter().map(Request::range).collect();
    assert_eq!(ranges, [None, None]);
}

#[test]
fn a_mirror_that_takes_no_head_request_is_still_read() {
    let folder = big_model(2, 256 << 10);
    let root = folder.path().to_owned();
    let server = Server::start(move |request| match &*request.method {
        "HEAD" => Response::new(405, ""),
        _ => answer(&root, None, request),
    });
    let user = User::of(&server);
    assert_eq!(user.hashes("hf://org/open"), user.hashes(&path_in(&folder, "big.safetensors")));
}

fn limited(seconds: u32) -> Response {
    Response::new(429, "").with("ratelimit", format!("\"resolvers\";r=0;t={seconds}"))
}

#[test]
fn the_whole_rate_window_is_waited_for_aloud() {
    let server = Server::start(|_| limited(300));
    let user = User::of(&server);
    let mut child = user.command(&["ls", "hf://org/open"]).stderr(Stdio::piped()).spawn().unwrap();
    let stderr = BufReader::new(child.stderr.take().unwrap());
    let (sender, lines) = mpsc::channel();
    std::thread::spawn(move || stderr.lines().try_for_each(|line| sender.send(line.unwrap())));
    let said = lines.recv_timeout(Duration::from_secs(60)).unwrap_or_default();
    let ended = child.try_wait().unwrap();
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(said.starts_with("warning:") && said.contains("429"), "{said}");
    assert!(said.contains("waiting 301 s") && ended.is_none(), "{said}");
    assert_eq!(server.take_log().requests.len(), 1);
}

#[test]
fn shards_that_meet_the_limit_together_share_one_warning() {
    let refused = AtomicUsize::new(0);
    let server = Server::start(move |request| {
        let is_a_shard = request.path.ends_with(".safetensors");
        match is_a_shard && refused.fetch_add(1, Ordering::Relaxed) < 2 {
            true => limited(1),
            false => answer(sharded().as_ref(), None, request),
        }
    });
    let run = User::of(&server).ckpt(&["ls", "hf://org/open", "-v"]).ok().says(&["2 retried"]);
    assert_eq!(run.stderr.matches("waiting 2 s").count(), 1, "{}", run.stderr);
}

#[test]
fn variables_in_the_hubs_paths_are_expanded() {
    let server = hub(sharded(), None);
    let user_with = |name, value| {
        let user = User::of(&server).with("DISK", "scratch").with(name, value);
        user.write("scratch/huggingface/token", TOKEN);
        for (name, bytes) in contents(sharded()) {
            let snapshot = format!("scratch/huggingface/hub/models--org--open/snapshots/{COMMIT}");
            user.write(&format!("{snapshot}/{name}"), bytes);
        }
        user
    };
    let homes = [("HF_HOME", "$HOME/${DISK}/huggingface"), ("XDG_CACHE_HOME", "~/$DISK")];
    let tokens = [("HF_TOKEN_PATH", "$HOME/$DISK/huggingface/token")];
    let caches =
        ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"].map(|it| (it, "~/$DISK/huggingface/hub"));
    for (name, value) in homes.into_iter().chain(tokens) {
        user_with(name, value).ckpt(&["ls", "hf://org/private"]).ok();
    }
    for (name, value) in homes.into_iter().chain(caches) {
        let offline = user_with(name, value).with("HF_HUB_OFFLINE", "1");
        offline.ckpt(&["ls", &format!("hf://org/open@{COMMIT}")]).ok();
    }
}

#[test]
fn what_the_hub_says_of_a_refusal_is_kept() {
    type Refusal = fn() -> Response;
    let refusals: [(Refusal, &str); 4] = [
        (|| Response::new(402, "").with("x-error-message", "Quota is 5 € short"), "5 € short"),
        (|| Response::new(402, r#"{"error": "No credit for hf_dummytoken"}"#), "No credit for"),
        (|| Response::new(403, r#"{"errors": [{"message": "Use SSO"}]}"#), "Use SSO"),
        (|| Response::new(451, "Taken down"), "Taken down"),
    ];
    let folder = big_model(1, 256 << 10);
    for (refusal, words) in refusals {
        for route in ["/revision/", "/resolve/"] {
            let root = folder.path().to_owned();
            let server = Server::start(move |request| match request.path.contains(route) {
                true => refusal(),
                false => answer(&root, None, request),
            });
            let run = User::of(&server).with("HF_TOKEN", TOKEN).ckpt(&["check", "hf://org/open"]);
            assert!(!run.fails(2, &[words]).stderr.contains(TOKEN));
        }
    }
}
