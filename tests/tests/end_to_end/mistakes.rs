//! Everyday mistakes and interruptions give a clear error or none, and spoil no file.

use crate::support::*;
use std::fs;
use std::process::Stdio;

fn names(built: &Built) -> Vec<String> {
    let entries = fs::read_dir(built.folder.path()).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn an_output_never_replaces_an_input_or_weights() {
    let built = fixture("--gpu none");
    built.score(&TOKENS[..2], "");
    let pack = names(&built).into_iter().find(|name| name.ends_with(".pack")).unwrap();
    for (output, problem) in [
        ("plan.sp", "is also an input"),
        ("tokens.npy", "is also an input"),
        (&pack, "weight pack"),
        (".", "plain file"),
    ] {
        for flags in [&["--logits", output][..], &["--logits", "logits.npy", "--save-routing", output]] {
            run(built.runtime().current_dir(&built.folder).args(["--score", "tokens.npy"]).args(flags))
                .failed(2, &[problem]);
        }
    }
    built.score(&TOKENS[..2], "");
}

#[test]
fn a_server_option_needs_the_server() {
    let built = fixture("--gpu none");
    for flags in [&["--port", "9000"][..], &["--host", "localhost"], &["--no-api-key"]] {
        run(built.runtime().args(flags)).failed(2, &["--serve"]);
    }
    run(built.runtime().env("STRATA_API_KEY", "key").args(["--prompt", "Hello", "--max-tokens", "1"])).succeeded();
}

#[test]
fn a_reader_that_has_gone_is_no_error() {
    let built = fixture("--gpu none");
    let commands = [
        (built.runtime(), &["--prompt", "Hello", "--max-tokens", "2"][..]),
        (product("strata-run-emulated"), &["--completions", "bash"]),
        (stratac(), &["gpus"]),
    ];
    for (mut command, arguments) in commands {
        run(command.args(arguments).stdout(Stdio::from(std::io::pipe().unwrap().1))).succeeded();
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use super::*;
    use std::os::unix::fs::symlink;
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    #[test]
    fn a_full_disk_is_an_error() {
        let (built, full) = (fixture("--gpu none"), || fs::File::create("/dev/full").unwrap());
        run(built.runtime().args(["--prompt", "Hello", "--max-tokens", "2"]).stdout(full())).failed(3, &["output"]);
        run(stratac().arg("gpus").stdout(full())).failed(3, &["standard output"]);
    }

    #[test]
    fn links_are_followed_and_kept() {
        let (built, elsewhere) = (fixture("--gpu none"), Built::empty(Programs::Emulated));
        symlink(built.path(), elsewhere.path()).unwrap();
        elsewhere.score(&TOKENS[..2], "");
        run(stratac().args(["check", "--deep"]).arg(elsewhere.path())).succeeded();

        let [page, link] = [&built, &elsewhere].map(|each| each.folder.path().join("plan.html"));
        fs::write(&page, "old").unwrap();
        symlink(&page, &link).unwrap();
        run(stratac().arg("explain").arg(built.path()).arg("--html").arg(&link)).succeeded();
        assert!(link.is_symlink() && fs::read_to_string(page).unwrap().starts_with("<!DOCTYPE"));
    }

    #[test]
    fn a_run_that_is_told_to_stop_leaves_no_partial_file() {
        let built = fixture("--gpu none");
        built.score(&TOKENS[..2], "");
        let before = names(&built).len();
        // The logits have been begun by the time that it waits for a routing profile which never comes.
        let mut command = built.runtime();
        command.current_dir(&built.folder).args("--score tokens.npy --logits new.npy --routing /dev/stdin".split(' '));
        let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
        let _open = child.stdin.take();
        while names(&built).len() == before {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        run(Command::new("sh").args(["-c", &format!("kill {}", child.id())])).succeeded();
        assert_eq!((child.wait().unwrap().signal(), names(&built).len()), (Some(15), before));
    }
}
