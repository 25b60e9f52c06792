//! Runs the two programs as a user would. For a CPU plan, the emulated ones are the real ones in all but name.

use super::{MANIFEST, ON_AN_H100, REAL_GPU, TOKENS, Table, expected};
use serde_json::Value;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use strata_plan::Plan;
use strata_run::Session;
use strata_run::driver::{self, Driver};
use strata_tests::emulator::{EmulatedDriver, Options, emulated_gpu};
use tempfile::TempDir;

pub struct Outcome {
    code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.succeeded().stdout).unwrap()
    }

    #[track_caller]
    pub fn failed(&self, code: i32, naming: &[&str]) {
        assert_eq!(self.code, Some(code), "{}{}", self.stdout, self.stderr);
        naming.iter().for_each(|text| assert!(self.stderr.contains(text), "no {text:?} in: {}", self.stderr));
    }
}

pub fn run(command: &mut Command) -> Outcome {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Outcome { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

/// A program that cargo has built beside this one or in the folder above.
pub fn product(name: &str) -> Command {
    let (own, name) = (std::env::current_exe().unwrap(), format!("{name}{}", std::env::consts::EXE_SUFFIX));
    let path = own.ancestors().skip(1).take(2).map(|folder| folder.join(&name)).find(|path| path.exists());
    let path = path.unwrap_or_else(|| panic!("{name} is not built; run `cargo build --workspace`"));
    // If cargo needs qemu to run this program, then so does that one.
    let runner = std::env::var("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER").unwrap_or_default();
    let runner = runner.split_whitespace().filter(|_| cfg!(target_arch = "aarch64"));
    let mut words = runner.map(OsStr::new).chain([path.as_os_str()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

#[derive(Clone, Copy)]
pub enum Programs {
    Emulated,
    Shipped,
}

impl Programs {
    fn command(self, name: &str) -> Command {
        match self {
            Self::Emulated => product(&format!("{name}-emulated")),
            Self::Shipped => product(name),
        }
    }
}

pub fn stratac() -> Command {
    Programs::Emulated.command("stratac")
}

/// `stratac build`, with the kernel cache that all tests share.
fn build(compiler: &mut Command, arguments: &[&str]) -> Outcome {
    // A build uses every core, and two at once would both compile the kernels that they share.
    static COMPILING: Mutex<()> = Mutex::new(());
    let _turn = (!arguments.windows(2).any(|pair| pair == ["--gpu", "none"])).then(|| COMPILING.lock());
    let cache = std::env::current_exe().unwrap().with_file_name("kernel-cache");
    run(compiler.arg("build").args(arguments).arg("--cache").arg(cache))
}

/// The report of a dry run with NVRTC. It ends in the verifier, which reads each cubin's architecture and resources.
pub fn dry_run(folder: &TempDir, arguments: &[&str]) -> Value {
    let files = || std::fs::read_dir(folder).unwrap().count();
    let before = files();
    let report = build(product("stratac").current_dir(folder), &[arguments, &["--dry-run", "--json"]].concat()).json();
    assert!(report["fits"] == true && report["verified"] == true && report["kernels"].as_u64() > Some(0), "{report}");
    assert_eq!(files(), before, "a dry run writes nothing");
    report
}

/// A plan and its pack, in a folder of their own.
pub struct Built {
    pub folder: TempDir,
    programs: Programs,
}

impl Built {
    /// For the emulator, unless the options ask for a real GPU.
    pub fn new(model: impl AsRef<Path>, options: &str) -> Self {
        let is_real = options.contains(REAL_GPU) || options.contains(ON_AN_H100);
        Self::with(if is_real { Programs::Shipped } else { Programs::Emulated }, model, options)
    }

    pub fn with(programs: Programs, model: impl AsRef<Path>, options: &str) -> Self {
        let built = Self::empty(programs);
        let path = built.path();
        let files = [model.as_ref().to_str().unwrap(), "-o", path.to_str().unwrap()];
        let arguments = Vec::from_iter(files.into_iter().chain(options.split_whitespace()));
        build(&mut programs.command("stratac"), &arguments).succeeded();
        // With no GPU the compiler plans for the CPU, and the test would pass there.
        assert!(!options.contains(REAL_GPU) || !built.plan().target.devices.is_empty(), "this machine has no GPU");
        built
    }

    pub fn empty(programs: Programs) -> Self {
        Self { folder: tempfile::tempdir().unwrap(), programs }
    }

    pub fn path(&self) -> PathBuf {
        self.folder.path().join("plan.sp")
    }

    pub fn plan(&self) -> Plan {
        strata_plan::file::decode(&std::fs::read(self.path()).unwrap()).unwrap()
    }

    pub fn replace_plan(&self, plan: &Plan) {
        std::fs::write(self.path(), strata_plan::file::encode(plan)).unwrap();
    }

    /// Tests run side by side, so each keeps to one thread.
    pub fn runtime(&self) -> Command {
        let mut command = self.programs.command("strata-run");
        command.arg(self.path()).args(["--threads", "1"]);
        command
    }

    /// Leaves no logits behind unless it succeeds.
    pub fn try_score(&self, tokens: &[u32], options: &str) -> Outcome {
        let header = format!("{{'descr': '<i4', 'fortran_order': False, 'shape': ({},), }}", tokens.len());
        let header = format!("{header:<117}\n");
        let (input, output) = (self.folder.path().join("tokens.npy"), self.folder.path().join("logits.npy"));
        std::fs::write(
            &input,
            [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), bytemuck::cast_slice(tokens)].concat(),
        )
        .unwrap();
        _ = std::fs::remove_file(&output);
        let outcome =
            run(self.runtime().arg("--score").arg(input).arg("--logits").arg(&output).args(options.split_whitespace()));
        assert_eq!(output.exists(), outcome.code == Some(0), "{}", outcome.stderr);
        outcome
    }

    pub fn score(&self, tokens: &[u32], options: &str) -> Table {
        self.try_score(tokens, options).succeeded();
        Table::read(self.folder.path().join("logits.npy"))
    }

    /// The fixture's first `tokens` logits are within the manifest's tolerances for `tier`.
    pub fn assert_scores(&self, tokens: usize, options: &str, tier: &str) {
        let what = format!("{} and {options}", self.plan().target.build_command);
        let found = self.score(&TOKENS[..tokens], options);
        found.assert_near(&expected("logits").rows(0..tokens), &MANIFEST["tolerances"][tier], &what);
    }

    /// In this process. Emulated GPUs are Ampere.
    pub fn session(&self) -> Session {
        fn ampere() -> driver::Result<Arc<dyn Driver>> {
            Ok(Arc::new(EmulatedDriver::new(Options {
                gpus: vec![emulated_gpu(86, 12 << 30); 2],
                ..Options::default()
            })))
        }
        let open_driver = match self.programs {
            Programs::Emulated => ampere,
            Programs::Shipped => driver::open_cuda,
        };
        Session::open(&self.path(), open_driver).unwrap()
    }
}
