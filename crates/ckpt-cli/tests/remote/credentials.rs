//! Credentials that come from a container's or an instance's service, and doing without any.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::buckets::{KEYS, answer, one_file};
use crate::server::{Request, Response, Server};
use crate::support::corpus;
use crate::uploads::accept;
use crate::{User, big_model, path_in};

const SECRETS: [&str; 4] =
    [KEYS[0], KEYS[1], "GOOGLE_SERVICE_ACCOUNT_KEY", "AZURE_STORAGE_ACCOUNT_KEY"];

fn role(key_id: &str) -> Response {
    let fields = r#""SecretAccessKey": "s", "Token": "t", "Expiration": "2100-01-01T00:00:00Z""#;
    Response::new(200, format!(r#"{{"AccessKeyId": "{key_id}", {fields}}}"#))
}

fn is_for_the_bucket(request: &Request) -> bool {
    request.path.starts_with("/b")
}

/// A bucket, a container's service, and the instance metadata of the three clouds.
fn cloud(request: &Request) -> Response {
    match &*request.path {
        _ if is_for_the_bucket(request) => answer(corpus(""), request),
        "/container" => role("dummy-container"),
        "/latest/api/token" | "/latest/meta-data/iam/security-credentials/" => {
            Response::new(200, "name")
        }
        "/latest/meta-data/iam/security-credentials/name" => role("dummy-instance"),
        _ => Response::new(
            200,
            r#"{"access_token": "dummy-instance", "expires_in": 3600, "expires_on": "4102444800"}"#,
        ),
    }
}

fn stranger(server: &Server) -> User {
    User::of(server).without(&SECRETS)
}

#[test]
fn a_container_is_asked_with_any_token_or_none_and_the_instance_never() {
    let server = Server::start(cloud);
    for (name, value, sent) in [
        ("AWS_EC2_METADATA_DISABLED", "true", ""),
        ("AWS_EC2_METADATA_DISABLED", "false", ""),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN", "dummy-given", "dummy-given"),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "token", "dummy-saved"),
    ] {
        let user = stranger(&server).with(name, value);
        let user = user.with("AWS_CONTAINER_CREDENTIALS_FULL_URI", &server.at("container"));
        user.write("token", "dummy-saved\n");
        user.ckpt(&["ls", &one_file()]).ok();
        for request in server.take_log().requests {
            let authorization = request.header("authorization");
            match is_for_the_bucket(&request) {
                true => assert!(authorization.contains("dummy-container"), "{authorization}"),
                false => assert_eq!((&*request.path, authorization), ("/container", sent)),
            }
        }
    }
}

#[test]
fn a_container_that_gives_nothing_is_the_end() {
    let server = Server::start(|request| match &*request.path {
        "/container" => Response::new(403, ""),
        _ => cloud(request),
    });
    let user =
        stranger(&server).with("AWS_CONTAINER_CREDENTIALS_FULL_URI", &server.at("container"));
    user.ckpt(&["ls", &one_file()]).fails(2, &["container", "403"]);
    let user = user.with("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "absent");
    user.ckpt(&["ls", &one_file()]).fails(2, &["AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"]);
    assert!(server.take_log().requests.iter().all(|request| request.path == "/container"));
}

#[test]
fn disabled_metadata_is_not_asked_for_want_of_half_a_setting() {
    let server = Server::start(cloud);
    for name in ["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"] {
        let user = stranger(&server).with("AWS_EC2_METADATA_DISABLED", "true").with(name, "token");
        user.ckpt(&["ls", &one_file()]).fails(2, &["no credentials were found"]);
        assert!(server.take_log().requests.is_empty());
    }
}

#[test]
fn metadata_that_is_silent_and_then_busy_is_asked_again() {
    std::thread::scope(|scope| {
        for scheme in ["s3", "gs", "az"] {
            scope.spawn(move || {
                let tries = AtomicUsize::new(0);
                let server = Server::start(move |it| match tries.fetch_add(1, Ordering::Relaxed) {
                    // A client that sits this out is told that there is nothing here.
                    0 => {
                        std::thread::sleep(std::time::Duration::from_secs(20));
                        Response::new(404, "")
                    }
                    1 => Response::new(503, ""),
                    _ => cloud(it),
                });
                let url = one_file().replacen("s3", scheme, 1);
                stranger(&server).ckpt(&["ls", &url]).ok();
                let last = server.take_log().requests.pop().unwrap();
                assert!(last.header("authorization").contains("dummy-instance"), "{last:?}");
            });
        }
    });
}

#[test]
fn an_instance_with_no_role_has_no_credentials() {
    let server = Server::start(|_| Response::new(404, ""));
    for scheme in ["s3", "gs", "az"] {
        let run = stranger(&server).ckpt(&["ls", &one_file().replacen("s3", scheme, 1)]);
        run.fails(2, &["no credentials were found", "SKIP_SIGNATURE"]);
    }
}

#[test]
fn an_unsigned_request_needs_no_credentials_to_read_or_to_write() {
    let server = Server::start(|request| match request.path.contains("/out.") {
        true => accept(request),
        false => cloud(request),
    });
    let folder = big_model(1, 10);
    for (scheme, name) in [("gs", "GOOGLE_SKIP_SIGNATURE"), ("s3", "AWS_SKIP_SIGNATURE")] {
        let user = stranger(&server).with(name, "true");
        let to = format!("{scheme}://b/out.safetensors");
        user.ckpt(&["convert", &path_in(&folder, "big.safetensors"), &to]).ok();
        let unusable = r#"{"type": "external_account"}"#;
        user.write(".config/gcloud/application_default_credentials.json", unusable);
        user.ckpt(&["ls", &one_file().replacen("s3", scheme, 1)]).ok();
        for request in server.take_log().requests {
            let is_signed = request.headers.contains_key("authorization");
            assert!(is_for_the_bucket(&request) && !is_signed, "{request:?}");
        }
    }
}
