//! The `stratac` program, run as a user would run it.

#[cfg(target_os = "linux")]
mod driver;
mod experts;
mod fit;
mod hub;
mod inputs;
mod plans;

use serde_json::Value;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

const SHARDS: [&str; 2] = ["qwen4exp-tiny-mixed-00001-of-00002.gguf", "qwen4exp-tiny-mixed-00002-of-00002.gguf"];
const DRAFT: &str = "qwen4exp-tiny-mtp.gguf";

/// A working folder, with the user's `home` in it once that is written to. A test may add a `driver`.
struct Folder {
    folder: TempDir,
    variables: Vec<(&'static str, String)>,
    program: PathBuf,
    /// Where `program` is, if not where Cargo put it.
    #[cfg(unix)]
    bin: Option<TempDir>,
}

struct Outcome {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Folder {
    fn empty() -> Self {
        Self {
            folder: tempfile::tempdir().unwrap(),
            variables: vec![("HF_HUB_OFFLINE", "1".into())],
            program: env!("CARGO_BIN_EXE_stratac").into(),
            #[cfg(unix)]
            bin: None,
        }
    }

    fn set(&mut self, variable: &'static str, value: &str) {
        self.variables.push((variable, value.into()));
    }

    /// With the tiny model and its draft.
    fn new() -> Self {
        let folder = Self::empty();
        for name in SHARDS.into_iter().chain([DRAFT]) {
            std::fs::copy(repository().join("tests/fixtures").join(name), folder.path(name)).unwrap();
        }
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    fn names(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.folder.path()).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Arguments are parted by spaces.
    fn run(&self, arguments: &str) -> Outcome {
        self.run_words(&arguments.split(' ').collect::<Vec<_>>())
    }

    fn run_words(&self, arguments: &[&str]) -> Outcome {
        let mut command = Command::new(&self.program);
        for (name, _) in std::env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            if upper.starts_with("HF_") || upper.ends_with("_PROXY") {
                command.env_remove(name);
            }
        }
        command.envs(self.variables.clone()).env("HF_HOME", self.path("home/hf"));
        command.envs(["XDG_CACHE_HOME", "LOCALAPPDATA"].map(|name| (name, self.path("home/cache"))));
        command.args(arguments).current_dir(self.folder.path());
        if self.path("home").exists() {
            command.envs(["HOME", "USERPROFILE"].map(|name| (name, self.path("home"))));
        }
        if self.path("driver").exists() {
            command.env("LD_LIBRARY_PATH", self.path("driver"));
        }
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Outcome { code: output.status.code().unwrap(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    #[track_caller]
    fn json(&self, arguments: &str, code: i32) -> Value {
        let outcome = self.run(&format!("{arguments} --json"));
        assert_eq!(outcome.code, code, "{arguments}: {}", outcome.stderr);
        serde_json::from_str(&outcome.stdout).unwrap()
    }

    #[track_caller]
    fn succeeds(&self, arguments: &str) -> String {
        let outcome = self.run(arguments);
        assert_eq!(outcome.code, 0, "{arguments}: {}", outcome.stderr);
        outcome.stdout
    }

    #[track_caller]
    fn fails(&self, arguments: &str, code: i32, words: &str) {
        let outcome = self.run(arguments);
        assert!(
            outcome.code == code && outcome.stderr.contains(words),
            "{arguments}: {}, {}",
            outcome.code,
            outcome.stderr
        );
    }
}

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

#[test]
fn version_completions_and_catalogue_need_no_model() {
    let folder = Folder::empty();
    assert!(folder.succeeds("--version").contains(&format!("plan format {}", strata_plan::file::FORMAT_VERSION)));
    assert!(folder.succeeds("completions bash").contains("--cubin-arch"));
    assert!(folder.succeeds("gpus").contains("sm_120:16GB"));
    assert!(folder.json("gpus", 0)["catalogue"].as_array().unwrap().iter().any(|card| card["name"] == "GB10"));
}

#[test]
fn the_manual_and_the_help_have_the_same_flags() {
    let flags = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_alphanumeric() && c != '-');
        let flags = words.filter_map(|word| word.strip_prefix("--"));
        flags.filter(|flag| flag.starts_with(char::is_alphabetic) && *flag != "help").map(String::from).collect()
    };
    let manual = std::fs::read_to_string(repository().join("docs/command-line.md")).unwrap();
    let section = manual.split("\n## ").find(|section| section.starts_with("stratac\n")).unwrap();
    let folder = Folder::empty();
    let commands = ["run", "build", "fit", "check", "explain", "gpus", "headers", "cache"];
    let help = commands.map(|command| folder.succeeds(&format!("{command} --help"))).concat();
    // What follows `--` is for strata-run.
    let own: Vec<_> = help.lines().filter_map(|line| line.split(" -- --").next()).collect();
    assert_eq!(flags(section), flags(&own.join("\n")));
}
