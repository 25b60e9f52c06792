//! Compiles kernels, and the library that runs them, with the host's C++ compiler.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use strata_cuda::{HEADERS, KernelSource};
use strata_plan::Resources;
use tempfile::TempDir;

const MACHINE_HEADER: (&str, &str) = ("machine.h", include_str!("../../emulator/machine.h"));
const PRIMITIVES: (&str, &str) = ("primitives.cuh", include_str!("../../emulator/primitives.cuh"));
const LIBRARY_SOURCES: [(&str, &str); 4] = [
    MACHINE_HEADER,
    ("arithmetic.h", include_str!("../../emulator/arithmetic.h")),
    ("fibers.h", include_str!("../../emulator/fibers.h")),
    ("machine.cpp", include_str!("../../emulator/machine.cpp")),
];

const COMMON_FLAGS: &str = "-std=c++20 -pipe -shared -fPIC -fno-plt -fvisibility=hidden -fno-exceptions -fno-rtti \
    -fno-strict-aliasing -fno-math-errno -fno-stack-protector -fcf-protection=none -fno-asynchronous-unwind-tables";
/// Kernels name the library by its soname, so they find it wherever it was loaded from.
const LIBRARY_FLAGS: &str =
    "-O2 -U_FORTIFY_SOURCE -fno-semantic-interposition -Wl,-Bsymbolic-functions,-soname,libstrata-emulator.so";
const KERNEL_FLAGS: &str = "-O1 -w -s -nostdlib -fwrapv -fsanitize=alignment -fno-sanitize-recover=all";

#[derive(Default)]
pub struct HostAssembler {
    /// A folder of the headers, and the library. A CPU plan needs neither, nor a compiler.
    inputs: OnceLock<Result<(TempDir, PathBuf), String>>,
    /// Headers that take the place of today's.
    stored_headers: Option<PathBuf>,
}

impl HostAssembler {
    pub fn with_headers(folder: PathBuf) -> Self {
        Self { stored_headers: Some(folder), ..Self::default() }
    }

    pub fn compile(&self, source: &str) -> Result<Vec<u8>, String> {
        let files = HEADERS.iter().copied().chain([PRIMITIVES, MACHINE_HEADER]);
        let (headers, library) = self.inputs.get_or_init(|| Ok((folder_of(files)?, library()?))).as_ref()?;
        let folder = folder_of([("kernel.cpp", source)])?;
        let mut command = compiler(folder.path(), KERNEL_FLAGS);
        for headers in self.stored_headers.as_deref().into_iter().chain([headers.path()]).map(Path::display) {
            command.args([format!("-I{headers}"), format!("-ffile-prefix-map={headers}/=")]);
        }
        command.args(["-Wl,--no-as-needed", "kernel.cpp"]).arg(library);
        fs::read(compile(command, folder.path())?).map_err(|error| error.to_string())
    }
}

impl stratac::Assembler for HostAssembler {
    fn identity(&self) -> String {
        let hash = hash((PRIMITIVES, MACHINE_HEADER, COMMON_FLAGS, KERNEL_FLAGS));
        format!("emulator for {} {hash:016x}", std::env::consts::ARCH)
    }

    fn assemble(&self, kernel: &KernelSource, arch: u32) -> Result<(Vec<u8>, Resources), String> {
        let resources = Resources::default();
        Ok((super::cubin(kernel.name, arch, resources, &self.compile(&kernel.source)?), resources))
    }
}

/// The emulator's library, which is built on first use and kept beside the running program.
pub(super) fn library() -> Result<PathBuf, String> {
    let program = std::env::current_exe().map_err(|error| error.to_string())?;
    let hash = hash((LIBRARY_SOURCES, COMMON_FLAGS, LIBRARY_FLAGS, vector_flags()));
    let library = program.with_file_name(format!("emulator-{hash:016x}.so"));
    if !library.exists() {
        let folder = folder_of(LIBRARY_SOURCES)?;
        let mut command = compiler(folder.path(), LIBRARY_FLAGS);
        command.args(vector_flags()).arg("machine.cpp");
        let built = compile(command, folder.path())?;
        // Tests run side by side, so the file appears whole or not at all.
        let publish = || {
            let unfinished = tempfile::NamedTempFile::new_in(program.with_file_name(""))?.into_temp_path();
            fs::copy(built, &unfinished)?;
            unfinished.persist(&library).map_err(|error| error.error)
        };
        publish().map_err(|error| format!("cannot write {}: {error}", library.display()))?;
    }
    Ok(library)
}

fn vector_flags() -> &'static [&'static str] {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("f16c") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("avx2") {
        return &["-mf16c", "-mfma", "-mavx2"];
    }
    &[]
}

fn compiler(folder: &Path, flags: &str) -> Command {
    let mut command = Command::new("c++");
    command.current_dir(folder).args(COMMON_FLAGS.split_whitespace()).args(flags.split_whitespace());
    command
}

fn compile(mut command: Command, folder: &Path) -> Result<PathBuf, String> {
    let result = command.args(["-o", "output.so"]).output();
    let result = result.map_err(|error| format!("the emulator needs a C++20 compiler named c++: {error}"))?;
    if !result.status.success() {
        return Err(String::from_utf8_lossy(&result.stderr).into_owned());
    }
    Ok(folder.join("output.so"))
}

/// A later file replaces an earlier one of the same name.
fn folder_of<'a>(files: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<TempDir, String> {
    let write = || {
        let folder = tempfile::tempdir()?;
        for (name, text) in files {
            let path = folder.path().join(name);
            fs::create_dir_all(path.with_file_name(""))?;
            fs::write(path, text)?;
        }
        std::io::Result::Ok(folder)
    };
    write().map_err(|error| format!("cannot write sources to a temporary folder: {error}"))
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
