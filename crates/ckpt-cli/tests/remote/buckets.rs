//! Credentials, regions and refusals, against a stand-in for the three clouds.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::User;
use crate::layouts::opened;
use crate::server::{Request, Response, Server, entries};
use crate::support::corpus;

pub const KEYS: [&str; 2] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];

pub fn refusal(status: u16, code: &str, detail: &str) -> Response {
    Response::new(status, format!("<Error><Code>{code}</Code><Message>{detail}</Message></Error>"))
}

/// `root` as the bucket `b`.
pub fn answer(root: impl AsRef<Path>, request: &Request) -> Response {
    let Some(key) = request.path.strip_prefix("/b") else {
        return refusal(404, "NoSuchBucket", "");
    };
    if request.parameter("delimiter").is_none() {
        return Response::file(&root.as_ref().join(&key[1..]), request.range());
    }
    let (prefix, is_azure) =
        (request.parameter("prefix").unwrap_or_default(), request.parameter("comp").is_some());
    let items = entries(&root.as_ref().join(&prefix)).into_iter().map(|(name, len)| match (len, is_azure) {
        (Some(len), false) => format!(
            "<Contents><Key>{prefix}{name}</Key><Size>{len}</Size><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
        ),
        (None, false) => format!("<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>"),
        (Some(len), true) => format!(
            "<Blob><Name>{prefix}{name}</Name><Properties><Last-Modified>Thu, 01 Jan 2026 00:00:00 GMT</Last-Modified>\
             <Content-Length>{len}</Content-Length><Content-Type>a/b</Content-Type></Properties></Blob>"
        ),
        (None, true) => format!("<BlobPrefix><Name>{prefix}{name}/</Name></BlobPrefix>"),
    });
    let items: String = items.collect();
    Response::new(
        200,
        match is_azure {
            true => format!("<EnumerationResults><Blobs>{items}</Blobs></EnumerationResults>"),
            false => format!("<ListBucketResult>{items}</ListBucketResult>"),
        },
    )
}

fn bucket() -> Server {
    Server::start(|request| answer(corpus(""), request))
}

pub fn one_file() -> String {
    format!("s3://b/{}", opened("safetensors/metadata"))
}

#[test]
fn each_cloud_opens_a_prefix() {
    let (server, path) = (bucket(), opened("deepspeed/stage3-bf16-dp2"));
    let user = User::of(&server);
    for scheme in ["s3", "gs", "az"] {
        assert_eq!(user.hashes(&format!("{scheme}://b/{path}")), user.hashes(&corpus(&path)));
        user.ckpt(&["ls", &format!("{scheme}://b/gone")]).fails(2, &["no such file or folder"]);
        user.ckpt(&["ls", &format!("{scheme}://c/gone")]).fails(2, &["no such bucket"]);
    }
}

#[test]
fn a_profile_gives_keys_and_a_region() {
    let server = bucket();
    let signed_by = |user: &User, words: &[&str]| {
        user.ckpt(&["ls", &one_file()]).ok();
        let first = format!("{:?}", server.take_log().requests[0].headers);
        assert!(words.iter().all(|word| first.contains(word)), "{first}");
    };
    let user = User::of(&server);
    let printed = r#"{"Version": 1, "AccessKeyId": "dummy-printed", "SecretAccessKey": "dummy", "SessionToken": "dummy-session"}"#;
    user.write(
        ".aws/credentials",
        "[default]\naws_access_key_id = dummy-saved\naws_secret_access_key = dummy\n",
    );
    user.write(
        ".aws/config",
        format!(
            "[default]\nregion = eu-west-3\n[profile own]\ncredential_process = echo '{printed}'\n\
         [profile sso]\nsso_session = work\n"
        ),
    );
    signed_by(&user, &["dummy-id", "eu-west-3"]);
    let user = user.without(&KEYS);
    signed_by(&user, &["dummy-saved", "eu-west-3"]);

    user.write("bin/aws", format!("#!/bin/sh\n[ \"$*\" = 'configure export-credentials --profile sso' ] && echo '{printed}'"));
    let bin = user.home.path().join("bin");
    std::fs::set_permissions(bin.join("aws"), PermissionsExt::from_mode(0o755)).unwrap();
    let user = user.with("AWS_PROFILE", "sso").with("PATH", bin.to_str().unwrap());
    signed_by(&user, &["dummy-printed", "dummy-session"]);

    let user = user.without(&["PATH"]).with("AWS_PROFILE", "own");
    signed_by(&user, &["dummy-printed"]);
    User::of(&server)
        .with("AWS_PROFILE", "typo")
        .ckpt(&["ls", &one_file()])
        .fails(2, &["no AWS profile typo"]);
}

#[test]
fn a_bucket_in_another_region_is_followed_there() {
    let server =
        Server::start(|request| match request.header("authorization").contains("/ap-south-1/") {
            true => answer(corpus(""), request),
            false => {
                refusal(301, "PermanentRedirect", "").with("x-amz-bucket-region", "ap-south-1")
            }
        });
    User::of(&server).hashes(&one_file());
}

#[test]
fn a_refusal_is_explained_and_not_quoted() {
    for (code, said) in
        [("SignatureDoesNotMatch", "rejects the credentials"), ("AccessDenied", "refuses access")]
    {
        let server = Server::start(move |request| {
            refusal(403, code, request.header("x-amz-security-token"))
        });
        let user = User::of(&server).with("AWS_SESSION_TOKEN", "dummy-session");
        assert!(
            !user.ckpt(&["check", &one_file()]).fails(2, &[said, code]).stderr.contains("dummy")
        );
    }
}

#[test]
fn one_file_needs_no_right_to_list() {
    let server = Server::start(|request| match answer(corpus(""), request) {
        _ if request.number == 0 => refusal(503, "SlowDown", "").with("retry-after", 0),
        found if found.status == 206 => found,
        _ => refusal(403, "AccessDenied", ""),
    });
    let user = User::of(&server);
    user.ckpt(&["info", &one_file(), "-v"]).ok().says(&["1 retried"]);
    user.ckpt(&["check", &one_file()]).ok();
}

#[test]
fn settings_are_taken_as_people_type_them() {
    let server = Server::start(|request| match request.number {
        0 => refusal(400, "RequestTimeout", ""),
        _ => answer(corpus(""), request),
    });
    let url = one_file();
    let user =
        User::of(&server).with("AWS_ACCESS_KEY_ID", "dummy-id\r").with("AWS_SESSION_TOKEN", "");
    user.ckpt(&["ls", &url]).ok();
    let bare = server.url.trim_start_matches("http://");
    User::of(&server).with("AWS_ENDPOINT_URL", bare).ckpt(&["ls", &url]).fails(2, &["not a URL"]);
    User::of(&server)
        .with("AWS_SESSION_TOKEN", "a\nb")
        .ckpt(&["ls", &url])
        .fails(2, &["line break"]);
    user.ckpt(&["convert", &url.replace("s3:", "s3a:"), &url, "--force"])
        .fails(2, &["part of the input"]);
}

#[test]
fn a_profile_chooses_between_a_host_and_a_path_for_the_bucket() {
    // As a proxy, the server sees which host is meant, and no name has to be looked up.
    let server = Server::start(|request| {
        let (_, key) = request.path.rsplit_once("/safetensors/").unwrap();
        Response::file(corpus(&format!("safetensors/{key}")).as_ref(), request.range())
    });
    let port = server.url.rsplit(':').next().unwrap();
    for (style, host, bucket, wanted) in [
        ("virtual", "localhost", "models", format!("http://models.localhost:{port}/safetensors/")),
        ("path", "localhost", "models", format!("http://localhost:{port}/models/")),
        ("auto", "localhost", "models", format!("http://localhost:{port}/models/")),
        ("virtual", "localhost", "My_Models", format!("http://localhost:{port}/My_Models/")),
        ("virtual", "127.0.0.1", "models", format!("http://127.0.0.1:{port}/models/")),
    ] {
        let user = User::of(&server).with("HTTP_PROXY", &server.url);
        let user = user.with("AWS_ENDPOINT_URL", &format!("http://{host}:{port}"));
        user.write(".aws/config", format!("[default]\ns3 =\n  addressing_style = {style}\n"));
        user.ckpt(&["ls", &one_file().replace("//b/", &format!("//{bucket}/"))]).ok();
        let asked = &server.take_log().requests[0].path;
        assert!(asked.starts_with(&wanted), "{style}: {asked}");
    }
}
