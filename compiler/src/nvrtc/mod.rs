//! NVIDIA's run-time compiler: finding it, judging its version, and installing it.

mod library;
mod locate;

use crate::{Error, Result};
use library::{Nvrtc, Version};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use strata_command::console::log;

/// The one release that covers every architecture in the catalogue.
const PACKAGE: &str = "nvidia-cuda-nvrtc-cu12==12.9.86";

/// The first NVRTC that can be trusted with all of `archs`, from `chosen` if given.
pub fn open(chosen: Option<&Path>, archs: &[u32]) -> Result<Nvrtc> {
    if let Some(path) = chosen.filter(|path| !path.exists()) {
        return Err(Error::file(path, "no such file or folder; --nvrtc takes the library, or a folder that holds it"));
    }
    let mut refusals = Vec::new();
    for path in locate::candidates(chosen) {
        match Nvrtc::load(&path).and_then(|nvrtc| objection(nvrtc.version(), archs).map_or(Ok(nvrtc), Err)) {
            Ok(nvrtc) => return Ok(nvrtc),
            // A bare name is only a question to the system's loader.
            Err(cause) if cause.starts_with(library::UNLOADABLE) && !path.is_absolute() => {}
            Err(cause) => refusals.push(format!("\n  {}: {cause}", path.display())),
        }
    }
    refusals.dedup();
    let place = chosen.map(|path| format!(" in {}", path.display())).unwrap_or_default();
    let found = if refusals.is_empty() { "none was found" } else { "none that will do was found" };
    Err(Error::Unfit(format!(
        "a GPU plan needs NVRTC 12.9 or 13.x, and {found}{place}.{}\n\
         Run `stratac install-nvrtc`, which gets {PACKAGE} through pip; or give --nvrtc PATH; or use --gpu none.",
        refusals.concat()
    )))
}

fn objection(version: Version, archs: &[u32]) -> Option<String> {
    let reason = match version {
        Version(..12, ..) | Version(12, ..9, _) => "is too old: 12.8 lacks sm_121 and miscompiles for sm_120",
        Version(14.., ..) => "is newer than any that these kernels have been built with",
        Version(13, 2, ..86) => "is known to miscompile byte indexing, which gives wrong IQ weights",
        // Reports differ on whether the fix came in 13.2.86 or in 13.3.
        Version(13, 2, _) if archs.iter().any(|&arch| arch >= 120) => "may miscompile byte indexing for sm_120",
        Version(13, ..) if archs.contains(&70) => "cannot build for sm_70, which needs 12.9",
        _ => return None,
    };
    Some(format!("NVRTC {version} {reason}"))
}

fn install_folder() -> Option<PathBuf> {
    Some(strata_system::cache_folder()?.join("nvrtc"))
}

/// Installs [`PACKAGE`] into the cache folder, and leaves every Python environment alone.
pub fn install() -> Result<PathBuf> {
    let folder = install_folder().ok_or_else(|| Error::Unfit("this user has no home folder to install in".into()))?;
    if open(Some(&folder), &[]).is_ok() {
        return Ok(folder);
    }
    let has_pip = |python: &&str| {
        let answer = Command::new(python).args(["-I", "-m", "pip", "--version"]).output();
        answer.is_ok_and(|answer| answer.status.success())
    };
    let python = locate::PYTHONS.into_iter().find(has_pip).ok_or_else(|| {
        Error::Unfit("no Python with pip was found; install one (python3-pip), or the CUDA toolkit 12.9".into())
    })?;
    let parent = strata_command::paths::folder_of(&folder);
    let unwritable = |error| Error::file(&folder, format!("cannot be written: {error}"));
    let staging = std::fs::create_dir_all(parent).and_then(|()| tempfile::tempdir_in(parent)).map_err(unwritable)?;
    log(&format!("Installing {PACKAGE} with {python} -m pip"));
    let status = Command::new(python)
        .args(["-I", "-m", "pip", "install", "--no-deps", "--only-binary=:all:", PACKAGE, "--target"])
        .arg(staging.path())
        .stdin(Stdio::null())
        .status();
    if !status.is_ok_and(|status| status.success()) {
        return Err(Error::Unfit(format!("pip could not install {PACKAGE}; its own message is above")));
    }
    if folder.exists() {
        std::fs::remove_dir_all(&folder).map_err(unwritable)?;
    }
    std::fs::rename(staging.path(), &folder).map_err(unwritable)?;
    open(Some(&folder), &[]).map(|_| folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs NVRTC"]
    fn a_kernel_assembles_for_each_architecture_and_a_broken_one_gives_its_log() {
        use crate::Assembler;
        let source = r#"extern "C" __global__ void swap(int* x) {
            __shared__ int row[64];
            row[threadIdx.x] = x[threadIdx.x];
            __syncthreads();
            x[threadIdx.x] = row[63 - threadIdx.x];
        }"#;
        let kernel = |source: &str| strata_cuda::KernelSource {
            name: "swap",
            variant: String::new(),
            source: source.into(),
            threads: 64,
            dynamic_shared_bytes: 0,
        };
        let archs: Vec<u32> = crate::machine::CATALOGUE.architectures.iter().map(|known| known.arch).collect();
        let nvrtc = open(None, &archs).unwrap();
        for arch in archs {
            let (image, resources) = nvrtc.assemble(&kernel(source), arch).unwrap();
            assert_eq!(strata_plan::cubin::arch(&image).unwrap(), arch);
            assert!(resources.registers > 0 && resources.static_shared_bytes >= 256, "sm_{arch}: {resources:?}");
        }
        let log = nvrtc.assemble(&kernel(&source.replace("row[63", "rho[63")), 90).unwrap_err();
        assert!(log.contains("swap.cu(5)") && log.contains("rho"), "{log}");
    }

    #[test]
    fn versions_known_to_go_wrong_are_refused() {
        for (version, arch, accepted) in [
            (Version(12, 9, 86), 70, true),
            (Version(12, 9, 41), 121, true),
            (Version(12, 8, 93), 86, false),
            (Version(11, 9, 0), 86, false),
            (Version(13, 0, 88), 121, true),
            (Version(13, 0, 88), 70, false),
            (Version(13, 2, 51), 90, false),
            (Version(13, 2, 78), 120, false),
            (Version(13, 2, 86), 120, false),
            (Version(13, 2, 86), 90, true),
            (Version(13, 3, 0), 120, true),
        ] {
            assert_eq!(objection(version, &[arch]).is_none(), accepted, "{version} for sm_{arch}");
        }
    }
}
