//! The command against servers on loopback. A real S3 server is in `tests/interop/test_s3.py`.

#![cfg(unix)]

mod buckets;
mod credentials;
mod economy;
mod faults;
mod hub;
mod layouts;
mod replacing;
mod server;
#[path = "../support/mod.rs"]
mod support;
mod uploads;

use std::process::Command;

use tempfile::TempDir;

use self::server::Server;
use self::support::{Run, Table};

/// Someone with an empty home, for whom every service is one server on loopback.
struct User {
    home: TempDir,
    env: Vec<(&'static str, String)>,
}

impl User {
    fn of(server: &Server) -> Self {
        let endpoints = [
            "AWS_ENDPOINT_URL",
            "AWS_METADATA_ENDPOINT",
            "GOOGLE_BASE_URL",
            "AZURE_STORAGE_ENDPOINT",
            "AWS_ENDPOINT_URL_STS",
            "AZURE_AUTHORITY_HOST",
            "IDENTITY_ENDPOINT",
        ];
        let hosts = ["GCE_METADATA_HOST", "GCE_METADATA_IP"];
        let keys = [
            ("AWS_ACCESS_KEY_ID", "dummy-id"),
            ("AWS_SECRET_ACCESS_KEY", "dummy-secret"),
            ("AZURE_STORAGE_ACCOUNT_NAME", "dummy"),
            ("AZURE_STORAGE_ACCOUNT_KEY", "ZHVtbXk="),
            (
                "GOOGLE_SERVICE_ACCOUNT_KEY",
                r#"{"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": true}"#,
            ),
        ];
        let endpoints = endpoints.map(|name| (name, server.url.clone()));
        let endpoints = endpoints.into_iter().chain([("HF_ENDPOINT", server.at("hub"))]);
        let hosts = hosts.map(|name| (name, server.url.replace("http://", "")));
        let env = endpoints.chain(hosts).chain(keys.map(|(name, key)| (name, key.to_owned())));
        Self { home: tempfile::tempdir().unwrap(), env: env.collect() }
    }

    fn with(mut self, name: &'static str, value: &str) -> Self {
        self.env.push((name, value.to_owned()));
        self
    }

    fn without(mut self, names: &[&str]) -> Self {
        self.env.retain(|(name, _)| !names.contains(name));
        self
    }

    fn write(&self, path: &str, bytes: impl AsRef<[u8]>) {
        let path = self.home.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = support::command(self.home.path(), args);
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("HOME", self.home.path()).envs(self.env.iter().cloned());
        command
    }

    fn ckpt(&self, args: &[&str]) -> Run {
        let output = self.command(args).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Run { code: output.status.code().unwrap(), stdout, stderr }
    }

    #[track_caller]
    fn hashes(&self, path: &str) -> Table {
        let table = support::table(&self.ckpt(&["ls", path, "--sha256", "--json"]).json());
        assert!(!table.is_empty());
        table
    }
}

/// A folder with `big.safetensors`: tensors `w0`, `w1`, … of `len` floats, no two alike.
fn big_model(count: usize, len: usize) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let values: Vec<f32> = (0..len + count).map(|at| at as f32).collect();
    let names: Vec<String> = (0..count).map(|at| format!("w{at}")).collect();
    let tensors: Vec<(&str, &[f32])> =
        names.iter().enumerate().map(|(at, name)| (&**name, &values[at..][..len])).collect();
    support::write_floats(folder.path().join("big.safetensors"), &tensors);
    folder
}

fn path_in(folder: &TempDir, name: &str) -> String {
    folder.path().join(name).display().to_string()
}
