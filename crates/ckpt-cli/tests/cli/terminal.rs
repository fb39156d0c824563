//! How the command behaves in a terminal and in a pipe.

use std::process::Stdio;

use crate::support::{ckpt, command, corpus, run, safetensors_header, write_floats};

#[test]
fn control_characters_from_a_file_stay_text() {
    let scratch = tempfile::tempdir().unwrap();
    let name = "a\u{1b}[2J\u{9b}\u{202e}\nb";
    write_floats(scratch.path().join("m"), &[(name, &[1.0])]);
    for args in [
        &["ls", "m"][..],
        &["ls", "m", "--json"],
        &["tree", "m"],
        &["get", "m", "*"],
        &["get", "m", "a[2J b"],
    ] {
        let run = ckpt(scratch.path(), args);
        assert!(!(run.stdout + &run.stderr).contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{args:?}");
    }
    assert_eq!(ckpt(scratch.path(), &["ls", "m", "--json"]).json()["tensors"][0]["name"], name);
}

#[test]
fn colour_follows_the_environment() {
    let is_coloured = |variables: &[(&str, &str)]| {
        let mut ls = command(".".as_ref(), &["ls", &corpus("pytorch/tied/model.pt")]);
        ls.env_remove("NO_COLOR")
            .envs(variables.iter().copied())
            .output()
            .unwrap()
            .stdout
            .contains(&0x1b)
    };
    assert!(!is_coloured(&[]));
    assert!(is_coloured(&[("CLICOLOR_FORCE", "1")]));
    assert!(!is_coloured(&[("CLICOLOR_FORCE", "1"), ("NO_COLOR", "1")]));
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let model = corpus("pytorch/state-dict/model.pt");
    for args in
        [&["tree", &model][..], &["get", &model, "0.weight", "--json"], &["completions", "zsh"]]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output =
            command(".".as_ref(), args).stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()), "{args:?}");
    }
}

#[test]
fn a_closed_pipe_hides_no_failure_and_no_unfinished_work() {
    let scratch = tempfile::tempdir().unwrap();
    let names: Vec<String> = (0..900).map(|number| format!("{number:0100}")).collect();
    for (file, value) in [("a", 1.0), ("b", 2.0)] {
        let values = [value];
        let tensors = Vec::from_iter(names.iter().map(|name| (&**name, &values[..])));
        write_floats(scratch.path().join(file), &tensors);
    }
    let whole = std::fs::read(scratch.path().join("a")).unwrap();
    std::fs::write(scratch.path().join("cut"), &whole[..whole.len() - 4]).unwrap();
    let header = r#"{"w":{"dtype":"I64","shape":[2000000],"data_offsets":[0,16000000]}}"#;
    let dump = [safetensors_header(header), vec![0x80; 16_000_000]].concat();
    std::fs::write(scratch.path().join("dump"), dump).unwrap();
    for (line, code) in [
        ("check a a a cut", 1),
        ("check a a a missing", 2),
        ("diff a b", 1),
        ("diff a b --json", 1),
        ("ls cut", 2),
        ("ls a 0 nothing", 1),
        ("tree cut --no-fold", 2),
        ("stats cut", 2),
        ("get cut * --json", 2),
        ("get dump w --json", 141),
        ("check a b", 0),
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let args: Vec<&str> = line.split(' ').collect();
        assert_eq!(run(command(scratch.path(), &args).stdout(writer)).code, code, "{line}");
    }
}

#[test]
fn every_command_has_examples_completions_and_a_section_in_the_man_page() {
    let (man, completions) =
        (ckpt(".", &["man"]).ok().stdout, ckpt(".", &["completions", "bash"]).ok().stdout);
    for name in ["info", "ls", "tree", "get", "convert", "zero-to-fp32"] {
        assert!(
            ckpt(".", &[name, "--help"])
                .ok()
                .stdout
                .contains(&format!("Examples:\n  ckpt {name} "))
        );
        assert!(man.replace("\\-", "-").contains(&format!("CKPT {}", name.to_uppercase())));
        assert!(completions.contains(&format!("ckpt,{name})")));
    }
}

#[test]
fn a_mistyped_command_is_not_taken_for_a_path() {
    ckpt(".", &["convrt", "a", "b"]).fails(2, &["'convert'"]);
}

#[cfg(feature = "browse")]
#[test]
fn the_browser_refuses_a_pipe_and_json() {
    let model = corpus("pytorch/state-dict/model.pt");
    ckpt(".", &["browse", &model]).fails(2, &["needs a terminal"]);
    ckpt(".", &["browse", &model, "--json"]).fails(2, &["no JSON"]);
}
